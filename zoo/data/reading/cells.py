"""Giving the text columns of a file their types."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from zoo.data.messages import cell
from zoo.data.reading import numerals
from zoo.data.reading.dates import is_date, to_dates
from zoo.data.reading.grids import UNCALCULATED
from zoo.data.spelling import GAPS, all_tidy, blanks, tidy, unescape
from zoo.errors import DataError, notify

STYLE = "zoo.read"
"""Under this key in `attrs`, a file's columns keep how it wrote them. One that holds a stray word
stays text, and its numbers or dates must mean the same when they are converted later."""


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


def _notice_gap_codes(column: pd.Series) -> None:
    """Point out a value such as -999 or 9999 that lies far from all the others."""
    for code in (column.min(), column.max()):
        if not re.fullmatch(r"-?9{2,}(\.9+)?", spelled := f"{code:.15g}"):
            continue
        others = column[column != code].dropna()
        if abs(code) > 5 * others.abs().max() > 0 or (code < 0 and (others >= 0).all()):
            notify(
                f"{cell(column, column == code)}, which is taken as a number but looks like a code "
                f"for a gap. If it is, give zoo.read(path, missing={spelled})."
            )


def typed(
    frame: pd.DataFrame,
    verbatim: Callable[[str], bool],
    labels: list[str],
    missing: Collection[str],
    sep: str | None,
    decimal: str | None,
    dayfirst: bool | None,
) -> pd.DataFrame:
    """Type each column that is not `verbatim` or among `labels`. `sep` is None for a worksheet."""
    if missing:
        frame = frame.mask(frame.apply(all_tidy).isin(all_tidy(missing)))
    # The code -999 is a gap where it is written -999.0 too.
    codes = [value for value in map(numerals.number, missing) if np.isfinite(value)]
    cells = {name: present(frame[name]) for name in frame.columns}
    found = {name: numerals.readings(texts) for name, texts in cells.items()}
    # A worksheet's own numbers carry a point whatever the mark of those typed as text.
    own = set() if sep else {"."}
    shown = {decimal} if decimal else numerals.shown_marks(found.values()) - own
    style: dict[str, Any] = {"labels": labels, "dayfirst": dayfirst, "codes": codes}
    if shown or sep in (";", None):
        style["decimal"] = next(iter(shown)) if len(shown) == 1 else None
    columns = {}
    for name, texts in cells.items():
        if not sep and (unknown := texts == UNCALCULATED).any():
            raise DataError(
                f"{cell(texts, unknown)}, a formula with no stored value. Open the workbook in a "
                "spreadsheet program and save it, or make gaps of such cells with "
                f'zoo.read(path, missing="{UNCALCULATED}").'
            )
        if verbatim(name) or name in labels:
            columns[name] = as_labels(frame[name], {""})
            continue
        if decimal and sep and numerals.shown_marks([found[name]]) - {decimal}:
            wrong = np.isnan([numerals.number(text, decimal) for text in texts])
            raise DataError(f"{cell(texts, wrong)}, which is no number with {decimal=}.")
        mark = style.get("decimal", numerals.usual_mark(texts))
        column = _typed(texts, found[name], mark, dayfirst) if len(texts) else None
        if column is None:
            column = as_labels(frame[name])
        elif column.dtype == bool and len(column) < len(frame):
            column = column.astype("boolean")
        elif column.dtype.kind in "if":
            column = column[~column.isin(codes)]
            _notice_gap_codes(column.rename(name))
            if (
                sep == "\t"
                and not shown
                and (pointed := texts.str.contains(".", regex=False)).any()
            ):
                notify(
                    f"{cell(texts, pointed)}: took the point for a decimal point. "
                    'Settle it with zoo.read(path, decimal=".") or decimal=",".'
                )
        columns[name] = column.reindex(frame.index)
    result = pd.DataFrame(columns)
    result.attrs[STYLE] = style
    return result


def without_gaps(texts: pd.Series) -> pd.Series:
    """A verbatim column with gaps where it spells them."""
    if not (spelled := texts.isin(GAPS)).any():
        return texts
    return texts.mask(spelled & as_labels(texts).isna())


def changed(
    frame: pd.DataFrame, names: Iterable[str], change: Callable[[pd.Series], pd.Series]
) -> pd.DataFrame:
    """A copy with these columns changed. `assign` would refuse a column named "self"."""
    frame = frame.copy(deep=False)
    for name in names:
        frame[name] = change(frame[name]).array
    return frame


def declared_labels(texts: pd.Series) -> pd.Series:
    """A verbatim column as labels: integers or booleans only if that loses no spelling."""
    texts = without_gaps(texts)
    distinct = texts.dropna().unique()
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in distinct):
        return texts.astype(object).map(int, na_action="ignore").astype("Int64")
    if all(text.lower() in ("true", "false") for text in distinct):
        return texts.str.lower().map({"true": True, "false": False}).astype("boolean")
    return texts
