"""The variational autoencoder (Kingma and Welling 2014) as a Pyro program."""

import math
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import pyro_method
from torch import Tensor, nn

from zoo.contracts import Layout, TrainingDefaults
from zoo.models.latent import LatentProgram
from zoo.models.likelihood import Likelihood
from zoo.models.networks import Network
from zoo.models.priors import Priors
from zoo.models.vae.latent_space import LatentSpace, NormalMixture


class VAEModel(LatentProgram):
    """w ~ p(w);  zₙ ~ p(z);  yₙ ~ p(y | decoder(w, zₙ, xₙ)), with an encoder q(zₙ | yₙ, xₙ).

    The top latent is the site `z`, and any below it are `z0`, `z1`, ... from the data upwards.
    """

    free_bits = 0.0

    def __init__(
        self,
        layout: Layout,
        priors: Priors,
        decoder: Network,
        likelihood: Likelihood,
        encoder: nn.Module,
        space: LatentSpace,
    ) -> None:
        super().__init__(layout, priors, decoder, likelihood)
        self.encoder, self.space, self.latent = encoder, space, sum(space.sizes)
        likelihood.can_balance = False  # a latent, unlike an input, can take up a hard row
        decoder.learning_rate = 2e-3 if layout.image else 5e-3

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self.arguments(x, y)
        x = x.flatten(1)
        weights = self.global_model()
        with self.plate(x):
            z = self.space.descend(lambda layer, prior, _: self._sample(layer, prior), x)
            rows = self.likelihood(self.network(weights, self.feed(z, x)))
            return pyro.sample("y", rows, obs=y)

    @pyro_method
    def local_guide(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self.arguments(x, y)
        x = x.flatten(1)
        code = None if y is None else self._code(x, y)
        with self.plate(x):
            return self.space.descend(lambda layer, p, q: self._sample(layer, q or p), x, code)

    def _sample(self, layer: int, distribution: Any) -> Tensor:
        name = "z" if layer == len(self.space.sizes) - 1 else f"z{layer}"
        free = self.free_bits * math.log(2) * self.space.sizes[layer]
        with poutine.scale(scale=self.beta):
            return pyro.sample(name, distribution, infer={"free_nats": free})

    def _code(self, x: Tensor, y: Tensor) -> Tensor:
        return self.encoder(self.likelihood.features(y, self.layout.gaps), x.flatten(1))

    def defaults(self) -> TrainingDefaults:
        rows = self.layout.rows
        if self.layout.image is None and self.likelihood.columns <= 200:
            batch = 64 if self.importance_samples > 1 else 128
            stage = min(max(50 * rows // batch, 2000), 5000)
            return TrainingDefaults(batch_size=batch, stage=stage, kl_weights=(0.15, 0.4, 1.0))
        # A step is costly here, and with many rows the weights' KL matters little.
        many, stage = rows > 10_000, min(max(15 * rows // 128, 600), 4000)
        weights = (0.03,) if many else (0.03, 0.2, 1.0)
        return TrainingDefaults(stage=stage, doublings=2 if many else 3, kl_weights=weights)

    def augment(self, y: Tensor) -> Tensor:
        """Draw binary pixels afresh from their grey levels."""
        if self.layout.image and self.layout.families[0] == "bernoulli":
            return torch.where(y.isnan(), y, (torch.rand_like(y) < y).to(y.dtype))
        return y

    @property
    def top(self) -> int:
        return self.space.sizes[-1]

    @property
    def noise_size(self) -> int:
        return self.latent + bool(self.space.components)

    def feed(self, z: Tensor, x: Tensor) -> Tensor:
        return super().feed(z[..., : self.space.sizes[0]], x)

    def _layer_of(self, values: Tensor, layer: int) -> Tensor:
        return values[..., -self.latent :].split(self.space.sizes, -1)[layer]

    def from_prior(self, noise: Tensor, x: Tensor | None = None) -> Tensor:
        def draw(layer: int, prior: Any, _: None) -> Tensor:
            own = self._layer_of(noise, layer)
            if isinstance(prior, NormalMixture):
                return prior.from_noise(torch.cat([noise[..., :1], own], -1))
            return prior.mean + prior.stddev * own

        return self.space.descend(draw, noise[..., :0] if x is None else x)

    def from_top(self, top: Tensor) -> Tensor:
        last = len(self.space.sizes) - 1
        return self.space.descend(lambda layer, p, _: top if layer == last else p.mean, top)

    def log_prior(self, z: Tensor) -> Tensor:
        scores = []

        def score(layer: int, prior: Any, _: None) -> Tensor:
            scores.append(prior.log_prob(self._layer_of(z, layer)))
            return self._layer_of(z, layer)

        self.space.descend(score, z)
        return torch.stack(scores).sum(0)

    def propose(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self._propose(x, y, noise)[:2]

    def _propose(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also gives the top Normal's draws, whose density is cut off from its parameters."""
        ratios: list[Tensor] = []
        starts: list[Tensor] = []

        def draw(layer: int, prior: Any, guide: Any) -> Tensor:
            flowed = isinstance(guide, dist.TransformedDistribution)
            normal = guide.base_dist if flowed else guide
            z = normal.mean + normal.stddev * self._layer_of(noise, layer)
            if not starts:
                starts.append(z)
                normal = dist.Normal(normal.mean.detach(), normal.stddev.detach()).to_event(1)
            log_q = normal.log_prob(z)
            for step in guide.transforms if flowed else ():
                before, z = z, step(z)
                log_q = log_q - step.log_abs_det_jacobian(before, z)
            ratios.append(prior.log_prob(z) - log_q)
            return z

        z = self.space.descend(draw, x.flatten(1)[:, None], self._code(x, y)[:, None])
        return z, torch.stack(ratios).sum(0), starts[0]

    def importance_bound(self, x: Tensor, y: Tensor, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        """log (1/K) Σₖ p(y | zₖ)·(p(zₖ)/q(zₖ))^β for each row, and an estimate of its KL.

        The bound is that of Burda et al. (2016). Its plain gradient for the encoder drowns in
        noise as K grows, so the top Normal gets the doubly reparameterised one (Tucker et al.
        2019): with normalised weights w̃, each draw's path counts w̃·(1 − β + β·w̃) and not w̃.
        """
        weights, x, count = self.global_model(), self.given(x), self.importance_samples
        noise = torch.randn(len(y), count, self.latent, dtype=y.dtype, device=y.device)
        z, log_ratio, start = self._propose(x, y, noise)
        inputs = self.feed(z, x.flatten(1)[:, None])
        rows = self.likelihood(self.outputs_by_sample(weights, inputs))
        log_weights = rows.log_prob(y[:, None]) + beta * log_ratio
        if start.requires_grad:
            share = (1 - beta + beta * log_weights.detach().softmax(1))[..., None]
            start.register_hook(lambda slope: slope * share)
        return log_weights.logsumexp(1) - math.log(count), -log_ratio.detach().mean(1)
