"""What a fit remembers of its data, in a form that JSON holds."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from zoo.data import roles
from zoo.data.column import Column
from zoo.data.files import LabelledImages
from zoo.data.frames import is_numeric, named, native, row_as_frame, without_labels
from zoo.data.images import Images
from zoo.data.roles import Values
from zoo.data.ruled import RuledTable
from zoo.data.spelling import find, listing, require
from zoo.data.table import Table
from zoo.errors import DataError

if TYPE_CHECKING:
    from zoo.data.batch import Parts


LABELS = ("labels", "label")
"""The entry of a dict that is taken for its outcome, unless `target` names another."""


@dataclass(frozen=True)
class Arrays:
    """Rows of `feature_shape`, as (x − shift) / scale along their first axis, or as token ids."""

    feature_shape: tuple[int, ...]
    shift: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    tokens: int = 0
    """If not zero, the values are whole numbers below this."""

    @classmethod
    def of(cls, x: np.ndarray, standardize: bool, tokens: int) -> "Arrays":
        shape = x.shape[1:] or (1,)
        if tokens or not standardize:
            return cls(shape, tokens=tokens)
        flat = x.reshape(len(x), shape[0], -1)
        shift, scale = np.nanmean(flat, (0, 2), float), np.nanstd(flat, (0, 2), float)
        return cls(shape, tuple(shift.tolist()), tuple(np.where(scale > 0, scale, 1).tolist()))

    def count(self, data: Any) -> int:
        return len(self._stack(data))

    def features(self, data: Any) -> np.ndarray:
        """int64 token ids, or finite float32. If standardised, NaN counts as the mean."""
        x = self._stack(data)
        if self.tokens:
            wrong, expected = (x < 0) | (x >= self.tokens) | (x % 1 != 0), "a known token id"
        else:
            if self.shift:
                along = (-1,) + (1,) * (x.ndim - 2)
                x = (x - np.reshape(self.shift, along)) / np.reshape(self.scale, along)
                x[np.isnan(x)] = 0
            wrong, expected = ~(np.abs(x) <= np.finfo(np.float32).max), "a finite number"
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            raise DataError(f"Row {at[0]} holds {x[at]}, which is not {expected}. Correct it.")
        return x.astype(np.int64 if self.tokens else np.float32, order="C")

    def _stack(self, data: Any) -> np.ndarray:
        x = np.asarray(without_labels(native(data)))
        for rows in (x, x[..., None], x[None]):
            if is_numeric(rows) and rows.shape[1:] == self.feature_shape:
                return rows
        raise DataError(
            f"Expected numeric rows of shape {self.feature_shape}, but got {x.dtype} of shape "
            f"{x.shape}."
        )


def are_named(data: Any) -> bool:
    """Whether it is a dict of arrays that are no table's columns."""
    if not isinstance(data, Mapping):
        return False
    return any(np.ndim(native(array)) > 1 for array in data.values() if not np.isscalar(array))


@dataclass(frozen=True)
class NamedArrays:
    """A dict of arrays, laid side by side in flat rows of float32. Nothing is standardised."""

    parts: "Parts"

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "NamedArrays":
        kinds, arrays = {"b": "bool", "i": "int64", "u": "int64"}, cls._arrays(data, [*data])
        parts = ((n, v.shape[1:], kinds.get(v.dtype.kind, "float32")) for n, v in arrays.items())
        return cls(tuple(parts))

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(shape) for _, shape, _ in self.parts),)

    def count(self, data: Any) -> int:
        return len(self._arrays(data, [self.parts[0][0]]).popitem()[1])

    def features(self, data: Any) -> np.ndarray:
        arrays, flat = self._arrays(data, [name for name, *_ in self.parts]), []
        for (name, shape, dtype), array in zip(self.parts, arrays.values(), strict=True):
            if array.shape[1:] != shape:
                raise DataError(
                    f"Each row of {name!r} must have shape {shape}, as in training, not "
                    f"{array.shape[1:]}. Resize or pad it."
                )
            flat.append(values := array.reshape(len(array), math.prod(shape)))
            if dtype == "float32":
                right, expected = np.abs(values) <= np.finfo(np.float32).max, "a finite number"
            else:
                right = (np.abs(values.astype(float)) <= 2**24) & (values == np.trunc(1.0 * values))
                expected = f"a whole number of at most {2**24:,}"
            if not right.all():
                at = tuple(np.argwhere(~right)[0])
                raise DataError(f"Row {at[0]} of {name!r} holds {values[at]}, not {expected}.")
        return np.concatenate(flat, 1, dtype=np.float32)

    @staticmethod
    def _arrays(data: Any, names: list[str]) -> dict[str, np.ndarray]:
        if not isinstance(data, Mapping) or any(name not in data for name in names):
            raise DataError(f"This fit takes a dict that has {listing(names)}.")
        arrays = {name: np.atleast_1d(native(data[name])) for name in names}
        for name, array in arrays.items():
            if not is_numeric(array):
                raise DataError(f"A network takes numbers, and {name!r} holds none. Leave it out.")
            if len(array) != len(first := arrays[names[0]]):
                raise DataError(f"{name!r} has {len(array)} rows, but {names[0]!r} {len(first)}.")
        return arrays


