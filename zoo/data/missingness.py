"""Where a table's values are missing, so that generated rows can lack them in the same places.

Each column gets a small decision tree on the columns that have fewer missing values. A tree is the
share of missing cells, or (position, test, tree if it passes, tree if not). A test is a number
that the cell must not exceed, or the codes of some labels, with −1 for a missing one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import xlogy

from zoo.data.column import Column
from zoo.data.frames import at_most

_MOST_ROWS, _MOST_CAUSES, _DEPTH = 5000, 50, 4
"""The rows, candidate columns and levels of a tree. More find finer patterns, and take longer."""


def trees_of(rows: np.ndarray, columns: Sequence[Column]) -> tuple[tuple[int, Any], ...]:
    """(position, tree) for each column that has missing values, from the fewest up."""
    shares = np.isnan(rows).mean(0)
    order, few = np.argsort(shares, kind="stable").tolist(), at_most(_MOST_ROWS, rows)
    found = []
    for rank, at in enumerate(order):
        if shares[at]:
            causes = {k: bool(columns[k].classes) for k in order[:rank][:_MOST_CAUSES]}
            found.append((at, _grown(few, at, causes, _DEPTH)))
    return tuple(found)


def draw_missing(trees: Any, rows: np.ndarray, kept: np.ndarray, seed: int | None) -> np.ndarray:
    """Which cells of whole rows to leave empty. None that is `kept` is."""
    rows, rng = rows.copy(), np.random.default_rng(seed)
    for at, tree in trees:
        rows[(rng.random(len(rows)) < _shares(tree, rows)) & ~kept[:, at], at] = np.nan
    return np.isnan(rows)


def _passes(cells: np.ndarray, test: Any) -> np.ndarray:
    return np.isin(np.nan_to_num(cells, nan=-1), test) if isinstance(test, tuple) else cells <= test


def _shares(tree: Any, rows: np.ndarray) -> Any:
    if not isinstance(tree, tuple):
        return tree
    at, test, *sides = tree
    return np.where(_passes(rows[:, at], test), *(_shares(side, rows) for side in sides))


def _grown(rows: np.ndarray, at: int, causes: dict[int, bool], depth: int) -> Any:
    empty = np.isnan(rows[:, at])
    splits = [(*_split(rows[:, k], empty, labels), k) for k, labels in causes.items() if depth]
    gain, test, cause = max(splits, key=lambda split: split[0], default=(0, 0, 0))
    if gain <= np.log(len(rows) * max(len(causes), 1)):
        return float(empty.mean())
    passes = _passes(rows[:, cause], test)
    return cause, test, *(_grown(rows[side], at, causes, depth - 1) for side in (passes, ~passes))


def _split(cells: np.ndarray, empty: np.ndarray, labels: bool) -> tuple[float, Any]:
    """The best test, and the log likelihood that it gains beyond the luck of sorting labels."""
    cells = np.nan_to_num(cells, nan=-1) if labels else cells
    values, codes = np.unique(cells, return_inverse=True)
    if len(values) < 2:
        return 0, 0
    rows, missing = np.bincount(codes), np.bincount(codes, empty)
    order = np.argsort(missing / rows) if labels else np.arange(len(values))
    rows, missing = rows[order].cumsum(), missing[order].cumsum()

    def fit(rows: Any, missing: Any) -> Any:
        return xlogy(missing, missing / rows) + xlogy(rows - missing, 1 - missing / rows)

    gains = fit(rows[:-1], missing[:-1]) + fit(rows[-1] - rows[:-1], missing[-1] - missing[:-1])
    gain, cut = gains.max() - fit(rows[-1], missing[-1]), gains.argmax()
    if labels:
        return gain - len(values), tuple(values[order[: cut + 1]].tolist())
    return gain, float(np.nan_to_num(values[cut : cut + 2].mean(), nan=np.finfo(float).max))
