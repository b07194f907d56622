"""A predictive distribution for some rows: an equal mixture over weight draws and latents."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from zoo.models.families import Family
from zoo.models.likelihood import Likelihood
from zoo.runtime.lazy import cached_property


@dataclass(frozen=True)
class Mixture:
    """Each part is a likelihood and its outputs (draws, rows, latent samples, width).

    Each part's `log_ratio`, (draws, rows, samples) or zero, reweights latents from an encoder.
    Results are in the model's units.
    """

    parts: Sequence[tuple[Likelihood, Tensor]]
    log_ratio: Sequence[Tensor]

    def _each(self, compute: Callable[[Likelihood, Tensor], Tensor]) -> Tensor:
        return torch.cat([compute(likelihood, f) for likelihood, f in self.parts])

    def _gathered(self, moment: str) -> Tensor:
        """(draws, rows, samples, columns)."""
        return torch.cat(
            [
                self.parts[0][0].in_order([getattr(cells, moment).float() for _, _, cells in own])
                for own in self._cells
            ]
        )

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
            likelihood(f).log_prob(y[..., None, :]) + log_ratio
            for (likelihood, f), log_ratio in zip(self.parts, self.log_ratio, strict=True)
        )
        joint = _log_mean_exp(torch.cat(list(scores), -3), -1)
        return joint.masked_fill(impossible, -math.inf)

    def log_prob(self, y: Tensor) -> Tensor:
        """For y of shape (rows, columns), or several such as (n, 1, rows, columns)."""
        return _log_mean_exp(self._components(y), -2)

    def cell_log_prob(self, y: Tensor) -> Tensor:
        """Each cell's own log density under prior latents, and zero for a gap."""
        cells = self._each(lambda likelihood, f: likelihood.cell_log_prob(f, y[:, None]))
        return _log_mean_exp(_log_mean_exp(cells, 2), 0)

    @cached_property
    def _cells(self) -> list[list[tuple[Family, list[int], Any]]]:
        """Each part's distributions, which a search along the CDF uses many times over."""
        return [
            [(family, group, family(own)) for family, group, own in likelihood.parts(f)]
            for likelihood, f in self.parts
        ]

    def _step(self, y: Tensor, sides: bool = True) -> tuple[Tensor, Tensor]:
        """P(Y < y) and P(Y ≤ y), for y of shape (rows, columns). NaN for classes."""
        total = y.new_zeros(2, *y.shape)
        for family, group, cells in (block for blocks in self._cells for block in blocks):
            at = y[:, None, group]
            upper, lower = family.cdf(cells, at), family.below(cells, at) if sides else None
            upper = upper.sum(0).mean(1)
            total[:, :, group] += torch.stack(
                [upper if lower is None else lower.sum(0).mean(1), upper]
            )
        lower, upper = total / sum(len(f) for _, f in self.parts)
        return lower, upper

    def cdf(self, y: Tensor) -> Tensor:
        return self._step(y, sides=False)[1]

    @cached_property
    def _discrete(self) -> Tensor:
        likelihood, f = self.parts[0]
        flags = likelihood.by_column(
            f[0, :, 0], lambda family, _, own: torch.full_like(own[..., 0], family.discrete)
        )
        return flags.bool()

    def pit(self, y: Tensor) -> Tensor:
        """The CDF at y, randomised within a count's step so that a right model gives uniforms."""
        lower, upper = self._step(y)
        return torch.where(y.isnan(), y, lower + torch.rand_like(upper) * (upper - lower))

    def covers(self, y: Tensor, level: float) -> Tensor:
        """Whether each y lies within the equal-tailed interval, ends included."""
        lower, upper = self._step(y)
        return (upper >= (1 - level) / 2) & (lower < (1 + level) / 2)

    @cached_property
    def _axis(self) -> tuple[Tensor, Tensor]:
        means = self._gathered("mean").movedim(2, 0).flatten(0, 1)
        spread = self._gathered("variance").amin((0, 2)).sqrt()
        return means.median(0).values, spread.clamp(1e-30, 1e30)

    def _along(self, u: Tensor | float) -> Tensor:
        """Points on an axis that is linear in the bulk and logarithmic in the tails."""
        centre, spread = self._axis
        return centre + spread * torch.as_tensor(u).sinh()

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(levels, rows, columns), by a family's own search where it has one."""
        (likelihood, f), blocks = self.parts[0], self._cells[0]
        if all(family.quantiles for family, _, _ in blocks):
            result = f.new_empty(len(levels), f.shape[1], likelihood.columns)
        else:
            result = torch.stack([self.quantile(level) for level in levels])
        for at, (family, group, _) in enumerate(blocks):
            if family.quantiles:
                parts = [own[at][2] for own in self._cells]
                result[..., group] = family.quantiles(parts, f.new_tensor(levels))
        return result

    def quantile(self, level: float) -> Tensor:
        """The least y with P(Y ≤ y) ≥ level, by bisection over every float32.

        Far from the data, draws differ by many orders of magnitude, so no bracket is assumed.
        """
        low = torch.full_like(self._discrete, 1 - (1 << 31), dtype=torch.int64)
        like = self.parts[0][1]
        for bit in reversed(range(32)):
            below = self.cdf(_float_at(low + (1 << bit) - 1).to(like)) < level
            low += below * (1 << bit)
        return _float_at(low).to(like)

    def crps(self, y: Tensor) -> Tensor:
        """∫ (F(t) − 1[t ≥ y])² dt by the midpoint rule, with the cell that holds y split."""
        if all(family.quantiles for family, _, _ in self._cells[0]):  # twice the pinball loss
            nodes, weights = (y.new_tensor(own) / 2 for own in leggauss(48))
            levels = (nodes + 0.5)[:, None, None]
            errors = y - self.quantiles(levels.flatten().tolist())
            return 2 * torch.tensordot(weights, errors * (levels - (errors < 0).to(y)), 1)
        edges = [self._along(u) for u in torch.linspace(-2.2, 2.2, 81).sinh().mul(2).tolist()]
        # A count's CDF is constant between whole numbers.
        edges = [torch.where(self._discrete, edge.round(), edge) for edge in edges]
        total = (edges[0] - y).clamp(min=0) + (y - edges[-1]).clamp(min=0)
        for left, right in pairwise(edges):
            # For a count, the mean of the CDF's two sides is its mean over an even cell.
            middle = (left + right) / 2
            sides = self._step(middle)
            below = torch.where(middle % 1 == 0, (sides[0] + sides[1]) / 2, sides[1])
            cut = y.clamp(left, right)
            total += below.square() * (cut - left) + (1 - below).square() * (right - cut)
        return total

    def sample(self, draw: Tensor) -> Tensor:
        """Outcomes (n, rows, columns) from the weight draws numbered in `draw` (n,)."""
        likelihood, f = self.parts[0]
        first, rows = 0, torch.arange(f.shape[1])
        latent = torch.randint(f.shape[2], (len(draw), len(rows)))
        result = f.new_empty(*latent.shape, likelihood.columns)
        for likelihood, f in self.parts:
            own = (draw >= first) & (draw < first + len(f))
            if own.any():
                result[own] = likelihood(f[draw[own, None] - first, rows, latent[own]]).sample()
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
