"""The Gaussian process beside a table's network, which knows how far a row is from the data.

A network's draws agree wherever its features do, even where it has seen nothing. A GP's variance
grows with the distance from its rows, and on a small table its mean is often the better one too.

    g ~ GP(0, a²·Matérn-3/2 + linear + 1 + a Wiener process that starts at the data's edges)
    t ~ Exponential, with mean 2/3
    f = network + λ·(E g − network) + √w·(g − E g),  λ = π + ν·(t − 2π/3),  w = π + (1 − π)·ν·t²

Here g is conditioned on the training rows in closed form, so it needs nothing of the guide. A
row's novelty ν is the squared share of g's variance there that exceeds what held-out rows usually
have. Among the data ν = 0, and g has the share π that held-out rows gave it. As ν nears 1, each
draw leans towards g by its own t, so g's variance and its disagreement with the network both count
as uncertainty. Most draws stay near the network, which is often right, and a few go far, since it
is sometimes very wrong. All this happens before the likelihood, so bounds, point masses
and classes keep their meaning.

The kernel has a relevance for each input, and several outcomes share it. Of over 5,000 rows the GP
reads a sample. A saved fit keeps up to 128 inducing points, each the mean of four rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Weights

_MOST_INDUCING, _MOST_AXES = 128, 256
"""Of the Matérn and the linear part. More follow finer detail, and cost their square a row."""
_NEIGHBOURS = 4
"""The distinct rows that an inducing point is the mean of. Fewer fit better, and reveal more."""
_CANDIDATES = 1000
"""Rows that inducing points are chosen among. More reach rarer places, and cost their square."""
_WAVES = 16
"""Random frequencies that shape a draw far from the data. Its variance is exact with any number."""
_BLOCK, _STEPS = 256, 30
"""Rows in each step of fitting the kernel, and steps. More come closer to the best evidence."""
_PRIOR_CENTRES, _PRIOR_SPREADS = (-0.7, -0.5, -1.0, 0.0), (1.0, 1.5, 2.0, 1.0)
"""Normal priors on the logs of the amplitude, the slopes, the noise and the inverse length scale,
for standardised data. Narrower ones steady a small table, and misfit a very clean one."""
_RELEVANCE_SPREAD = 0.25
"""Of an input's log relevance, times √(rows per input). Wider finds a few inputs, and overfits."""
_FAR_LEAN = 2 / 3
"""The mean of t. More follows the GP's trend further, and widens intervals away from the data."""
_CURVED_WALK, _STRAIGHT_WALK = 0.55, 0.15
"""The random walk's size over an input's range, as a share of the change that each part of the
kernel expects over it. More covers a curve that turns at the edge, and widens every trend."""
_FURTHEST = 6.0
"""In ranges of an input. The variance grows no further, or a log link would overflow."""


class Marginals(NamedTuple):
    """g at some rows: mean + loadings · (standard Normal numbers), for each of its outputs."""

    mean: Tensor
    loadings: Tensor
    variance: Tensor


def matern(a: Tensor, b: Tensor) -> Tensor:
    """(1 + √3·r)·exp(−√3·r), for the distance r between each row of a and each of b."""
    squares = 3 * a.square().sum(-1, keepdim=True) + 3 * b.square().sum(-1) - 6 * a @ b.T
    r = squares.clamp(min=3e-12).sqrt()
    return (1 + r) * (-r).exp()


