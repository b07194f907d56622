"""How errors and notices point at a cell, a list of things and the caller's own line."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType

import numpy as np
import pandas as pd

from zoo.errors import Notice

LINE = "line in file"  # Names an index of line numbers, which only messages may show.


def notify(message: str) -> None:
    """Warn with a `Notice` attributed to the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    # torch's decorators put a frame of their own between the caller and `zoo.fit`.
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("zoo", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)


def cell(series: pd.Series, where: np.ndarray | pd.Series) -> str:
    """Name the first cell at which `where` holds: "Column 'age', line 7 has 'ten'"."""
    at = int(np.argmax(np.asarray(where)))
    unit = "line" if series.index.name == LINE else "row"
    value = series.iloc[at]
    shown = repr(str(value)) if isinstance(value, str) else value
    return f"Column {series.name!r}, {unit} {series.index[at]} has {shown}"


def listing(items: Iterable[object], most: int = 10) -> str:
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
