"""Networks as functions of weights that someone else has sampled."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import guides
from zoo.models.priors import Weight, Weights

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
}


class Network(nn.Module):
    """`network(weights, x)` gives outputs (rows, width)."""

    sites: list[Weight]
    vectorised = True
    """Whether it is best run over many weight draws at once, with `vmap`."""

    def refresh(self, weights: Weights, x: Tensor) -> None:
        """Recompute anything that the network remembers about its training inputs."""


def _random(shape: tuple[int, ...], deviation: float) -> Tensor:
    return deviation * torch.randn(shape)


class Dense(Network):
    """A multilayer perceptron, with sites `layer{i}.weight` (out, in) and `layer{i}.bias`."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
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

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for i in range(self.depth):
            x = self.activation(x) if i else x
            x = guides.linear(x, weights[f"layer{i}.weight"], weights[f"layer{i}.bias"])
        return x


def perceptron(sizes: Sequence[int], activation: str) -> nn.Sequential:
    """An ordinary multilayer perceptron, with no prior."""
    layers: list[nn.Module] = []
    for fan_in, units in pairwise(sizes):
        layers += [nn.Linear(fan_in, units), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def convolutional(
    shape: Sequence[int], hidden: Sequence[int], width: int, activation: str
) -> nn.Sequential:
    """3×3 convolutions that halve an image (C, H, W) to under 8 pixels a side, then dense layers."""
    channels, rows, columns = shape
    layers: list[nn.Module] = []
    filters = 16
    while not layers or max(rows, columns) >= 8:
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)]
        layers.append(ACTIVATIONS[activation]())
        channels, rows, columns = filters, (rows + 1) // 2, (columns + 1) // 2
        filters = min(2 * filters, 64)
    head = perceptron([channels * rows * columns, *hidden, width], activation)
    return nn.Sequential(*layers, nn.Flatten(), *head)
