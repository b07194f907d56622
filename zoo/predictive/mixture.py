"""A predictive distribution for some rows: an equal mixture over weight draws and latents."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo.likelihoods import Family
from zoo.likelihoods.flexible import repeated
from zoo.likelihoods.likelihood import Likelihood
from zoo.runtime.isolation import cached_property

_START_KNOTS, _SPLITS = (-9, -6, -4, -2.5, -1.5, -0.7, 0, 0.7, 1.5, 2.5, 4, 6, 9), 80
"""Where the integral of the CRPS starts, and how often it is refined. Each costs one CDF."""
_EXACT_ENOUGH = 1e-5
"""The relative error at which it stops sooner, as it does once small counts are all knots."""
_MOST_WHOLE = 2.0**61
"""A quantile of whole numbers goes no further, so that their differences fit in 64 bits."""


@dataclass(frozen=True)
class Mixture:
    """Each part is a likelihood and its outputs (draws, rows, latent samples, width).

    Each part's `log_ratio`, (draws, rows, samples) or zero, reweights latents from an encoder.
    Results are in the model's units.
    """

    parts: Sequence[tuple[Likelihood, Tensor]]
    log_ratio: Sequence[Tensor]
    event: Tensor | None = field(default=None, kw_only=True)
    """For each row, false if an outcome that is scored is only a lower bound."""

    def _cell_scores(self, likelihood: Likelihood, f: Tensor, y: Tensor) -> Tensor:
        event = None if self.event is None else self.event[:, None]
        return likelihood.cell_log_prob(f, y[..., None, :], event)

    def _each(self, compute: Callable[[Likelihood, Tensor], Tensor]) -> Tensor:
        return torch.cat([compute(likelihood, f) for likelihood, f in self.parts])

    def _gathered(self, moment: str) -> Tensor:
        """(draws, rows, samples, columns)."""
        each = ([getattr(cells, moment).float() for *_, cells in blocks] for blocks in self._cells)
        return torch.cat([self.parts[0][0].in_order(by_family) for by_family in each])

    def as_functions(self) -> "Mixture":
        """The mixture whose parts are whole functions."""
        return self

    def functions(self) -> Tensor:
        """Each draw's expected outcome: (draws, rows, columns)."""
        return self._gathered("mean").mean(2)

    def moments(self) -> Tensor:
        """The mean, the epistemic variance and the aleatoric variance: (3, rows, columns)."""
        means, noise = self._gathered("mean"), self._gathered("variance").mean((0, 2))
        functions = means.mean(2, keepdim=True)
        # Measured from the first draw, so that equal draws have a variance of exactly zero.
        offsets = (functions - functions[:1]).squeeze(2)
        centre = offsets.mean(0)
        epistemic = (offsets - centre).square().mean(0)
        latent = (means - functions).square().mean((0, 2))
        return torch.stack([functions[0, :, 0] + centre, epistemic, noise + latent])

    def log_likelihood(self, y: Tensor) -> Tensor:
        """log p(y | w) for each draw, joint over the columns: (draws, rows)."""
        return self._components(y)

    def _components(self, y: Tensor) -> Tensor:
        impossible = self.parts[0][0].rules_out(y)
        y = y.masked_fill(impossible[..., None], math.nan)
        scores = (
            self._cell_scores(likelihood, f, y).sum(-1) + log_ratio
            for (likelihood, f), log_ratio in zip(self.parts, self.log_ratio, strict=True)
        )
        joint = _log_mean_exp(torch.cat(list(scores), -3), -1)
        return joint.masked_fill(impossible, -math.inf)

    def log_prob(self, y: Tensor) -> Tensor:
        """For y of shape (rows, columns), or several such as (n, 1, rows, columns)."""
        return _log_mean_exp(self._components(y), -2)

    def cell_log_prob(self, y: Tensor) -> Tensor:
        """Each cell's own log density under prior latents, and zero for a missing one."""
        cells = self._each(lambda likelihood, f: self._cell_scores(likelihood, f, y))
        return _log_mean_exp(_log_mean_exp(cells, 2), 0)

    @cached_property
    def _cells(self) -> list[list[tuple[Family, list[int], Any]]]:
        """Each part's distributions, which a search along the CDF uses many times over."""
        return [
            [(family, group, family(part)) for family, group, part in likelihood.parts(f)]
            for likelihood, f in self.parts
        ]

    def step(self, y: Tensor, sides: bool = True) -> tuple[Tensor, Tensor]:
        """P(Y < y) and P(Y ≤ y), for y of shape (rows, columns). NaN for classes."""
        sums = []
        for blocks in self._cells:
            by_family = []
            for family, group, cells in blocks:
                at = y[:, None, group]
                upper, lower = family.cdf(cells, at), family.below(cells, at) if sides else None
                upper = upper.sum(0).mean(1)
                lower = upper if lower is None else lower.sum(0).mean(1)
                by_family.append(torch.stack([lower, upper]).to(y))
            sums.append(self.parts[0][0].in_order(by_family))
        lower, upper = sum(sums[1:], sums[0]) / sum(len(f) for _, f in self.parts)
        return lower, upper

    def cdf(self, y: Tensor) -> Tensor:
        return self.step(y, sides=False)[1]

    @cached_property
    def whole(self) -> Tensor:
        """(rows, columns): where the CDF steps at whole numbers, and is flat between them."""
        likelihood, f = self.parts[0]
        flags = likelihood.by_column(
            f[0, :, 0], lambda family, _, part: torch.zeros_like(part[..., 0]) + family.whole
        )
        return flags.bool()

    def pit_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Where the CDF of the true outcome may lie: within y's step, or above a lower bound."""
        lower, upper = self.step(y)
        if self.event is None:
            return lower, upper
        return lower.where(self.event[:, None], upper), upper.where(self.event[:, None], 1.0)

    def pit(self, y: Tensor) -> Tensor:
        """The CDF at y, randomised within `pit_range` so that a right model gives uniforms."""
        lower, upper = self.pit_range(y)
        return torch.where(y.isnan(), y, lower + torch.rand_like(upper) * (upper - lower))

    def covers(self, y: Tensor, level: float) -> Tensor:
        """Whether each y lies within the equal-tailed interval, ends included.

        Of a lower bound, it is the chance that the outcome does.
        """
        (lower, upper), least, most = self.pit_range(y), (1 - level) / 2, (1 + level) / 2
        inside = (upper >= least) & (lower < most)
        if self.event is None:
            return inside
        chance = (most - lower.clamp(least, most)) / (1 - lower).clamp(min=1e-6)
        return inside.to(chance).where(self.event[:, None], chance)

    @cached_property
    def _axis(self) -> tuple[Tensor, Tensor]:
        means = self._gathered("mean").movedim(2, 0).flatten(0, 1)
        spread = self._gathered("variance").amin((0, 2)).sqrt()
        return means.median(0).values, spread.clamp(1e-30, 1e30)

    def _along(self, u: Tensor | float) -> Tensor:
        """Points on an axis that is linear in the bulk and logarithmic in the tails."""
        centre, spread = self._axis
        return centre + spread * torch.as_tensor(u).sinh()

    def quantiles(self, levels: Sequence[float] | Tensor) -> Tensor:
        """(levels, rows, columns), by a family's own search where it has one.

        A tensor of levels may differ by row and column too.
        """
        (likelihood, f), blocks, found = self.parts[0], self._cells[0], []
        levels = levels if isinstance(levels, Tensor) else f.new_tensor(levels)[:, None, None]
        levels = levels.expand(-1, f.shape[1], likelihood.columns)
        if not all(family.quantiles for family, _, _ in blocks):
            bisected = torch.stack([self.quantile(level) for level in levels])
        for at, (family, group, _) in enumerate(blocks):
            parts, own = [member[at][2] for member in self._cells], family.quantiles
            found.append(own(parts, levels[..., group]) if own else bisected[..., group])
        return likelihood.in_order(found)

    def quantile(self, level: Tensor | float) -> Tensor:
        """The least y with P(Y ≤ y) ≥ level, by bisection over every float32 or whole number.

        Far from the data, draws differ by many orders of magnitude, so only Cantelli's inequality
        is trusted for a bracket. It leaves few whole numbers to try.
        """
        whole, (mean, *variances) = self.whole, self._bounding_moments
        reach, odds = (variances[0] + variances[1]).sqrt(), (level / (1 - level)) ** 0.5
        low = (mean - reach / odds - 2).nan_to_num(0.0).clamp(-_MOST_WHOLE, _MOST_WHOLE).long()
        high = (mean + reach * odds + 2).nan_to_num(0.0).clamp(-_MOST_WHOLE, _MOST_WHOLE).long()

        def value(rank: Tensor) -> Tensor:
            return rank.to(mean).where(whole, _float_at(rank).to(mean))

        def halved(low: Tensor, high: Tensor) -> Sequence[Tensor]:
            middle = high - (high - low) // 2
            below = self.cdf(value(middle)) < level
            low, high = middle.where(below, low), high.where(below, middle)
            return (high - low <= 1).all(), low, high

        return value(repeated(halved, low.where(whole, -(1 << 31)), high.where(whole, 1 << 31))[1])

    @cached_property
    def _bounding_moments(self) -> Tensor:
        return Mixture.moments(self)

    def crps(self, y: Tensor) -> Tensor:
        """∫ (F(t) − 1[t ≥ y])² dt by the trapezoid rule, halving the cell where it is worst.

        The integrand is monotone on each side of y, so its change over a cell bounds the error
        there, however sharp the peaks inside.
        """

        def integrand(t: Tensor) -> Tensor:
            """Stacked: t, and the value just before and just after it."""
            lower, upper = self.step(t)
            return torch.stack([t, (lower - (t > y).to(t)) ** 2, (upper - (t >= y).to(t)) ** 2])

        def snapped(t: Tensor) -> Tensor:
            return t.round().where(self.whole, t)

        start = [snapped(self._along(u)) for u in _START_KNOTS]
        knots = torch.stack([*start, y.nan_to_num()]).sort(0).values
        values = torch.stack([integrand(t) for t in knots], 1)
        left, right = values[[0, 2], :-1], values[:2, 1:]
        for splits in itertools.count():
            total = ((right[0] - left[0]) * (right[1] + left[1])).sum(0) / 2
            errors = (right - left).prod(0).abs()
            if splits == _SPLITS or not (errors.sum(0) > _EXACT_ENOUGH * total).any():
                break
            worst = errors.argmax(0).expand(2, 1, *y.shape)
            ends = left.gather(1, worst), right.gather(1, worst)
            middle = integrand(snapped((ends[0][0, 0] + ends[1][0, 0]) / 2))[:, None]
            left = torch.cat([left, middle[[0, 2]]], 1)
            right = torch.cat([right.scatter(1, worst, middle[:2]), ends[1]], 1)
        return total.where(~y.isnan(), y)

    def sample(self, draw: Tensor) -> Tensor:
        """Outcomes (n, rows, columns) from the weight draws numbered in `draw` (n,)."""
        likelihood, f = self.parts[0]
        first, rows = 0, torch.arange(f.shape[1])
        latent = torch.randint(f.shape[2], (len(draw), len(rows)))
        result = f.new_empty(*latent.shape, likelihood.columns)
        for likelihood, f in self.parts:
            chosen = (draw >= first) & (draw < first + len(f))
            if chosen.any():
                outputs = f[draw[chosen, None] - first, rows, latent[chosen]]
                result[chosen] = likelihood(outputs).sample()
            first += len(f)
        return result

    def typical(self) -> Tensor:
        """The mean of each number and the likeliest code of each category: (rows, columns)."""
        result = self.functions().mean(0)
        for column in result[0].isnan().nonzero()[:, 0].tolist():
            result[:, column] = self.class_probs(column).mean(0).argmax(1)
        return result

    def class_probs(self, column: int) -> Tensor:
        """Each draw's probabilities for one column of classes: (draws, rows, classes)."""

        def probs(likelihood: Likelihood, outputs: Tensor) -> Tensor:
            family: Any
            family, group, f = next(p for p in likelihood.parts(outputs) if column in p[1])
            return family.log_probs(f.double())[..., group.index(column), :].exp().mean(2)

        return self._each(probs)


def _float_at(rank: Tensor) -> Tensor:
    """The float32 that lies this many floats from zero."""
    return rank.abs().clamp(max=0x7F7FFFFF).int().view(torch.float32) * rank.sign()


def _log_mean_exp(values: Tensor, axis: int) -> Tensor:
    return values.logsumexp(axis) - math.log(values.shape[axis])
