"""Joining the user's own cells, untouched, with a model's values for the rest."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from zoo.data.cells import changed, mask_missing
from zoo.data.frames import is_numeric, named, native, row_as_frame, without_labels
from zoo.data.images import Images
from zoo.data.missingness import draw_missing
from zoo.data.schema import Codec
from zoo.data.spelling import LINE, find, require
from zoo.data.table import Table
from zoo.errors import DataError


def rows_of(codec: Codec, data: Any) -> Any:
    """The data as an array or a frame, read once, with a file's unused columns as written."""
    data = native(data, codec.as_text) if isinstance(codec, Table) else native(data)
    if isinstance(codec, Table) and isinstance(data, pd.DataFrame) and data.index.name == LINE:
        used = find(codec.names, list(data.columns))
        data = changed(data, [name for name in data.columns if name not in used], mask_missing)
    return row_as_frame(without_labels(data))


def filled(codec: Codec, data: Any, values: np.ndarray) -> Any:
    """A copy of `rows_of` some data, with its missing values taken from the encoded `values`."""
    if isinstance(codec, Images):
        missing, pixels = np.isnan(codec.encode(data)), np.array(data, order="C")
        positions = codec.stack(np.arange(data.size).reshape(data.shape)).reshape(missing.shape)
        drawn = codec.low + (codec.high - codec.low) * values[missing].clip(0, 1)
        pixels.flat[positions[missing]] = drawn
        return pixels
    missing = np.isnan(cells := codec.values(data))
    source = _decoded(codec, values, cells)
    plain = isinstance(data, np.ndarray)
    frame = pd.DataFrame(data.reshape(len(cells), -1) if plain else data).copy()
    # A row of positions, matched as the data was, says where each of the table's columns is.
    row = pd.DataFrame([range(frame.shape[1])], columns=frame.columns)
    positions = np.ravel(codec.select(row if isinstance(data, pd.DataFrame) else row.to_numpy()))
    for at, where, name in zip(positions.tolist(), missing.T, codec.names, strict=True):
        frame.isetitem(at, _merged(frame.iloc[:, at], where, source[name]))
    if plain:
        return frame.to_numpy(data.dtype if is_numeric(data) else object).reshape(data.shape)
    return frame.reset_index(drop=True) if frame.index.name == LINE else frame


def partial_rows(codec: Codec, given: Any) -> Any:
    """`given` with every column of a table, and NaN in those that it leaves out."""
    rows = rows_of(codec, given)
    if isinstance(codec, Images):
        return rows
    if not isinstance(rows, np.ndarray):
        rows = named(rows, "x")
        ignored = [] if isinstance(given, Mapping) else sum(codec.layouts, ())
        known = list(dict.fromkeys([*codec.names, *ignored]))
        rows = rows.set_axis(require(list(rows.columns), known, "which `given` names"), axis=1)
        rows = rows.reindex(columns=codec.names)
    Table(codec.columns, codec.layouts, codec.form).values(rows)  # It refuses an unknown label.
    return rows


def completed(codec: Codec, given: Any, values: np.ndarray) -> Any:
    """Encoded samples in the form of the training data, with the cells of `partial_rows` exact."""
    if isinstance(codec, Images):
        drawn, fixed = codec.decode(values, sample=True), codec.stack(given)
        known = np.broadcast_to(~np.isnan(fixed), (len(drawn), *codec.shape))
        if ((pixels := fixed[~np.isnan(fixed)]).astype(drawn.dtype) != pixels).any():
            drawn = drawn.astype(fixed.dtype)
        codec.stack(drawn)[known] = np.broadcast_to(fixed, known.shape)[known]
        return drawn
    cells = np.broadcast_to(codec.values(given), (len(values), len(codec.columns)))
    frame = _decoded(codec, values, cells)
    for column, wanted in zip(codec.columns, cells.T, strict=True):
        exact = pd.Series(replace(column, lenient=True).restore(wanted.copy(), sample=False))
        if isinstance(given, pd.DataFrame) and given[column.name].dtype.kind in "iu":
            whole = given[column.name].iloc[np.arange(len(wanted)) % len(given)]
            exact = exact if column.kind != "number" else whole  # A float would round large ones.
        frame[column.name] = _merged(frame[column.name], ~np.isnan(wanted), exact)
    codec.check_rules(codec.values(frame))
    if codec.form == "array":
        return frame.to_numpy(float)
    return frame.set_axis(codec.decode(values[:1]).columns, axis=1)  # type: ignore[union-attr]


def with_gaps(codec: Codec, rows: Any, given: Any, seed: int | None) -> Any:
    """Generated rows with cells left empty as in training, but none of `partial_rows`."""
    if not isinstance(codec, Table) or codec.gap_trees is None:
        raise DataError("gaps=True needs a fit to a table, made by this version. Fit it anew.")
    cells = codec.values(rows)
    kept = False if given is None else ~np.isnan(codec.values(given))
    empty = draw_missing(codec.gap_trees, cells, np.broadcast_to(kept, cells.shape), seed)
    return rows.mask(empty) if isinstance(rows, pd.DataFrame) else np.where(empty, np.nan, rows)


def _decoded(table: Table, values: np.ndarray, given: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(replace(table, form="frame").decode(values, sample=True, given=given))


def _merged(column: pd.Series, where: np.ndarray, other: pd.Series) -> Any:
    """`column` with some cells from `other`, in its own type if that loses nothing."""
    if not where.any():
        return column.array
    cells = np.where(where, other.to_numpy(object), column.to_numpy(object))
    joined = pd.Series(cells, dtype=object).infer_objects()
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if column.dtype.kind == "f" and joined.dtype.kind in "iuf":
        return joined.astype(column.dtype).array
    if not categorical or joined.isin(column.cat.categories).all():
        with suppress(TypeError, ValueError, OverflowError):
            typed = joined.astype(column.dtype)
            if (typed.to_numpy(object) == cells).all():
                return typed.array
    return (joined.astype("category") if categorical else joined).array
