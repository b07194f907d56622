"""Likelihood families. Each turns a network's outputs into a distribution for some columns."""

import math
from collections.abc import Sequence

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Noise = str | Sequence[float]
"""How the noise is learned, or its fixed standard deviation in each column."""


class Family(nn.Module):
    """Maps outputs (..., columns, width) to a distribution with batch shape (..., columns)."""

    width = 1
    discrete = False
    filler = 0.0
    """A value in the support, which stands in for a gap before it is masked."""
    expects = "numbers"
    adjustable = False
    """Whether recalibration may set `widen` and `extra`, which otherwise change nothing."""
    widen: Tensor
    extra: Tensor

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        """Which values lie outside the support. A gap does not."""
        return y.isinf()

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__()
        self.register_buffer("widen", torch.ones(columns))
        self.register_buffer("extra", torch.zeros(columns))

    def start_from(self, y: Tensor) -> None:
        """Set constants and starting values from the outcomes, which may hold NaN."""

    def cdf(self, f: Tensor, y: Tensor) -> Tensor:
        return self(f).cdf(y)

    def features(self, y: Tensor) -> Tensor:
        """The values as an encoder should see them: (..., features)."""
        return y


def _spread(y: Tensor) -> Tensor:
    spread = (y - y.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(1.0)
    return torch.where(spread > 0, spread, 1.0)


class Normal(Family):
    """y ~ N(f, σ²). Input-dependent noise multiplies σ by a second output's bounded exponential.

    Recalibration turns a learned σ into `widen`·σ + `extra`.
    """

    floor: Tensor

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.learned = self.adjustable = isinstance(noise, str)
        self.width = 2 if noise == "input-dependent" else 1
        # Without a floor, an outcome that can be fitted exactly has an unbounded likelihood.
        self.register_buffer("floor", torch.zeros(1 if noise == "shared" else columns))
        if self.learned:
            self.log_noise = nn.Parameter(torch.zeros_like(self.floor))
        else:
            self.register_buffer("log_noise", torch.tensor(noise).log())

    def start_from(self, y: Tensor) -> None:
        if self.learned:
            spread = _spread(y) if len(self.floor) > 1 else _spread(y).mean()
            self.log_noise.data[:] = (0.5 * spread).log()
            self.floor[:] = 1e-3 * spread

    def scale(self, f: Tensor) -> Tensor:
        log_noise: Tensor = self.log_noise
        if self.width == 2:
            log_noise = log_noise + 4 * torch.tanh(f[..., 1] / 4)
        return (log_noise.exp() + self.floor) * self.widen + self.extra

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Normal(f[..., 0], self.scale(f), validate_args=False)


class StudentT(Normal):
    """A Student-t with standard deviation σ and learned degrees of freedom above two."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.log_excess = nn.Parameter(torch.full((columns,), math.log(2.0)))

    def forward(self, f: Tensor) -> dist.Distribution:
        excess = 0.1 + self.log_excess.clamp(max=5).exp()
        scale = self.scale(f) * (excess / (2 + excess)).sqrt()
        return dist.StudentT(2 + excess, f[..., 0], scale, validate_args=False)

    def cdf(self, f: Tensor, y: Tensor) -> Tensor:
        from scipy.special import stdtr

        t = self(f)
        return torch.as_tensor(stdtr(t.df.numpy(), ((y - t.loc) / t.scale).numpy()))


class LogNormal(Normal):
    """log y ~ N(c + s·f, (s·σ)²), where c and s standardise log y. Fixed noise is that of log y."""

    filler = 1.0
    centre: Tensor
    spread: Tensor
    expects = "positive numbers"

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        return y <= 0

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.register_buffer("centre", torch.zeros(columns))
        self.register_buffer("spread", torch.ones(columns))

    def start_from(self, y: Tensor) -> None:
        self.centre[:], self.spread[:] = y.log().nanmean(0), _spread(y.log())
        super().start_from(self.features(y))

    def forward(self, f: Tensor) -> dist.Distribution:
        scale = self.scale(f) * self.spread if self.learned else self.scale(f)
        return dist.LogNormal(self.centre + self.spread * f[..., 0], scale, validate_args=False)

    def cdf(self, f: Tensor, y: Tensor) -> Tensor:
        return super().cdf(f, y.clamp(min=0))

    def features(self, y: Tensor) -> Tensor:
        return (y.log() - self.centre) / self.spread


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

    def log_rate(self, f: Tensor) -> Tensor:
        # Doubles, because the terms of a large count's log probability nearly cancel.
        return (self.centre + f[..., 0].clamp(-20, 20)).double()

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Poisson(self.log_rate(f).exp(), validate_args=False)

    def cdf(self, f: Tensor, y: Tensor) -> Tensor:
        return torch.special.gammaincc(y.floor().clamp(min=0) + 1, self(f).rate) * (y >= 0)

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

    def cdf(self, f: Tensor, y: Tensor) -> Tensor:
        from scipy.special import betainc

        counts = self(f)
        below = betainc(
            counts.total_count.numpy(),
            np.maximum(y.floor().numpy(), 0) + 1,
            torch.sigmoid(-counts.logits).numpy(),
        )
        return torch.as_tensor(below) * (y >= 0)


class Bernoulli(Family):
    """y ~ Bernoulli(sigmoid f). Recalibration divides f by `widen`."""

    adjustable = True
    discrete = True
    expects = "values from 0 to 1"

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        return (y < 0) | (y > 1)

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Bernoulli(logits=f[..., 0] / self.widen, validate_args=False)

    def log_probs(self, f: Tensor) -> Tensor:
        return F.logsigmoid(torch.cat([-f, f], -1) / self.widen[:, None])


class Categorical(_Whole):
    """y ~ Categorical(softmax f). Recalibration divides f by `widen`."""

    adjustable = True

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.width = classes

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Categorical(logits=f / self.widen[:, None], validate_args=False)

    def log_probs(self, f: Tensor) -> Tensor:
        return self(f).logits

    def features(self, y: Tensor) -> Tensor:
        return (y[..., None] == torch.arange(self.width, device=y.device)).to(y.dtype).flatten(-2)


FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "student-t": StudentT,
    "log-normal": LogNormal,
    "poisson": Poisson,
    "negative-binomial": NegativeBinomial,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
}
CLASSES = ("bernoulli", "categorical")
COUNTS = ("poisson", "negative-binomial")
