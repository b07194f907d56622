"""Giving the text columns of a file their types."""

import re
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from zoo.data import numerals
from zoo.data.dates import is_date, to_dates
from zoo.data.messages import cell, notify
from zoo.data.spelling import GAPS, all_tidy, blanks, tidy, unescape
from zoo.errors import DataError


def present(series: pd.Series) -> pd.Series:
    """As tidy text, the cells that are no gap by the spellings of numbers and dates."""
    series = series.dropna()
    cells = all_tidy(map(str, series.tolist()))
    texts, gaps = pd.Series(cells, series.index, dtype=object, name=series.name), blanks(cells)
    return texts[~texts.isin(gaps)] if gaps else texts


def as_labels(texts: pd.Series, gaps: Collection[str] = GAPS) -> pd.Series:
    """Text as labels. Among two-letter codes, NA is Namibia or North America."""
    distinct = {text: tidy(text) for text in texts.dropna().unique()}
    others = set(distinct.values()).difference(gaps)
    if others and all(re.fullmatch("[A-Z]{2}", text) for text in others):
        gaps = set(gaps) - {"NA"}
    return texts.map({raw: unescape(text) for raw, text in distinct.items() if text not in gaps})


def _whole(texts: pd.Series, values: np.ndarray) -> np.ndarray:
    """Integers if they were written as such, exact even beyond float64's 53 bits."""
    if not (np.abs(values) < 2.0**63).all() or (values != np.rint(values)).any():
        return values
    try:
        return np.array(texts.tolist(), dtype=np.int64)
    except ValueError:
        return values


def _typed(
    texts: pd.Series, found: dict[str, np.ndarray], decimal: str | None, dayfirst: bool | None
) -> pd.Series | None:
    """The column as numbers, booleans or dates, if every cell is one."""
    if not np.isnan(next(iter(found.values()))).any():
        if numerals.is_code(texts):
            return None
        return pd.Series(_whole(texts, numerals.choose(texts, found, decimal)), texts.index)
    if all(text.lower() in ("true", "false") for text in texts):
        return texts.str.lower() == "true"
    if all(map(is_date, texts)):
        dates = to_dates(texts, dayfirst)
        if dates.notna().all():
            return dates
        if dayfirst is not None:
            raise DataError(f"{cell(texts, dates.isna())}, which is no date with {dayfirst=}.")
    return None


def typed(
    frame: pd.DataFrame,
    verbatim: Callable[[str], bool],
    sep: str | None,
    decimal: str | None,
    dayfirst: bool | None,
    missing: Collection[str],
) -> pd.DataFrame:
    """Type each column that is not `verbatim`. `sep` is None for a worksheet."""
    if missing:
        frame = frame.mask(frame.apply(all_tidy).isin(missing))
    cells = {name: present(frame[name]) for name in frame.columns}
    found = {name: numerals.readings(texts) for name, texts in cells.items()}
    # A worksheet's own numbers carry a point whatever the mark of those typed as text.
    own = set() if sep else {"."}
    shown = {decimal} if decimal else numerals.shown_marks(found.values()) - own
    columns = {}
    for name, texts in cells.items():
        if verbatim(name):
            columns[name] = as_labels(frame[name], {""})
            continue
        mark = next(iter(shown)) if len(shown) == 1 else None
        joined = "".join(texts.tolist())
        if decimal and sep and numerals.shown_marks([found[name]]) - {decimal}:
            wrong = np.isnan([numerals.number(text, decimal) for text in texts])
            raise DataError(f"{cell(texts, wrong)}, which is no number with {decimal=}.")
        if not shown and sep not in (";", None) and "," not in joined:
            mark = "."
        column = _typed(texts, found[name], mark, dayfirst) if len(texts) else None
        if column is None:
            column = as_labels(frame[name])
        elif column.dtype == bool and len(column) < len(frame):
            column = column.astype("boolean")
        elif column.dtype == float and sep == "\t" and not shown and "." in joined:
            notify(
                f"{cell(texts, texts.str.contains('.', regex=False))}: took the point for a "
                'decimal point. Settle it with zoo.read(path, decimal=".") or decimal=",".'
            )
        columns[name] = column.reindex(frame.index)
    return pd.DataFrame(columns)


def declared_labels(texts: pd.Series) -> pd.Series:
    """A verbatim column as labels: integers or booleans only if that loses no spelling."""
    texts = texts.mask(texts.isin(GAPS) & as_labels(texts).isna())
    distinct = texts.dropna().unique()
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in distinct):
        return texts.astype(object).map(int, na_action="ignore").astype("Int64")
    if all(text.lower() in ("true", "false") for text in distinct):
        return texts.str.lower().map({"true": True, "false": False}).astype("boolean")
    return texts
