"""Deciding what a training column is, and whether a model can learn from it."""

import re

import numpy as np
import pandas as pd

from zoo.data.columns.column import Column, Kind
from zoo.data.columns.converting import convert, counts, floats, natural
from zoo.data.messages import listing
from zoo.data.reading.cells import STYLE, present
from zoo.data.reading.dates import is_date, spelled_out, to_dates
from zoo.data.reading.durations import to_durations
from zoo.data.reading.numerals import is_code, readings
from zoo.data.spelling import Label, meaning
from zoo.errors import notify

FEW = 20  # Up to this many distinct whole numbers may be class codes.
MOST_CATEGORIES = 1000
_MEASURE = re.compile(r"[-+]?[\d.,]+\s*(\D+\d?)")
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|index|idx|row|unnamed: \d+"
    r"|(row|sample|record|serial|case|customer|order|account|invoice)[\W_]*(number|num|no|nr)\.?)"
    r"|.*[a-z](Id|ID)"
)
_DATED = re.compile(
    r"(?i:(?<![a-z])(date|datetime|datum|fecha|day|dob|time(stamp)?)(?![a-z]))|[a-z]Date|_(at|on)$"
)


def settle(
    series: pd.Series, declared: Kind | None, *, modelled: bool, outcome: bool = False
) -> tuple[pd.Series, Kind]:
    """The column's kind, and the column converted to it.

    A `modelled` column gets a likelihood, so 0 and 1 are classes. In an `outcome`, a few whole
    numbers written as text are classes too.
    """
    series = natural(series)
    kind = declared or _kind(series, outcome)
    if kind != "category":
        series = convert(series, kind, lenient=declared is not None)
    if kind == "number" and modelled and not declared:
        values = floats(series)
        if ((values == 0) | (values == 1) | np.isnan(values)).all():
            kind = "category"
    return series, kind


def _kind(series: pd.Series, outcome: bool) -> Kind:
    if series.dtype.kind in "iufmM":
        return "date" if series.dtype.kind == "M" else "number"
    if series.dtype.kind == "b" or isinstance(series.dtype, pd.CategoricalDtype):
        return "category"
    if series.name in series.attrs.get(STYLE, {}).get("labels", ()):
        return "category"
    texts = present(series)
    distinct = texts.drop_duplicates()
    if distinct.empty or is_code(distinct):
        return "category"
    values = next(iter(readings(distinct).values()))
    kind: Kind = "number"
    fits = ~np.isnan(values)
    if fits.all():
        coded = outcome and len(distinct) <= FEW and (values == np.rint(values)).all()
        return "category" if coded else "number"
    if (timed := to_durations(distinct).notna().to_numpy()).sum() > fits.sum():
        fits = timed
        if fits.all():
            return "category" if outcome and len(distinct) <= FEW else "number"
    if (dated := np.array([is_date(text) for text in distinct])).sum() > fits.sum():
        kind, fits = "date", dated
        if fits.all() and to_dates(distinct).notna().all():
            return kind
    strays = distinct[~fits]
    rows = texts.isin(strays).sum()
    if fits.sum() <= len(strays) and rows >= len(texts) / 2:
        return "category"
    # A few strays among many values are mistakes, which converting will name.
    if len(strays) <= max(3, len(distinct) / 10) and (fits.sum() > 10 or rows == len(strays)):
        return kind
    if not _text_fault(counts(series)):
        notify(
            f"Column {series.name!r} mixes {kind}s with {listing(strays, 3)}, so it is treated as "
            f"categories. types={{{series.name!r}: {kind!r}}} makes gaps of the others."
        )
    return "category"


def _text_fault(seen: dict[Label, int]) -> str | None:
    rows, distinct = sum(seen.values()), len(seen)
    once = sum(count == 1 for count in seen.values())
    words = sum(len(str(value).split()) for value in seen)
    if distinct > 3 and words >= 4 * distinct and once >= 0.3 * distinct:
        return "free text"
    if (distinct > 10 and distinct > rows / 2) or distinct == rows > 5:
        units = {(match := _MEASURE.fullmatch(str(value))) and match[1] for value in seen}
        unit = units.pop() if len(units) == 1 else None
        return f"text: remove the unit {unit!r} to use its numbers" if unit else "identifier"
    return f"{distinct:,} categories" if distinct > MOST_CATEGORIES else None


def text_fault(series: pd.Series) -> str | None:
    """Why a column of text is no set of categories, if it is not."""
    chosen = series.dtype.kind in "biuf" or isinstance(series.dtype, pd.CategoricalDtype)
    return None if chosen else _text_fault(counts(series))


def notice_twins(column: Column) -> None:
    """Point out classes that look like one label typed in two ways."""
    first: dict[object, Label] = {}
    for value in column.classes:
        if (twin := first.setdefault(meaning(value), value)) != value:
            notify(
                f"Column {column.name!r} has both {twin!r} and {value!r}, which count as different "
                "classes. If they are the same, spell them alike."
            )
            return


def notice_numbered_dates(column: Column) -> None:
    """Point out dates that a spreadsheet wrote as numbers. Other programs count from other days."""
    serial = column.low >= 10_000 and column.high < 80_000
    joined = column.whole and column.low >= 1900_01_01 and column.high < 2100_01_01
    if column.kind == "number" and (serial or joined) and _DATED.search(column.name):
        first = spelled_out(f"{column.low:.0f}")[:10]
        notify(
            f"Column {column.name!r} is treated as a number, but may hold dates: {column.low:.0f} "
            f"would be {first}. If so, give types={{{column.name!r}: 'date'}}."
        )


def is_constant(column: Column) -> bool:
    return column.low == column.high


def is_numbered(series: pd.Series, column: Column) -> bool:
    """Whether whole numbers only name their rows. Values alone cannot tell: years count too."""
    if not column.whole or not _IDENTIFIER.fullmatch(column.name.strip()):
        return False
    return series.nunique() > min(FEW, len(series) - 1)


def labels_images(series: pd.Series) -> bool:
    """Whether the one column beside images holds whole numbers that repeat, as classes do."""
    series = natural(series)
    if series.dtype.kind not in "iuf" or (floats(series.dropna()) % 1 != 0).any():
        return False
    return series.nunique() <= max(FEW, len(series) / 2)


def looks_coded(series: pd.Series, column: Column) -> bool:
    """Whether an outcome is a short, full run of whole numbers from 0 or 1, or is -1 and 1."""
    if not column.whole or column.low not in (-1, 0, 1) or column.high > FEW:
        return False
    distinct = series.nunique()
    run = distinct == column.high - column.low + 1 or distinct == 2
    return run and len(series) >= 3 * distinct