def labelled(x: Any, names: Collection[str] | None) -> tuple[Any, Any]:
    """A dict's inputs, and its entries with these names. None stands for `labels` or `label`."""
    if not isinstance(x, dict):
        return x, None
    found = [name for name in (LABELS if names is None else names) if name in x]
    y = {name: x[name] for name in found[: 1 if names is None else None]}
    if len(y) == 1 and np.ndim(only := y[found[0]]) > 1:
        y = only
    return {name: array for name, array in x.items() if name not in found}, y if found else None


Codec = Table | Images


def check_lengths(rows: int, given: int, name: str = "y") -> None:
    if rows != given:
        raise DataError(f"The data has {rows} rows but {name} has {given}. Give one value a row.")


@dataclass(frozen=True)
class Schema:
    """All that a fit remembers of its data: how to turn the user's rows into arrays, and back.

    A codec does that for one part: a `Table`, `Images`, or arrays for a user's own network.
    `inputs` is None for a model of all the data. `targets` names outcomes that were its columns.
    """

    inputs: Codec | Arrays | NamedArrays | None
    outcomes: Codec
    targets: tuple[str, ...] = ()
    roles: tuple[tuple[str, Column], ...] = ()
    """Each of `zoo.data.roles.ROLES` that the fit was given, with its column."""

    def read(self, data: Any, empty_rows: bool = True) -> Any:
        """New data as `native` gives it, with a file's labels kept as they are written."""
        if isinstance(self.inputs, NamedArrays):
            return data
        tables = [codec for codec in (self.inputs, self.outcomes) if isinstance(codec, Table)]
        return native(data, lambda name: all(table.as_text(name) for table in tables), empty_rows)

    def with_roles(
        self, data: Any, given: Mapping[str, Any], needed: Collection[str]
    ) -> tuple[Any, dict[str, pd.Series]]:
        """Data that was `read`, with its time as an input, and the columns of the `needed` roles.

        Each is `given` as values or a name, or else is the column that training had.
        """
        given, columns = roles.check_known(given), dict(self.roles)
        found: dict[str, pd.Series] = {}
        for role in given.keys() - columns.keys() - {"sample_weight"}:
            raise DataError(f"This fit was made without `{role}`, so it takes none.")
        if not (wanted := [role for role in needed if role in given or role in columns]):
            return data, found
        frame = self._named(row_as_frame(without_labels(data)))
        for role in wanted:
            spec = given[role] if role in given else columns[role].name
            if role in given and not isinstance(spec, str):
                found[role] = roles.given_series(role, spec, data, len(frame))
            elif role != "sample_weight" or role in given or find([spec], list(frame.columns))[0]:
                purpose = f"which holds each row's {role} (or give {role}=...)"
                found[role] = frame[require([spec], list(frame.columns), purpose)[0]]
        if "time" in given.keys() & found.keys() and isinstance(self.inputs, Table):
            data = frame.assign(**{columns["time"].name: found["time"].array})
        return data, found

    def _named(self, data: Any) -> pd.DataFrame:
        """The rows under the names that training had for their columns."""
        if isinstance(data, pd.DataFrame):
            return named(data, "x")
        if not isinstance(table := self.inputs or self.outcomes, Table):
            return pd.DataFrame(index=pd.RangeIndex(len(data)))
        timeless = tuple(name for name in table.names if name != "time")
        names = {len(layout): layout for layout in (timeless, tuple(table.names), *table.layouts)}
        if np.ndim(data) == 1 and 1 in names and len(data) not in names.keys() - {1}:
            data = np.asarray(data)[:, None]
        rows = np.atleast_2d(data)
        if rows.ndim > 2 or rows.shape[1] not in names:
            table.count(data)  # which says what is wrong
        return pd.DataFrame(rows, columns=names[rows.shape[1]])

    def role_values(self, found: Mapping[str, pd.Series]) -> Values:
        columns = {"sample_weight": Column("sample_weight")} | dict(self.roles)
        return {role: roles.values(role, columns[role], series) for role, series in found.items()}

    def split(self, data: Any, y: Any = None) -> tuple[Any, Any]:
        """The inputs and outcomes of new data, for scoring. No row is left out."""
        y = roles.paired(data, y)
        data = self.read(data, y is None)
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
        if isinstance(data, Mapping) and isinstance(outcomes, Table):
            names = self.targets or [name for name in outcomes.names if name in data]
            if (y := labelled({**data}, names or None)[1]) is not None:
                return native(y)
        if isinstance(inputs, Table) and isinstance(outcomes, Table):
            if isinstance(data := row_as_frame(data), pd.DataFrame):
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
            rest = (tuple(map(_frozen, stored.get(name, ()))) for name in ("targets", "roles"))
            return cls(inputs, _codec(stored["outcomes"]), *rest)
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"The stored schema is damaged or from a newer version ({error!r})."
            ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, Schema | Table | Images | Arrays | NamedArrays | Column):
        items = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _plain(item) for field, item in items if item != field.default}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return Column(**{name: _frozen(item) for name, item in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _codec(stored: dict[str, Any]) -> Any:
    kinds = {"variables": RuledTable, "columns": Table, "layout": Images, "parts": NamedArrays}
    kind = next((kind for field, kind in kinds.items() if field in stored), Arrays)
    return kind(**{name: _frozen(item) for name, item in stored.items()})
