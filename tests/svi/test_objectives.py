"""Under one seed, graphs follow Pyro. Three steps of each run are Pyro's own."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import RenyiELBO, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO

from benchmarks.ordinary_models import MODELS
from tests.svi.programs import DATA, build, steps


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ordinary_models(agree, name):
    def script(cls):
        problem = MODELS[name]()
        svi = cls(problem.model, problem.guide, problem.optim, problem.loss)
        yield from steps(svi, 10, *problem.args)
        yield svi.evaluate_loss(*problem.args)

    assert agree(script) == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("elbo", "vectorize"),
    [
        (Trace_ELBO, False),
        (TraceMeanField_ELBO, True),
        (TraceGraph_ELBO, True),
        (RenyiELBO, False),
        (partial(RenyiELBO, alpha=0.5), True),
    ],
)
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


@pytest.mark.parametrize(
    ("baseline", "particles", "optimiser"),
    [
        ("none", 1, pyro.optim.SGD),
        ("average", 1, pyro.optim.SGD),
        ("average", 2, pyro.optim.RMSprop),
        ("network", 1, pyro.optim.SGD),
        ("value", 1, pyro.optim.SGD),
        ("both", 2, pyro.optim.Adam),
    ],
)
def test_score_function_baselines(agree, baseline, particles, optimiser):
    def model(data):
        shift = pyro.sample("shift", dist.Bernoulli(0.5))
        with pyro.plate("rows", len(data)):
            k = pyro.sample("k", dist.Categorical(torch.ones(2)))
            mean = pyro.sample("mean", dist.Normal(torch.tensor([0.0, 2.0])[k], 1.0))
            pyro.sample("data", dist.Normal(mean + shift, 1.0), obs=data)

    def script(cls):
        net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Flatten(0))

        def guide(data):
            options = {"use_decaying_avg_baseline": baseline in ("average", "both")}
            if baseline in ("network", "both"):
                options["nn_baseline"] = pyro.module("net", net)
                options["nn_baseline_input"] = data[:, None]
            if baseline == "value":
                options["baseline_value"] = pyro.param("value", torch.zeros(len(data)))
            pyro.sample("shift", dist.Bernoulli(logits=pyro.param("shift_logit", torch.zeros(()))))
            with pyro.plate("rows", len(data)):
                logits = pyro.param("logits", torch.zeros(len(data), 2))
                k = pyro.sample("k", dist.Categorical(logits=logits), infer={"baseline": options})
                pyro.sample("mean", dist.Normal(pyro.param("locs", torch.zeros(2))[k], 1.0))

        svi = build(cls, model, guide, optimiser({"lr": 0.01}), TraceGraph_ELBO(particles))
        yield from steps(svi, 6)
        yield from steps(build(pyro.infer.SVI, model, guide, svi.optim, TraceGraph_ELBO()), 1)
        yield from steps(svi, 2)

    assert agree(script) == 3 + 2


@pytest.mark.slow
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
