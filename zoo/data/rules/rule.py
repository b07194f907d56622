"""One rule. Rows are matrices in the user's units, with codes for labels and NaN for gaps."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from zoo.data.columns.column import Column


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
        """A gap breaks nothing, and nor does a value that is finer than a grid."""
        own, value = rows[:, self.at], self.numbers[0]
        if self.kind == "label":
            return np.abs(own - self.implied(rows)) > 0
        if self.kind in ("sum", "order"):
            left = self.remainder(rows)
            return (left < -value) | ((left > value) & (self.kind == "sum"))
        return (own < value) if self.kind == "least" else (own > value) & (self.kind == "most")

    def text(self, columns: Sequence[Column]) -> str:
        column, parts = columns[self.at], " + ".join(columns[at].name for at in self.parts)
        name, value = column.name, self.numbers[0]
        if self.kind == "grid":
            return f"{name} moves in steps of {value:g}{' seconds' * (column.kind == 'date')}"
        return {
            "sum": f"{name} = {parts}",
            "order": f"{name} ≥ {parts}",
            "label": f"{parts} determines {name}",
            "least": f"{name} ≥ {value:g}",
            "most": f"{name} ≤ {value:g}",
        }[self.kind]