class Process(nn.Module):
    """A sparse GP (Seeger et al. 2003) with `count` outputs, for a network of `width` outputs.

    All of it is buffers. `fit_kernel` and `condition` set the GP, and `stacking` sets the rest.
    """

    centre: Tensor
    unit: Tensor
    edges: Tensor
    """The least and largest of each standardised input."""
    relevance: Tensor
    """A factor on each input's slope and on its inverse length scale."""
    scales: Tensor
    """The amplitude, the slopes' deviation, the noise and the inverse length scale."""
    axes: Tensor
    frequencies: Tensor
    inducing: Tensor
    whiten: Tensor
    posterior: Tensor
    """Maps a row's features to the mean of each output, and then to its loadings."""
    offset: Tensor
    gain: Tensor
    """With `offset`, maps g to the likelihood's arguments."""
    usual: Tensor
    """Where novelty begins: a variance that most held-out rows stay under. Zero until fitted."""
    share: Tensor
    """π, for each of the likelihood's arguments."""
    active: Tensor
    """The network trains, and is calibrated, alone. The GP joins it when this is set."""

    def __init__(self, inputs: int, rows: int, count: int, width: int) -> None:
        super().__init__()
        points, axes = min(_MOST_INDUCING, max(1, rows // 2)), min(_MOST_AXES, inputs, rows)
        size = points + axes + 1
        shapes = {"centre": (inputs,), "unit": (inputs,), "edges": (2, inputs), "scales": (4,)}
        shapes |= {"relevance": (inputs,), "axes": (inputs, axes), "frequencies": (inputs, _WAVES)}
        shapes |= {"inducing": (points, inputs), "whiten": (points, points)}
        for name, shape in (shapes | {"posterior": (size, count + size)}).items():
            # Near the data, the variance is a small difference of large numbers.
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("offset", torch.zeros(width))
        self.register_buffer("gain", torch.zeros(count, width))
        self.register_buffer("usual", torch.zeros(()))
        self.register_buffer("share", torch.zeros(width))
        self.register_buffer("active", torch.tensor(False))

    def _inputs(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the Matérn part, with long tails drawn in; for the linear part, whose trend levels
        off about a range beyond the data; and how many ranges beyond the data each lies."""
        z, (low, high) = (x - self.centre) / self.unit, self.edges
        inside, span = z.clamp(low, high), (high - low).clamp(min=1)
        beyond = (z - inside) / span
        return 3 * (z / 3).asinh(), inside + span * beyond.tanh(), beyond.abs().clamp(max=_FURTHEST)

    def fit_kernel(self, x: Tensor, targets: Tensor, counts: Tensor) -> None:
        """Maximise the exact GP's evidence on random blocks of rows, under log-Normal priors."""
        (rows, inputs), (low, high) = x.shape, x.aminmax(dim=0)
        # A rare label is as far from the others as a common one is.
        unit = x.std(0).where(((x > low) & (x < high)).any(0), (high - low) / math.sqrt(2))
        self.centre[:], self.unit[:] = x.mean(0), unit.where(high > low, 1.0)
        self.edges[:] = (torch.stack([low, high]) - self.centre) / self.unit
        # In float32, the kernel of a smooth outcome with no noise would have no Cholesky factor.
        curved, straight, _ = self._inputs(x)
        radius = curved.var(0, correction=0).sum().sqrt().clamp(min=0.1)
        centres = torch.tensor(_PRIOR_CENTRES).exp() / radius ** torch.tensor([0, 1, 0, 1])
        spread = min(1.0, _RELEVANCE_SPREAD * math.sqrt(rows / inputs))
        spreads = torch.tensor([*_PRIOR_SPREADS, *inputs * [spread]])

        def scales(logs: Tensor) -> Tensor:
            """Data fixes only amplitude²·rate³ (Zhang 2004), so that gets an axis of its own."""
            return centres * (logs[:4] - logs[3] * torch.tensor([1.5, 0, 0, 0])).exp()

        def loss(logs: Tensor) -> Tensor:
            at, relevance = torch.randperm(rows)[:_BLOCK], logs[4:].exp()
            amplitude, slope, noise, rate = scales(logs)
            a, b = curved[at] * (rate * relevance), straight[at] * (slope * relevance)
            kernel = amplitude**2 * matern(a, a) + b @ b.T + ((noise**2 + 1e-4) / counts[at]).diag()
            # The evidence's gradient in the kernel is known, and cheaper than autograd's.
            inverse = torch.cholesky_inverse(_cholesky(kernel.detach()))
            solved, outputs = inverse @ targets[at].double(), targets.shape[1]
            gradient = (outputs * inverse - solved @ solved.T) / 2
            # Blocks and outputs are not independent evidence, so each counts by its root.
            weight = math.sqrt(rows / len(at) / outputs)
            return weight * (gradient * kernel).sum() + (logs / spreads).square().sum() / 2

        logs = minimise(loss, 4 + inputs, _STEPS)
        self.scales[:], self.relevance[:] = scales(logs), logs[4:].exp()
        self.axes[:] = torch.svd_lowrank((straight * self.relevance).float(), self.axes.shape[1])[2]
        # The spectrum of a Matérn-3/2 kernel is Student's t with three degrees of freedom.
        normal = torch.randn(inputs, _WAVES)
        self.frequencies[:] = normal * 3**0.5 / torch.randn(3, _WAVES).norm(dim=0)

    def features(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those whose weights are standard Normal a priori; the prior variance that they leave
        out; and where the rows lie, in length scales."""
        (curved, straight, beyond), (amplitude, slope, _, rate) = self._inputs(x), self.scales
        place, line = curved * (rate * self.relevance), straight * (slope * self.relevance)
        features = [amplitude * matern(place, self.inducing) @ self.whiten, line @ self.axes]
        joined = torch.cat(features, -1)
        rest = amplitude**2 + line.square().sum(-1) - joined.square().sum(-1)
        # A random walk and its integral: just outside, a curve may turn; far out, anything goes.
        change = (self.relevance * self.edges.diff(dim=0)[0].clamp(min=1)).square()
        steepness = 3 * (_CURVED_WALK * amplitude * rate) ** 2 + (_STRAIGHT_WALK * slope) ** 2
        walk = (beyond + beyond**3) @ change * steepness
        return nn.functional.pad(joined, (0, 1), value=1.0), rest.clamp(min=0) + walk, place

    def place(self, x: Tensor) -> None:
        """Spread the inducing points among these rows."""
        distinct = self._inputs(x[torch.randperm(len(x))[:_CANDIDATES]])[0].unique(dim=0)
        scaled = distinct * self.scales[3] * self.relevance
        self.inducing[:] = _spread_over(scaled, len(self.whiten))
        self.whiten[:] = _inverse_root(matern(self.inducing, self.inducing))

    def condition(self, features: Tensor, targets: Tensor, counts: Tensor) -> None:
        """Infer the weights of the features, which is a Bayesian linear regression."""
        weighted = features.T * (counts / (self.scales[2] ** 2 + 1e-4))
        root = _inverse_root(weighted @ features + torch.eye(len(weighted)))
        self.posterior[:] = torch.cat([root @ (root.T @ (weighted @ targets.double())), root], 1)

    def marginals(self, x: Tensor) -> Marginals:
        features, rest, place = self.features(x)
        mean, loadings = (features @ self.posterior).tensor_split([len(self.gain)], -1)
        angles, size = (place @ self.frequencies).float(), (rest[..., None] / _WAVES).sqrt().float()
        loadings = torch.cat([loadings.float(), size * angles.cos(), size * angles.sin()], -1)
        return Marginals(mean.float(), loadings, loadings.square().sum(-1))

    def draw_paths(self, count: int, mean: bool = False) -> Weights:
        """Standard Normal numbers for g, and evenly spread exponential ones for t."""
        if not self.active:
            return {}
        path = torch.randn(count, len(self.posterior) + 2 * _WAVES, len(self.gain))
        levels = (torch.randperm(count) + torch.rand(count).clamp(min=0.03)) / count
        if count > 1:  # Centred draws are still standard Normal, and add no error to the mean.
            path = (path - path.mean(0)) / math.sqrt(1 - 1 / count)
        path, lean = (0 * path, torch.ones(count)) if mean else (path, -levels.log())
        return {"process.path": path.to(self.usual), "process.lean": lean.to(self.usual)}

    def forward(self, weights: Weights, x: Tensor, f: Tensor) -> Tensor:
        """The network's outputs f, joined with one whole draw of g."""
        g = self.marginals(x)
        # With rows on the last axis, all draws share one product, and each step runs along rows.
        novelty = (1 - self.usual / g.variance).clamp(min=0).square()
        share, t = self.share[:, None], _FAR_LEAN * weights["process.lean"]
        leaning = share + novelty * (t - _FAR_LEAN * share)
        counted = (share + (1 - share) * novelty * t.square()).sqrt()
        departure = self.gain.T @ (weights["process.path"].T @ g.loadings.T)
        towards = (self.offset + g.mean @ self.gain).T.contiguous()
        return (f.T.lerp(towards, leaning) + counted * departure).T


@torch.enable_grad()
def minimise(loss: Callable[[Tensor], Tensor], size: int, steps: int) -> Tensor:
    """A few bold steps of Adam from zero, for numbers of order one. The loss may be noisy.

    `torch.optim` would import torch's compiler, which takes as long as a small fit.
    """
    point, mean, square = torch.zeros(3, size)
    for step in range(1, steps + 1):
        (grad,) = torch.autograd.grad(loss(at := point.clone().requires_grad_()), at)
        grad = grad.nan_to_num(0.0, 0.0, 0.0)
        mean, square = mean.lerp(grad, 0.2), square.lerp(grad.square(), 0.05)
        rate = 0.3 * (1 - (step - 1) / steps) / (1 - 0.8**step)
        point = point - rate * mean / ((square / (1 - 0.95**step)).sqrt() + 1e-8)
    return point


def _cholesky(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky(matrix + 1e-6 * matrix.diag().diag())


def _inverse_root(matrix: Tensor) -> Tensor:
    """R, such that R·Rᵀ is the matrix's inverse."""
    eye = torch.eye(len(matrix)).to(matrix)
    return torch.linalg.solve_triangular(_cholesky(matrix).T, eye, upper=True)


def _spread_over(points: Tensor, count: int) -> Tensor:
    """Each pick is the point farthest from all earlier ones, averaged with its neighbours."""
    distances = torch.cdist(points, points).numpy()
    picks, nearest = [len(points) // 2], distances[len(points) // 2]
    while len(picks) < count:
        picks.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, distances[picks[-1]])
    return points[distances[picks].argsort(1)[:, :_NEIGHBOURS]].mean(1)
