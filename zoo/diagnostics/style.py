"""What every picture shares. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from zoo.diagnostics.canvas import Canvas

MODEL, ACCENT, DATA = "#2a6fb0", "#d9622b", "#444444"


def panels(count: int, size: tuple[float, float], across: int = 4) -> tuple[Canvas, list[Axes]]:
    """A figure of `count` axes, each of this size in inches."""
    from zoo.diagnostics.canvas import Canvas

    rows = math.ceil(count / across)
    columns = math.ceil(count / rows)
    figure = Canvas(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def short(label: object, width: int = 36) -> str:
    text = " ".join(str(label).split())
    return text if len(text) <= width else text[: width - 1] + "…"
