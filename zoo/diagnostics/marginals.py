"""One column's distribution in generated rows and in real ones, whatever its type."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from zoo.diagnostics.style import DATA, MODEL, short

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

MOST_LEVELS = 10


def marginal(ax: Axes, generated: pd.Series, real: pd.Series | None) -> None:
    series = [("generated", MODEL, generated)]
    if real is not None and len(real):
        series.insert(0, ("data", DATA, real))
    kinds = {values.dtype.kind for *_, values in series}
    if kinds <= set("iuf") or kinds == {"M"}:
        dtype = "datetime64[us]" if "M" in kinds else "float64"
        numbers = [np.asarray(ax.convert_xunits(_on_axis(ax, v, dtype))) for *_, v in series]
        edges = _edges(np.concatenate(numbers))
        for (label, colour, _), values in zip(series, numbers, strict=True):
            share = np.histogram(values, edges)[0] / max(len(values), 1)
            ax.stairs(share, edges, fill=True, color=colour, alpha=0.45, label=label)
        ax.set_yticks([])
        ax.tick_params("x", labelrotation=30 * ("M" in kinds), labelsize=8)
        return
    shares = [values.map(_level).value_counts(normalize=True) for *_, values in series]
    levels = list(dict.fromkeys(level for each in shares for level in each.index))[:MOST_LEVELS]
    for index, (label, colour, _) in enumerate(series):
        at = np.arange(len(levels)) + 0.4 * (index - (len(series) - 1) / 2)
        lengths = shares[index].reindex(levels, fill_value=0)
        ax.barh(at, lengths, 0.4, color=colour, alpha=0.55, label=label)
    ax.set_yticks(range(len(levels)), [short(level, 16) for level in levels])
    ax.tick_params(labelsize=8)
    ax.invert_yaxis()


def _on_axis(ax: Axes, values: pd.Series, dtype: str) -> np.ndarray:
    """The finite values, having taught the axis their unit if they are dates."""
    array = values.to_numpy(dtype)
    ax.xaxis.update_units(array)
    return array[np.isfinite(array)]


def _edges(values: np.ndarray) -> np.ndarray:
    """Histogram bins; whole numbers get whole-numbered widths, or they would draw a comb."""
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if low == high:
        return low + np.array([-0.5, 0.5]) * max(abs(low) / 10, 1)
    if high - low > 0.5 and np.allclose(values, values.round(), rtol=0, atol=1e-3):
        low, high = round(low), round(high)
        width = math.ceil((high - low + 1) / 25)
        return low - 0.5 + width * np.arange((high - low) // width + 2)
    return np.linspace(low, high, 26)


def _level(value: object) -> str:
    """A category as text, such that 1 and 1.0 (a column with gaps) are one level."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
