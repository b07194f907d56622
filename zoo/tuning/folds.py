"""Which rows are held out. Copies of a row go together, or training would have seen the answer."""

import math

import numpy as np
import torch
from torch import Tensor

from zoo.contracts import Batch

_CHANCE = 0.05
"""Equal rows are copies if independent columns would give at most this share of them."""
_MOST_COLUMNS = 256


def originals(rows: Batch) -> np.ndarray:
    """For each row, the position of the first that it is a copy of, or its own.

    Rows of a few coarse columns are equal by chance, and each is then evidence of its own.
    """
    x, y = (own.flatten(1).contiguous().numpy() for own in (rows.x, rows.y))
    keys, factors = np.zeros(len(x), np.int64), np.random.default_rng(0)
    for cells in (x, y):
        odd = 2 * factors.integers(2**62, size=cells.shape[1]) + 1
        for start in range(0, len(x), 4096):
            keys[start : start + 4096] += (
                cells[start : start + 4096].view(f"i{cells.itemsize}") @ odd
            )
    _, first, group, counts = np.unique(keys, True, True, True)
    if len(first) == len(x):
        return np.arange(len(x))
    expected = np.full(len(x), float(len(x)))
    for column in (own for part in (x, y) for own in part.T[:: 1 + part.shape[1] // _MOST_COLUMNS]):
        _, value, seen = np.unique(column, return_inverse=True, return_counts=True)
        expected *= seen[value] / len(x)
    return np.where(expected < _CHANCE * counts[group], first[group], np.arange(len(x)))


def hold_out(rows: Batch, size: int, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
    """`count` pairs (rows to train on, rows to score), each with about `size` rows kept back.

    Folds are spread evenly over the first outcome, and overlap only once all rows have been used.
    Of copies, one is scored.
    """
    rng, first = np.random.default_rng(seed), originals(rows)
    distinct = rng.permutation(np.unique(first))
    distinct = distinct[np.argsort(rows.y.flatten(1)[:, 0].numpy()[distinct], kind="stable")]
    # Steps of the golden ratio fall evenly on a circle, however few of them are taken.
    along = (rng.random() + np.arange(len(distinct)) * (math.sqrt(5) - 1) / 2) % 1
    place = np.zeros(len(rows), int)
    place[distinct[np.argsort(along)]] = np.arange(len(distinct))
    each = min(max(1, round(size * len(distinct) / len(rows))), len(distinct) - 1)
    held = [(place[first] - fold * each) % len(distinct) < each for fold in range(count)]
    scored = first == np.arange(len(rows))
    return [(_positions(~own), _positions(own & scored)) for own in held]


def _positions(chosen: np.ndarray) -> Tensor:
    return torch.as_tensor(np.flatnonzero(chosen))
