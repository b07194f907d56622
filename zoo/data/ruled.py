"""A table whose model learns other variables than its columns, so that samples keep its rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from zoo.data.column import Column
from zoo.data.dates import DAY, WEEK, rezoned
from zoo.data.rules import Rule, find
from zoo.data.table import Table
from zoo.errors import DataError

_PASSES = 12
"""Rounds of mending rules that share columns. More settle longer chains, and take longer."""


class Keeper:
    """Makes rows obey rules by moving only their `free` cells, those that the user did not give.

    It changes `rows` and `free` in place. Only if `rounded` do cells keep to their grids.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        columns: Sequence[Column],
        rows: np.ndarray,
        free: np.ndarray,
        rounded: bool,
    ) -> None:
        self._rules, self._rows, self._free = rules, rows, free
        self._origin = np.array([column.low for column in columns])
        self._pushed = np.zeros_like(free)
        self._labelled = [bool(column.classes) for column in columns]
        numbers = np.array([column.kind == "number" for column in columns])
        # A cell that the user gave may need a sum or an order to go beyond its ceiling.
        ceilings = [column.ceiling if free.all() else np.inf for column in columns]
        self._of = {
            "least": np.where(numbers & (self._origin >= 0), 0, -np.inf),
            "most": np.where(numbers & [column.high <= 0 for column in columns], 0, ceilings),
            "grid": np.array([float(column.whole) for column in columns]),
        }
        for rule in rules:
            if rule.kind in self._of:
                self._of[rule.kind][rule.at] = rule.numbers[0]
        self._of["grid"] *= rounded

    def keep(self, remainders: np.ndarray, chance: np.ndarray) -> None:
        """`remainders` has the `tight` rules' in their columns, and `chance` a uniform a row."""
        self._keep_labels(chance)
        for at in range(self._rows.shape[1]):
            self._set(at, self._rows[:, at], self._free[:, at], np.rint)
        linear = [rule for rule in self._rules if rule.kind in ("sum", "order")]
        for rule in linear:
            if rule.tight:
                wanted = self._rows[:, rule.parts].sum(1) + remainders[:, rule.at].clip(0)
                self._set(rule.at, wanted, self._free[:, rule.at], np.rint)
                excess = np.where(self._free[:, rule.at], 0, wanted - self._rows[:, rule.at])
                self._move(rule.parts[0], -excess)
            self._mend(rule)
        for _ in range(_PASSES):
            if not sum(map(self._mend, linear)):
                break

    def _set(self, at: int, wanted: np.ndarray, where: np.ndarray, rounding: np.ufunc) -> None:
        if step := self._of["grid"][at]:
            steps = ((wanted - self._origin[at]) / step).round(6)
            wanted = self._origin[at] + step * rounding(steps)
        self._rows[where, at] = wanted.clip(self._of["least"][at], self._of["most"][at])[where]

    def _move(self, at: int, by: np.ndarray) -> None:
        """Free cells go at least that far, if their bounds let them."""
        wanted, free = self._rows[:, at] + by, self._free[:, at]
        self._set(at, wanted, free & (by > 0), np.ceil)
        self._set(at, wanted, free & (by < 0), np.floor)

    def _mend(self, rule: Rule) -> bool:
        """The column gives way first, unless it has been pushed as a part of another rule."""

        def excess() -> np.ndarray:
            return np.where(rule.broken(self._rows), -rule.remainder(self._rows), 0)

        if not excess().any():
            return False
        self._move(rule.at, excess() * ~self._pushed[:, rule.at])
        for part in sorted(rule.parts, key=lambda at: -self._of["grid"][at]):
            self._pushed[:, part] |= (by := excess()) != 0
            self._move(part, -by)
        self._move(rule.at, excess())
        return True

    def _keep_labels(self, chance: np.ndarray) -> None:
        """Given labels settle first, and then those with the most classes."""
        rules, rows, free = [r for r in self._rules if r.kind == "label"], self._rows, self._free
        parents = {rule.parts[0]: (np.array(rule.levels), rule.counts) for rule in rules}

        def spread(children: Sequence[Rule]) -> None:
            for rule in children:
                implied = rule.implied(rows)
                where = free[:, rule.at] & ~free[:, rule.parts[0]] & ~np.isnan(implied)
                rows[where, rule.at], free[where, rule.at] = implied[where], False

        spread(rules)
        for parent, (levels, counts) in sorted(parents.items(), key=lambda item: -len(item[1][0])):
            children, cells = [rule for rule in rules if rule.parts[0] == parent], rows[:, parent]
            open_ = free[:, parent] & ~np.isnan(cells)
            cells[open_] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, cells[open_])]
            clash = np.any([rule.broken(rows) & ~free[:, rule.at] for rule in children], 0)
            for row in np.flatnonzero(clash & open_):
                settled = (rule for rule in children if not free[row, rule.at])
                fits = np.all([rule.numbers == rows[row, rule.at] for rule in settled], 0)
                if fits.any() and self._labelled[parent]:
                    below = (counts * fits).cumsum()
                    cells[row] = levels[np.searchsorted(below, chance[row] * below[-1], "right")]
                elif fits.any():
                    cells[row] = levels[fits][np.abs(levels[fits] - cells[row]).argmin()]
            free[:, parent] = False
            spread(children)


MOST_COLUMNS = 200
"""Wider tables get no rules, since the search takes time in the square of the columns."""


