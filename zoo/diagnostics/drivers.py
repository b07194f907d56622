"""Pictures of what drives a fit's answers, from the frames of `importance` and `effect`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zoo.diagnostics.style import DATA, MODEL, panels, short

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_COLUMNS, _MOST_CURVES, _MOST_LABELS = 20, 8, 15


def importance(frame: pd.DataFrame) -> Figure:
    frame = frame.head(_MOST_COLUMNS)
    figure, (ax,) = panels(1, (7, 0.9 + 0.25 * len(frame)))
    ax.barh(range(len(frame)), frame["mean"], color=MODEL, alpha=0.6)
    ax.hlines(range(len(frame)), frame["low"], frame["high"], DATA)
    ax.set_yticks(range(len(frame)), map(short, frame.index))
    ax.set(xlabel="log likelihood lost without it (nats a row)", ylim=(len(frame) - 0.4, -0.6))
    return figure.literal()


def effects(frames: Sequence[pd.DataFrame], outcome: str) -> Figure:
    """A panel for each column. A category's classes get points, and a number gets a band."""
    figure, axes = panels(len(frames), (3.3, 2.8), across=3)
    for ax, frame in zip(axes, frames, strict=True):
        own = frame.iloc[:, 1:]
        curves = list(own.groupby("outcome", sort=False)) if "outcome" in own else [(outcome, own)]
        for at, (name, curve) in enumerate(curves[:_MOST_CURVES]):
            colour = MODEL if len(curves) == 1 else f"C{at}"
            if curve.index.dtype.kind in "iufM":
                ax.fill_between(curve.index, curve["low"], curve["high"], fc=colour, alpha=0.2)
                ax.plot(curve.index, curve["mean"], color=colour, label=short(name, 20))
                ax.tick_params("x", labelrotation=30 * (curve.index.dtype.kind == "M"))
            else:
                curve = curve.head(_MOST_LABELS)
                ax.vlines(range(len(curve)), curve["low"], curve["high"], colour)
                ax.plot(curve["mean"].to_numpy(), "o", color=colour, label=short(name, 20))
                labels = [short(label, 12) for label in curve.index]
                ax.set_xticks(range(len(curve)), labels, rotation=40, ha="right")
        ax.set_xlabel(short(frame.columns[0]))
        ax.sharey(axes[0])
    if "outcome" in frames[0].columns[1:]:
        handles = axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside upper center", ncols=4, frameon=False)
    else:
        axes[0].set_ylabel(short(outcome))
    return figure.literal()
