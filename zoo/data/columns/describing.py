"""Turning the columns of a training frame into `Column`s, and saying what was left out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from zoo.data.columns import kinds
from zoo.data.columns.column import Column, Kind
from zoo.data.columns.converting import convert, labels, natural
from zoo.data.spelling import fold
from zoo.errors import DataError, notify

Classes = bool | Mapping[str, bool] | None
"""Whether outcomes are classes whatever they look like: all of them, or each that is named."""


def said(classes: Classes, name: object) -> bool | None:
    if not isinstance(classes, Mapping):
        return classes
    return next((own for key, own in classes.items() if fold(key) == fold(name)), None)


def _known(series: pd.Series) -> np.ndarray:
    if series.dtype.kind in "biufmM":
        return series.notna().to_numpy()
    codes, found = labels(series)
    return np.array([*(value != "" for value in found), False])[codes]


def _with(frame: pd.DataFrame, columns: dict[str, pd.Series]) -> pd.DataFrame:
    """`frame` with the columns whose dtype changed replaced, and the user's own left alone."""
    frame = frame.copy(deep=False)
    for name, series in columns.items():
        if series.dtype != frame[name].dtype:
            frame[name] = series.array
    return frame


def settle_outcomes(
    frame: pd.DataFrame, declared: dict[str, Kind], classes: Classes, pictured: bool
) -> tuple[pd.DataFrame, dict[str, Kind], np.ndarray]:
    """The converted outcomes, their kinds, and which rows have any."""
    columns, settled = {}, {}
    kept = np.zeros(len(frame), bool)
    for name in frame.columns:
        series, kind = frame[name], declared.get(name)
        if own := said(classes, name):
            kind = "category"
        elif own is False and kind != "date" and natural(series).dtype.kind != "M":
            series, kind = convert(series, "number", lenient=kind == "number"), "number"
        series, found = kinds.settle(series, kind, modelled=True, outcome=True)
        known = _known(series)
        if not known.any():
            raise DataError(f"The outcome {name!r} has no values. Choose another, or fill it in.")
        if pictured and not kind and frame.shape[1] == 1 and kinds.labels_images(series):
            found = "category"
        columns[name], settled[name] = series, found
        kept |= known
    if not columns:
        raise DataError("y has no columns. Give at least one outcome.")
    return _with(frame, columns), settled, kept


def describe_outcomes(
    frame: pd.DataFrame,
    settled: dict[str, Kind],
    declared: dict[str, Kind],
    classes: Classes,
    standardize: bool,
) -> tuple[Column, ...]:
    columns = []
    for name, kind in settled.items():
        series, inferred = frame[name], said(classes, name) is None and name not in declared
        override = f"types={{{name!r}: 'category'}}"
        if inferred and kind == "category" and (fault := kinds.text_fault(series)):
            raise DataError(
                f"The outcome {name!r} does not look like classes ({fault}). "
                f"Choose another, or insist with {override}."
            )
        column = Column.of(series, kind, standardize, name in declared)
        if kinds.is_constant(column):
            only = f"class, {column.classes[0]!r}" if column.classes else f"value, {column.low:g}"
            raise DataError(
                f"The outcome {name!r} has only one {only}. Fitting needs rows that differ in it."
            )
        if inferred and kinds.looks_coded(series, column):
            notify(
                f"The outcome {name!r} is treated as a number, but its values ({column.low:g} to "
                f"{column.high:g}) look like class codes. If they are, give {override}."
            )
        if name not in declared:
            kinds.notice_twins(column)
        columns.append(column)
    return tuple(columns)


def describe_table(
    frame: pd.DataFrame,
    names: list[str],
    declared: dict[str, Kind],
    standardize: bool,
    modelled: bool,
    plain: bool,
    keep: Iterable[str] = (),
) -> tuple[pd.DataFrame, tuple[Column, ...]]:
    """The converted frame and its usable columns: inputs, or all that a latent model is to learn.

    A `plain` array that is `modelled` keeps its constants, so that samples have its width.
    """
    converted, columns, faults, numbered = {}, {}, {}, []
    for name in names:
        series, kind = kinds.settle(frame[name], declared.get(name), modelled=modelled)
        if not _known(series).any():
            faults[name] = "empty"
            continue
        inferred = name not in declared
        if inferred and kind == "category" and (fault := kinds.text_fault(series)):
            faults[name] = fault
            continue
        column = Column.of(series, kind, standardize, not inferred)
        if inferred and kinds.is_constant(column):
            if modelled and plain and column.classes:
                pair = (False, True) if series.dtype == bool else (0, 1)
                column = replace(column, classes=pair, high=1.0)
            elif not (plain if modelled else column.gaps):  # As an input, a gap tells rows apart.
                faults[name] = "constant"
                continue
        if inferred and name not in keep and kinds.is_numbered(series, column):
            numbered.append(name)
        if inferred:
            kinds.notice_twins(column)
            kinds.notice_numbered_dates(column)
        column = column if modelled else column.tamed(series, standardize)
        converted[name], columns[name] = series, column
    if len(numbered) < len(columns):
        faults |= dict.fromkeys(numbered, "identifier")
    reasons = ", ".join(f"{name!r} ({faults[name]})" for name in names if name in faults)
    cure = 'To keep one, give its type: types={name: "number", "category" or "date"}.'
    if not columns:
        found = f"Left out {reasons}. {cure}" if faults else "Give it at least one input column."
        raise DataError(f"The data has no column to learn from. {found}")
    if faults:
        notify(f"Left out {reasons}. {cure}")
    kept = tuple(column for name, column in columns.items() if name not in faults)
    return (frame if plain and not declared else _with(frame, converted)), kept
