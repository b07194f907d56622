"""What a fit remembers of its data, in a form that JSON holds."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from zoo.data.arrays import Arrays
from zoo.data.columns.column import Column
from zoo.data.columns.table import Table
from zoo.data.images import Images
from zoo.data.reading.folders import LabelledImages
from zoo.data.reading.sources import named, native
from zoo.data.spelling import require
from zoo.errors import DataError

Codec = Table | Images


def check_lengths(rows: int, outcomes: int) -> None:
    if rows != outcomes:
        raise DataError(f"The data has {rows} rows but y has {outcomes}. Give one outcome a row.")


def check_order(data: Any, y: Any) -> None:
    """Refuse rows that pair one way by label and another by position: either may be meant."""
    if not (isinstance(data, pd.Series | pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)):
        return
    if len(data) != len(y) or data.index.equals(y.index) or set(data.index) != set(y.index):
        return
    raise DataError(
        "y has the data's index in another order. Give y.loc[data.index] to pair the rows by "
        "label, or y.to_numpy() to pair them by position."
    )


@dataclass(frozen=True)
class Schema:
    """The codecs of a fit. `targets` names the outcomes if they were columns of the data."""

    inputs: Codec | Arrays | None
    outcomes: Codec
    targets: tuple[str, ...] = ()

    def split(self, data: Any, y: Any = None) -> tuple[Any, Any]:
        """The inputs and outcomes of new data, for scoring. No row is left out."""
        check_order(data, y)
        tables = [codec for codec in (self.inputs, self.outcomes) if isinstance(codec, Table)]
        data = native(data, lambda name: all(table.as_text(name) for table in tables), y is None)
        if isinstance(data, LabelledImages):
            data, y = data.images, data.labels if y is None and self.inputs else y
        if self.inputs is None:
            if y is not None:
                raise DataError("This fit has no outcome, so it takes no y.")
            return None, data
        y = self._outcomes_in(data) if y is None else native(y, empty_rows=False)
        check_lengths(self.inputs.count(data), self.outcomes.count(y))
        return data, y

    def _outcomes_in(self, data: Any) -> Any:
        inputs, outcomes = self.inputs, self.outcomes
        if isinstance(inputs, Table) and isinstance(outcomes, Table):
            if isinstance(data, pd.Series) and data.index.inferred_type == "string":
                data = native(data.to_dict())
            if isinstance(data, pd.DataFrame):
                frame = named(data, "x")
                purpose = "the outcome to score against (or give y)"
                return frame[require(outcomes.names, list(frame.columns), purpose)]
            if self.targets and np.shape(data)[-1:] == (len(inputs.layouts[-1]),):
                return np.atleast_2d(data)[:, [*map(inputs.layouts[-1].index, self.targets)]]
        raise DataError("Scoring needs the true outcomes. Give them as y.")

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. Fields at their defaults are left out, so defaults never change."""
        return _plain(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        try:
            inputs = None if stored["inputs"] is None else _codec(stored["inputs"])
            return cls(inputs, _codec(stored["outcomes"]), tuple(stored.get("targets", ())))
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"The stored schema is damaged or from a newer version ({error!r})."
            ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, Schema | Table | Images | Arrays | Column):
        own = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _plain(item) for field, item in own if item != field.default}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return Column(**{name: _frozen(item) for name, item in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _codec(stored: dict[str, Any]) -> Any:
    kind = Table if "columns" in stored else Images if "layout" in stored else Arrays
    return kind(**{name: _frozen(item) for name, item in stored.items()})
