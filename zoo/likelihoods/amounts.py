"""A series' outcomes: Normal after a transform, within bounds, and perhaps zero or whole."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr

from zoo.likelihoods.families import Family, bent

_LEAST_POWER = 1e-4
"""Stands in for zero, where the transform is the logarithm. Smaller would lose digits."""
_NODES = torch.linspace(-5, 5, 41).double()
"""Of the quadrature for the moments, in deviations. More would follow rounding more closely."""
UNBOUNDED = 1e30
"""Stands in for a bound that is not there. Outputs must be finite."""


class Power(NamedTuple):
    """The Box-Cox transform of y / centre, between two knees.

    Above `high` it goes on straight, so that no mean explodes. Below `low` it goes on as a
    logarithm, so that every real number stands for a positive amount.
    """

    power: Tensor
    centre: Tensor
    low: Tensor
    high: Tensor

    def __call__(self, y: Tensor) -> Tensor:
        y = y.clamp(min=1e-300)
        power, inner = self.power.clamp(min=_LEAST_POWER), y.clamp(self.low, self.high)
        grown = (power * (inner / self.centre).log()).expm1()
        beyond = torch.where(y < self.low, (y / self.low).log(), y / inner - 1)
        return grown / power + (1 + grown) * beyond

    def log_slope(self, y: Tensor) -> Tensor:
        inner = y.clamp(self.low, self.high)
        return (
            self.power.clamp(min=_LEAST_POWER) * (inner / self.centre).log()
            - y.clamp(min=1e-300).minimum(inner).log()
        )

    def inverse(self, z: Tensor) -> Tensor:
        power, inner = self.power.clamp(min=_LEAST_POWER), z.clamp(self(self.low), self(self.high))
        beyond = (z - inner) / (1 + power * inner)
        factor = torch.where(beyond < 0, bent(beyond, 20).exp(), 1 + beyond)
        return self.centre * ((power * inner).log1p() / power).exp() * factor


class _Identity:
    __call__ = inverse = staticmethod(torch.clone)
    log_slope = staticmethod(torch.zeros_like)


class Amounts:
    """With the probability `chance` a y whose transform is N(loc, scale²), and else the `floor`.

    What would lie beyond the `floor` or the `ceiling` lies on it. If they are `whole`, y is rounded
    up. So a count of k is an amount between k − 1 and k.
    """

    def __init__(self, f: Tensor, whole: bool) -> None:
        self.loc, self.scale, self.chance, self.floor, self.ceiling, *shape = f.double().unbind(-1)
        self._transform = Power(*shape) if shape else _Identity()
        self._whole, self._dtype = whole, f.dtype

    def _at(self, noise: Tensor) -> Tensor:
        y = self._transform.inverse(self.loc + self.scale * noise).clamp(self.floor, self.ceiling)
        return y.ceil() if self._whole else y

    def _moments(self) -> tuple[Tensor, Tensor]:
        middle, weights = self._at(_NODES[len(_NODES) // 2]), (-_NODES.square() / 2).softmax(0)
        first = second = torch.zeros_like(middle)
        for node, weight in zip(_NODES, weights, strict=True):
            offset = self._at(node) - middle
            first, second = first + weight * offset, second + weight * offset.square()
        return middle + first, (second - first.square()).clamp(min=0)

    @property
    def mean(self) -> Tensor:
        return self.chance * self._moments()[0]

    @property
    def variance(self) -> Tensor:
        mean, variance = self._moments()
        return self.chance * (variance + (1 - self.chance) * mean.square())

    def _standard(self, y: Tensor) -> Tensor:
        return (self._transform(y.double()) - self.loc) / self.scale

    def cdf(self, y: Tensor, strictly: bool = False) -> Tensor:
        """P(Y ≤ y), or `strictly` P(Y < y)."""
        if self._whole:
            y, strictly = y.ceil() - 1 if strictly else y.floor(), False
        reaches = torch.gt if strictly else torch.ge
        above = self.chance * ndtr(-self._standard(y)) * ~reaches(y, self.ceiling)
        return ((1 - above) * reaches(y, self.floor)).to(self._dtype)

    def log_prob(self, y: Tensor) -> Tensor:
        y = y.double().clamp(self.floor, self.ceiling)
        low = high = self._standard(y)
        if self._whole:  # The two ends are taken in the lower tail, where they do not cancel.
            low, high = (self._standard(y.round().clamp(min=1) - k) for k in (1, 0))
            near, far = map(log_ndtr, (high.minimum(-low), low.minimum(-high)))
            score = near + (-(far - near).expm1()).log()
        else:
            score = self._transform.log_slope(y) - high.square() / 2
            score = score - (math.sqrt(2 * math.pi) * self.scale).log()
        score = score.where(y < self.ceiling, log_ndtr(-low)) + self.chance.log()
        at_floor = (-self.chance).log1p()
        if isinstance(self._transform, _Identity):
            at_floor = log_ndtr(high)
        return score.where(y > self.floor, at_floor).to(self._dtype)

    def sample(self, shape: Any = ()) -> Tensor:
        size = (*shape, *self.loc.shape)
        return (self._at(torch.randn(size)) * (torch.rand(size) < self.chance)).to(self._dtype)


class Bounded(Family):
    """A series' likelihood. Its outputs are `loc`, `scale`, `chance`, `floor` and `ceiling`."""

    width = 5

    def forward(self, f: Tensor) -> Any:
        return Amounts(f, self.discrete)

    def cdf(self, cells: Any, y: Tensor) -> Tensor:
        return cells.cdf(y)

    def below(self, cells: Any, y: Tensor) -> Tensor:
        return cells.cdf(y, strictly=True)


class Amount(Bounded):
    """Its floor is zero, and its outputs go on with the fields of `Power`."""

    width, filler, expects = 9, 1.0, "numbers from zero up"

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        return y < 0


class Count(Amount):
    discrete = True
