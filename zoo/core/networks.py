"""Networks as functions of weights that someone else has sampled."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import guides
from zoo.core.priors import Weight
from zoo.data.batch import Weights

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
}


class Network(nn.Module):
    """A function of weights and inputs: `network(weights, x)` gives outputs (rows, width).

    It holds no weights. It lists them in `sites`, `Priors` samples them in the model, and a guide
    supplies their values. So one network serves every prior and every guide. Constants that come
    from the training inputs are buffers, which `start_from` sets.
    """

    sites: list[Weight]
    vectorised = True
    """Whether many draws of the weights can pass through it at once, under `torch.vmap`."""
    has_paths = False
    """Whether a whole function takes further noise than the weights, from `draw_paths`."""
    has_backbone = False
    """Whether some of its layers are frozen."""
    is_head = False
    """Whether all of them are, but for one dense layer."""
    is_normalised = False
    """Whether it has batch normalisation, and is trained from scratch."""
    takes_samples = False
    """Whether x may be (rows, samples, features), with any noise per row shared by its samples."""
    learning_rate = 0.01
    """Larger steps settle sooner, and leave noisier weights."""
    init_scale = 0.01
    """A guide's starting spread. From a wider one the network may never find the signal."""
    stateless = False
    """Whether a training pass must leave the buffers alone, as a traced one must."""

    def draw_paths(self, count: int, mean: bool = False) -> Weights:
        """Any further noise that makes each of `count` draws one whole function."""
        return {}

    def frozen_features(self, x: Tensor, shared: Weights | None = None) -> Tensor:
        """The inputs after whatever all draws share, such as frozen layers, to be run only once."""
        return x

    def restart(self) -> None:
        """Draw new starting values, if they would otherwise be the same for every member."""

    def start_from(self, x: Tensor) -> None:
        """Set any constants that come from the training inputs."""

    def refresh(self, draw: Callable[[], Weights], x: Tensor) -> None:
        """Recompute any statistics of the training inputs that depend on the weights."""


def _random(shape: tuple[int, ...], deviation: float) -> Tensor:
    return deviation * torch.randn(shape)


class Dense(Network):
    """A multilayer perceptron, with sites `layer{i}.weight` (out, in) and `layer{i}.bias`."""

    takes_samples = True

    def __init__(self, sizes: Sequence[int], activation: str, row_axes: int = 1) -> None:
        super().__init__()
        self._row_axes = row_axes
        self.activation, self.depth = ACTIVATIONS[activation](), len(sizes) - 1
        self.sites = []
        for i, (fan_in, units) in enumerate(pairwise(sizes)):
            # A small last layer starts the fit near the outcome's mean and overall noise.
            last = i == self.depth - 1
            weight = partial(_random, (units, fan_in), (0.1 if last else 1.0) / fan_in**0.5)
            bias = partial(_random, (units,), 0.0 if last else fan_in**-0.5)
            self.sites += [
                Weight(f"layer{i}.weight", (units, fan_in), weight, fan_in, 1, i == 0),
                Weight(f"layer{i}.bias", (units,), bias),
            ]

    @staticmethod
    def layer(weights: Weights, i: int, x: Tensor) -> Tensor:
        return guides.linear(x, weights[f"layer{i}.weight"], weights[f"layer{i}.bias"])

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        x = x.flatten(-self._row_axes)
        for i in range(self.depth):
            x = self.layer(weights, i, self.activation(x) if i else x)
        return x


class Residual(Dense):
    """A perceptron beside a linear path, `direct.weight`. A layer of even width adds to its input.

    Sharp dependence is mostly linear, and a plain perceptron takes long to learn that exactly.
    """

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__(sizes, activation)
        shape = sizes[-1], sizes[0]
        start = partial(_random, shape, 0.1 / sizes[0] ** 0.5)
        self.sites.append(Weight("direct.weight", shape, start, sizes[0], 1, True))

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        *hidden, last = (partial(self.layer, weights, i) for i in range(self.depth))
        return last(added(hidden, self.activation, x)) + guides.linear(x, weights["direct.weight"])


def added(layers: Iterable[Callable[[Tensor], Tensor]], activation: nn.Module, x: Tensor) -> Tensor:
    """Through hidden layers, of which each after the first adds to its input if that is as wide."""
    for i, layer in enumerate(layers):
        out = activation(layer(x))
        x = out + x if i and out.shape == x.shape else out
    return x


def continuous_columns(x: Tensor) -> tuple[int, ...]:
    """The inputs of a table that take more than two values."""
    if x.dim() != 2 or not x.numel():
        return ()
    low, high = x.aminmax(dim=0)
    return tuple(((x > low) & (x < high)).any(0).nonzero()[:, 0].tolist())


def perceptron(sizes: Sequence[int], activation: str) -> nn.Sequential:
    """An ordinary multilayer perceptron, with no prior."""
    layers: list[nn.Module] = []
    for fan_in, units in pairwise(sizes):
        layers += [nn.Linear(fan_in, units), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])
