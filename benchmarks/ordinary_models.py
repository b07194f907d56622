"""Four small Pyro programs, written as a user would write them, on which to time `zoo.SVI`.

Each builder draws its data from torch's generator. Clear Pyro's parameter store before a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.optim import Adam, ClippedAdam, PyroOptim
from torch import Tensor, nn


@dataclass(frozen=True)
class Problem:
    """`SVI(model, guide, optim, loss).step(*args)` takes one step."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    optim: PyroOptim
    loss: ELBO
    args: tuple[Tensor, ...]


def hierarchical() -> Problem:
    """A regression on 400 rows with an intercept for each of 20 groups."""
    group, x = torch.randint(20, (400,)), torch.randn(400)
    y = torch.randn(20)[group] + 0.7 * x + 0.3 * torch.randn(400)

    def model(group: Tensor, x: Tensor, y: Tensor) -> None:
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("groups", 20):
            intercept = pyro.sample("intercept", dist.Normal(mean, spread))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(intercept[group] + slope * x, noise), obs=y)

    return Problem(model, AutoNormal(model), Adam({"lr": 0.01}), Trace_ELBO(), (group, x, y))


def logistic() -> Problem:
    """A logistic regression on 10 inputs, subsampling 100 of 1,000 rows."""
    x = torch.randn(1000, 10)
    y = torch.bernoulli(torch.sigmoid(x @ torch.randn(10)))

    def model(x: Tensor, y: Tensor) -> None:
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([10]).to_event(1))
        bias = pyro.sample("bias", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(y), subsample_size=100) as rows:
            pyro.sample("y", dist.Bernoulli(logits=x[rows] @ weight + bias), obs=y[rows])

    optim = ClippedAdam({"lr": 0.02, "lrd": 0.9999})
    return Problem(model, AutoNormal(model), optim, Trace_ELBO(), (x, y))


def mixture() -> Problem:
    """Three Normal components over 300 points, with the assignments summed out."""
    data = 4.0 * torch.randint(-1, 2, (300,)) + torch.randn(300)

    @config_enumerate
    def model(data: Tensor) -> None:
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        with pyro.plate("components", 3):
            locs = pyro.sample("locs", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(data)):
            component = pyro.sample("component", dist.Categorical(weights))
            pyro.sample("data", dist.Normal(locs[component], scale), obs=data)

    guide = AutoDelta(pyro.poutine.block(model, hide=["component"]))
    return Problem(model, guide, Adam({"lr": 0.05}), TraceEnum_ELBO(max_plate_nesting=1), (data,))


def vae() -> Problem:
    """An amortised 20-32-4 VAE on a batch of 64 binary rows."""
    x = torch.bernoulli(torch.sigmoid(torch.randn(64, 4) @ torch.randn(4, 20)))
    encoder = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 8))
    decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 20))

    def model(x: Tensor) -> None:
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(len(x), 4), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x: Tensor) -> None:
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(x)):
            loc, log_scale = encoder(x).chunk(2, dim=-1)
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

    return Problem(model, guide, Adam({"lr": 0.003}), TraceMeanField_ELBO(), (x,))


MODELS: dict[str, Callable[[], Problem]] = {
    "hierarchical": hierarchical,
    "logistic": logistic,
    "mixture": mixture,
    "vae": vae,
}
