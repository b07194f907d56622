"""The variational autoencoder (Kingma and Welling 2014) as a Pyro program."""

import math
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import pyro_method
from torch import Tensor, nn

from zoo.core.coders import PatchEncoder
from zoo.core.network_program import NetworkProgram
from zoo.core.networks import Network, Residual
from zoo.core.priors import Priors
from zoo.core.program import LatentProgram, shortcut
from zoo.core.schedule import Schedule
from zoo.data.batch import OUTCOME, Batch, Layout
from zoo.likelihoods import COUNTS
from zoo.likelihoods.likelihood import Likelihood
from zoo.models.vae.latent_space import LatentSpace

MANY_ROWS = 1500
"""From here a table has rows enough for wider networks, and needs no tuning."""
MANY_IMAGES = 10_000


def is_wide(layout: Layout) -> bool:
    """Whether rows need large networks. Counts, such as of genes, say little each and do not."""
    return sum(family not in COUNTS for family in layout.families) > 200


class VAEModel(NetworkProgram, LatentProgram):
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
        self.encoder, self.space = encoder, space
        likelihood.takes_beta_nll = False  # a latent, unlike an input, can take up a hard row
        decoder.learning_rate = 2e-3 if layout.image else 5e-3

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self.arguments(x, y)
        weights = self.global_model()
        with self.plate(x):
            z = self.space.descend(lambda layer, prior, _: self._sample(layer, prior), x)
            rows = self.likelihood(self.network(weights, self.feed(z, x)))
            return pyro.sample("y", rows, obs=y)

    @pyro_method
    def local_guide(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self.arguments(x, y)
        code = None if y is None else self._code(x, y)
        with self.plate(x):
            return self.space.descend(lambda layer, p, q: self._sample(layer, q or p), x, code)

    def _sample(self, layer: int, distribution: Any) -> Tensor:
        name = "z" if layer == len(self.space.sizes) - 1 else f"z{layer}"
        free = self.free_bits * math.log(2) * self.space.sizes[layer]
        with poutine.scale(scale=self.beta):
            return pyro.sample(name, distribution, infer={"free_nats": free})

    def _code(self, x: Tensor, y: Tensor) -> Tensor:
        return self.encoder(self.likelihood.features(y, self.layout.missing), x)

    def schedule(self) -> Schedule:
        rows, usual = self.layout.rows, super().schedule()
        residual = isinstance(self.network, Residual)
        if isinstance(self.encoder, PatchEncoder):
            return self._one_cycle(usual)
        if self.layout.image or is_wide(self.layout):
            # A step is costly here, and with many rows the weights' KL matters little.
            steps = min(max(15 * rows // 128, 600), 4000)
            if rows <= MANY_IMAGES:
                return self._tightening(usual, 0.03, (2 * steps, steps, steps))
            return self._tightening(usual, 0.03, (min(45 * rows // 128, 21_000),))
        batch = 64 if self.importance_samples > 1 else 128
        if not residual:
            steps = min(max(50 * rows // batch, 2000), 5000)
            usual = replace(usual, batch_size=batch)
            return self._tightening(usual, 0.15, (2 * steps, steps, steps))
        layers = [name for name in self.sites.shapes if name.endswith(".weight")][:-2]
        layers += [f"encoder.hidden.{at}.weight" for at in range(len(layers))]
        factors = {None: 2} | dict.fromkeys(layers, 3)
        usual = replace(usual, lr=0.01, muon=tuple(layers), rate_factors=factors)
        if rows < MANY_ROWS:
            usual = replace(usual, batch_size=min(rows, batch))
            return self._tightening(usual, 0.05, (450, 300, 300))
        # With its refit, a longer run would be compiled, which takes longer than the run itself.
        steps = min(max(rows // 4, 600), 2400)
        return self._tightening(replace(usual, batch_size=256), 0.03, (steps,))

    def _tightening(self, usual: Schedule, kl_weight: float, cycles: tuple[int, ...]) -> Schedule:
        """Regularisers start weak, or latents collapse. The KL weight is one by a third cycle."""
        weak = {"kl_weight": kl_weight, "p": 0.005, "prior_scale": 5.0}
        return replace(
            usual,
            cycles=cycles,
            patience=None,
            regularisers={**usual.regularisers, **weak},
            factor=kl_weight**-0.5,
            untuned={**usual.untuned, "kl_weight": kl_weight if self.has_hidden_layers else 1.0},
        )

    def _one_cycle(self, usual: Schedule) -> Schedule:
        """Muon moves every matrix but those next to the pixels and the latent."""
        encoder = {name: value.shape for name, value in self.encoder.named_parameters("encoder")}
        muon = {}
        for shapes in (encoder, self.sites.shapes):
            for name in [name for name, shape in shapes.items() if len(shape) > 1][1:-1]:
                muon[name] = 15 * max(1, shapes[name][0] / shapes[name][1:].numel()) ** 0.5
        steps = min(max(self.layout.rows // 5, 600), 12_000)
        return replace(
            usual.fixing(kl_weight=0.03, p=0.05, prior_scale=20.0),
            lr=3e-3,
            batch_size=min(self.layout.rows, 256),
            cycles=(steps,),
            patience=None,
            refit=False,
            # At these rates latents collapse if the warm-up is short.
            warm_up=min(0.25, max(0.1, 300 / steps)),
            rate_factors=dict.fromkeys([None, *self.sites.shapes], 5.0) | muon,
            muon=tuple(muon),
        )

    def augment(self, rows: Batch) -> Batch:
        """Draw binary pixels afresh from their grey levels."""
        if self.layout.image and self.layout.families[0] == "bernoulli":
            y = rows.y
            return replace(rows, y=torch.where(y.isnan(), y, (torch.rand_like(y) < y).to(y.dtype)))
        return rows

    @property
    def noise_size(self) -> int:
        return self.sites.latent + bool(self.space.components)

    def feed(self, z: Tensor, x: Tensor) -> Tensor:
        return super().feed(z[..., : self.space.sizes[0]], x)

    @shortcut
    def importance_bound(self, x: Tensor, y: Tensor, beta: Tensor | float) -> Tensor:
        """One pass of the encoder, noise per row, and a quieter gradient.

        The encoder's plain gradient drowns in noise as the samples grow, so the top Normal gets the
        doubly reparameterised one (Tucker et al. 2019): with normalised weights w̃, each draw's
        path counts w̃·(1 − β + β·w̃) and not w̃.
        """
        weights, count = self.global_model(), self.importance_samples
        x, ratios, starts = self.given(x).flatten(1), [], []

        def draw(layer: int, prior: Any, guide: Any) -> Tensor:
            flowed = isinstance(guide, dist.TransformedDistribution)
            normal = guide.base_dist if flowed else guide
            noise = torch.randn(len(y), count, *normal.event_shape, dtype=y.dtype, device=y.device)
            starts.append(z := normal.mean + normal.stddev * noise)
            if len(starts) == 1:
                normal = dist.Normal(normal.mean.detach(), normal.stddev.detach()).to_event(1)
            log_q = normal.log_prob(z)
            for step in guide.transforms if flowed else ():
                before, z = z, step(z)
                log_q = log_q - step.log_abs_det_jacobian(before, z)
            ratios.append(prior.log_prob(z) - log_q)
            return z

        z = self.space.descend(draw, x[:, None], self._code(x, y)[:, None])
        inputs, log_ratio = self.feed(z, x[:, None]), torch.stack(ratios).sum(0)
        if self.network.takes_samples:
            f = self.network(weights, inputs)
        else:  # Redrawing the weights between a row's samples would break the bound.
            with poutine.block(hide_types=["linear"]):
                f = self.network(weights, inputs.flatten(0, 1)).unflatten(0, (-1, count))
        log_weights = self.likelihood(f.transpose(0, 1)).log_prob(y).T + beta * log_ratio
        if starts[0].requires_grad:
            share = (1 - beta + beta * log_weights.detach().softmax(1))[..., None]
            starts[0].register_hook(lambda grad: grad * share)
        with self.plate(x):
            pyro.factor(OUTCOME, log_weights.logsumexp(1) - math.log(count))
        return -log_ratio.detach().mean(1)
