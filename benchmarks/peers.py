"""The models that `speed.py` times, as users of other libraries would write them.

Each builder returns a function that takes a given number of training steps.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn

Trainer = Callable[[int], Any]

SIZES, BATCH = (8, 50, 50, 1), 128
LAYERS = list(enumerate(pairwise(SIZES)))


def _looping(step: Callable[[Tensor], Any], rows: int) -> Trainer:
    return lambda steps: [step(batch) for batch in torch.randint(rows, (steps, BATCH))]


def _descending(loss: Callable[[Tensor], Tensor], parameters: Any, rows: int) -> Trainer:
    optimiser = torch.optim.Adam(parameters, 1e-3)

    def step(batch: Tensor) -> None:
        optimiser.zero_grad()
        loss(batch).backward()
        optimiser.step()

    return _looping(step, rows)


def pyro_network(rows: int) -> Callable[..., Tensor]:
    def model(x: Tensor, y: Tensor | None = None) -> Tensor:
        for i, (fan_in, units) in LAYERS:
            w = pyro.sample(
                f"w{i}", dist.Normal(0, fan_in**-0.5).expand([units, fan_in]).to_event()
            )
            b = pyro.sample(f"b{i}", dist.Normal(0, 1).expand([units]).to_event())
            x = F.linear(x.relu() if i else x, w, b)
        noise = pyro.param("log_noise", torch.zeros(())).exp()
        with pyro.plate("rows", rows, subsample=torch.arange(len(x))):
            return pyro.sample("y", dist.Normal(x[:, 0], noise), obs=y)

    return model


def pyro_bnn(x: Tensor, y: Tensor) -> Trainer:
    model = pyro_network(len(x))
    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO())
    return _looping(lambda batch: svi.step(x[batch], y[batch]), len(x))


def numpyro_bnn(x: Tensor, y: Tensor) -> Trainer:
    import jax
    import numpyro
    from numpyro import distributions, infer

    inputs, outcomes = jax.numpy.asarray(x.numpy()), jax.numpy.asarray(y.numpy())

    def model(h: Any, observed: Any) -> None:
        for i, (fan_in, units) in LAYERS:
            prior = distributions.Normal(0, fan_in**-0.5).expand([fan_in, units])
            w = numpyro.sample(f"w{i}", prior.to_event())
            b = numpyro.sample(f"b{i}", distributions.Normal(0, 1).expand([units]).to_event())
            h = (jax.nn.relu(h) if i else h) @ w + b
        noise = jax.numpy.exp(numpyro.param("log_noise", 0.0))
        with numpyro.plate("rows", BATCH), numpyro.handlers.scale(scale=len(x) / BATCH):
            numpyro.sample("y", distributions.Normal(h[:, 0], noise), obs=observed)

    guide = infer.autoguide.AutoNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.Adam(1e-3), infer.Trace_ELBO())
    state = svi.init(jax.random.key(0), inputs[:BATCH], outcomes[:BATCH])

    @jax.jit
    def scan(state: Any, batches: Any) -> Any:
        return jax.lax.scan(
            lambda s, rows: svi.update(s, inputs[rows], outcomes[rows]), state, batches
        )

    def train(steps: int) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(scan(state, torch.randint(len(x), (steps, BATCH)).numpy()))

    return train


def bayesian_torch_bnn(x: Tensor, y: Tensor) -> Trainer:
    from bayesian_torch.layers import LinearReparameterization

    layers = nn.ModuleList(LinearReparameterization(*sizes) for _, sizes in LAYERS)
    log_noise = nn.Parameter(torch.zeros(()))

    def loss(batch: Tensor) -> Tensor:
        h, total = x[batch], 0
        for i, layer in enumerate(layers):
            h, kl = layer(h.relu() if i else h)
            total = total + kl / len(x)
        return total + (((h[:, 0] - y[batch]) / log_noise.exp()).square() / 2 + log_noise).mean()

    return _descending(loss, [*layers.parameters(), log_noise], len(x))


def _vae_networks() -> nn.ModuleList:
    shapes = ((784, 100), (50, 784))
    return nn.ModuleList(
        nn.Sequential(nn.Linear(a, 400), nn.ReLU(), nn.Linear(400, b)) for a, b in shapes
    )


def pyro_vae(pixels: Tensor) -> Trainer:
    encoder, decoder = _vae_networks()

    def model(x: Tensor) -> None:
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(0, 1).expand([50]).to_event())
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x: Tensor) -> None:
        loc, log_scale = pyro.module("encoder", encoder)(x).chunk(2, -1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

    svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO())
    return _looping(lambda batch: svi.step(pixels[batch]), len(pixels))


def torch_vae(pixels: Tensor) -> Trainer:
    encoder, decoder = both = _vae_networks()

    def loss(batch: Tensor) -> Tensor:
        x = pixels[batch]
        loc, log_scale = encoder(x).chunk(2, -1)
        logits = decoder(loc + log_scale.exp() * torch.randn_like(loc))
        kl = ((loc.square() + (2 * log_scale).exp() - 1) / 2 - log_scale).sum()
        return (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl) / len(x)

    return _descending(loss, both.parameters(), len(pixels))
