"""A family that learns its shape: point masses, bounds, skew, several modes and whole numbers.

An outcome is G(z), for a score z from a mixture of logistics. G is nondecreasing and piecewise
linear, with knots that come from the training values. It is flat at point masses and bounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.poutine.runtime import effectful
from scipy import special
from torch import Tensor, nn
from torch.distributions import constraints

from zoo.likelihoods.families import Family, Noise
from zoo.runtime.isolation import cached_property

_MASSES, _BINS = 24, 16
"""The most point masses, and pieces between them. They fix `KNOTS`, which saved fits hold."""
KNOTS = 2 * _MASSES + _BINS + 1 + 8
"""Room for two for each point mass, the edges of the bins, and four for each tail."""
FAR = 1e4
"""The score of the outermost knots, which no draw reaches."""
_MOST_SURVIVORS = 0.05
"""The share that may outlast the follow-up. More would keep a learned shape, with a wrong tail."""


def knots_of(column: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Values and scores, each (KNOTS,), and whether the column holds only whole numbers.

    A value's score is the mean of its standardised value and its Normal score, or only the first
    if the column has no point mass, skew or long tail. A point mass has a knot at each end of its
    scores.
    """
    known = column[np.isfinite(column)].astype(float)
    values, counts = np.unique(known, return_counts=True)
    whole = bool(len(known) and (values == values.round()).all())
    if len(values) < 2:
        centre = values[0] if len(values) else 0.0
        values, counts = centre + max(1e-3 * abs(centre), 1e-3) * np.arange(2), np.array([1, 1])
        known = values
    is_mass, total = _point_masses(counts, whole), counts.cumsum()
    unit = (known - known.mean()) / known.std()
    plain = abs(np.mean(unit * unit * unit)) < 0.5 and np.square(unit * unit).mean() < 4
    share = 0.0 if plain and not is_mass.any() else 0.5
    at = np.sort(np.concatenate([_edges(counts * ~is_mass, share), *2 * [is_mass.nonzero()[0]]]))
    side = is_mass[at] * np.where(np.diff(at, prepend=-1) > 0, -1, 1)
    spacing = np.pad(np.diff(values), 1, "edge")
    line = (values[at] + 0.49 * side * spacing[at + (side > 0)] - known.mean()) / known.std()
    rank = (total[at] + (side - 1) * counts[at] / 2 + 0.5) / (total[-1] + 1)
    scores = share * special.ndtri(rank) + (1 - share) * line
    # A point mass at the edge is a bound if the fall in counts would have put rows beyond it.
    bound = is_mass[[0, -1]] & (counts[[0, -1]] ** 2 >= 8 * counts[[1, -2]])
    inner = np.stack([values[at], scores])
    low, high = -_tail(-inner[:, ::-1], bound[0])[:, ::-1], _tail(inner, bound[1])
    knots = np.hstack([low, inner, high])
    knots = np.pad(knots, [(0, 0), (0, KNOTS - knots.shape[1])], "edge")
    return knots[0], knots[1], whole


def has_point_mass(column: np.ndarray) -> bool:
    """Whether a column of many values, and no small count, has a tenth of its rows on one."""
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    small_counts = (values % 1 == 0).all() and np.median(np.abs(values)) < 100
    return bool(len(values) > _MASSES and not small_counts and counts.max() > counts.sum() / 10)


def sees_the_tail(column: np.ndarray, event: np.ndarray) -> bool:
    """Whether few enough outlast the follow-up, by Kaplan-Meier, for a shape to be learned.

    Beyond the follow-up nothing holds a learned shape in place, and it ends far too soon.
    """
    in_order = event[np.lexsort((~event, column))]
    return bool(np.prod(1 - in_order / np.arange(len(event), 0, -1)) <= _MOST_SURVIVORS)


def _point_masses(counts: np.ndarray, whole: bool) -> np.ndarray:
    """Which values are common. Among many fractions, one must also dwarf its neighbours."""
    is_mass = counts >= max(4, 0.015 * counts.sum())
    if not whole and len(counts) > _MASSES:
        for at in is_mass.nonzero()[0]:
            is_mass[at] = counts[at] > 4 * np.median(counts[max(at - 3, 0) : at + 4])
    is_mass[is_mass.nonzero()[0][np.argsort(-counts[is_mass], kind="stable")[_MASSES:]]] = False
    return is_mass


def _edges(counts: np.ndarray, share: float) -> np.ndarray:
    """The positions of values at evenly spaced Normal scores, the least and largest included."""
    rows = counts.sum()
    if not rows:
        return np.zeros(0, int)
    bins = int(np.clip(rows ** (1 / 3), 2, _BINS)) if share else 1
    levels = special.ndtr(np.linspace(-1, 1, bins + 1) * special.ndtri(1 - 0.5 / rows))
    return np.unique(np.searchsorted(counts.cumsum(), levels * rows))


