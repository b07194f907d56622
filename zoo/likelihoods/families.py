"""The base of a likelihood family, and the classical ones for measurements, counts and classes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor, nn

from zoo.data.frames import at_most

Noise = str | Sequence[float]
"""How the noise is learned, or its fixed standard deviation in each column."""


class Family(nn.Module):
    """The likelihood of some columns: how a network's outputs become a distribution for each.

    A subclass writes `forward(f)`, which takes outputs (..., columns, width) and returns a
    distribution (..., columns) with a mean and a variance. Other methods call that distribution
    `cells`. Everything else has a default.
    """

    width = 1
    """The model's outputs for each column."""
    discrete = False
    adjustable = False
    """Whether it applies calibration's `widen` and `extra`."""
    filler = 0.0
    """A value in the support, which stands in for a missing one before it is masked."""
    expects = "numbers"
    """Its support, in words."""
    quantiles: Any = None
    """`(parts, levels)`: a quicker search for the quantiles of an equal mixture of `cells`."""
    log_survival: Any = None
    """`(cells, y)`: log P(Y > y) with a gradient, if the family can be censored."""
    widen: Tensor
    extra: Tensor
    exposure_slopes: Tensor | None
    """Of a rate whose noise can vary: how each output moves with the logarithm of the exposure."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__()
        self.register_parameter("exposure_slopes", None)
        self.register_buffer("widen", torch.ones(columns))
        self.register_buffer("extra", torch.zeros(columns))

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        """Which values lie outside the support. A missing one does not."""
        return y.isinf()

    @staticmethod
    def unit(values: np.ndarray) -> float | None:
        """What to divide a column by, with no shift, if standardising it would break the family."""
        return None

    @property
    def point_masses(self) -> Tensor:
        """Which columns score some values by a point mass and others by a density."""
        return torch.zeros_like(self.widen, dtype=torch.bool)

    @property
    def whole(self) -> Tensor | bool:
        """Which columns take only whole numbers."""
        return self.discrete

    def shifts(self) -> Tensor:
        """(directions, width): the changes of a column's outputs that move its location."""
        return torch.eye(1, self.width)

    def exposed(self, f: Tensor, log_ratio: Tensor) -> Tensor:
        """The outputs for rows whose exposure is exp(`log_ratio`) times the usual one."""
        return f if self.exposure_slopes is None else f + log_ratio * self.exposure_slopes

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        """The linear predictor (..., columns, terms) of an outcome shift + unit·y."""
        return f[..., :1]

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        """Its parameters that have a meaning, by name, with a value for each column."""
        return {}

    def start_from(self, y: Tensor) -> None:
        """Set the constants and starting values that come from the training outcomes."""

    def given(self, f: Tensor, y: Tensor) -> Any:
        """The `cells` once some are known, which matters only if they depend on each other."""
        return self(f)

    @staticmethod
    def log_prob(cells: Any, y: Tensor) -> Tensor:
        return cells.log_prob(y)

    def cdf(self, cells: Any, y: Tensor) -> Tensor:
        """P(Y ≤ y). NaN for classes."""
        y = y.floor() if self.discrete else y
        outside = self.rules_out(y) | y.isnan()
        return torch.where(outside, y > self.filler, cells.cdf(y.masked_fill(outside, self.filler)))

    def below(self, cells: Any, y: Tensor) -> Tensor | None:
        """P(Y < y), or None if that is always the CDF."""
        return self.cdf(cells, y - 1) if self.discrete else None

    def baseline(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs (columns, width) that suit all rows alike, and a unit for each."""
        return y.new_zeros(y.shape[1], self.width), y.new_ones(y.shape[1], self.width)

    def with_beta_nll(self, f: Tensor, beta: Tensor) -> Tensor:
        """The outputs of a training batch, with the same values but the gradient of the β-NLL."""
        return f

    def features(self, y: Tensor) -> Tensor:
        """The values as an encoder should see them: (..., features)."""
        return y


def by_scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    result = function(*(argument.detach().cpu().numpy() for argument in arguments))
    return torch.as_tensor(result, device=arguments[0].device)


def bent(values: Tensor, limit: float) -> Tensor:
    """Logarithmic beyond ±limit: an exponential stays finite, and draws still differ."""
    inner = values.clamp(-limit, limit)
    return inner + (values - inner).asinh()


def _spread(y: Tensor) -> Tensor:
    spread = (y - y.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(1.0)
    return torch.where(spread > 0, spread, 1.0)


def _rounding(y: Tensor) -> Tensor:
    """The error h/√12 of rounding to steps of h, in columns of a few repeated levels."""
    steps = at_most(2000, y).sort(0).values.diff(dim=0)
    tied = (steps > 0).sum(0) < (steps == 0).sum(0).clamp(max=20)
    least = torch.where(steps > 0, steps, math.inf).amin(0) if len(steps) else y.new_zeros(())
    return torch.where(tied & least.isfinite(), least / math.sqrt(12), 0.0)


class Normal(Family):
    """y ~ N(f, σ²). Input-dependent noise multiplies σ by a second output's bounded exponential.

    Recalibration turns a learned σ into `widen`·σ + `extra`.
    """

    floor: Tensor

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.learned = self.adjustable = isinstance(noise, str)
        self.width = 2 if noise == "input-dependent" else 1
        # Without a floor, a spike on a rounded or noiseless outcome has unbounded likelihood.
        self.register_buffer("floor", torch.zeros(1 if noise == "shared" else columns))
        if self.learned:
            self.log_noise = nn.Parameter(torch.zeros_like(self.floor))
        else:
            self.register_buffer("log_noise", torch.tensor(noise).log())

    def start_from(self, y: Tensor) -> None:
        if self.learned:
            spread = _spread(y) if len(self.floor) > 1 else _spread(y).mean()
            self.log_noise.data[:] = (0.5 * spread).log()
            rounding = _rounding(y) if len(self.floor) > 1 else _rounding(y).min()
            self.floor[:] = rounding.clamp(min=1e-3 * spread)

    def baseline(self, y: Tensor) -> tuple[Tensor, Tensor]:
        (outputs, units), values = super().baseline(y), self.features(y)
        outputs[:, 0], units[:, 0] = values.nanmean(0), _spread(values)
        outputs[:, 1:] = math.log(2)  # the noise starts at half the spread
        return outputs, units

    def scale(self, f: Tensor) -> Tensor:
        log_noise: Tensor = self.log_noise
        if self.width == 2:
            log_noise = log_noise + 4 * torch.tanh(f[..., 1] / 4)
        return ((log_noise.exp() * self.widen + self.extra).square() + self.floor.square()).sqrt()

    def exposed(self, f: Tensor, log_ratio: Tensor) -> Tensor:
        """σ goes as a learned power of the exposure, −½ for a sum of independent parts.

        The mean stays, so that the expected total is in proportion to the exposure.
        """
        return torch.cat([f[..., :1], super().exposed(f, log_ratio)[..., 1:]], -1)

    def with_beta_nll(self, f: Tensor, beta: Tensor) -> Tensor:
        """Multiply the mean's gradient by (σ/σ̄)^(2β) on rows noisier than is typical.

        Otherwise a hard row is explained away as noise, and its mean is never learned. This is
        the β-NLL of Seitzer et al. (2022), one-sided so that precise rows keep their weight.
        """
        if self.width == 1:
            return f
        log_scale = self.scale(f).detach().log()
        weight = (2 * beta * (log_scale - log_scale.mean(0)).clamp(min=0)).exp()
        mean, fixed = f[..., 0], f[..., 0].detach()
        return torch.stack([fixed + (mean - fixed) * weight, f[..., 1]], -1)

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Normal(f[..., 0], self.scale(f), validate_args=False)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return (cells.loc - y).div_(cells.scale).mul_(0.5**0.5).erfc_().mul_(0.5)

    @staticmethod
    def log_survival(cells: Any, y: Tensor) -> Tensor:
        # `log_ndtr`, in operations that vmap can batch.
        z = (y - cells.loc) / cells.scale * 0.5**0.5
        above = z.clamp(min=0)
        tail = (torch.special.erfcx(above) / 2).log() - above.square()
        return tail.where(z > 0, (-(-z).clamp(min=0).erfc() / 2).log1p())

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        return (shift + unit * f[..., 0])[..., None]

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        return {"noise": unit * self.scale(unit)} if self.width == 1 else {}


class StudentT(Normal):
    """A Student-t with standard deviation σ and learned degrees of freedom above two."""

    log_survival: Any = None

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.log_excess = nn.Parameter(torch.full((columns,), math.log(2.0)))

    def forward(self, f: Tensor) -> dist.Distribution:
        excess = 0.1 + self.log_excess.clamp(max=5).exp()
        scale = self.scale(f) * (excess / (2 + excess)).sqrt()
        return dist.StudentT(2 + excess, f[..., 0], scale, validate_args=False)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return by_scipy(special.stdtr, cells.df, (y - cells.loc) / cells.scale)

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        degrees = self(self.widen.new_zeros(len(unit), self.width)).df
        return super().described(unit) | {"degrees of freedom": degrees}


class LogNormal(Normal):
    """log y ~ N(c + s·f, (s·σ)²), where c and s standardise log y.

    Fixed noise is the deviation of y near its geometric mean, exp c.
    """

    filler = 1.0
    centre: Tensor
    spread: Tensor
    expects = "positive numbers"

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        return y <= 0

    @staticmethod
    def unit(values: np.ndarray) -> float:
        return float(np.exp(np.nanmean(np.log(values))))

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.register_buffer("centre", torch.zeros(columns))
        self.register_buffer("spread", torch.ones(columns))

    def start_from(self, y: Tensor) -> None:
        self.centre[:], self.spread[:] = y.log().nanmean(0), _spread(y.log())
        super().start_from(self.features(y))

    def of_logarithm(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of log y."""
        scale = self.scale(f) * (self.spread if self.learned else (-self.centre).exp())
        return self.centre + bent(self.spread * f[..., 0], 15), scale

    def forward(self, f: Tensor) -> dist.Distribution:
        loc, scale = self.of_logarithm(f)
        # Pyro's own class validates its Normal whatever it is told, so one NaN would raise.
        return torch.distributions.LogNormal(loc, scale.clamp(max=4), validate_args=False)

    def exposed(self, f: Tensor, log_ratio: Tensor) -> Tensor:
        """The mean is exp(μ + σ²/2), so μ makes up for the change in σ."""
        moved = super().exposed(f, log_ratio)
        change = (self(f).scale.square() - self(moved).scale.square()) / (2 * self.spread)
        return moved + F.pad(change[..., None], (0, self.width - 1))

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return Normal.cdf(cells, y.clamp(min=0).log())

    @staticmethod
    def log_survival(cells: Any, y: Tensor) -> Tensor:
        return Normal.log_survival(cells, y.log())

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        return (unit.log() + self.centre + self.spread * f[..., 0])[..., None]

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        return {"noise": self(self.centre[:, None]).scale} if self.width == 1 else {}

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

    @staticmethod
    def unit(values: Any) -> float:
        return 1.0

    @staticmethod
    def log_prob(cells: Any, y: Tensor) -> Tensor:
        return cells.log_prob(y.double())

    def exposed(self, f: Tensor, log_ratio: Tensor) -> Tensor:
        return f + log_ratio

    def log_rate(self, f: Tensor) -> Tensor:
        # Doubles, because the terms of a large count's log probability nearly cancel.
        return (self.centre + bent(f[..., 0], 20)).double()

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Poisson(self.log_rate(f).exp(), validate_args=False)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return torch.special.gammaincc(y.floor().clamp(min=0) + 1, cells.rate) * (y >= 0)

    @staticmethod
    def log_survival(cells: Any, y: Tensor) -> Tensor:
        # Where the tail underflows, its first term is nearly all of it.
        tail = torch.special.gammainc(y.double() + 1, cells.rate)
        return tail.clamp(min=1e-200).log().where(tail > 1e-200, cells.log_prob(y.double() + 1))

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        return (self.centre + f[..., 0])[..., None]

    def features(self, y: Tensor) -> Tensor:
        return y.log1p() - F.softplus(self.centre)


class NegativeBinomial(Poisson):
    """Counts with the Poisson's mean μ and variance μ + μ²/r, with r learned."""

    log_survival: Any = None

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

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        return {"shape": self.log_shape.clamp(max=15).exp()}


class _Classes(Family):
    discrete = adjustable = True

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return y.new_full(cells.batch_shape, torch.nan)

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        """Log odds against the first class."""
        return (f if self.width == 1 else f[..., 1:] - f[..., :1]) / self.widen[..., None]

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
        self.width = self.classes = classes

    def shifts(self) -> Tensor:
        return torch.eye(self.width)[int(self.width == 2) :]

    def forward(self, f: Tensor) -> dist.Distribution:
        return dist.Categorical(logits=f / self.widen[..., None], validate_args=False)

    def log_probs(self, f: Tensor) -> Tensor:
        return self(f).logits

    def features(self, y: Tensor) -> Tensor:
        codes = torch.arange(self.classes, device=y.device)
        return (y[..., None] == codes).to(y.dtype).flatten(-2)


class Ordinal(Categorical):
    """P(y ≤ k) = sigmoid(cₖ − f), for rising cutpoints c (McCullagh 1980).

    The steps between them are learned. Their mean stays where it starts, since f can move them all.
    """

    centre: Tensor

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        self.width = 1
        self.register_buffer("centre", torch.zeros(columns, 1))
        self.log_gaps = nn.Parameter(torch.zeros(columns, classes - 2))

    def start_from(self, y: Tensor) -> None:
        counts = torch.stack([(y == code).sum(0) + 0.5 for code in range(self.classes)], 1)
        cutpoints = (counts.cumsum(1) / counts.sum(1, keepdim=True))[:, :-1].logit()
        self.centre[:], self.log_gaps.data[:] = cutpoints.mean(1, True), cutpoints.diff().log()

    def baseline(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return Family.baseline(self, y)

    def cutpoints(self) -> Tensor:
        rising = F.pad(self.log_gaps.exp(), (1, 0)).cumsum(1)
        return self.centre + rising - rising.mean(1, keepdim=True)

    def forward(self, f: Tensor) -> dist.Distribution:
        temperature = self.widen[..., None]
        below, steps = (self.cutpoints() - f) / temperature, self.log_gaps.exp() / temperature
        # σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)), in which nothing cancels.
        ends = F.pad(F.logsigmoid(below), (0, 1)) + F.pad(F.logsigmoid(-below), (1, 0))
        logits = ends + F.pad((-torch.expm1(-steps)).log(), (1, 1))
        return dist.Categorical(logits=logits, validate_args=False)

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        return {f"cutpoint {k}": c / self.widen for k, c in enumerate(self.cutpoints().T, 1)}
