"""Families for counts and classes."""

from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from zoo.models.families.base import Family, Noise, bent, by_scipy


class _Whole(Family):
    discrete = True
    expects = "whole numbers from zero up"

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        return (y < 0) | (y % 1 > 0)


class Poisson(_Whole):
    """y ~ Poisson(ȳ·exp f), with ȳ the mean count."""

    centre: Tensor

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.register_buffer("centre", torch.zeros(columns))

    def start_from(self, y: Tensor) -> None:
        self.centre[:] = y.nanmean(0).clamp(min=1e-3).log()

    @staticmethod
    def unit(values: Any) -> float:
        return 1.0

    @staticmethod
    def log_prob(cells: Any, y: Tensor) -> Tensor:
        return cells.log_prob(y.double())

    def log_rate(self, f: Tensor) -> Tensor:
        # Doubles, because the terms of a large count's log probability nearly cancel.
        return (self.centre + bent(f[..., 0], 20)).double()

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Poisson(self.log_rate(f).exp(), validate_args=False)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return torch.special.gammaincc(y.floor().clamp(min=0) + 1, cells.rate) * (y >= 0)

    def features(self, y: Tensor) -> Tensor:
        return y.log1p() - F.softplus(self.centre)


class NegativeBinomial(Poisson):
    """Counts with the Poisson's mean μ and variance μ + μ²/r, with r learned."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.log_shape = nn.Parameter(torch.ones(columns))

    def forward(self, f: Tensor) -> dist.Distribution:
        log_shape = self.log_shape.clamp(max=15).double()
        logits = self.log_rate(f) - log_shape
        return dist.NegativeBinomial(log_shape.exp(), logits=logits, validate_args=False)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        arguments = cells.total_count, y.floor().clamp(min=0) + 1, torch.sigmoid(-cells.logits)
        return by_scipy(special.betainc, *arguments) * (y >= 0)


class _Classes(Family):
    discrete = adjustable = True

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return y.new_full(cells.batch_shape, torch.nan)

    def baseline(self, y: Tensor) -> tuple[Tensor, Tensor]:
        codes = torch.arange(max(2, self.width), device=y.device)
        logits = torch.stack([(y == code).sum(0) + 1.0 for code in codes], 1).log()
        outputs = logits.diff(dim=1) if self.width == 1 else logits - logits.mean(1, keepdim=True)
        return outputs, torch.ones_like(outputs)


class Bernoulli(_Classes):
    """y ~ Bernoulli(sigmoid f). Recalibration divides f by `widen`."""

    expects = "values from 0 to 1"

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        return (y < 0) | (y > 1)

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Bernoulli(logits=f[..., 0] / self.widen, validate_args=False)

    def log_probs(self, f: Tensor) -> Tensor:
        return F.logsigmoid(torch.cat([-f, f], -1) / self.widen[..., None])


class Categorical(_Whole, _Classes):
    """y ~ Categorical(softmax f). Recalibration divides f by `widen`."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.width = classes

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Categorical(logits=f / self.widen[..., None], validate_args=False)

    def log_probs(self, f: Tensor) -> Tensor:
        return self(f).logits

    def features(self, y: Tensor) -> Tensor:
        return (y[..., None] == torch.arange(self.width, device=y.device)).to(y.dtype).flatten(-2)
