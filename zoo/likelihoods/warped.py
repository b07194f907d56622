"""A family for numbers of any shape: skewed, multi-modal, with point masses, or counts.

An increasing piecewise-linear map, the warp, makes the column's values look Normal.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor

from zoo.data.frames import at_most
from zoo.likelihoods.families import Noise, Normal
from zoo.likelihoods.flexible import Transformed, along_chord, interpolate
from zoo.runtime.isolation import cached_property

_MASSES, _BINS = 88, 24
"""The most point masses, and bins of a smooth warp. More follow a column closer, and its noise."""
_ROWS_PER_BIN = 25
"""Rows for each further bin of a fine warp. With fewer it would copy the training values."""
KNOTS = 257
"""Room for two for each point mass and three for each bin. Saved fits hold this many."""


class Warp(NamedTuple):
    values: np.ndarray
    scores: np.ndarray
    """The Normal quantile of the share of rows below each of `values`."""
    snapped: np.ndarray
    """`values`, with those that stand for a point mass moved onto it."""
    step: float
    """The width of the cell that a recorded value stands for."""


def looks_normal(column: np.ndarray) -> bool:
    """Whether a Normal describes the column's values, up to sampling error."""
    known = np.sort(column[~np.isnan(column)])
    if len(known) < 30 or known[0] == known[-1]:
        return True
    scores = (known - known[0]) / (known[-1] - known[0])
    scores = (scores - scores.mean()) / scores.std()
    distance = np.abs(special.ndtr(scores) - (np.arange(len(known)) + 0.5) / len(known)).max()
    return bool(distance < 0.9 / np.sqrt(len(known)) and np.abs(scores).max() < 7)


