"""Rows of a table as arrays for a model, and back."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import pandas as pd

from zoo.data.column import UNSEEN, Column
from zoo.data.effects import design
from zoo.data.frames import Data, is_images, is_numeric, named, native, row_as_frame, without_labels
from zoo.data.spelling import LINE, cell, find, fold, listing, require
from zoo.errors import DataError, Notice, notify

FAR = 3
"""A value gets a notice this many times the training range beyond that range. A lower ratio
questions ordinary extrapolation; a higher one misses more changes of unit."""
_UNNAMED = ("array", "unnamed")
_BLOCK = 1 << 16
"""Cells handled at once. Fewer cost more Python calls; more push intermediates out of cache."""


@dataclass(frozen=True)
class Table:
    """The columns that a fit uses, and the way from the user's rows to a model's arrays and back.

    Rows of any kind go to `features` for a model's inputs, or to `encode` for its outcomes, which
    `decode` undoes. `values` is the step between: one float a cell, in the user's units. Frames
    match by name and arrays by position.

    `layouts` lists the wider sets of columns that an array may have, as in training. `form` is
    what the fit was given: a frame, a frame with integer names, or something without names.
    """

    columns: tuple[Column, ...]
    layouts: tuple[tuple[str, ...], ...] = ()
    form: Literal["frame", "numbered", "array", "unnamed"] = "frame"
    gap_trees: tuple[tuple[int, Any], ...] | None = None
    """Of a table that is generated: see `zoo.data.missingness`."""
    identifiers: tuple[tuple[int, str, str, int], ...] = ()
    """Columns that only samples have: (position, name, dtype, least number, or 0 for text)."""

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.owners.shape

    @property
    def width(self) -> int:
        """Of what `features_from` takes."""
        return len(self.columns) + len(self._constants["effects"])

    @cached_property
    def owners(self) -> np.ndarray:
        """For each feature, the position of the column that it comes from."""
        parts = "numbers", "hot", "cyclic", "cyclic", "effects", "flagged"
        return np.concatenate([self._constants[part] for part in parts])

    @property
    def pooled_features(self) -> np.ndarray:
        """Which come from text or keys."""
        return self._field("is_pooled")[self.owners]

    @cached_property
    def features_of(self) -> list[np.ndarray]:
        """For each column, the positions of its features. Any flag of missing values is last."""
        ends = np.bincount(self.owners, minlength=len(self.columns)).cumsum()
        return np.split(np.argsort(self.owners, kind="stable"), ends[:-1])

    @property
    def label_features(self) -> tuple[tuple[int, ...], ...]:
        """For each category, the features that stand for its classes and for being missing."""
        each = zip(self.columns, self.features_of, strict=True)
        return tuple(tuple(own.tolist()) for column, own in each if column.classes)

    @property
    def modelled(self) -> "Table":
        """The variables that `encode` gives. Without rules they are the columns."""
        return self

    def with_modelled(self, table: "Table") -> "Table":
        return table

    def variables_of(self, rows: np.ndarray) -> np.ndarray:
        """The `modelled` variables of some `values`."""
        return rows

    def listed_rules(self) -> tuple[str, ...]:
        return ()

    def check_rules(self, rows: np.ndarray) -> None:
        """Refuse `values` that were given and break a rule."""

    def log_overlap(self, encoded: np.ndarray) -> np.ndarray | float:
        """What makes the variables' log density the columns', where some say a thing twice."""
        return 0.0

    def with_column(self, position: int, column: Column) -> "Table":
        before, after = self.columns[:position], self.columns[position + 1 :]
        return replace(self, columns=(*before, column, *after))

    def rescaled(self, position: int, shift: float, scale: float) -> "Table":
        column = replace(self.columns[position], shift=float(shift), scale=float(scale))
        return self.with_column(position, column)

    def spanning(self, data: Any) -> "Table":
        """With ranges that take in these rows too."""
        with warnings.catch_warnings(action="ignore", category=Notice):
            matrix = self._matrix(data, strict=False)
        low = np.fmin.reduce([self._field("low"), *matrix]).tolist()
        high = np.fmax.reduce([self._field("high"), *matrix]).tolist()
        ranges = zip(self.columns, low, high, strict=True)
        columns = (c if c.classes or c.terms else replace(c, low=a, high=b) for c, a, b in ranges)
        return replace(self, columns=tuple(columns))

    def as_text(self, name: str) -> bool:
        """Whether to leave a file's column unparsed: it holds labels, or the fit ignores it."""
        return self.form not in _UNNAMED and fold(name) not in self._parsed

    def count(self, data: Any) -> int:
        """How many rows the data has."""
        return len(self.select(data))

    def index(self, data: Any) -> pd.Index:
        """The index that answers for these rows should carry."""
        rows = data if isinstance(data, pd.DataFrame) else self.select(data)
        if isinstance(rows, pd.DataFrame) and rows.index.name != LINE:
            return rows.index
        return pd.RangeIndex(len(rows))

    def values(self, data: Any) -> np.ndarray:
        """float64 (N, K) in the user's units, with codes for categories and NaN if missing.

        An unknown label is refused, except in a table that is generated, where it is `UNSEEN`.
        """
        return np.array(self._matrix(data, strict=True), dtype=float, order="C")

    def encode(self, data: Any, per: np.ndarray | None = None) -> np.ndarray:
        """float32 (N, K): (value / per - shift) / scale, with NaN if missing."""
        matrix = self._matrix(data, strict=True)
        if (unseen := self.unseen(matrix)).any():
            matrix = np.where(unseen, np.nan, matrix)
        return self.scaled(self.variables_of(matrix), per)

    def unseen(self, rows: np.ndarray) -> np.ndarray:
        """Which `values` are labels that the table lacks."""
        return (rows <= UNSEEN) & (self._field("kind") == "category")

    def scaled(self, variables: np.ndarray, per: np.ndarray | None = None) -> np.ndarray:
        """The last step of `encode`."""
        matrix, modelled = variables if per is None else variables / per, self.modelled
        out = np.empty(matrix.shape, np.float32)
        shift, scale = modelled._field("shift"), modelled._field("scale")
        with np.errstate(over="ignore"):
            for rows, block in _blocks(matrix):
                out[rows] = (block - shift) / scale
        self._check_size(out, modelled.names)
        return out

    def features(self, data: Any, fill: bool = True, pooled: Any = None) -> np.ndarray:
        """Finite float32 (N, F): numbers and trends, classes, cycles, effects, missingness flags.

        Without `fill`, a missing number is NaN if its column has no flag. `pooled` gives, by name,
        a value and effects for each row, in place of those that a text or a key would have.
        """
        matrix = self._matrix(data, strict=False)
        effects = self._effects(data, matrix, pooled)
        out = np.empty((len(matrix), *self.feature_shape), np.float32)
        zoned = [(at, column) for at, column in enumerate(self.columns) if column.local_cycles]
        with np.errstate(over="ignore"):
            for rows, block in _blocks(np.hstack([matrix, *effects]) if effects else matrix):
                walls = {at: c.wall_clock(block[:, at]) for at, c in zoned}
                out[rows] = self.features_from(block, fill, walls=walls)
            self._check_size(out, self._field("name")[self.owners].tolist())
            self._notice_surprises(matrix)
        return out

    def _effects(self, data: Any, matrix: np.ndarray, pooled: Any) -> list[np.ndarray]:
        found = []
        for at, column in ((at, c) for at, c in enumerate(self.columns) if c.effects):
            if pooled:
                matrix[:, at], effects = pooled[column.name][:, 0], pooled[column.name][:, 1:]
            else:
                series = pd.DataFrame(self.select(data)).iloc[:, at]
                effects = design(column, series) @ column.effect_table
            found.append(np.where(np.isnan(matrix[:, [at]]), np.nan, effects))
        return found

    def features_from(self, values: Any, fill: bool = True, xp: Any = np, walls: Any = ()) -> Any:
        """The `features` of these `values`, after which come any effects, in float64.

        With torch for `xp`, it takes a tensor. That is how an export records these very steps.
        Cycles follow the local clock, which `walls` holds by position for columns that have one.
        """
        at = {name: xp.asarray(constant) for name, constant in self._constants.items()}
        plain = values[:, at["numbers"]].clip(at["least"], at["most"])
        plain = xp.where(xp.isnan(plain) & (at["flags"] | fill), at["mean"], plain)
        parts = [(plain - at["shift"]) / at["scale"], values[:, at["hot"]] == at["codes"]]
        if len(periods := at["periods"]):
            clocks = values[:, at["cyclic"]]
            for column in walls:
                clocks[:, at["cyclic"] == column] = walls[column][:, None]
            angle = 2 * np.pi * (clocks % periods) / periods
            parts.append(xp.nan_to_num(xp.concat([xp.sin(angle), xp.cos(angle)], axis=1)))
        if len(flags := at["effect_flags"]):
            effects = values[:, len(self.columns) :]
            parts.append(xp.where(xp.isnan(effects) & (flags | fill), 0.0, effects))
        return xp.concat([*parts, xp.isnan(values[:, at["flagged"]])], axis=1)

    @cached_property
    def _constants(self) -> dict[str, np.ndarray]:
        numbered, flags = list(enumerate(self.columns)), self._field("gaps")
        numbers = np.flatnonzero(self._field("kind") != "category")
        found = {name: self._field(name)[numbers] for name in ("shift", "scale", "mean")}
        found |= {"numbers": numbers, "flags": flags[numbers], "flagged": np.flatnonzero(flags)}
        limits = [self.columns[at].limits or (-np.inf, np.inf) for at in numbers]
        found["least"], found["most"] = np.reshape(limits, (-1, 2)).T
        labels = [(at, code) for at, column in numbered for code in range(len(column.classes))]
        cycles = [(at, period) for at, column in numbered for period in column.cycles]
        found["effects"] = np.array([at for at, c in numbered for _ in c.effect_table.T], int)
        found["effect_flags"] = flags[found["effects"]]
        found["hot"], found["codes"] = _pairs(labels)
        found["cyclic"], found["periods"] = _pairs(cycles)
        return found

    def cells(self, features: np.ndarray) -> np.ndarray:
        """Back from `features` to one float a cell: encoded numbers, codes, `UNSEEN` and NaN.

        Text or a key is coded as `watched` has it.
        """
        found = np.empty((len(features), len(self.columns)), np.float32, order="F")
        for at, (column, own) in enumerate(zip(self.columns, self.features_of, strict=True)):
            values = features[:, own[0]]
            if column.classes:
                hot = features[:, own[: len(column.classes)]]
                values = np.where(hot.any(1), hot.argmax(1), UNSEEN)
            found[:, at] = np.where(column.gaps * features[:, own[-1]], np.nan, values)
            if column.effects:
                found[:, at] = np.where(np.isnan(found[:, at]), UNSEEN, features[:, own[1]] > 0)
        return found

    @property
    def watched(self) -> tuple[Column, ...]:
        """The columns of `cells`. An effect's size is not comparable with a held-out one's."""
        signs = "of negative effect", "of positive effect"
        return tuple(
            Column(c.name, "category", classes=signs) if c.effects else c for c in self.columns
        )

    def _notice_surprises(self, matrix: np.ndarray) -> None:
        low, high, names = self._field("low"), self._field("high"), np.array(self.names, object)
        reach = np.where((high > low) & (self._field("kind") != "category"), high - low, np.inf)
        if (far := ((matrix < low - FAR * reach) | (matrix > high + FAR * reach)).any(0)).any():
            notify(
                f"In {listing(names[far])}, some rows lie far outside the training range, so "
                "their answers are guesses. Check the units."
            )
        usual = self._field("gaps") | self._field("is_pooled")
        if (fresh := np.isnan(matrix).any(0) & ~usual).any():
            notify(
                f"{listing(names[fresh])} had no missing values in training but has some. Answers "
                "allow for the values that it might have."
            )

    def in_units(
        self, encoded: np.ndarray, sample: bool = False, given: np.ndarray | None = None
    ) -> np.ndarray:
        """Encoded rows as `values`. Any rules make them agree with the cells that are `given`."""
        shift, scale = self._field("shift"), self._field("scale")
        found = values = encoded * scale + shift
        if not sample:
            return values
        # A point mass comes back exactly, as the shortest number with the same encoding.
        rounded = (values.round(digits) for digits in range(9, -1, -1))
        with np.errstate(over="ignore", invalid="ignore"):
            for near in chain(rounded, [self._field("low"), self._field("high")]):
                same = ((near - shift) / scale).astype(np.float32) == encoded
                found = np.where(same, near, found)
        return np.minimum(found, self._field("ceiling"))

    def decode(
        self,
        values: Any,
        *,
        sample: bool = False,
        per: np.ndarray | None = None,
        given: np.ndarray | None = None,
    ) -> Data:
        """Encoded (N, K) values in the user's form. `sample` makes them values that can occur."""
        encoded = np.asarray(native(values), dtype=float).reshape(-1, len(self.modelled.columns))
        units = self.in_units(encoded, sample, given)
        units = units if per is None else units * per
        columns = [column.restore(units[:, at], sample) for at, column in enumerate(self.columns)]
        if self.form == "array":
            floated = (c if is_numeric(c) else c.to_numpy(float, na_value=np.nan) for c in columns)
            return np.column_stack(list(floated))
        names = map(int, self.names) if self.form == "numbered" else self.names
        series = (pd.Series(c, dtype=c.dtype) for c in columns)
        return pd.DataFrame(dict(zip(names, series, strict=True)))

    @cached_property
    def _parsed(self) -> set[str]:
        return {
            fold(c.name) for c in self.columns if not (c.is_pooled or str in map(type, c.classes))
        }

    def _field(self, name: str) -> np.ndarray:
        return np.array([getattr(column, name) for column in self.columns])

    def _check_size(self, out: np.ndarray, names: list[str]) -> None:
        if np.isinf(out).any():
            row, at = np.argwhere(np.isinf(out))[0]
            raise DataError(
                f"Column {names[at]!r}, row {row} is infinite or too large for float32. "
                "Correct it, or fit with standardize=True."
            )

    def select(self, data: Any) -> Data:
        """The table's columns in its order: a 2-D array, or a frame under the table's names."""
        data, names = native(data, self.as_text), self.names
        if is_images(without_labels(data)):
            raise DataError(f"Expected a table with the columns {listing(names)}, but got images.")
        layouts = {len(layout): layout for layout in (*self.layouts, tuple(names))}
        if isinstance(data, pd.Series):
            if data.index.inferred_type == "string" and any(find(names, list(data.index))):
                data = row_as_frame(data)
            else:
                data = data.to_frame(names[0]) if len(names) == 1 else data.to_numpy()
        if isinstance(data, pd.DataFrame):
            if data.columns.tolist() == names:
                return data
            data = named(data, "x")
            given = list(data.columns)
            if self.form in _UNNAMED and len(given) in layouts and not any(find(names, given)):
                given = list(layouts[len(given)])
                data = data.set_axis(given, axis=1)
            return data[require(names, given, "which the fit needs")].set_axis(names, axis=1)
        if data.ndim < 2:
            one_row = len(names) > 1 or (data.size > 1 and data.size in layouts)
            data = data.reshape(1, -1) if one_row else data.reshape(-1, 1)
        if data.shape[1] not in layouts:
            raise DataError(
                f"Expected {' or '.join(map(str, sorted(layouts)))} values a row "
                f"({listing(layouts[max(layouts)])}), but got {data.shape[1]}."
            )
        layout = layouts[data.shape[1]]
        return data if len(layout) == len(names) else data[:, pd.Index(layout).isin(names)]

    def _matrix(self, data: Any, strict: bool) -> np.ndarray:
        """(N, K) in the user's units, which may be the user's own array."""
        rows = self.select(data)
        if isinstance(rows, pd.DataFrame) and rows.size < _BLOCK:  # Each column costs 50 µs.
            plain = all(
                isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in rows.dtypes
            )
            if plain and self._needs_no_conversion(array := rows.to_numpy(float)):
                return array
        if isinstance(rows, np.ndarray):
            if is_numeric(rows) and self._needs_no_conversion(rows):
                return rows
            rows = pd.DataFrame(rows, columns=self.names, copy=False)
        matrix = np.empty(rows.shape, order="F")
        for at, (column, (_, series)) in enumerate(zip(self.columns, rows.items(), strict=True)):
            matrix[:, at] = values = column.values(series)
            if column.classes and (unseen := values == UNSEEN).any():
                seldom = "" if self.gap_trees is None else " or saw too seldom to keep"
                found = f"{cell(series, unseen)}, which training never saw{seldom}"
                if strict and not seldom:
                    raise DataError(f"{found}. Use one of {listing(column.classes)}.")
                notify(f"{found}. Such rows ({unseen.sum()}) get the spread of the known ones.")
        return matrix

    def _needs_no_conversion(self, array: np.ndarray) -> bool:
        """Whether the array holds finite numbers, and 0/1 classes that are their own codes."""
        if any(c.kind != "number" and c.classes != (0, 1) for c in self.columns):
            return False
        binary = self._field("kind") == "category"
        return not any(
            np.isinf(block).any() or (np.abs(np.abs(block[:, binary] - 0.5) - 0.5) > 0).any()
            for _, block in _blocks(array)
        )


def _blocks(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    step = max(_BLOCK // matrix.shape[1], 1)
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, matrix[rows].astype(float, copy=False)


def _pairs(pairs: list[tuple[Any, ...]]) -> tuple[np.ndarray, np.ndarray]:
    positions, values = np.array(pairs, dtype=float).reshape(-1, 2).T
    return positions.astype(int), values
