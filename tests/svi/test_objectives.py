"""Under one seed, graphs follow Pyro. Three steps of each run are Pyro's own."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO

from benchmarks.ordinary_models import MODELS
from tests.svi.programs import DATA, build, steps


@pytest.mark.parametrize("name", MODELS)
def test_ordinary_models(agree, name):
    def script(cls):
        problem = MODELS[name]()
        svi = cls(problem.model, problem.guide, problem.optim, problem.loss)
        yield from steps(svi, 10, *problem.args)
        yield svi.evaluate_loss(*problem.args)

    assert agree(script) == 7


@pytest.mark.parametrize(("elbo", "vectorize"), [(Trace_ELBO, False), (TraceMeanField_ELBO, True)])
def test_particles(agree, elbo, vectorize):
    def script(cls):
        optim = pyro.optim.SGD({"lr": 0.01})  # unlike Adam, shows a gradient's scale
        loss = elbo(num_particles=2, vectorize_particles=vectorize)
        return steps(build(cls, optim=optim, loss=loss), 6)

    assert agree(script) == 3


@pytest.mark.parametrize(
    ("elbo", "infer"), [(Trace_ELBO, {}), (TraceEnum_ELBO, {"enumerate": "parallel"})]
)
def test_discrete_guide_with_an_impossible_value(agree, elbo, infer):
    possible = torch.tensor([0.0, 0.0, -torch.inf])

    def model(data):
        with pyro.plate("rows", len(data)):
            k = pyro.sample("k", dist.Categorical(logits=possible))
            pyro.sample("data", dist.Normal(2.0 * k, 1.0), obs=data)

    def guide(data):
        logits = pyro.param("logits", torch.zeros(len(data), 3))
        with pyro.plate("rows", len(data)):
            pyro.sample("k", dist.Categorical(logits=logits + possible), infer=infer)

    def script(cls):
        loss = elbo(num_particles=2, vectorize_particles=True)
        return steps(build(cls, model, guide, pyro.optim.SGD({"lr": 0.1}), loss), 6)

    assert agree(script) == 3


def test_subsampled_parameters_and_gamma_draws(agree):
    def model(data):
        with pyro.plate("rows", len(data)) as rows:
            rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
            pyro.sample("data", dist.Normal(0.0, rate.rsqrt()), obs=data[rows])

    def guide(data):
        with pyro.plate("rows", len(data), subsample_size=3):
            shape = pyro.param("shape", torch.ones(len(data)), event_dim=0)
            pyro.sample("rate", dist.Gamma(shape.exp(), 2.0))

    assert agree(lambda cls: steps(build(cls, model, guide), 8)) == 5


def test_annealing_an_enumerated_model(agree):
    def model(data, beta):
        locs = pyro.param("locs", torch.tensor([-1.0, 1.0]))
        with pyro.poutine.scale(scale=beta), pyro.plate("rows", len(data)):
            k = pyro.sample("k", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
            pyro.sample("data", dist.Normal(locs[k], 1.0), obs=data)

    def script(cls):
        svi = build(cls, model, lambda *_: None, loss=TraceEnum_ELBO())
        return [svi.step(DATA, step / 6) for step in range(1, 7)]

    assert agree(script) == 3
