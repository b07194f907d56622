"""Families for counts with extra zeros, and for a row of counts that share one total."""

from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from zoo.likelihoods.families import NegativeBinomial, Noise, Poisson, by_scipy

_START_GATE = -1.5
"""The log odds of an extra zero at first. A higher one takes up zeros that the mean explains."""


class ZeroInflated(NegativeBinomial):
    """Zero with the chance sigmoid(g), and otherwise a negative binomial count (Lambert 1992).

    The model gives both that count's log mean and g. An exposure multiplies only the mean.
    """

    width = 2

    def exposed(self, f: Tensor, log_ratio: Tensor) -> Tensor:
        return f + F.pad(log_ratio, (0, 1))

    def forward(self, f: Tensor) -> dist.Distribution:
        gate = f[..., 1].double() + _START_GATE
        counts: Any = super().forward(f)
        return dist.ZeroInflatedDistribution(counts, gate_logits=gate, validate_args=False)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return cells.gate * (y >= 0) + (1 - cells.gate) * NegativeBinomial.cdf(cells.base_dist, y)


class Multinomial(Poisson):
    """y ~ Multinomial(N, softmax(c + f)) over all of its columns, with exp c their mean counts.

    The model gives only the shares. N is the total that most training rows have, if there is one,
    or else negative binomial. Either way the sum of any columns has a known distribution, so
    missing ones are integrated out exactly.
    """

    filler = -1.0
    log_survival: Any = None
    total: Tensor
    """Zero if it varies."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.register_buffer("total", torch.zeros(()))
        self.log_shape = nn.Parameter(torch.zeros(()))

    def start_from(self, y: Tensor) -> None:
        super().start_from(y)
        totals, whole = y.where(~y.isnan(), self.centre.exp()).sum(1), y.sum(1)
        usual = (whole == whole.nanmedian()).sum() > (~whole.isnan()).sum() / 2 >= 1
        self.total.fill_(whole.nanmedian() if usual else 0)
        excess = (totals.var() - totals.mean()).clamp(min=1e-4 * totals.mean() ** 2)
        self.log_shape.data.fill_((totals.mean() ** 2 / excess).log())

    def forward(self, f: Tensor) -> "_Shares":
        shape, mean = self.log_shape.clamp(max=15).double().exp(), self.centre.double().exp().sum()
        fixed = self.total > 0
        return _Shares(self.centre + f[..., 0], self.total.where(fixed, mean), shape, fixed)

    def given(self, f: Tensor, y: Tensor) -> "_Shares":
        cells, seen = self(f), ~y.isnan()
        count, share = y.nansum(-1, keepdim=True), (cells.shares * seen).sum(-1, keepdim=True)
        shape = cells.shape_of_total + count
        rest = shape * (1 - share) / (cells.shape_of_total / cells.total + share)
        rest = (cells.total - count).where(cells.fixed, rest).clamp(min=0)
        return _Shares(cells.logits - 1e4 * seen, rest, shape, cells.fixed)

    @staticmethod
    def log_prob(cells: Any, y: Tensor) -> Tensor:
        """The terms of the total are spread evenly over the cells that are seen."""
        seen, y = y >= 0, y.clamp(min=0)
        count = y.double().sum(-1, keepdim=True)
        share = (cells.shares * seen).sum(-1, keepdim=True).double().clamp(1e-30, 1)
        binomial, varying = cells.sums(share, count)
        # A fixed total is taken as given, so only a row with missing cells has a term for it.
        of_sum = (binomial.log_prob(count) * ~seen.all(-1, keepdim=True)).where(
            cells.fixed, varying.log_prob(count)
        )
        joint = of_sum + (count + 1).lgamma() - count * share.log()
        each = joint / seen.sum(-1, keepdim=True).clamp(min=1)
        return y * cells.logits - (y + 1).lgamma() + each.to(y)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        binomial, varying = cells.sums(cells.shares.double())
        if not cells.fixed:
            return NegativeBinomial.cdf(varying, y)
        count, total = y.floor().clamp(min=0).minimum(cells.total), cells.total.long()
        return by_scipy(special.bdtr, count, total, binomial.probs) * (y >= 0)

    def features(self, y: Tensor) -> Tensor:
        """At the usual total, so that an encoder sees the shares alone."""
        seen, y = y >= 0, y.clamp(min=0)
        usual = (self.centre.exp() * seen).sum(-1, keepdim=True)
        return super().features(y * usual / y.sum(-1, keepdim=True).clamp(min=1))


class _Shares(dist.TorchDistribution):
    """A total, dealt out among the last axis. Unless it is `fixed`, `total` is its mean."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, logits: Tensor, total: Tensor, shape: Tensor, fixed: Tensor) -> None:
        self.logits, self.total, self.shape_of_total = logits.log_softmax(-1), total.double(), shape
        self.shares, self.fixed = self.logits.exp(), fixed
        super().__init__(logits.shape, validate_args=False)

    def sums(self, share: Tensor, least: Tensor | None = None) -> tuple[Any, Any]:
        """The sum of columns with this share, if the total is fixed and if it is not."""
        most = self.total if least is None else self.total.maximum(least)
        odds = (self.total * share / self.shape_of_total).clamp(min=1e-300).log()
        varying = dist.NegativeBinomial(self.shape_of_total, logits=odds, validate_args=False)
        return torch.distributions.Binomial(most, share, validate_args=False), varying

    @property
    def mean(self) -> Tensor:
        return self.total * self.shares

    @property
    def variance(self) -> Tensor:
        binomial, varying = self.sums(self.shares.double())
        return binomial.variance.where(self.fixed, varying.variance)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        varying = self.sums(torch.ones_like(self.shares[..., :1]).double())[1].sample(sample_shape)
        totals = self.total.where(self.fixed, varying)[..., 0].long()
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        return by_scipy(rng.multinomial, totals, F.normalize(self.shares.double(), 1, -1)).float()
