"""Whatever the user holds, as a NumPy array or a pandas frame."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals import Series

from zoo.data.files import LabelledImages, check_names, load
from zoo.errors import DataError

Data = pd.DataFrame | np.ndarray


def _library(data: Any) -> str:
    """Recognise other libraries' arrays without importing those libraries."""
    modules = {kind.__module__.split(".")[0] for kind in type(data).__mro__}
    return next((name for name in ("torch", "scipy", "polars", "pyarrow") if name in modules), "")


def _from_column(column: Series[Any]) -> pd.Series:
    """By way of NumPy, since narwhals' own `to_pandas` needs pyarrow, which is optional."""
    if column.dtype in (nw.Categorical, nw.Enum):
        ordered = nw.is_ordered_categorical(column)
        levels = column.cat.get_categories().to_list() if ordered else None
        values: Any = pd.Categorical(column.to_list(), levels, ordered)
    else:
        values = column.to_list() if column.dtype.is_nested() else column.to_numpy()
    result = pd.Series(values, name=column.name or None)
    zone = getattr(column.dtype, "time_zone", None)
    return result.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else result


def _from_sequence(data: Any) -> Data:
    rows = [native(row) if _library(row) else row for row in data]
    if rows and all(isinstance(row, Mapping | pd.Series) for row in rows):
        return pd.DataFrame(rows)
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise DataError("The rows differ in length or shape. Give each the same.") from error
    # NumPy would turn the numbers and missing values in a row with a label into text.
    return np.array(rows, dtype=object) if array.dtype.kind in "US" else _array(array)


def _from_mapping(data: Mapping[Any, Any]) -> pd.DataFrame:
    columns = {name: native(v) if _library(v) else v for name, v in data.items()}
    if all(np.ndim(value) == 0 for value in columns.values()):
        return pd.DataFrame({name: [np.asarray(v)[()]] for name, v in columns.items()})
    try:
        return pd.DataFrame(columns)
    except ValueError as error:
        raise DataError(f"Cannot make a table of this dict: {error}.") from error


def native(
    data: Any, verbatim: Callable[[str], bool] = lambda name: False, empty_rows: bool = True
) -> Any:
    """An array, frame, Series or `LabelledImages`. A path is read, `verbatim` columns as text.

    A file's `empty_rows` keep answers in line with it, but hold nothing to learn from.
    """
    if isinstance(data, str | os.PathLike):
        data = load(data, verbatim, empty_rows)
    if isinstance(data, pd.DataFrame | pd.Series | LabelledImages):
        return data
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(data)
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if isinstance(data, list | tuple | range):
        return _from_sequence(data)
    match nw.from_native(data, pass_through=True, allow_series=True):
        case nw.Series() as column:
            return _from_column(column)
        case nw.DataFrame() | nw.LazyFrame() as frame:
            columns = (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).iter_columns()
            return pd.DataFrame({column.name: _from_column(column) for column in columns})
    if _library(data) == "torch":
        if not hasattr(data, "detach"):
            raise DataError(f"This takes an array or a tensor, not a {type(data).__name__}.")
        data = (data.float() if "bfloat" in str(data.dtype) else data).numpy(force=True)
    return _array(data.toarray() if _library(data) == "scipy" else data)


def _array(data: Any) -> Data:
    array = np.asarray(data)
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.dtype.kind == "c":
        raise DataError("Complex data not supported. Give real and imaginary parts as columns.")
    if array.dtype == object and array.ndim == 0:
        raise DataError(f"Expected an array, a frame or a path, but got {type(data).__name__}.")
    if np.ma.is_masked(data):
        return np.where(np.ma.getmaskarray(data), np.nan if is_numeric(array) else None, array)  # type: ignore[arg-type]
    return array


def at_most(most: int, rows: Any) -> Any:
    """No more than so many rows, spread evenly and the same every time.

    One is picked from each run of rows. Every k-th row would show only part of a table whose rows
    take turns, as before and after do, or several sensors.
    """
    if (step := 1 + len(rows) // most) == 1:
        return rows
    starts = np.arange(0, len(rows), step)
    picked = np.random.default_rng(0).integers(starts, (starts + step).clip(max=len(rows)))
    return rows.iloc[picked] if isinstance(rows, pd.DataFrame) else rows[picked]


def without_labels(data: Any) -> Any:
    """The array of `LabelledImages`. Other data stays as it is."""
    return data.images if isinstance(data, LabelledImages) else data


def row_as_frame(data: Any) -> Any:
    """A Series that is indexed by names is one row of a table. Other data stays as it is."""
    if isinstance(data, pd.Series) and data.index.inferred_type == "string":
        return pd.DataFrame([data.to_dict()], [0 if data.name is None else data.name])
    return data


def is_frame(data: Any) -> bool:
    """Whether it is a frame of pandas, Polars, Arrow or any other library that narwhals knows."""
    frame = data if isinstance(data, pd.DataFrame) else nw.from_native(data, pass_through=True)
    return isinstance(frame, pd.DataFrame | nw.DataFrame | nw.LazyFrame)


def is_table(data: Any) -> bool:
    """Whether its columns may have names."""
    return is_frame(data) or isinstance(data, Mapping | str | os.PathLike)


def is_numeric(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind in "biuf"


def is_images(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.ndim > 2


def named(data: Data | pd.Series, prefix: str) -> pd.DataFrame:
    """A frame with unique text names, sharing an array's memory. `prefix` names the unnamed."""
    if isinstance(data, np.ndarray):
        data = data.reshape(-1, 1) if data.ndim < 2 else data
        names = [f"{prefix}{at}" for at in range(data.shape[1])]
        return pd.DataFrame(data, columns=["y"] if names == ["y0"] else names, copy=False)
    if isinstance(data, pd.Series):
        unnamed = "y" if prefix == "y" else f"{prefix}0"
        data = data.to_frame(unnamed if data.name is None else data.name)
    names = [str(name) for name in data.columns]
    check_names(names)
    return data if names == list(data.columns) else data.set_axis(names, axis=1)