@dataclass(frozen=True)
class RuledTable(Table):
    """A `tight` rule's remainder stands in for its column, as a duration does for an end.

    After the columns come `phases`: for (position, period), a date's time of day or its weekday.
    """

    rules: tuple[tuple[Any, ...], ...] = ()
    phases: tuple[tuple[int, float], ...] = ()
    variables: tuple[Column, ...] = ()

    @classmethod
    def of(
        cls, table: Table, rows: np.ndarray, common: np.ndarray, reshape: bool, standardize: bool
    ) -> Table:
        """From the training `values`. Unless we may `reshape`, the variables are the columns."""
        rules, variables = find(rows, table.columns, reshape, common), list(table.columns)
        phases = []
        for rule in (rule for rule in rules if rule.tight):
            remainder = pd.Series(rule.remainder(rows), name=table.names[rule.at])
            variables[rule.at] = Column.of(remainder, "number", standardize, False)
        for at, column in enumerate(variables[:] if reshape else ()):
            if DAY in column.cycles:
                phases.append((at, DAY))
                variables.append(Column(f"{column.name}'s time of day", "number", DAY / 2, DAY / 4))
            if WEEK in column.cycles and column.high - column.low > 3 * WEEK:
                phases.append((at, WEEK))
                days = tuple(range(7))
                variables.append(Column(f"{column.name}'s weekday", "category", classes=days))
        fields = table.columns, table.layouts, table.form, table.gap_trees, table.identifiers
        return cls(*fields, rules, (*phases,), (*variables,)) if rules or phases else table

    @cached_property
    def _rules(self) -> list[Rule]:
        return [Rule(*fields) for fields in self.rules]

    @property
    def modelled(self) -> Table:
        return Table(self.variables)

    def with_modelled(self, table: Table) -> Table:
        return replace(self, variables=table.columns)

    def listed_rules(self) -> tuple[str, ...]:
        notable = (rule for rule in self._rules if not rule.is_rounding(self.columns))
        return tuple(rule.text(self.columns) for rule in notable)

    def check_rules(self, rows: np.ndarray) -> None:
        for rule in self._rules:
            if (broken := rule.broken(rows)).any():
                raise DataError(
                    f"Row {broken.argmax()} of `given` breaks a rule of every training row: "
                    f"{rule.text(self.columns)!r}. Correct it, or fit with rules=False."
                )

    def variables_of(self, rows: np.ndarray) -> np.ndarray:
        """A column with a missing part has no remainder, so it fixes the widest such part."""
        located, means = rows.astype(float), self._field("mean")
        tight = [rule for rule in self._rules if rule.tight]
        remainders = [rule.remainder(located) for rule in tight]
        for rule in tight[::-1]:
            missing = np.isnan(parts := located[:, rule.parts])
            usual = np.where(missing, means[list(rule.parts)], parts).sum(1)
            surprise = located[:, rule.at] - usual - self.variables[rule.at].mean
            for at, first in zip(rule.parts, (missing & (missing.cumsum(1) == 1)).T, strict=True):
                column = self.columns[at]
                located[first, at] = (means[at] + surprise[first]).clip(column.low, column.high)
        for rule, remainder in zip(tight, remainders, strict=True):
            located[:, rule.at] = remainder
        clocks = ((self.columns[at].wall_clock(rows[:, at]), by) for at, by in self.phases)
        phases = (clock % DAY if by == DAY else clock // DAY % 7 for clock, by in clocks)
        return np.column_stack([located, *phases])

    def log_overlap(self, encoded: np.ndarray) -> np.ndarray:
        sizes = [DAY if period == DAY else 7 for _, period in self.phases]
        return ~np.isnan(encoded[:, len(self.columns) :]) @ np.log(sizes)

    def in_units(
        self, encoded: np.ndarray, sample: bool = False, given: np.ndarray | None = None
    ) -> np.ndarray:
        variables = self.modelled.in_units(encoded, sample).reshape(-1, len(self.variables))
        rows, phases = variables[:, : len(self.columns)].copy(), variables[:, len(self.columns) :]
        for (at, period), phase in zip(self.phases, phases.T, strict=True):
            rows[:, at] = self._in_phase(rows[:, at], self.columns[at], period, phase)
        free = np.ones(rows.shape, bool)
        if given is not None:
            free &= np.isnan(given)
            rows = np.where(free, rows, given)
        chance = np.nan_to_num(encoded.reshape(variables.shape)).astype(float).sum(1) * 1e3 % 1
        Keeper(self._rules, self.columns, rows, free, sample).keep(variables, chance)
        return rows.reshape(*encoded.shape[:-1], -1)

    @staticmethod
    def _in_phase(dates: np.ndarray, column: Column, period: float, phase: np.ndarray) -> Any:
        """The nearest moments with that phase, within the training range if they were."""
        dates = column.wall_clock(dates)
        if period == DAY:
            shift = phase.clip(0, DAY - 1) - dates % DAY
        else:
            weekday = (dates + (DAY not in column.cycles) * DAY / 2) // DAY % 7
            shift = DAY * (phase.round() - weekday)
        moved = dates + (shift + period / 2) % period - period / 2
        moved += period * (1.0 * (moved < column.low - DAY) - (moved > column.high + DAY))
        return rezoned(moved, column.zone, "UTC") if column.instants else moved
