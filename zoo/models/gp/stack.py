"""Sparse GP layers, one on top of another, as a network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from zoo.core.networks import Network
from zoo.data.batch import Weights
from zoo.data.frames import at_most
from zoo.likelihoods import Normal
from zoo.likelihoods.likelihood import Likelihood, Row
from zoo.models.gp.kernels import fix
from zoo.models.gp.layer import SparseLayer, principal_axes, spread_of, start

WIDEST = 30
"""The most outputs of an inner layer. Wider inputs pass along their principal axes."""
_INNER_VARIANCE = 0.05
"""An inner layer's kernel variance at first. Small starts the stack near a single GP."""


class Stack(Network):
    """h₁ = A(x − c) + f₁(x), hᵢ = hᵢ₋₁ + fᵢ(hᵢ₋₁), and outputs b + g·f(h), for GPs f.

    The fixed linear means keep a deep prior from collapsing (Salimbeni and Deisenroth 2017).
    """

    learning_rate, init_scale, has_paths = 0.03, 0.1, True
    centre: Tensor
    axes: Tensor
    inner_gain: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        depth: int,
        inducing: int,
        kernel: Sequence[str],
        learn_variance: bool,
    ) -> None:
        super().__init__()
        width = min(inputs, WIDEST)
        sizes = [inputs, *[width] * (depth - 1), outputs]
        variances = [*[_INNER_VARIANCE] * (depth - 1), 1.0]
        self.layers = [
            SparseLayer(f"layer{i}", *ends, inducing, kernel, variances[i])
            for i, ends in enumerate(pairwise(sizes))
        ]
        self.blocks = nn.ModuleList(self.layers)
        self.sites = [layer.site for layer in self.layers]
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("axes", torch.eye(inputs, width))
        self.register_buffer("inner_gain", torch.ones(width))
        self.offset = nn.Parameter(torch.zeros(outputs))
        self.log_gain = nn.Parameter(torch.zeros(outputs))
        if outputs == 1 or not learn_variance:
            fix(self, "log_gain")
        if not learn_variance:
            for layer in self.layers:
                for part in layer.kernels:
                    fix(part, "log_variance")

    @torch.no_grad()
    def start_from(
        self, x: Tensor, targets: Tensor | None = None, lengthscales: Tensor | None = None
    ) -> None:
        """`targets` are complete rows of numbers that the outputs will have to explain."""
        *inner, last = self.layers
        x = at_most(20_000, x).flatten(1)
        targets = None if targets is None else at_most(20_000, targets)
        self.centre[:], spread = x.mean(0), spread_of(x)
        if inner and x.shape[1] > WIDEST:
            self.axes[:] = principal_axes((x - self.centre) / spread, WIDEST)
        self.axes /= spread[:, None]
        hidden = (x - self.centre) @ self.axes if inner else x
        same_axes = not inner or x.shape[1] <= WIDEST
        start(last, hidden, targets, lengthscales if same_axes else None)
        for depth, layer in enumerate(inner):
            start(layer, hidden if depth else x, None, lengthscales if same_axes else None)
            self.inner_gain[:] = last.reach

    def marginals(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's Normal outputs, as mean and variance, given a draw of its inner layers.

        The draw is fresh for each row, unless the weights hold a layer's standard Normal noise, or
        `draw_paths`, which make one whole function.
        """
        for depth, layer in enumerate(self.layers[:-1]):
            mean = x if depth else (x - self.centre) @ self.axes
            change, variance = layer(weights).row_moments(x)
            noise = weights.get(f"{layer.site.name}.noise")
            x = mean + self.inner_gain * _drawn(change, variance, noise)
        (mean, variance), gain = self.layers[-1](weights).row_moments(x), self.log_gain.exp()
        return self.offset + gain * mean, gain.square() * variance

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        noise = weights.get(f"{self.sites[-1].name}.noise")
        return _drawn(*self.marginals(weights, x.flatten(1)), noise)

    def rows(self, likelihood: Likelihood, weights: Weights, x: Tensor, observed: bool) -> Row:
        noise = weights.get(f"{self.sites[-1].name}.noise")
        return rows_given(likelihood, *self.marginals(weights, x), observed, noise)

    @torch.no_grad()
    def slopes(self) -> Tensor:
        """The prior's expected squared slope along each input, for outputs of unit gain."""
        total = self.layers[-1].slopes()
        for depth, layer in reversed(list(enumerate(self.layers[:-1]))):
            through_mean = total if depth else self.axes.square() @ total
            total = through_mean + layer.slopes() * (self.inner_gain.square() @ total)
        return total

    def draw_paths(self, count: int, mean: bool = False) -> Weights:
        quiet = {f"{site.name}.noise": self.offset.new_zeros(count) for site in self.sites}
        drawn = () if mean else (layer.draw_paths(count) for layer in self.layers)
        return quiet | {name: value for paths in drawn for name, value in paths.items()}


def _drawn(mean: Tensor, variance: Tensor, noise: Tensor | None) -> Tensor:
    return mean + variance.sqrt() * (torch.randn_like(mean) if noise is None else noise)


class _Expected(Row):
    """Normal rows whose `log_prob` is E log N(y; f, σ²) = log N(y; E f, σ²) − Var f / 2σ²."""

    def __init__(self, likelihood: Likelihood, f: Tensor, spread: Tensor) -> None:
        super().__init__(likelihood, f)
        self._spread = spread

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "_Expected":
        return _Expected(self.likelihood, self.f.expand(*batch_shape, -1), self._spread)

    def log_prob(self, value: Tensor) -> Tensor:
        penalty = self._spread / (2 * self.variance) * ~value.isnan()
        return super().log_prob(value) - penalty.sum(-1)


def rows_given(
    likelihood: Likelihood,
    mean: Tensor,
    variance: Tensor,
    observed: bool,
    noise: Tensor | None = None,
) -> Row:
    """The rows' distribution under Normal outputs: integrated out in the bound, or else drawn."""
    plain = all(type(f) is Normal and f.width == 1 for f in likelihood.families)
    if observed and plain and not likelihood.reads_rows:
        return _Expected(likelihood, mean, variance)
    return likelihood(_drawn(mean, variance, noise))


@torch.no_grad()
def start_outputs(stack: Stack, likelihood: Likelihood, y: Tensor) -> None:
    """Start outputs that are in an outcome's own units at its mean and spread."""
    blocks = zip(likelihood.parts(stack.offset), likelihood.parts(stack.log_gain), strict=True)
    for (family, group, offset), (_, _, log_gain) in blocks:
        if isinstance(family, Normal):
            centre, spread = (part[:, 0] for part in family.baseline(y[:, group]))
            offset[:, 0], log_gain[:, 0], log_gain[:, 1:] = centre.nan_to_num(), spread.log(), -1
