"""How errors and notices point at a cell or a list of things."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

LINE = "line in file"  # Names an index of line numbers, which only messages may show.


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
