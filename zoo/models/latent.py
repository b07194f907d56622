"""The contract of a model with a latent for each row."""

import math

import torch
from pyro import poutine
from torch import Tensor

from guides.sites import Amortised
from zoo.models.program import Program


class LatentProgram(Program, Amortised):
    """w ~ p(w);  zₙ ~ p(z);  yₙ ~ p(y | network(w, zₙ, xₙ)), with a guide q(zₙ | yₙ, xₙ).

    A model built without an outcome is called as `model(data)`. Below, z is (..., latent) and
    `noise` is standard Normal, (rows or 1, samples, noise_size). The prior is N(0, I) unless a
    subclass says otherwise.
    """

    encodes_gaps = False
    """Whether `propose` is close to the posterior of a row with gaps, as it is of a whole one."""

    @property
    def top(self) -> int:
        """The size of the latent that users see, which is the last part of z."""
        return self.latent

    def from_prior(self, noise: Tensor, x: Tensor | None = None) -> Tensor:
        """x (rows, 1, inputs) is needed only by a model with inputs."""
        return noise

    def from_top(self, top: Tensor) -> Tensor:
        """The typical z that has this last part."""
        return top

    def log_prior(self, z: Tensor) -> Tensor:
        return -0.5 * (z.square() + math.log(2 * math.pi)).sum(-1)

    def propose(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Draws z (rows, samples, latent) from q, and log p(z)/q(z) (rows, samples)."""
        raise NotImplementedError

    def feed(self, z: Tensor, x: Tensor) -> Tensor:
        """The network's input, from z and flat inputs x whose leading axes broadcast against it."""
        if self.layout.inputs is None:
            return z
        return torch.cat([z, x.expand(*z.shape[:-1], -1)], -1)

    def arguments(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.layout.inputs is None and y is None and x.numel():
            x, y = x.new_zeros(len(x), 0), x
        return self.given(x), self.observed(y)

    def network_inputs(self, x: Tensor, y: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        if y is None:
            z = self.from_prior(noise, x.flatten(1)[:, None]).expand(len(x), -1, -1)
            log_ratio = z.new_zeros(z.shape[:2])
        else:
            z, log_ratio = self.propose(x, y, noise)
        return self.feed(z, x.flatten(1)[:, None]).flatten(0, 1), log_ratio

    def outputs_by_sample(self, weights: dict[str, Tensor], inputs: Tensor) -> Tensor:
        """The network on (rows, samples, features), with one weight draw for all of a row.

        Redrawing the weights between a row's importance samples would break the bound.
        """
        if self.network.takes_samples:
            return self.network(weights, inputs)
        with poutine.block(hide_fn=lambda message: message["type"] == "linear"):
            return self.network(weights, inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
