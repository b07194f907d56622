"""Rules that hold in every training row, where chance would have broken them many times.

Rows are matrices in the user's units, with codes for labels and NaN for missing values.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from zoo.data.column import Column
from zoo.data.frames import at_most


class Rule(NamedTuple):
    """About the column `at`, and the others that are its `parts`.

    | kind | It says | `values` |
    | sum | at = Σ parts | the tolerance |
    | order | at ≥ Σ parts | the tolerance |
    | label | The one part's value determines it | its value at each of `levels`, or None |
    | least, most | It has a bound | the bound |
    | grid | It moves in steps from its lowest value | the step |
    """

    kind: Literal["sum", "order", "label", "least", "most", "grid"]
    at: int
    parts: tuple[int, ...]
    values: tuple[float | None, ...]
    levels: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()
    """The training rows at each level."""
    tight: bool = False
    """Whether the model learns the remainder, at − Σ parts, in place of the column."""

    @property
    def numbers(self) -> np.ndarray:
        return np.array(self.values, float)

    def remainder(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.at] - rows[:, self.parts].sum(1)

    def implied(self, rows: np.ndarray) -> np.ndarray:
        """What each row's label makes the column, or NaN."""
        cells, levels = rows[:, self.parts[0]], np.array(self.levels)
        at = np.searchsorted(levels, cells).clip(max=len(levels) - 1)
        return np.where(levels[at] == cells, self.numbers[at], np.nan)

    def broken(self, rows: np.ndarray) -> np.ndarray:
        """A missing value breaks nothing, and nor does a value that is finer than a grid."""
        cells, value = rows[:, self.at], self.numbers[0]
        if self.kind == "label":
            return np.abs(cells - self.implied(rows)) > 0
        if self.kind in ("sum", "order"):
            left = self.remainder(rows)
            return (left < -value) | ((left > value) & (self.kind == "sum"))
        return (cells < value) if self.kind == "least" else (cells > value) & (self.kind == "most")

    def is_rounding(self, columns: Sequence[Column]) -> bool:
        """Whether it is only the grid of the column's last decimal, which one cell can set."""
        return self.kind == "grid" and self.values[0] == 1 / 10 ** columns[self.at].decimals

    def text(self, columns: Sequence[Column]) -> str:
        column, parts = columns[self.at], " + ".join(columns[at].name for at in self.parts)
        name, value = column.name, self.numbers[0]
        if self.kind == "grid":
            return f"{name} moves in steps of {value:g}{' seconds' * (column.kind == 'date')}"
        if self.kind == "label":
            return f"{parts} determines {name}"
        sign = {"sum": "=", "most": "≤"}.get(self.kind, "≥")
        return f"{name} {sign} {parts if self.parts else format(value, 'g')}"


EVIDENCE = 15
"""The rows that would break a rule if its columns were independent. Luck has a chance of e⁻¹⁵."""
_SEARCHED_ROWS = 2000
"""The rows on which sums are proposed, before all rows check them. More take longer."""
_MOST_LEVELS = 2000
"""The most values of a number that may serve as a label. A rule stores an entry for each."""
_LEAST_COVERED = 0.8
"""The share of rows whose level a lookup must be free to store. Samples take only those levels, so
a lower share distorts the column more, and a higher one loses more lookups."""
_TIGHT = 0.5
"""A remainder is learned in place of its column below this share of the column's spread. Nearer
to 1, columns are replaced for little gain."""
_LEAST_GAIN = 0.95
"""A part joins a sum if it leaves less than this share of the spread. Nearer to 1, smaller parts
are found, and more sums must be checked."""


def find(
    rows: np.ndarray, columns: Sequence[Column], reshape: bool, common: np.ndarray
) -> tuple[Rule, ...]:
    """Sums and orders come after those of their parts. None is `tight` unless we may `reshape`.

    A rule holds no value but those of the cells that are `common`.
    """
    distinct = ~pd.DataFrame(rows).duplicated().to_numpy()
    rows, common = rows[distinct], common[distinct]
    found = [rule._replace(tight=rule.tight and reshape) for rule in _linear(rows, columns)]
    computed = {rule.at for rule in found if rule.tight or rule.kind == "sum"}
    for parent in sorted({*range(len(columns))} - computed):
        found += _determined(rows, common, parent, bool(columns[parent].classes))
    for at, column in enumerate(columns):
        found += [] if column.classes else _of_column(rows[:, at], common[:, at], at, column)
    return tuple(found)


def _of_column(cells: np.ndarray, common: np.ndarray, at: int, column: Column) -> Iterator[Rule]:
    values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
    if len(values) < 2:
        return
    dated = column.kind == "date"
    # A count that tails off may have a rarer value yet.
    if not dated and counts[0] >= max(EVIDENCE, counts[1] / 2) and values[0] in cells[common]:
        yield Rule("least", at, (), (float(values[0]),))
    if not dated and counts[-1] >= max(EVIDENCE, counts[-2] / 2) and values[-1] in cells[common]:
        yield Rule("most", at, (), (float(values[-1]),))
    units = 10**column.decimals
    exact = column.whole or column.decimals or column.resolution in ("D", "h", "m", "s")
    if exact and np.abs(values).max() * units < 2**53:
        step = np.gcd.reduce(np.rint(np.diff(values) * units).astype(np.int64))
        step = step if len(values) >= EVIDENCE else 1
        if step > 1 or column.decimals:
            yield Rule("grid", at, (), (int(step) / units,))


