"""A Normal mean with a Normal guide: the least program that a test can vary."""

import pyro
import pyro.distributions as dist
import torch

DATA = torch.linspace(-1, 3, 12)


def model(data, *_, prior=0.0, **__):
    mean = pyro.sample("mean", dist.Normal(prior, 1.0))
    with pyro.plate("rows", len(data)):
        pyro.sample("data", dist.Normal(mean, 1.0), obs=data)


def guide(*_, **__):
    # An initial value that is drawn at every step still uses up random numbers.
    loc = pyro.param("loc", torch.randn(()))
    scale = pyro.param("scale", torch.tensor(0.5), constraint=dist.constraints.positive)
    pyro.sample("mean", dist.Normal(loc, scale))


def build(cls, model=model, guide=guide, optim=None, loss=None):
    return cls(
        model, guide, optim or pyro.optim.Adam({"lr": 0.05}), loss or pyro.infer.Trace_ELBO()
    )


def steps(svi, count, *args, **kwargs):
    return [svi.step(*(args or (DATA,)), **kwargs) for _ in range(count)]
