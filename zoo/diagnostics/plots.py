"""Pictures of a fit, as matplotlib figures. Images are (N, C, H, W) with values in [0, 1]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.diagnostics.marginals import marginal
from zoo.diagnostics.scores import expected_calibration_error, reliability
from zoo.diagnostics.style import ACCENT, DATA, MODEL, panels, short

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 2000
MOST_PANELS = 15
MOST_CLASSES = 20


def curve(
    x: np.ndarray | None,
    y: np.ndarray | None,
    grid: np.ndarray,
    mean: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    epistemic_std: np.ndarray,
    *,
    x_name: str,
    y_name: str,
) -> Figure:
    """The prediction along `grid`, a single input, over the data `x`, `y` if there is any."""
    figure, (ax,) = panels(1, (7, 4.2))
    ax.fill_between(grid, low, high, color=MODEL, alpha=0.15, lw=0, label="predictive interval")
    band = mean - epistemic_std, mean + epistemic_std
    ax.fill_between(grid, *band, color=MODEL, alpha=0.35, lw=0, label="± epistemic std")
    ax.plot(grid, mean, color=MODEL, label="mean")
    if x is not None and y is not None:
        shown = _some(len(x))
        ax.plot(x[shown], y[shown], ".", color=DATA, ms=4, alpha=0.6, label="data", zorder=1.5)
    ax.set(xlabel=x_name, ylabel=y_name)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure.literal()


def predicted_against_observed(
    y: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray, *, names: Sequence[str]
) -> Figure:
    """A panel per outcome; arrays are (rows, outcomes). Intervals that miss stand out.

    The prediction is on the horizontal axis: that way round, a calibrated model scatters evenly
    about the diagonal, however weak it is.
    """
    figure, axes = panels(min(len(names), MOST_PANELS), (5, 4.6))
    for column, ax in enumerate(axes):
        known = np.isfinite(y[:, column])
        seen, centre, lower, upper = (each[known, column] for each in (y, mean, low, high))
        inside = (lower <= seen) & (seen <= upper)
        shown = _some(len(seen), 400)
        ax.vlines(centre[shown], lower[shown], upper[shown], MODEL, alpha=0.2, label="interval")
        for rows, colour, label in [(inside, DATA, "inside"), (~inside, ACCENT, "outside")]:
            at = shown[rows[shown]]
            ax.plot(centre[at], seen[at], ".", color=colour, ms=5, label=label)
        ax.set(xlabel="predicted mean", ylabel="observed")
        ax.set_title(f"{short(names[column])}\n{inside.sum():,} of {len(seen):,} rows inside")
        if len(seen):
            ax.axline((centre[0], centre[0]), slope=1, color=DATA, lw=0.8, ls="--")
    axes[0].legend(frameon=False, loc="upper left")
    return figure.literal()


def classification(probs: np.ndarray, codes: np.ndarray, *, classes: Sequence[Any]) -> Figure:
    """The reliability diagram, its dots sized by their rows, and the confusion matrix."""
    figure, (left, right) = panels(2, (4.8, 4.5))
    rows, confidence, accuracy = reliability(probs, codes)
    left.plot([0, 1], [0, 1], color=DATA, lw=0.8, ls="--")
    left.scatter(confidence, accuracy, 15 + 250 * rows / rows.sum(), MODEL, alpha=0.8)
    left.set(xlabel="confidence", ylabel="share right")
    left.set_title(f"Reliability: ECE {expected_calibration_error(probs, codes):.3f}")

    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (np.asarray(codes, int), probs.argmax(axis=1)), 1)
    right.imshow(counts, cmap="Blues", vmin=0)
    right.set(xlabel="predicted", ylabel="observed")
    right.set_title(f"Confusion: {counts.trace() / counts.sum():.1%} right")
    if len(classes) <= MOST_CLASSES:
        labels = [short(label, 18) for label in classes]
        slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if len("".join(labels)) > 30 else {}
        right.set_xticks(range(len(labels)), labels, **slant)
        right.set_yticks(range(len(labels)), labels)
        for row, column in np.argwhere(counts):
            colour = "white" if counts[row, column] > counts.max() / 2 else "black"
            right.text(column, row, counts[row, column], c=colour, ha="center", va="center", size=8)
    return figure.literal()


def latent_images(
    samples: np.ndarray,
    originals: np.ndarray | None,
    reconstructions: np.ndarray | None,
    z: np.ndarray | None,
) -> Figure:
    """Generated images, then whichever there are of data, its reconstructions and its latents."""
    named = {"Generated": samples, "Data": originals, "Reconstructed": reconstructions}
    grids = {title: image_grid(each[:64]) for title, each in named.items() if each is not None}
    figure, axes = panels(len(grids) + (z is not None), (3.6, 3.8))
    for ax, (title, grid) in zip(axes, grids.items(), strict=False):
        ax.imshow(grid, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        ax.set_title(title)
        ax.set_axis_off()
    if z is not None:
        _latent_map(axes[-1], z)
    return figure.literal()


def latent_table(samples: pd.DataFrame, data: pd.DataFrame | None, z: np.ndarray | None) -> Figure:
    """The first columns' distributions, generated against real, and the data's latents."""
    columns = list(samples.columns[:MOST_PANELS])
    figure, axes = panels(len(columns) + (z is not None), (3.3, 2.6))
    for ax, column in zip(axes, columns, strict=False):
        real = None if data is None or column not in data else data[column].dropna()
        marginal(ax, samples[column].dropna(), real)
        ax.set_title(short(column), size=10)
    if z is not None:
        _latent_map(axes[-1], z)
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    return figure.literal()


def loss(
    history_loss: np.ndarray,
    across: str = "step (the level jumps where tuning changes the regulariser)",
    up: str = "loss (nats per row)",
    held_out: np.ndarray | None = None,
) -> Figure:
    """The loss per step and its running median, scaled so that the start does not hide the end.

    `held_out` has a row (step, score) for each time that held-out rows were scored.
    """
    figure, (ax,) = panels(1, (7, 3.6))
    values = np.asarray(history_loss, float)
    steps = np.flatnonzero(np.isfinite(values))
    ax.plot(steps + 1, values[steps], color=MODEL, alpha=0.25, lw=0.6)
    if steps.size:
        blocks = np.array_split(steps, min(steps.size, 100))
        levels = [np.median(values[block]) for block in blocks]
        ax.plot([block.mean() + 1 for block in blocks], levels, color=MODEL)
        bottom, top = np.quantile(values[steps], [0, 0.98])
        if top > bottom:
            ax.set_ylim(bottom - 0.05 * (top - bottom), top + 0.25 * (top - bottom))
    if held_out is not None:
        right = ax.twinx()
        right.plot(held_out[:, 0], -held_out[:, 1], "o-", color=ACCENT, ms=3, lw=1)
        right.set_ylabel("held-out loss", color=ACCENT)
        right.spines["top"].set_visible(False)
    ax.set(xlabel=across, ylabel=up)
    return figure.literal()


def image_grid(images: np.ndarray) -> np.ndarray:
    """Tile images into a near-square uint8 picture: (H', W', 3) for colour, else (H', W').

    A fourth channel, taken for opacity, is dropped; other channel counts are averaged to grey.
    """
    images = np.nan_to_num(np.asarray(images, float)).clip(0, 1)
    images = images[:, :3] if images.shape[1] in (3, 4) else images.mean(axis=1, keepdims=True)
    count, channels, height, width = images.shape
    columns = max(math.ceil(math.sqrt(count)), 1)
    rows = math.ceil(count / columns)
    grid = np.full((rows * (height + 1) + 1, columns * (width + 1) + 1, channels), 64, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * (height + 1) + 1, index % columns * (width + 1) + 1
        grid[top : top + height, left : left + width] = np.rint(255 * image.transpose(1, 2, 0))
    return grid if channels == 3 else grid[..., 0]


def _latent_map(ax: Axes, z: np.ndarray) -> None:
    """The two latent dimensions that vary most: the others may have collapsed to the prior."""
    z = z[_some(len(z))]
    widest = np.sort(np.argsort(-z.std(axis=0))[:2])
    if len(widest) == 1:
        ax.hist(z[:, 0], 25, color=MODEL, alpha=0.7)
    else:
        ax.plot(*z[:, widest].T, ".", color=MODEL, ms=3, alpha=0.6)
        ax.set_ylabel(f"z[{widest[1]}]")
    ax.set(xlabel=f"z[{widest[0]}]", title="Latent means")


def _some(count: int, most: int = MOST_POINTS) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
