"""Free text and repeated keys as inputs: each cell stands for its partly pooled effect on y.

    y = a + b·(what the other inputs predict) + Σ over such columns D·u + noise,  u ~ N(0, σ²/λ)

A row of D marks a key, or holds a text's TF-IDF over hashed words, so that no word is stored. A
column's features are D·E[u], for each number and class of the outcome. A model learns from effects
that were fitted without the row's own fold, or it would trust them too much (Micci-Barreca 2001).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse.linalg import LinearOperator, cg

from zoo.data.cells import counts, labels
from zoo.data.column import MOST_COUNTED, Column, Kind
from zoo.data.frames import at_most

_WORD = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+"
"""Each character counts as a word in the scripts that have no spaces."""
_HASHES, _MOST_WORDS = 1 << 22, 30_000
"""More hashes tell more words apart. More words add rarer ones, and enlarge a saved fit."""
_MOST_CLASSES = 32
"""The commonest classes that get effects. Each costs a feature and a number for every term."""
_PENALTIES, _TUNING_FOLDS = (100, 30, 10, 3, 1, 0.3, 0.1, 0.03), 3
"""The values of λ, tried until one does worse, on so many folds. More are surer, and slower."""
_LEAST_T = 3.0
"""By which held-out effects must agree with y. Less would keep useless columns by chance."""
_FEWEST_NEW = 0.005
"""With this share of held-out cells new or empty, a model learns what they mean. With fewer, each
draw takes an effect at random for them."""


def _hashed(series: pd.Series) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer

    rows, texts = labels(series)
    words = HashingVectorizer(
        token_pattern=_WORD, n_features=_HASHES, norm=None, alternate_sign=False
    )
    return sparse.csr_array(words.transform([*map(str, texts), ""]))[rows]


def with_terms(series: pd.Series, kind: Kind) -> Column:
    """A training column's keys, or the hashes of words that two rows have, with no effects yet."""
    if kind == "key":
        seen = counts(series)
    else:
        hashes, found = np.unique(_hashed(series).indices, return_counts=True)
        common = np.argsort(-found, kind="stable")[: min(_MOST_WORDS, (found > 1).sum())]
        seen = dict(sorted(zip(hashes[common].tolist(), found[common].tolist(), strict=True)))
    terms, each = tuple(seen), tuple(seen.values())
    return Column(str(series.name), kind, terms=terms, counts=each, rows=len(series))


def design(column: Column, series: pd.Series) -> sparse.csr_array:
    """D: (rows, terms)."""
    shape = len(series), len(column.terms)
    if column.kind == "key":
        rows = np.flatnonzero((codes := column.codes(series)) >= 0)
        return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows].astype(int))), shape)
    words = _hashed(series).tocoo()
    at, seen = pd.Index(column.terms).get_indexer(words.col), np.array([*column.counts, 1])
    weights = (1 + np.log(words.data)) * (1 + np.log((1 + column.rows) / (1 + seen[at])))
    weights /= np.sqrt(np.bincount(words.row, weights**2))[words.row]
    return sparse.csr_array((weights[at >= 0], (words.row[at >= 0], at[at >= 0])), shape)


def _targets(y: np.ndarray, outcomes: Sequence[Column]) -> np.ndarray:
    """Numbers as Normal scores and classes as indicators, centred, with zero where missing."""
    parts = []
    for values, column in zip(y.T, outcomes, strict=True):
        known = ~np.isnan(values)
        if column.classes:
            common = np.argsort(-np.bincount(values[known].astype(int)))
            part = values[known, None] == common[len(common) == 2 : _MOST_CLASSES]
        else:
            part = stats.norm.ppf((stats.rankdata(values[known]) - 0.5) / known.sum())[:, None]
        parts.append(np.zeros((len(y), part.shape[1])))
        parts[-1][known] = (part - part.mean(0)) / (part.std() or 1)
    return np.hstack(parts)