def _determined(rows: np.ndarray, common: np.ndarray, parent: int, labels: bool) -> Iterator[Rule]:
    """A number whose values repeat, such as a date or a postcode, serves as a label too."""
    known = ~np.isnan(rows[:, parent])
    rows, common = rows[known], common[known]
    levels, codes, counts = np.unique(rows[:, parent], return_inverse=True, return_counts=True)
    kept = np.isin(levels, rows[common[:, parent], parent])
    many = not labels and len(levels) > min(_MOST_LEVELS, len(rows) / 4)
    if many or counts[kept].sum() < _LEAST_COVERED * len(rows):
        return
    table = np.full((len(levels), rows.shape[1]), np.nan)
    np.fmax.at(table, codes, rows)
    for at in np.flatnonzero(~(rows < table[codes]).any(0)).tolist():
        cells = rows[~np.isnan(rows[:, at]), at]
        shares = np.unique(cells, return_counts=True)[1] / max(len(cells), 1)
        repeats = len(cells) - np.isfinite(table[:, at]).sum()
        if at != parent and repeats * (1 - shares @ shares) >= EVIDENCE:
            shown = set(rows[common[:, at], at].tolist())
            values = tuple(cell if cell in shown else None for cell in table[kept, at].tolist())
            lookup = (*levels[kept].tolist(),), (*counts[kept].tolist(),)
            yield Rule("label", at, (parent,), values, *lookup)


def _linear(rows: np.ndarray, columns: Sequence[Column]) -> list[Rule]:
    few = at_most(_SEARCHED_ROWS, rows)
    numbers = [at for at, c in enumerate(columns) if not c.classes and c.low < c.high]
    best: list[Rule] = []
    orders = []
    for at in numbers:
        others = [k for k in numbers if k != at and columns[k].kind == columns[at].kind]
        tried = (_checked(rows, columns, at, sum_) for sum_ in _closer_sums(few, at, others)[::-1])
        best += islice((rule for rule in tried if rule and (rule.tight or rule.kind == "sum")), 1)
        lower = (k for k in others if not (few[:, k] > few[:, at]).any())
        orders += [_checked(rows, columns, at, (k,)) for k in lower]
    plain = [rule._replace(tight=False) for rule in orders if rule and rule.kind == "order"]
    plain.sort(key=lambda rule: columns[rule.at].mean - columns[rule.parts[0]].mean)
    below, kept = np.eye(len(columns), dtype=bool), []
    for rule in sorted(best, key=lambda rule: rule.kind != "sum") + plain:
        # One that closes a loop, or that a chain of others implies, adds nothing.
        if not (below[rule.parts, rule.at].any() or below[rule.at, rule.parts].all()):
            below[below[:, rule.at]] |= below[rule.parts, :].any(0)
            kept.append(rule)
    return sorted(kept, key=lambda rule: below[rule.at].sum())


def _closer_sums(rows: np.ndarray, at: int, others: list[int]) -> list[tuple[int, ...]]:
    """Sets of columns whose sum leaves less and less of this one, each a column from the last."""
    found: list[tuple[int, ...]] = []
    chosen, spread = np.zeros(len(others), bool), _spread(rows[:, [at]])[0]
    while others and spread > 1e-9 * np.nanmax(np.abs(rows[:, at])):
        left = rows[:, at] - rows[:, others][:, chosen].sum(1)
        spreads = _spread(left[:, None] - np.where(chosen, -1, 1) * rows[:, others])
        if spreads[best := spreads.argmin()] >= _LEAST_GAIN * spread:
            break
        chosen[best], spread = not chosen[best], spreads[best]
        found.append(tuple(np.array(others)[chosen].tolist()))
    return [parts for parts in found if parts]


def _spread(cells: np.ndarray) -> np.ndarray:
    known = ~np.isnan(cells)
    count = known.sum(0).clip(1)
    errors = np.where(known, cells - np.nansum(cells, 0) / count, 0)
    return np.where(count >= EVIDENCE, np.hypot.reduce(errors, 0) / np.sqrt(count), np.inf)


def _checked(
    rows: np.ndarray, columns: Sequence[Column], at: int, parts: tuple[int, ...]
) -> Rule | None:
    """The sum or order of these columns, if it holds. Its parts run from the widest."""
    cells, total = rows[:, at], rows[:, parts].sum(1)
    cells, total = (each[~np.isnan(cells + total)] for each in (cells, total))
    if len(cells) < EVIDENCE:
        return None
    involved = [columns[k] for k in (at, *parts)]
    single = any(column.dtype.lower() == "float32" for column in involved)
    size = 2.0 ** np.frexp(np.abs(cells).max())[1]  # A rule is stored, and the maximum must not be.
    tolerance = float((1e-6 if single else 1e-14) * len(parts) * size)
    rounding = sum(0.5 / 10**column.decimals for column in involved if column.decimals)
    parts = tuple(sorted(parts, key=lambda k: columns[k].low - columns[k].high))
    above = len(cells) - np.searchsorted(np.sort(total), cells + tolerance, "right")
    left, spread = cells - total, _spread(cells[:, None])[0]
    if above.mean() < EVIDENCE:
        return None
    if (worst := float(np.abs(left).max())) <= tolerance + min(rounding, 0.01 * spread):
        return Rule("sum", at, parts, (tolerance + (rounding if worst > tolerance else 0),))
    tight = bool(_spread(left[:, None])[0] < _TIGHT * spread)
    return Rule("order", at, parts, (tolerance,), tight=tight) if left.min() >= -tolerance else None