def _tail(knots: np.ndarray, bound: bool) -> np.ndarray:
    """Knots above the last: flat at a bound, closing in on zero from below, or straight on."""
    (values, scores), (value, score) = knots, knots[:, -1]
    if bound or value == 0:
        return np.array([[value], [FAR]])
    outer = value - np.interp(score - 1, scores, values)
    lower = values < value
    slope = max(outer, np.median((value - values[lower]) / (score - scores[lower])))
    if value > 0:
        return np.array([[value + slope * (FAR - score)], [FAR]])
    reach = max(-value / slope, 0.3)
    if reach > FAR / 10:
        return np.array([[value + min(slope * (FAR - score), -value / 2)], [FAR]])
    steps = score + reach * np.array([0.5, 1.3, 4.0])
    return np.stack([value * np.array([0.5, 0.1, 0.01, 0.001]), [*steps, FAR]])


_START = ((-0.4, 0.0, 0.4), (-0.55, -1.05, -0.55), (0.0, 0.0, 0.0))
"""Each component's location, log scale and logit where the outputs are zero. The mixture is then as
wide as the column, so a fit that finds no signal and stops at once is not too certain."""
_BLOCK = 1 << 17
"""Numbers handled at once. More need fewer calls, but no longer stay in the cache."""


def interpolate(at: Tensor, knots: Tensor, heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column of `at` (..., columns) through its row of knots: height, slope and piece."""
    flat = at.reshape(-1, len(knots)).mT.double().contiguous()
    piece = torch.searchsorted(knots[:, 1:-1].contiguous(), flat)
    slope = (heights.diff() / knots.diff().clamp(min=1e-100)).gather(1, piece)
    height = heights.gather(1, piece) + slope * (flat - knots.gather(1, piece))
    return height.mT.reshape(at.shape), slope.mT.reshape(at.shape), piece.mT.reshape(at.shape)


def along_chord(scores: Tensor, values: Tensor, z: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
    """A linear predictor for the score z, with the map taken to be its chord from −1 to 1."""
    ends = torch.stack([-torch.ones_like(unit), torch.ones_like(unit)])
    low, high = interpolate(ends, scores, values)[0]
    return (shift + unit * (low + (high - low) * (z + 1) / 2))[..., None]


class Flexible(Family):
    """y = G(z), z ~ Σₖ πₖ Logistic(μₖ, sₖ), rounded if the column holds whole numbers.

    G is piecewise linear and fixed by the training values (`knots_of`). `log_prob` is a mass where
    G is flat and at whole numbers, and a density elsewhere. The outputs are μ, log s and the logits
    of π; unless the noise is input-dependent, one output shifts every μ.
    Calibration's `widen` multiplies every s.
    """

    adjustable = True
    values: Tensor
    scores: Tensor
    radius: Tensor
    """Half the width of the cell that a value stands for: 0.5 if whole, or else next to none."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, noise)
        start = torch.tensor(_START).repeat(columns, 1, 1)
        if noise == "input-dependent":
            self.width = start[0].numel()
            self.register_buffer("start", start)
        else:
            self.start = nn.Parameter(start)
        straight = torch.linspace(-FAR, FAR, KNOTS, dtype=torch.float64).repeat(columns, 1)
        self.register_buffer("values", straight)
        self.register_buffer("scores", straight.clone())
        self.register_buffer("radius", torch.full((columns,), 1e-8, dtype=torch.float64))

    @staticmethod
    def unit(values: np.ndarray) -> float | None:
        """Standardising would hide zeros, signs and whole numbers. It is left to extreme scales."""
        size, spread = np.nanmax(np.abs(values)), np.nanmax(values) - np.nanmin(values)
        most = max(1e3 * spread, 1e6 if spread and np.nanmax(values % 1) == 0 else 0)
        return 1.0 if 1e-9 < size < min(1e12, most) else None

    @staticmethod
    @torch.no_grad()
    def quantiles(parts: Sequence["WarpedMixture"], levels: Tensor) -> Tensor:
        """(levels, rows, columns) for the equal mixture of cells (draws, rows, samples, columns).

        `levels` has the result's shape. The parts must share one G. It never decreases, so this is
        G at the score's quantile.
        """
        loc, scale, log_weight = (
            torch.cat(each).permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)[:, None]
            for each in zip(*((p.loc, p.scale, p.log_weight) for p in parts), strict=True)
        )
        rows = max(1, 2 * _BLOCK // (len(levels) * loc.shape[-1]))
        cells = (
            loc,
            scale,
            log_weight.softmax(-1).mT,
            levels.flatten(1).T.logit().to(loc)[..., None],
        )
        z = torch.cat([*map(_solve, *(each.split(rows) for each in cells))])
        return parts[0].family.outcome(z[..., 0].mT.unflatten(1, parts[0].batch_shape[1::2]))

    def start_from(self, y: Tensor) -> None:
        for at, column in enumerate(y.mT.cpu().numpy()):
            values, scores, whole = knots_of(column)
            self.values[at], self.scores[at] = torch.tensor(values), torch.tensor(scores)
            size = self.values[at, self.scores[at].abs() < FAR].abs()
            self.radius[at] = 0.5 if whole else 1e-8 * size[size > 0].median()

    @property
    def point_masses(self) -> Tensor:
        flat = (self.values.diff() == 0) & (self.scores.diff() > 0)
        return flat.any(1) & ~self.whole

    @property
    def whole(self) -> Tensor:
        return self.radius == 0.5

    def shifts(self) -> Tensor:
        return (torch.arange(self.width) < len(_START[0])).float()[None]

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        cells = self(f.to(self.start))
        score = (cells.loc * cells.log_weight.exp()).sum(-1)
        return along_chord(self.scores, self.values, score, shift, unit)

    def cell(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The least and largest score that give y, and the length that their mass is spread on."""
        half = torch.maximum(self.radius, 1e-8 * y.abs())
        ends, _, piece = interpolate(torch.stack([y - half, y + half]), self.values, self.scores)
        low, high = ends.clamp(-FAR, FAR)
        return low, high, torch.where(piece[1] - piece[0] > 1, 1.0, 2 * half)

    def outcome(self, z: Tensor) -> Tensor:
        """G(z), rounded if whole."""
        y = interpolate(z.clamp(-FAR, FAR), self.scores, self.values)[0]
        return torch.where(self.whole, y.round() + 0.0, y).to(z.dtype)

    def forward(self, f: Tensor) -> "WarpedMixture":
        f = F.pad(f[..., None], (0, 0, 0, 2)) if self.width == 1 else f.unflatten(-1, (3, -1))
        loc, log_scale, logits = (f.clamp(-FAR / 10, FAR / 10) + self.start).unbind(-2)
        scale = log_scale.clamp(-7, 1.5).exp() * self.widen[..., None]
        return WarpedMixture(self, loc, scale, logits.log_softmax(-1))

    def cdf(self, cells: Any, y: Tensor) -> Tensor:
        return cells.score_cdf(self.cell(torch.where(self.whole, y.floor(), y))[1])

    def below(self, cells: Any, y: Tensor) -> Tensor:
        """P(Y < y)."""
        return cells.score_cdf(self.cell(torch.where(self.whole, y.ceil(), y))[0])

    def log_survival(self, cells: Any, y: Tensor) -> Tensor:
        z = self.cell(torch.where(self.whole, y.floor(), y))[1].to(cells.loc)[..., None]
        return (cells.log_weight + F.logsigmoid((cells.loc - z) / cells.scale)).logsumexp(-1)

    def features(self, y: Tensor) -> Tensor:
        low, high, _ = self.cell(y)
        middle = torch.where(low > -FAR, low, high - 1) + torch.where(high < FAR, high, low + 1)
        return (middle / 2).clamp(-10, 10).to(y)


class Transformed(dist.TorchDistribution):
    """A score mapped through knots. Its mean and variance are found together, once."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real
    _moments: Any

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]


class WarpedMixture(Transformed):
    """What `Flexible` makes. Its parameters are (..., columns, components)."""

    def __init__(self, family: Flexible, loc: Tensor, scale: Tensor, log_weight: Tensor) -> None:
        self.family, self.loc, self.scale, self.log_weight = family, loc, scale, log_weight
        super().__init__(loc.shape[:-1], validate_args=False)

    def score_cdf(self, z: Tensor) -> Tensor:
        each = torch.sigmoid((z.to(self.loc)[..., None] - self.loc) / self.scale)
        return (each * self.log_weight.exp()).sum(-1).clamp(max=1)

    def log_prob(self, value: Tensor) -> Tensor:
        low, high, length = self.family.cell(value)
        ends = torch.stack([low, high, (low - high).clamp(max=-1e-20)], -1).to(self.loc)
        low, high, width = ends.split(1, -1)
        # σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)), in which nothing cancels.
        upper, lower = (high - self.loc) / self.scale, (self.loc - low) / self.scale
        mass = F.logsigmoid(upper) + F.logsigmoid(lower) + (-torch.expm1(width / self.scale)).log()
        return (self.log_weight + mass).logsumexp(-1) - length.log().to(mass)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        pick, uniform = torch.rand(2, *self._extended_shape(sample_shape), 1).to(self.loc)
        component = (pick > self.log_weight.exp().cumsum(-1)[..., :-1]).sum(-1, keepdim=True)
        each = self.loc + self.scale * torch.logit(uniform, eps=1e-7)
        return self.family.outcome(each.gather(-1, component)[..., 0])

    @cached_property
    def _moments(self) -> tuple[Tensor, ...]:
        """In closed form, before any rounding, in blocks of (columns, components, cells)."""
        columns, family = self.loc.shape[-2], self.family
        knots = int((family.scores < FAR).sum(1).max()) + 1
        kinks = family.scores[:, :knots], family.values[:, :knots]
        parts = (self.loc, self.scale, self.log_weight)
        flat = (part.reshape(-1, columns, 3).movedim(0, -1).double() for part in parts)
        size, results = max(1, _BLOCK // (2 * columns * knots)), []
        for loc, scale, log_weight in zip(*(part.split(size, -1) for part in flat), strict=True):
            found = _logistic_moments(*kinks, loc.flatten(1), scale.flatten(1))
            means, variances = (each.view(loc.shape) for each in found)
            weight = log_weight.softmax(1)
            mean = (weight * means).sum(1, keepdim=True)
            variance = (weight * (variances + (means - mean).square())).sum(1, keepdim=True)
            results.append(torch.cat([mean, variance], 1).to(self.loc))
        return torch.cat(results, 2).movedim(0, -1).reshape(2, *self.batch_shape).unbind()


def _logistic_moments(
    scores: Tensor, values: Tensor, loc: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and variance (columns, n) of G(z) for z ~ Logistic(μ, s), as sums over G's kinks t.

    With x = (t − μ)/s, w = log(1 + exp −|x|) and D = G(z) − G(μ),
        E D = s Σ ΔG′ w,
        E D² = s²G′(μ)²π²/3 + 2s Σ [(G(t) − G(μ)) ΔG′ w + s Δ(G′²) sign(x) L],
    where L = −Li₂(−exp −|x|) = w + w²/4 + w³/36 − w⁵/3600 + …
    """
    slopes = (values.diff() / scores.diff().clamp(min=1e-100))[:, None]
    real = scores[:, None, 1:-1] < FAR
    bend, square_bend = slopes.diff() * real, slopes.square().diff() * real
    x = (scores[:, 1:-1, None] - loc[:, None]).div_(scale[:, None])
    w = x.abs().sigmoid_().log_().neg_()
    dilog = (w * w).mul_(-1 / 3600).add_(1 / 36).mul_(w).add_(1 / 4).mul_(w).add_(1).mul_(w)
    plain, raised = (torch.cat([bend, bend * values[:, None, 1:-1]], 1) @ w).unbind(1)
    squared = (square_bend @ dilog.copysign_(x))[:, 0]
    centre, slope, _ = (part.mT for part in interpolate(loc.mT, scores, values))
    second = (slope.square() * (math.pi**2 / 3) + 2 * squared - plain.square()) * scale.square()
    return centre + scale * plain, (second + 2 * scale * (raised - centre * plain)).clamp(min=0)


@effectful(type="repeated")
def repeated(step: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
    """Run `finished, *state = step(*state)` until it has finished, and return the state.

    It is an effect, so that an export can record it as a loop.
    """
    while not (found := step(*state))[0]:
        state = tuple(found[1:])
    return found[1:]


def _solve(loc: Tensor, scale: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """z with logit F(z) = target, by Newton's method, or bisection if that leaves the bracket."""
    each = torch.addcmul(loc, scale, target)
    low, high, z = each.amin(-1, keepdim=True), each.amax(-1, keepdim=True), each @ weight
    rate, offset, heights = 1 / scale, -loc / scale, weight / scale.mT

    def step(z: Tensor, low: Tensor, high: Tensor, done: Tensor, count: Tensor) -> Sequence[Tensor]:
        p = torch.addcmul(offset, z, rate).clamp_(-30, 30).sigmoid_()
        cdf = (p @ weight).clamp(1e-12, 1 - 1e-7)
        error = cdf.logit() - target
        newton = z - error * cdf * (1 - cdf) / (p.addcmul_(p, p, value=-1) @ heights)
        low, high = torch.where(error < 0, z, low), torch.where(error < 0, high, z)
        close = error.abs() < 0.01
        trusted = (newton >= low) & (newton <= high) & (close | (count < 6))
        otherwise = torch.where(close, z, (low + high) / 2)
        z, done = torch.where(done, z, torch.where(trusted, newton, otherwise)), done | close
        return done.all() | (count == 39), z, low, high, done, count + 1

    return repeated(step, z, low, high, torch.zeros_like(z, dtype=torch.bool), z.new_zeros(()))[0]