def _explained(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """What a ridge regression on the other inputs predicts, with a bend in each."""
    from sklearn.linear_model import RidgeCV

    if not x.size:
        return 0 * targets
    z = ((x - x.mean(0)) / (x.std(0) + 1e-9)).clip(-4, 4)
    z = np.hstack([z, np.abs(z[:, (np.abs(z).std(0) > 0.1) & (x % 1 != 0).any(0)])])
    ridge = RidgeCV(np.logspace(0, 5, 6)).fit(at_most(5000, z), at_most(5000, targets))
    return ridge.predict(z).reshape(targets.shape)


def _ridge(x: sparse.csr_array, y: np.ndarray, rows: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Coefficients for every column of y at once, by conjugate gradients. `rows` are weights."""
    shape = x.shape[1], y.shape[1]

    def product(flat: np.ndarray) -> np.ndarray:
        u = flat.reshape(shape)
        return (x.T @ (rows[:, None] * (x @ u)) + penalty[:, None] * u).ravel()

    scales = sparse.diags_array(np.repeat(1 / (rows @ x**2 + penalty), y.shape[1]))
    system, wanted = LinearOperator(scales.shape, product), (x.T @ (rows[:, None] * y)).ravel()
    return cg(system, wanted, rtol=1e-3, maxiter=200, M=scales)[0].reshape(shape)


class Pooling:
    """The regression above for some training rows. `folds` are masks that share them all."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        outcomes: Sequence[Column],
        weights: np.ndarray,
        folds: Sequence[np.ndarray],
    ) -> None:
        self._targets, self._weights, self._folds = _targets(y, outcomes), weights, folds
        explained = _explained(x, self._targets)
        self._base = sparse.csr_array(np.column_stack([np.ones(len(y)), explained]))
        self._left = self._targets - explained

    def _fitted(
        self, designs: Sequence[sparse.csr_array], penalties: Sequence[float], held: np.ndarray
    ) -> list[np.ndarray]:
        """Without the `held` rows: a and b, and then each design's u."""
        blocks = [self._base, *designs]
        sizes = [block.shape[1] for block in blocks]
        x, penalty = sparse.hstack(blocks, "csr"), np.repeat([1.0, *penalties], sizes)
        found = _ridge(x, self._targets, self._weights * ~held, penalty)
        return np.split(found, np.cumsum(sizes)[:-1])

    def _penalty(self, terms: sparse.csr_array) -> float:
        best, least = float(_PENALTIES[0]), np.inf
        for penalty in _PENALTIES:
            error = 0.0
            for held in self._folds[:_TUNING_FOLDS]:
                base, u = self._fitted([terms], [penalty], held)
                misses = (self._targets - self._base @ base - terms @ u)[held]
                error += self._weights[held] @ np.square(misses).sum(1)
            if error > least:
                break
            best, least = penalty, error
        return best

    def learn(
        self, columns: Sequence[Column], frame: pd.DataFrame
    ) -> list[tuple[Column, np.ndarray, bool]]:
        """Each column with its effects, its held-out `values` and effects, and if they help."""
        designs = [design(column, frame[column.name]) for column in columns]
        penalties, found = [*map(self._penalty, designs)], []
        every = self._fitted(designs, penalties, np.zeros(len(frame), bool))[1:]
        by_fold = [self._fitted(designs, penalties, held)[1:] for held in self._folds]
        for at, (column, terms) in enumerate(zip(columns, designs, strict=True)):
            values, effects = np.array(column.values(frame[column.name])), 0 * self._targets
            for held, fitted in zip(self._folds, by_fold, strict=True):
                effects[held] = terms[held] @ fitted[at]
                if column.kind == "key":
                    values[held] = (terms[held] @ (~held @ terms)).clip(max=MOST_COUNTED)
            gains = self._weights * (effects * self._left).sum(1)
            helps = gains.sum() > _LEAST_T * np.sqrt(np.square(gains).sum())
            unit, known = effects.std() or 1.0, values > 0
            column = replace(
                column,
                effects=tuple(map(tuple, (every[at] / unit).round(4).tolist())),
                gaps=bool((~known).mean() >= _FEWEST_NEW),
                mean=(mean := float(values[known].mean()) if known.any() else 1.0),
                shift=mean,
            )
            cells = np.column_stack([values, effects / unit])
            found.append((column, np.where(known[:, None], cells, np.nan), helps))
        return found
