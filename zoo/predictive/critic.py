"""Boosted trees that pick, among a model's samples of a table, those that look real.

Trees that tell real rows from samples estimate s(y) = log p_data(y)/p_model(y). Resampling by
exp s then brings samples closer to the data (Grover and Ermon 2018). The trees see what a smooth
decoder blurs, such as an outcome that goes with one exact amount, and gain from more rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from zoo.core.member import Member
from zoo.data import Table
from zoo.data.batch import Batch
from zoo.data.frames import at_most
from zoo.predictive.posterior import PosteriorPredictive, as_predicted, generate
from zoo.runtime.isolation import isolated

_CANDIDATES = 12
"""Samples for each one that is kept. More follow the trees further, and slow `generate` as much."""
_BLOCK = 2048
"""Rows picked at once. Fewer take less memory, and spend longer in Python."""
_FEWEST_CANDIDATES = 512
"""However few rows are wanted, since among a handful the best is often still a poor one."""
_MOST_ROWS, _MOST_SAMPLES, _SAMPLES_PER_ROW = 50_000, 100_000, 10
"""What the trees learn from. More samples leave them less noise to fit, and take longer."""
_ROWS_PER_TREE, _MOST_TREES, _LEAST_LEAF = 10, 400, 100
"""More trees, or smaller leaves, make better samples until they favour the training rows."""


def recorded(table: Table, y: Tensor) -> Tensor:
    """Encoded rows as the user would get them: rounded, and obeying the rules."""
    return torch.as_tensor(table.encode(table.decode(y.clamp(-1e6, 1e6), sample=True)))


def fit_critic(members: Sequence[Member], table: Table, rows: Batch) -> np.ndarray:
    """The trees' nodes in prefix order, as (column, threshold), or (−1, value) for a leaf."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    real = _filled(members[0], at_most(_MOST_ROWS, rows))
    count = min(_SAMPLES_PER_ROW * len(real), _MOST_SAMPLES)
    drawn = generate(members, Batch.of_inputs(torch.zeros(count, 0)), 1)
    x = recorded(table, torch.cat([real, drawn])).nan_to_num().numpy()
    trees = HistGradientBoostingClassifier(
        max_iter=min(len(real) // _ROWS_PER_TREE, _MOST_TREES),
        min_samples_leaf=_LEAST_LEAF,
        l2_regularization=5.0,
        max_features=0.4,
        early_stopping=False,
        random_state=0,
    )
    with threadpool_limits(1, "openmp"):  # OpenMP's threads do not survive a fork.
        trees.fit(x, np.arange(len(x)) < len(real))
    return np.array([node for (tree,) in trees._predictors for node in _prefix(tree.nodes)], "f4")


def _filled(member: Member, rows: Batch) -> Tensor:
    """Missing values drawn from the model, so that the trees cannot tell real rows by them."""
    model, y = member.model, rows.y.clone()
    with isolated(0), torch.no_grad():
        ((_, (weights,)),) = PosteriorPredictive([member], 1).functions()
        z = model.propose(rows, torch.randn(len(rows), 1, model.noise_size))[0][:, 0]
        f = as_predicted(member, lambda *given: model.decode(*given).f)(
            weights, rows.unobserved(), z
        )
        return y.where(~y.isnan(), model.likelihood(f).sample())


def _prefix(nodes: Any, at: int = 0) -> Iterator[tuple[int, float]]:
    node = nodes[at]
    if node["is_leaf"]:
        yield -1, node["value"]
    else:
        yield node["feature_idx"], node["num_threshold"]
        yield from _prefix(nodes, node["left"])
        yield from _prefix(nodes, node["right"])


def log_odds(nodes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """s(y) for each row, up to a constant. Read backwards, the nodes are a stack program."""
    columns = np.ascontiguousarray(y.T)
    stack: list[Any] = []
    for at, number in zip(nodes[::-1, 0].astype(int).tolist(), nodes[::-1, 1], strict=True):
        if at >= 0:
            left, right = stack.pop(), stack.pop()
            number = right + (columns[at] <= number) * (left - right)
        stack.append(number)
    return sum(stack, np.zeros(len(y)))


def picked(
    nodes: np.ndarray, members: Sequence[Member], table: Table, n: int, seed: int | None
) -> Tensor:
    """`n` encoded rows, resampled without replacement so that none repeats."""
    rng, parts = np.random.default_rng(seed), []
    for block in torch.zeros(n, 0).split(_BLOCK):
        count = max(_CANDIDATES * len(block), _FEWEST_CANDIDATES)
        drawn = generate(members, Batch.of_inputs(torch.zeros(count, 0)), int(rng.integers(2**62)))
        scores = log_odds(nodes, recorded(table, drawn).numpy()) + rng.gumbel(size=count)
        parts.append(drawn[rng.permutation(scores.argsort()[count - len(block) :])])
    return torch.cat(parts)
