"""The variational autoencoder (Kingma and Welling 2014), with a prior on its decoder."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import pyro_method
from torch import Tensor, nn

from guides.sites import Amortised
from zoo.models.likelihood import Likelihood
from zoo.models.networks import Dense, perceptron
from zoo.models.priors import Priors
from zoo.models.program import Layout, Program
from zoo.models.recipe import NetworkRecipe, is_positive, require


class VAEModel(Program, Amortised):
    """w ~ p(w);  zₙ ~ N(0, I);  yₙ ~ p(y | decoder(w, zₙ, xₙ)), with an encoder q(zₙ | yₙ, xₙ).

    A model built without an outcome is called as `model(data)`.
    """

    def __init__(
        self,
        layout: Layout,
        priors: Priors,
        decoder: Dense,
        likelihood: Likelihood,
        encoder: nn.Module,
        latent: int,
        beta: float,
    ) -> None:
        super().__init__(layout, priors, decoder, likelihood)
        self.encoder, self.latent, self.beta = encoder, latent, beta
        decoder.learning_rate = 2e-3 if layout.image else 5e-3

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self._arguments(x, y)
        weights = self.global_model()
        with self.plate(x):
            with poutine.scale(scale=self.beta):
                z = pyro.sample("z", self.latent_prior())
            rows = self.likelihood(self.network(weights, _join(z, x)))
            return pyro.sample("y", rows, obs=y)

    @pyro_method
    def local_guide(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self._arguments(x, y)
        with self.plate(x), poutine.scale(scale=self.beta):
            return pyro.sample("z", self.latent_prior() if y is None else self.encode(x, y))

    def _arguments(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.layout.inputs is None and y is None and x.numel():
            x, y = x.new_zeros(len(x), 0), x
        return self.given(x), self.observed(y)

    def latent_prior(self) -> dist.Distribution:
        zero = self.priors.scale.new_zeros(self.latent)
        return dist.Normal(zero, zero + 1).to_event(1)

    def encode(self, x: Tensor, y: Tensor) -> dist.Distribution:
        features = _join(self.likelihood.features(y, self.layout.gaps), x)
        loc, log_scale = self.encoder(features).chunk(2, -1)
        return dist.Normal(loc, log_scale.clamp(-12, 3).exp()).to_event(1)

    def augment(self, y: Tensor) -> Tensor:
        """Draw binary pixels afresh from their grey levels."""
        if self.layout.image and self.layout.families[0] == "bernoulli":
            return torch.where(y.isnan(), y, (torch.rand_like(y) < y).to(y.dtype))
        return y

    def network_inputs(self, x: Tensor, y: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        prior = self.latent_prior()
        q = prior.expand([len(x)]) if y is None else self.encode(x, y)
        z = q.mean + q.stddev * noise.transpose(0, 1)
        log_ratio = prior.log_prob(z) - q.log_prob(z)
        given = x.repeat_interleave(len(z), 0)
        return _join(z.transpose(0, 1).flatten(0, 1), given), log_ratio.T


def _join(values: Tensor, x: Tensor) -> Tensor:
    return (
        torch.cat([values, x.flatten(1).expand(*values.shape[:-1], -1)], -1)
        if x.shape[1]
        else values
    )


@dataclass(frozen=True, kw_only=True)
class VAE(NetworkRecipe):
    """A variational autoencoder for tables and images.

    latent: the size of each row's latent.
    hidden: the encoder's layer sizes, which the decoder mirrors; `()` is probabilistic PCA.
    prior: "normal" or "laplace", on the decoder's weights.
    noise: a fixed standard deviation in the data's units, or "shared", "per-column" or
        "input-dependent".
    beta: the weight of each row's KL.
    """

    latent: int = 8
    beta: float = 1.0

    is_latent: ClassVar[bool] = True
    guide: ClassVar[str] = "mean-field"

    def __post_init__(self) -> None:
        super().__post_init__()
        require("latent", self.latent, is_positive(self.latent, True), "a positive whole number")
        require("beta", self.beta, is_positive(self.beta), "a positive number")
        object.__setattr__(self, "latent", int(self.latent))
        object.__setattr__(self, "beta", float(self.beta))

    def settle(self, layout: Layout, compact: bool = False) -> Self:
        hidden = self.hidden
        if hidden == "auto":
            width = 256 if len(layout.families) > 200 else 64
            hidden = (16,) if compact else (width, width)
        noise = self.noise
        if noise == "auto":
            noise = "shared" if layout.image else "per-column"
        activation = "silu" if self.activation == "auto" else self.activation
        return replace(self, hidden=hidden, noise=noise, activation=activation)

    def program(self, layout: Layout, learn_prior: bool = False) -> VAEModel:
        assert not isinstance(self.hidden, str)
        likelihood, given = self._likelihood(layout), math.prod(layout.inputs or (0,))
        features = likelihood.features(layout.example()[1], layout.gaps).shape[1]
        encoder = perceptron([features + given, *self.hidden, 2 * self.latent], self.activation)
        decoder = Dense(
            [self.latent + given, *self.hidden[::-1], likelihood.width], self.activation
        )
        priors = self._priors(decoder, learn_prior)
        return VAEModel(layout, priors, decoder, likelihood, encoder, self.latent, self.beta)