def warp_of(column: np.ndarray, fine: bool = False) -> Warp:
    """From a histogram with point masses at the values that repeat more than chance explains.

    A network learns best through a smooth warp. A `fine` one follows the values closely.
    """
    values, counts = np.unique(column[~np.isnan(column)].astype(float), return_counts=True)
    if len(values) < 2:
        values, counts = (values[0] if len(values) else 0) + np.array([0.0, 1.0]), np.ones(2, int)
    spread = np.sqrt(np.cov(values, fweights=counts, bias=True))
    step = max(float(np.diff(values).min()), 1e-4 * float(spread))
    excess = _excess(values, counts, step)
    masses, sizes, rest = values[excess > 0], excess[excess > 0], counts - excess
    half = 0.499 * step  # so that neighbouring masses share no knot
    bins = int(np.clip(1.5 * rest.sum() ** (1 / 3), 2, _BINS))
    for extra in range(min(int(rest.sum()) // _ROWS_PER_BIN, KNOTS) * fine, -1, -1):
        edges, below = _histogram(values, rest, step, bins, extra)
        knots = np.unique(np.concatenate([edges, masses - half, masses + half]))
        if len(knots) <= KNOTS - 2:
            break
    inside = (knots[:, None] - masses + half) / (2 * half)
    mass = np.interp(knots, edges, below) + inside.clip(0, 1) @ sizes
    scores = special.ndtri((mass + 0.5) / (mass[-1] + 1))
    snapped = knots.copy()
    at, nearest = np.nonzero(np.abs(inside - 0.5) <= 0.500001)
    snapped[at] = masses[nearest]
    # Beyond the data the map goes on at the slope that it has over its outermost unit of score.
    ends = [np.interp(s, scores, knots) for s in (scores[0] + 1, scores[-1] - 1)]
    reach = np.maximum([ends[0] - knots[0], knots[-1] - ends[1]], step)
    beyond = np.arange(1.0, KNOTS - len(knots))

    def extended(inner: np.ndarray, low: float, high: float) -> np.ndarray:
        return np.concatenate([[inner[0] - low], inner, inner[-1] + high * beyond])

    return Warp(extended(knots, *reach), extended(scores, 1, 1), extended(snapped, *reach), step)


def _excess(values: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """How many rows at each value go beyond what the ten values around it would predict."""
    at, total = np.arange(len(values)), np.concatenate([[0], counts.cumsum()])
    low, high = np.maximum(at - 5, 0), np.minimum(at + 5, len(values) - 1)
    expected = step * (total[high + 1] - total[low] - counts) / (values[high] - values[low])
    chance = special.gammainc(counts, expected) / -np.expm1(-expected)
    excess = np.where(chance < 0.01, np.maximum(counts - expected - 0.3, 0), 0)
    if (counts == 1).sum() < 0.01 * total[-1] and len(values) <= _MASSES:
        # A new level would be a surprise (Good 1953), so every one is a point mass.
        excess = counts - 0.3
    excess[np.argsort(-excess, kind="stable")[_MASSES:]] = 0
    return excess


def _histogram(
    values: np.ndarray, weights: np.ndarray, step: float, bins: int, extra: int
) -> tuple[np.ndarray, ...]:
    """Edges, and the mass below each.

    They stand at evenly spaced Normal scores, at `extra` evenly spaced shares of the rows, and
    around wide empty stretches.
    """
    total = weights.sum()
    levels = special.ndtr(np.linspace(-1, 1, bins + 1)[1:-1] * special.ndtri(1 - 1 / (total + 3)))
    even = np.linspace(0, 1, extra + 1)[1:-1]
    if len(even):
        levels = np.append(even, levels[np.abs(levels - 0.5) > 0.5 - even[0] / 2])
    starts = np.searchsorted(weights.cumsum(), levels * total, "right")
    starts = np.arange(len(values)) if len(values) <= _BINS else np.unique([0, *starts])
    starts = starts[starts < len(values)]
    edges = [*(values[starts] - step / 2), values[-1] + step / 2]
    for start, end in zip(starts, [*starts[1:], len(values) - 1], strict=True):
        spacing = np.diff(values[start : end + 1])
        wide = len(spacing) and spacing.max() > max(spacing.sum() / 2, 1.5 * step)
        if wide and weights[start:end].sum() > 4:
            before = start + spacing.argmax()
            edges += [values[before] + step / 2, values[before + 1] - step / 2]
    knots = np.unique(edges)
    masses = np.histogram(values, knots, weights=weights)[0] + 0.2
    return knots, np.concatenate([[0], masses.cumsum()])


_LOGISTIC_DEVIATION = math.pi / math.sqrt(3)


class Warped(Normal):
    """T(y) = f + logistic noise of deviation σ, for an increasing T fixed by the training values.

    T makes the column look Normal (`warp_of`), after Snelson et al. (2004). A value stands for a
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
        self._hold(map(warp_of, at_most(20_000, y).cpu().numpy().T))
        if self.learned:
            self.log_noise.data[:], self.floor[:] = math.log(0.5), 0.01

    def match_margins(self, f: Tensor, y: Tensor, guessed: Tensor) -> None:
        """Replace T by G⁻¹∘F, with F the rows' distribution and G that of the model's scores.

        The rest of the model then supplies only the dependence between columns: their copula.
        `f` holds the outputs of many new rows, and `guessed` those of the rows `y`.
        """
        drawn, guessed = (self(outputs).scores().double().cpu().numpy() for outputs in (f, guessed))
        levels = np.linspace(-3.5, 3.5, 57)
        shifts = np.quantile(drawn, special.ndtr(levels), axis=0).T - levels
        warps = []
        for at, column in enumerate(y.cpu().numpy().T):
            new, missing = warp_of(column, fine=True), np.isnan(column)
            # Missing values need not be typical, so each counts where the model puts it.
            before = np.interp(new.values, self.values[at].cpu(), self.scores[at].cpu())
            below = np.sort(guessed[missing, at]).searchsorted(before)
            edged = new.scores.clip(-5, 5)
            share = (special.ndtr(edged) * (~missing).sum() + below) / len(column)
            scores = special.ndtri(share) + new.scores - edged
            warps.append(new._replace(scores=scores + np.interp(scores, levels, shifts[at])))
        self._hold(warps)

    def _hold(self, warps: Iterable[Warp]) -> None:
        buffers = self.values, self.scores, self.snapped, self.step
        for buffer, parts in zip(buffers, zip(*warps, strict=True), strict=True):
            buffer[:] = torch.as_tensor(np.array(parts))

    def warp(self, y: Tensor) -> Tensor:
        return interpolate(y, self.values, self.scores)[0]

    def forward(self, f: Tensor) -> dist.Distribution:
        return _WarpedLogistic(self, f[..., 0], self.scale(f) / _LOGISTIC_DEVIATION)

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        return torch.sigmoid((cells.family.warp(y).to(y) - cells.loc) / cells.scale)

    @staticmethod
    def log_survival(cells: Any, y: Tensor) -> Tensor:
        return F.logsigmoid((cells.loc - cells.family.warp(y).to(y)) / cells.scale)

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        return along_chord(self.scores, self.values, f[..., 0], shift, unit)

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        return {}

    def features(self, y: Tensor) -> Tensor:
        return self.warp(y).to(y)


class _WarpedLogistic(Transformed):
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

    def _at(self, score: Tensor) -> Tensor:
        return interpolate(score, self.family.scores, self.family.snapped)[0].to(self.loc)

    def scores(self, sample_shape: Any = ()) -> Tensor:
        """Draws of T(y)."""
        uniform = torch.rand(self._extended_shape(sample_shape), device=self.loc.device)
        return (self.loc + self.scale * torch.logit(uniform, eps=1e-7)).detach()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._at(self.scores(sample_shape))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """By the trapezoid rule over the noise, measured from the median."""
        nodes = torch.linspace(-8, 8, 41)
        weights = F.normalize(nodes.sigmoid() * (-nodes).sigmoid(), 1, 0)
        median = self._at(self.loc)
        first, second = torch.zeros_like(median), torch.zeros_like(median)
        for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
            offset = self._at(self.loc + self.scale * node) - median
            first, second = first + weight * offset, second + weight * offset.square()
        return median + first, (second - first.square()).clamp(min=0)
