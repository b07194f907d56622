"""The networks for tables, which read each number as ramps between its quantiles too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from guides.effects import gated_linear
from zoo.core.networks import Dense
from zoo.core.priors import Weight
from zoo.data.batch import Weights
from zoo.data.frames import at_most

_GATE_COST = 5e-5
"""The nats a row that an open gate must earn. More shuts useless inputs, and weak ones too."""
_GATE_RATE = 2.0
"""Of the gates' exponential prior. At this rate, prior functions span about the outcome's range."""
_MOST_REACH = 3.0
"""The steepest a trend may go on beyond the data, over its slope within. More widens intervals."""
_MOST_WHITENED = 512
"""With more numbers than this, whitening would cost more time and space than the network."""
_SCORE_SPREAD = 2.0
"""The scores' standard deviation. More favours smooth trends, and less the ramps' thresholds."""


def _whitening(scores: Tensor) -> Tensor:
    """Correlations shrink by the share of them that is chance (Schäfer and Strimmer 2005)."""
    rows, columns = scores.shape
    r = scores.T.corrcoef().view(columns, columns).nan_to_num().fill_diagonal_(1)
    eye = torch.eye(columns).to(r)
    chance = (1 - r.square()).square().sum() / rows / (r - eye).square().sum().clamp(min=1e-12)
    sizes, axes = torch.linalg.eigh(torch.lerp(r, eye, chance.clamp(max=1)))
    return axes * (sizes.clamp(min=0) + 0.01).rsqrt() @ axes.T


class Features(nn.Module):
    """Each number as a softly clipped, whitened score and as ramps between its quantiles.

    Ramps make thresholds and skewed inputs as easy as lines (Gorishniy et al. 2022). Beyond its
    training range, a column's features go on along their chord, times that column's `reach`. They
    level off some ranges out, or a trend towards a bound would end in certainty.
    """

    bounds: Tensor
    robust: Tensor
    whiten: Tensor
    start: Tensor
    slope: Tensor
    centre: Tensor
    span: Tensor

    def __init__(self, inputs: int, continuous: Sequence[int], bins: int) -> None:
        super().__init__()
        numbers, is_number = len(continuous), np.isin(np.arange(inputs), continuous)
        self.size, self._numbers = inputs + bins * numbers, numbers
        self._cuts = np.flatnonzero(np.diff(is_number, prepend=True)).tolist()
        self.register_buffer("bounds", torch.tensor([[-1.0], [1.0]]).repeat(1, numbers))
        self.register_buffer("robust", torch.ones(3, numbers))
        self.register_buffer("whiten", torch.eye(numbers * (numbers <= _MOST_WHITENED)))
        self.register_buffer("start", torch.zeros(bins, numbers))
        self.register_buffer("slope", torch.zeros(bins, numbers))
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("span", torch.ones(self.size))

    def _split(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The numbers, and the runs of other columns between them."""
        runs = x.tensor_split(self._cuts, 1)
        return torch.cat(runs[::2], 1), runs[1::2]

    def _scores(self, values: Tensor) -> Tensor:
        return (3 * ((values - self.robust[0]) / self.robust[1]).asinh()).clamp(-6, 6)

    def start_from(self, x: Tensor) -> None:
        """Fix every constant from the training inputs. `robust` holds each number's median, its
        scale and the range of its scores."""
        whole, others = self._split(x)
        span = torch.cat([x.new_zeros(0), *(run.amax(0) - run.amin(0) for run in others)])
        self.span[self._numbers : x.shape[1]] = span.where(span > 0, 1.0)
        x = at_most(20_000, x)
        if self._numbers:
            self.bounds[:] = torch.stack(whole.aminmax(dim=0))
            rows = self._split(x)[0]
            values = torch.cat([rows, self.bounds]).sort(0).values
            low, middle, high = values[[round(q * (len(values) - 1)) for q in (0.05, 0.5, 0.95)]]
            usual = (values - middle).abs().where(values != middle, torch.nan).nanmedian(0).values
            # A Normal has 3.3 standard deviations between these quantiles.
            spread = ((high - low) / 3.3).where(high > low, usual)
            self.robust[0], self.robust[1] = middle, 3 * spread
            self.robust[2] = self._scores(self.bounds).diff(dim=0)[0]
            self._start_ramps(values)
        if len(self.whiten):
            # `values` has the bounds too, so no column of it is constant.
            spread = self._scores(values).std(0)[:, None] / _SCORE_SPREAD
            self.whiten[:] = _whitening(self._scores(rows).double()) / spread
        self.centre += self(x, None).mean(0)

    def extend_to(self, x: Tensor) -> None:
        if self._numbers:
            self.bounds[:] = torch.stack(self._split(x)[0].aminmax(dim=0))
            self.robust[2] = self._scores(self.bounds).diff(dim=0)[0]

    def _start_ramps(self, values: Tensor) -> None:
        """No value counts for more than one bin, or a point mass would use the ramps up."""
        bins = len(self.start)
        for at, column in enumerate(values.T if bins else ()):
            distinct, counts = column.unique_consecutive(return_counts=True)
            total = counts.clamp(max=max(1, len(column) // bins)).cumsum(0)
            knots = distinct[torch.searchsorted(total, torch.arange(bins + 1) * total[-1] // bins)]
            widths = knots.diff()
            self.start[:, at], self.slope[:, at] = knots[:-1], (2 / widths).where(widths > 0, 0.0)

    def forward(self, x: Tensor, reach: Tensor | None) -> Tensor:
        """Each feature times its `span`. Without `reach`, they are level beyond the bounds."""
        (given, others), (low, high), bins = self._split(x), self.bounds, len(self.start)
        values = given.clamp(low, high)
        ramps = (values.tile(bins) - self.start.flatten()) * self.slope.flatten()
        scores, ramps = self._scores(values), ramps.clamp(0, 2)
        if reach is not None:
            beyond = reach * (4 * ((given - values) / (4 * (high - low))).tanh())
            scores = scores + beyond * self.robust[2]
            ramps = ramps + beyond.tile(bins) * (2 * self.slope.sign().flatten())
            others = [run.expand(*scores.shape[:-1], -1) for run in others]
        scores = scores @ self.whiten if len(self.whiten) else scores
        return torch.cat([scores, *others, ramps], -1) - self.centre


class Gated(Dense):
    """h = gates ∘ features(x);  f = b + u ∘ (perceptron(h) + W h), with no ramps in the line W h.

    In `zoo.fit` an open gate costs a little for each row, which shuts those of useless inputs. b
    and u are the likelihood's baseline. Beyond the data the network is level, and a `Process`
    carries the trend on. Without one, each column's `reach` does, with its prior's spread.
    """

    learning_rate, takes_samples = 0.005, False
    baseline: Tensor

    def __init__(
        self, features: Features, inputs: int, sizes: Sequence[int], activation: str, reach: bool
    ) -> None:
        super().__init__([features.size, *sizes], activation)
        self.features, self._inputs, numbers = features, inputs, features.start.shape[1]
        self.register_buffer("baseline", torch.tensor([[0.0], [1.0]]).repeat(1, sizes[-1]))
        first, *rest = self.sites
        line, gates, trends = (sizes[-1], inputs), (features.size,), (max(1, numbers),)
        self.sites = [
            replace(first, init=lambda: 0.3 * first.init()),
            *(replace(site, stratified=True) for site in rest),
            Weight("linear.weight", line, partial(torch.zeros, line), inputs, 1, True),
            Weight("gates", gates, partial(torch.ones, gates), prior=self._gate_prior),
        ]
        if reach:
            start = partial(_some_reach, trends)
            self.sites.append(Weight("reach", trends, start, prior=self._reach_prior))

    def _gate_prior(self) -> dist.Distribution:
        return dist.Exponential(self.baseline.new_full((), _GATE_RATE))

    def _reach_prior(self) -> dist.Distribution:
        return dist.Uniform(self.baseline.new_zeros(()), _MOST_REACH)

    def start_from(self, x: Tensor) -> None:
        self.features.start_from(x)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        # `zoo.fit` trains on the rows that set the bounds, where `reach` changes nothing.
        fitting = self.training and self.stateless
        h = self.features(x, None if fitting else weights.get("reach"))
        if fitting:
            pyro.factor("gate cost", -_GATE_COST * weights["gates"].sum(-1))
        gates, inputs = weights["gates"] / self.features.span, self._inputs
        f = gated_linear(h, gates, weights["layer0.weight"], weights["layer0.bias"])
        for i in range(1, self.depth):
            f = self.layer(weights, i, self.activation(f))
        f = f + gated_linear(h[..., :inputs], gates[..., :inputs], weights["linear.weight"])
        return self.baseline[0] + self.baseline[1] * f


def _some_reach(shape: tuple[int, ...]) -> Tensor:
    return _MOST_REACH * torch.rand(shape).clamp(0.01, 0.99)


class Binned(Dense):
    """A perceptron that also sees each continuous input as ramps between its quantiles.

    Thresholds and skewed inputs, which are common in tables, are then as easy to learn as
    straight lines. This is the piecewise-linear encoding of Gorishniy et al. (2022). The outer
    ramps go on beyond the data, so that a trend does too, and draws differ more with distance.
    """

    start: Tensor
    slope: Tensor
    least: Tensor
    most: Tensor
    centre: Tensor

    def __init__(
        self, sizes: Sequence[int], activation: str, continuous: Sequence[int], bins: int
    ) -> None:
        super().__init__([sizes[0] + bins * len(continuous), *sizes[1:]], activation)
        self._continuous = list(continuous)
        for name in ("start", "slope", "least", "most", "centre"):
            self.register_buffer(name, torch.zeros(bins, len(continuous)))

    def start_from(self, x: Tensor) -> None:
        x = at_most(100_000, x)
        levels = torch.linspace(0, 1, len(self.start) + 1).to(x)
        knots = x[:, self._continuous].quantile(levels, dim=0, interpolation="nearest")
        widths = knots.diff(dim=0)
        self.start[:], self.slope[:] = knots[:-1], torch.where(widths > 0, 1 / widths, 0.0)
        # A ramp between near ties is too steep to extend.
        wide = widths > 0.01 * (knots[-1] - knots[0])
        self.least[:] = torch.where(wide & (knots[:-1] == knots[0]), -torch.inf, 0.0)
        self.most[:] = torch.where(wide & (knots[1:] == knots[-1]), torch.inf, 1.0)
        self.centre[:] = self._ramps(x).mean(0)

    def _ramps(self, x: Tensor) -> Tensor:
        values = x[:, None, self._continuous]
        return 2 * ((values - self.start) * self.slope).clamp(self.least, self.most)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        ramps = (self._ramps(x) - self.centre).flatten(1)
        return super().forward(weights, torch.cat([x, ramps], 1))
