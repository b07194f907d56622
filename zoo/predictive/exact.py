"""Predicting with an exact GP, whose function is Normal given each draw of its kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.predictive.marginal import MarginalMixture
from zoo.predictive.mixture import Mixture
from zoo.runtime.isolation import isolated


def mixture_of(likelihood: Any, f: Tensor) -> Mixture:
    """For outputs (draws, rows, width), or with an axis of paths before the last."""
    f = f if f.dim() == 4 else f[:, :, None]
    return Mixture([(likelihood, f.float())], [f.new_zeros(()).float()])


@dataclass(frozen=True)
class ExactMixture(MarginalMixture):
    """Every sample is a path of its own, however few the draws of the kernel."""

    fresh: Callable[[int], Tensor]
    """Outputs (draws, rows, count, width) along this many paths for each draw."""

    def sample(self, draw: Tensor) -> Tensor:
        order = draw.argsort(stable=True)
        turn = torch.arange(len(draw)) - torch.searchsorted(draw[order], draw[order])
        turn = turn[order.argsort()]
        with isolated(torch.initial_seed() ^ 1):  # Every chunk of rows must get the same paths.
            f = self.fresh(int(turn.max()) + 1)
        return self.parts[0][0](f[draw, :, turn].float()).sample()


def exact_mixture(
    model: Any, points: Tensor, x: Tensor, seed: int, prior: bool = False, mean: bool = False
) -> Mixture:
    """Under hyperparameters (draws, size). With `mean`, each function is its expected one."""
    likelihood, fresh = model.likelihood, partial(model.exact.paths, points, x, prior=prior)

    def paths() -> Mixture:
        with isolated(seed):
            return mixture_of(likelihood, fresh(1))

    if prior:
        return paths()
    outputs: Sequence[Tensor] = model.exact.outputs_at(points, x)
    whole, plain = (mixture_of(likelihood, f) for f in outputs)
    if mean:
        return plain
    integrated = (likelihood(outputs[0]).variance - likelihood(outputs[1]).variance).mean(0)
    return ExactMixture(
        whole.parts, whole.log_ratio, plain, integrated.float().clamp(min=0), paths, fresh
    )
