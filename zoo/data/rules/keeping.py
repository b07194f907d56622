"""Making rows obey rules, by moving only the cells that the user did not give."""

from collections.abc import Sequence

import numpy as np

from zoo.data.columns.column import Column
from zoo.data.rules.rule import Rule

_PASSES = 12


class Keeper:
    """It changes `rows` and `free` in place. Only if `rounded` do cells keep to their grids."""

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
        self._of = {
            "least": np.where(numbers & (self._origin >= 0), 0, -np.inf),
            "most": np.where(numbers & [column.high <= 0 for column in columns], 0, np.inf),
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

        def spread(own: Sequence[Rule]) -> None:
            for rule in own:
                implied = rule.implied(rows)
                where = free[:, rule.at] & ~free[:, rule.parts[0]] & ~np.isnan(implied)
                rows[where, rule.at], free[where, rule.at] = implied[where], False

        spread(rules)
        for parent, (levels, counts) in sorted(parents.items(), key=lambda own: -len(own[1][0])):
            own, cells = [rule for rule in rules if rule.parts[0] == parent], rows[:, parent]
            open_ = free[:, parent] & ~np.isnan(cells)
            cells[open_] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, cells[open_])]
            clash = np.any([rule.broken(rows) & ~free[:, rule.at] for rule in own], 0)
            for row in np.flatnonzero(clash & open_):
                settled = (rule for rule in own if not free[row, rule.at])
                fits = np.all([rule.numbers == rows[row, rule.at] for rule in settled], 0)
                if fits.any() and self._labelled[parent]:
                    below = (counts * fits).cumsum()
                    cells[row] = levels[np.searchsorted(below, chance[row] * below[-1], "right")]
                elif fits.any():
                    cells[row] = levels[fits][np.abs(levels[fits] - cells[row]).argmin()]
            free[:, parent] = False
            spread(own)
