"""Pictures of a fit's draws, and of its checks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import binom

from zoo.diagnostics.style import DATA, MODEL, panels, short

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


def chains(potential: np.ndarray, unit: str = "nats per row") -> Figure:
    """Each chain's potential (chains, draws) after warm-up. They should overlap, with no trend."""
    figure, (ax,) = panels(1, (7, 3.2))
    ax.plot(potential.T, lw=0.7, alpha=0.8)
    ax.set(xlabel="draw", ylabel=f"potential ({unit})")
    return figure.literal()


def entries(site: str, shape: Sequence[int], labels: Sequence[Any] = ()) -> list[str]:
    """A name for each entry of a site, as "beta[0]". `labels` replace the positions on an axis."""
    axes = (own or range(size) for size, own in zip_longest(shape, labels))
    return [f"{site}[{', '.join(map(str, at))}]" if at else site for at in product(*axes)]


def intervals(names: Sequence[str], mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> Figure:
    """A line for each entry, with a panel for each site, since their scales differ."""
    sites = [name.partition("[")[0] for name in names]
    groups = {site: [at for at, own in enumerate(sites) if own == site] for site in sites}
    figure, axes = panels(len(groups), (7, 0.45 + 0.2 * len(names) / len(groups)), across=1)
    grid: Any = axes[0].get_gridspec()
    grid.set_height_ratios([len(rows) + 0.5 for rows in groups.values()])
    for ax, rows in zip(axes, groups.values(), strict=True):
        ax.hlines(rows, low[rows], high[rows], MODEL)
        ax.plot(mean[rows], rows, "o", color=MODEL, ms=4)
        ax.set_yticks(rows, [short(names[at]) for at in rows])
        ax.set_ylim(rows[-1] + 0.7, rows[0] - 0.7)
    return figure.literal()
