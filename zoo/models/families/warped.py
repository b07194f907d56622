"""A family for numbers of any shape: skewed, multi-modal, heaped on some values, or counts."""

import math
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from zoo.models.families.base import Noise
from zoo.models.families.continuous import Normal
from zoo.models.families.warping import KNOTS, warp_of
from zoo.runtime.lazy import cached_property

_LOGISTIC_DEVIATION = math.pi / math.sqrt(3)


def _interpolate(at: Tensor, knots: Tensor, heights: Tensor) -> Tensor:
    """Each column of `at` (..., columns) through its own row of knots, and straight on beyond."""
    at, knots, heights = at.to(knots.dtype), knots.flatten(), heights.flatten()
    left = (KNOTS * torch.arange(at.shape[-1], device=at.device)).expand(at.shape)
    # Bisection by hand, which the compiler fuses and `searchsorted` would keep it from doing.
    for power in reversed(range(KNOTS.bit_length() - 1)):
        further = left + 2**power
        left = torch.where(knots[further] < at, further, left)
    slopes = heights.diff() / knots.diff().clamp(min=1e-30)
    return heights[left] + slopes[left] * (at - knots[left])


class Warped(Normal):
    """T(y) = f + logistic noise of deviation σ, for an increasing T fixed by the training values.

    T makes the column look Normal (`warping`), after Snelson et al. (2004). A value stands for a
    cell of width h, the column's finest step, so p(y) = [F(y + h/2) − F(y − h/2)]/h. For whole
    numbers that is an ordinal model, whose probabilities sum to one.
    """

    values: Tensor
    scores: Tensor
    snapped: Tensor
    step: Tensor

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        straight = torch.linspace(-1, 1, KNOTS, dtype=torch.float64).repeat(columns, 1)
        for name in ("values", "scores", "snapped"):
            self.register_buffer(name, straight.clone())
        self.register_buffer("step", torch.full((columns,), 1e-4, dtype=torch.float64))

    def start_from(self, y: Tensor) -> None:
        rows = y[:: 1 + len(y) // 20_000].cpu().numpy()
        buffers = self.values, self.scores, self.snapped, self.step
        for buffer, parts in zip(buffers, zip(*map(warp_of, rows.T), strict=True), strict=True):
            buffer[:] = torch.as_tensor(np.array(parts))
        if self.learned:
            self.log_noise.data[:], self.floor[:] = math.log(0.5), 0.01

    def warp(self, y: Tensor) -> Tensor:
        return _interpolate(y, self.values, self.scores)

    def forward(self, f: Tensor) -> dist.Distribution:
        return _WarpedLogistic(self, f[..., 0], self.scale(f) / _LOGISTIC_DEVIATION)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return torch.sigmoid((cells.family.warp(y).to(y) - cells.loc) / cells.scale)

    @staticmethod
    def log_survival(cells: Any, y: Tensor) -> Tensor:
        return F.logsigmoid((cells.loc - cells.family.warp(y).to(y)) / cells.scale)

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        """The warp is taken to be its chord from a score of −1 to 1."""
        ends = torch.stack([-torch.ones_like(unit), torch.ones_like(unit)])
        low, high = _interpolate(ends, self.scores, self.values)
        return (shift + unit * (low + (high - low) * (f[..., 0] + 1) / 2))[..., None]

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        return {}

    def features(self, y: Tensor) -> Tensor:
        return self.warp(y).to(y)


class _WarpedLogistic(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, family: Warped, loc: Tensor, scale: Tensor) -> None:
        self.family, self.loc, self.scale = family, loc, scale
        super().__init__(loc.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        step = self.family.step
        low, high = self.family.warp(torch.stack([value - step / 2, value + step / 2]))
        start = (low.to(self.loc) - self.loc) / self.scale
        width = (high - low).clamp(min=1e-12).to(self.loc) / self.scale
        # σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)), in which nothing cancels.
        ends = F.softplus(start) + F.softplus(-start - width)
        return (-torch.expm1(-width)).log() - step.log().to(self.loc) - ends

    def _at(self, noise: Tensor | float) -> Tensor:
        family, score = self.family, self.loc + self.scale * noise
        return _interpolate(score, family.scores, family.snapped).to(self.loc)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        uniform = torch.rand(self._extended_shape(sample_shape), device=self.loc.device)
        return self._at(torch.logit(uniform, eps=1e-7)).detach()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """By the trapezoid rule over the noise, measured from the median."""
        nodes = torch.linspace(-8, 8, 41)
        weights = F.normalize(nodes.sigmoid() * (-nodes).sigmoid(), 1, 0)
        median = self._at(0.0)
        first, second = torch.zeros_like(median), torch.zeros_like(median)
        for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
            offset = self._at(node) - median
            first, second = first + weight * offset, second + weight * offset.square()
        return median + first, (second - first.square()).clamp(min=0)

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]
