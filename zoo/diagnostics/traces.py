"""The pictures that only a report shows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.stats import binom

from zoo.diagnostics.style import DATA, MODEL, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def pit(counts: np.ndarray, independent: bool) -> Figure:
    """A histogram of the predictive CDF at the outcomes. Its band holds for independent ones."""
    figure, (ax,) = panels(1, (7, 3.2))
    bins, total = len(counts), int(counts.sum())
    ax.bar((np.arange(bins) + 0.5) / bins, counts, 0.94 / bins, color=MODEL, alpha=0.7)
    if independent:
        band = binom.interval(0.99, total, 1 / bins)
        ax.axhspan(*band, color=DATA, alpha=0.15, lw=0, label="99% band if calibrated")
    else:
        ax.axhline(total / bins, color=DATA, ls="--", label="expected if calibrated")
    ax.set(xlim=(0, 1), ylabel="outcomes")
    ax.set_xlabel("predictive CDF (a U means intervals are too narrow, a hump too wide)")
    figure.legend(loc="outside upper center", frameon=False)
    return figure.literal()


def chains(potential: np.ndarray) -> Figure:
    """Each chain's potential (chains, draws) after warm-up. They should overlap, with no trend."""
    figure, (ax,) = panels(1, (7, 3.2))
    ax.plot(potential.T, lw=0.7, alpha=0.8)
    ax.set(xlabel="draw", ylabel="potential (nats per row)")
    return figure.literal()
