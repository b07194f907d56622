"""One column of any dtype as numbers, dates or labels."""

import numpy as np
import pandas as pd

from zoo.data.messages import cell
from zoo.data.reading.cells import STYLE, present
from zoo.data.reading.dates import spelled_out, to_dates
from zoo.data.reading.durations import to_durations
from zoo.data.reading.numerals import choose, readings, usual_mark
from zoo.data.spelling import Label, label
from zoo.errors import DataError, notify


def natural(series: pd.Series) -> pd.Series:
    """The column in the dtype that its values have, whatever held them."""
    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    if isinstance(series.dtype, pd.SparseDtype):
        return pd.Series(np.asarray(series), series.index, name=series.name)
    if series.dtype.kind == "c":
        raise DataError(f"Column {series.name!r} is complex. Give its parts as two columns.")
    if series.dtype.kind == "M" and isinstance(series.dtype, pd.ArrowDtype):
        series = series.astype(object)
    if series.dtype != object:
        return series
    match pd.api.types.infer_dtype(series.dropna()):
        case "boolean":
            return series.astype("boolean")
        case "integer" | "floating" | "mixed-integer-float" | "decimal":
            return pd.to_numeric(series.where(series.notna(), np.nan))
        case "date" | "datetime" | "datetime64":
            zoned = any(getattr(value, "tzinfo", None) for value in series)
            return pd.to_datetime(series, utc=zoned)
        case "timedelta" | "timedelta64":
            return pd.to_timedelta(series)
    return series


def floats(series: pd.Series) -> np.ndarray:
    """A numeric column as contiguous float64, durations in seconds."""
    if series.dtype.kind == "m":
        series = series.dt.total_seconds()
    plain = isinstance(series.dtype, np.dtype)
    values = series.to_numpy() if plain else series.to_numpy(float, na_value=np.nan)
    values = np.ascontiguousarray(values, dtype=float)
    if (infinite := np.isinf(values)).any():
        raise DataError(f"{cell(series, infinite)}. Replace infinite values or leave them empty.")
    return values


def _filled(series: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """The column's `present` cells and their positions, which hold under any index."""
    texts = present(series.reset_index(drop=True))
    rows = texts.index.to_numpy()
    return texts.set_axis(series.index[rows]), rows


def convert(series: pd.Series, kind: str, lenient: bool) -> pd.Series:
    """The column as a "number" or "date". What is neither is an error, or a gap if `lenient`."""
    style, series = series.attrs.get(STYLE, {}), natural(series)
    if series.dtype.kind in ("biufm" if kind == "number" else "M"):
        return series
    texts, rows = _filled(series)
    if kind == "number":
        truth = {"true": "1", "false": "0"}
        spelled = texts.map(lambda text: truth.get(text.lower(), text))
        mark = style.get("decimal", usual_mark(texts))
        parsed = pd.Series(choose(spelled, readings(spelled), mark))
        if parsed.hasnans and (spans := to_durations(texts)).count() > parsed.count():
            parsed = spans
    else:
        spelled = texts.map({text: spelled_out(text) for text in texts.unique()})
        parsed = to_dates(spelled, style.get("dayfirst"))
    if (stray := parsed.isna()).any():
        found = f"{cell(texts, stray)}, which is not a {kind}"
        if not lenient or stray.all():
            raise DataError(
                f"{found}. Correct it, or list it in zoo.read(path, missing=[...]). When fitting, "
                f"types={{{series.name!r}: {kind!r}}} makes gaps of such cells, and 'category' "
                "makes labels of the column."
            )
        notify(f"{found}. Such cells ({stray.sum()}) are treated as gaps.")
    if parsed.dtype.kind == "f":
        parsed = parsed.mask(parsed.isin(style.get("codes", [])))
    spread = parsed.set_axis(rows).reindex(range(len(series)))
    return pd.Series(spread.array, series.index, name=series.name)


def labels(series: pd.Series) -> tuple[np.ndarray, list[Label]]:
    """Each row's position in a list of labels, -1 for a gap. Blank text is the label ""."""
    try:
        codes, distinct = pd.factorize(series)
    except (TypeError, NotImplementedError) as error:
        nested = np.array([not pd.api.types.is_hashable(value) for value in series])
        raise DataError(
            f"{cell(series, nested):.80}: a nested value, such as a list or a struct. "
            "Give each of its parts a column, or drop it."
        ) from error
    return codes, [label(value) for value in np.asarray(distinct, dtype=_holder(series))]


def _holder(series: pd.Series) -> type | None:
    return None if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f" else object


def counts(series: pd.Series) -> dict[Label, int]:
    """How often each label occurs, gaps aside."""
    codes, found = labels(series)
    total: dict[Label, int] = {}
    for value, count in zip(found, np.bincount(codes[codes >= 0]).tolist(), strict=True):
        if value != "":
            total[value] = total.get(value, 0) + count
    return total
