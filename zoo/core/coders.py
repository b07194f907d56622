"""A VAE's encoders and decoders: dense, strided, on patches, and the user's own.

An encoder maps a row's features and inputs to a code: all means, then all log deviations.
A decoder maps a latent and inputs to the arguments of the likelihood.
"""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.core.networks import ACTIVATIONS, added, perceptron
from zoo.errors import DataError, first_line

Shape = tuple[int, ...]


class DenseEncoder(nn.Module):
    """A perceptron on a row's features, followed by its inputs."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.layers = perceptron(sizes, activation)

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        return self.layers(torch.cat([features, x], 1) if x.shape[1] else features)


def start_narrow(last: nn.Module) -> None:
    """Make an encoder's last layer give narrow Normals near zero."""
    weight, bias = (parameter.data for parameter in last.parameters())
    weight *= 0.2
    bias[len(bias) // 2 :] = -1


class ResidualEncoder(nn.Module):
    """The mirror of `networks.Residual`. It starts with narrow Normals near zero."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes[:-1]))
        self.last = nn.Linear(sizes[-2], sizes[-1])
        self.direct = nn.Linear(sizes[0], sizes[-1], bias=False)
        self.activation = ACTIVATIONS[activation]()
        self.direct.weight.data *= 0.2
        start_narrow(self.last)

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        rows = torch.cat([features, x], 1) if x.shape[1] else features
        return self.last(added(self.hidden, self.activation, rows)) + self.direct(rows)


def _pyramid(image: Shape) -> tuple[list[int], Shape]:
    """The filters of each halving down to under 8 pixels a side, and the shape that is left."""
    filters: list[int] = []
    _, rows, columns = image
    while not filters or max(rows, columns) >= 8:
        filters.append(min(16 * 2 ** len(filters), 64))
        rows, columns = (rows + 1) // 2, (columns + 1) // 2
    return filters, (filters[-1], rows, columns)


class ConvolutionalEncoder(nn.Module):
    """Strided convolutions that halve the image, then dense layers.

    `planes` is 2 if the pixels are followed by flags for the missing ones, and otherwise 1.
    """

    def __init__(
        self, image: Shape, planes: int, given: int, sizes: Sequence[int], activation: str
    ) -> None:
        super().__init__()
        filters, smallest = _pyramid(image)
        self._shape = (planes * image[0], *image[1:])
        self.halvings = nn.Sequential()
        for before, after in pairwise([self._shape[0], *filters]):
            self.halvings.extend([nn.Conv2d(before, after, 3, 2, 1), ACTIVATIONS[activation]()])
        self.head = DenseEncoder([math.prod(smallest) + given, *sizes], activation)

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        return self.head(self.halvings(features.unflatten(1, self._shape)).flatten(1), x)


class ConvolutionalDecoder(nn.Module):
    """The encoder's mirror, with `width` outputs for each pixel."""

    def __init__(self, image: Shape, width: int, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        filters, smallest = _pyramid(image)
        self._image, self._width = image, width
        self.layers = perceptron([*sizes, math.prod(smallest)], activation)
        self.layers.append(nn.Unflatten(1, smallest))
        for before, after in pairwise([*filters[::-1], width * image[0]]):
            doubling = nn.ConvTranspose2d(before, after, 4, 2, 1)
            self.layers.extend([ACTIVATIONS[activation](), doubling])

    def forward(self, z: Tensor) -> Tensor:
        planes = self.layers(z)[..., : self._image[1], : self._image[2]]
        return planes.reshape(len(z), self._width, -1).mT


class OwnEncoder(nn.Module):
    """A copy of the user's module, which gives a mean and a log variance, as a pair or joined.

    It takes images as (rows, C, H, W) if it can, and otherwise flat rows with any inputs after
    them. It stays in evaluation mode, so that no row's latent depends on the rest of its batch.
    """

    def __init__(
        self, module: nn.Module, features: int, given: int, image: Shape | None, latent: int
    ) -> None:
        super().__init__()
        self.module, self._features = copy.deepcopy(module).cpu().float().eval(), features
        shapes, failures = [image] * bool(image and not given) + [(features + given,)], []
        for self._shape in shapes:
            try:
                with torch.no_grad():
                    code = self(torch.zeros(2, features), torch.zeros(2, given))
            except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
                failures.append(f"on rows of shape {self._shape}: {first_line(error)}")
                continue
            if code.shape == (2, 2 * latent):
                return
            failures.append(f"on rows of shape {self._shape} it gives {code[0].numel()} numbers")
        raise DataError(
            f"The encoder must give a mean and a log variance for each of the {latent} latents, "
            f"but {'; and '.join(failures)}. Set `latent` to match, or change the module."
        )

    def train(self, mode: bool = True) -> "OwnEncoder":
        return self

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        rows = torch.cat([features[:, : self._features], x], 1)
        out = self.module(rows.unflatten(1, self._shape))
        loc, log_variance = out.flatten(1).chunk(2, 1) if isinstance(out, Tensor) else out
        return torch.cat([loc.flatten(1), log_variance.flatten(1) / 2], 1)


_FILTERS = 32
"""Features of each patch. More give finer detail, at a cost that grows as their square."""
_MOST_SIDE = 8
"""Patches along the longer side. A processor convolves a coarse grid far more efficiently."""


def _grid(image: Shape) -> tuple[int, list[int]]:
    """The side of a patch, and how many there are down and across."""
    patch = math.ceil(max(image[1:]) / _MOST_SIDE)
    return patch, [math.ceil(side / patch) for side in image[1:]]


class _Blocks(nn.Module):
    """Convolutions that each add to their input."""

    def __init__(self, count: int, activation: str) -> None:
        super().__init__()
        self.steps = nn.ModuleList(nn.Conv2d(_FILTERS, _FILTERS, 3, 1, 1) for _ in range(count))
        self.activation = ACTIVATIONS[activation]()

    def forward(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = x + step(self.activation(x))
        return self.activation(x)


class PatchEncoder(nn.Module):
    """Residual convolutions on a grid of patches, then dense layers. `planes` is as above."""

    def __init__(
        self, image: Shape, planes: int, given: int, sizes: Sequence[int], activation: str
    ) -> None:
        super().__init__()
        patch, (down, across) = _grid(image)
        self._shape = (planes * image[0], *image[1:])
        self._padding = 0, across * patch - image[2], 0, down * patch - image[1]
        overlap = patch // 2
        self.patches = nn.Conv2d(self._shape[0], _FILTERS, patch + 2 * overlap, patch, overlap)
        self.blocks = _Blocks(1, activation)
        self.head = DenseEncoder([_FILTERS * down * across + given, *sizes], activation)
        start_narrow(self.head.layers[-1])

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        grid = self.patches(F.pad(features.unflatten(1, self._shape), self._padding))
        grid = self.blocks(grid.contiguous(memory_format=torch.channels_last))
        return self.head(grid.permute(0, 2, 3, 1).flatten(1), x)


class PatchDecoder(nn.Module):
    """The encoder's mirror, with `width` outputs for each pixel."""

    def __init__(self, image: Shape, width: int, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self._image, self._width = image, width
        self._patch, self._grid = _grid(image)
        self.layers = perceptron([*sizes, _FILTERS * math.prod(self._grid)], activation)
        self.blocks = _Blocks(2, activation)
        self.pixels = nn.Conv2d(_FILTERS, width * image[0] * self._patch**2, 3, 1, 1)

    def forward(self, z: Tensor) -> Tensor:
        grid = self.layers(z).unflatten(1, (*self._grid, _FILTERS)).permute(0, 3, 1, 2)
        planes = F.pixel_shuffle(self.pixels(self.blocks(grid)), self._patch)
        return planes[..., : self._image[1], : self._image[2]].reshape(len(z), self._width, -1).mT
