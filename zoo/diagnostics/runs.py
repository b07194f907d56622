"""Checks and a picture for free simulations. Arrays are (steps, outcomes), with NaN for gaps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from zoo.diagnostics import Check, checks
from zoo.diagnostics.plots import ACCENT, DATA, MODEL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_PANELS = 6
LEAST_COVERAGE = 0.6


def signal(errors: np.ndarray, spread: np.ndarray) -> Check:
    """Whether a simulation's errors are smaller than those of the training mean, `spread`."""
    steps = int((~np.isnan(errors)).any(1).sum())
    if steps < checks.FEWEST_ROWS or not np.nansum(spread**2):
        return checks.skipped("signal", f"Needs at least {checks.FEWEST_ROWS} unseen steps.")
    ratio = float(np.sqrt(np.nansum(errors**2) / np.nansum(spread**2)))
    message = (
        f"Over {steps:,} unseen steps, the simulation has {ratio:.0%} of the training mean's error."
    )
    if ratio >= 1:
        message += (
            " The controls may not drive these outcomes: try more `lags` or a longer `horizon`."
        )
    return Check("signal", ratio < 1, message, ratio)


def calibration(pit: np.ndarray, widened: bool = False) -> Check:
    """Whether 90% intervals cover. The errors of nearby steps are alike, so the limit is lenient.

    `widened` says that the noise was then corrected on these steps, so the verdict only informs.
    """
    pit = pit[~np.isnan(pit)]
    if len(pit) < checks.FEWEST_ROWS:
        return checks.skipped("calibration", f"Needs at least {checks.FEWEST_ROWS} unseen steps.")
    covered = float(np.mean(np.abs(pit - 0.5) <= 0.45))
    check = Check(
        "calibration",
        covered >= LEAST_COVERAGE,
        f"90% intervals cover {covered:.0%} of the unseen outcomes",
        covered,
    )
    if widened:
        return replace(check, message=f"{check.message}, so the noise was widened.", decisive=False)
    cure = "" if check.passed else ": too narrow. Let `noise` be learned, or add `members` or data"
    return replace(check, message=f"{check.message}{cure}.")


def plot(
    y: np.ndarray,
    mean: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *,
    starts: Sequence[int],
    names: Sequence[str],
) -> Figure:
    """A panel for each of the first outcomes. Sequences lie end to end, from their `starts`."""
    from zoo.diagnostics.canvas import Canvas

    shown = names[:MOST_PANELS]
    figure = Canvas(figsize=(9, 1.2 + 2 * len(shown)), layout="constrained")
    axes = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for i, (ax, name) in enumerate(zip(axes, shown, strict=True)):
        ax.fill_between(
            range(len(y)), low[:, i], high[:, i], color=MODEL, alpha=0.2, lw=0, label="90% interval"
        )
        ax.plot(mean[:, i], color=MODEL, label="simulated mean")
        ax.plot(y[:, i], color=DATA, lw=0.8, label="observed")
        for start in starts[1:]:
            ax.axvline(start, color=ACCENT, ls=":", lw=1)
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_ylabel(name)
    axes[-1].set_xlabel("simulated step")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure.literal()
