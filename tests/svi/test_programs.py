"""Networks with priors, correlation matrices and flows follow Pyro from a graph."""

from functools import partial

import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from pyro.infer import autoguide
from pyro.nn import PyroModule, PyroSample

from tests.svi.programs import DATA, build, model, steps

POINTS = torch.stack([DATA, DATA.cos(), -2 * DATA], -1)  # some lie outside a spline's bounds

FLOWS = {
    "spline": T.spline,
    "quadratic_spline": partial(T.spline, order="quadratic"),
    "spline_coupling": T.spline_coupling,
    "spline_autoregressive": T.spline_autoregressive,
    "affine_autoregressive": T.affine_autoregressive,
    "affine_coupling": T.affine_coupling,
    "householder": T.householder,
    "batchnorm": T.batchnorm,
}
WITHOUT_INVERSE = {
    "planar": T.planar,
    "radial": T.radial,
    "sylvester": T.sylvester,
    "block_autoregressive": T.block_autoregressive,
    "neural_autoregressive": T.neural_autoregressive,
}


def slowly():
    return pyro.optim.SGD({"lr": 1e-3}, {"clip_norm": 10.0})


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = PyroModule[torch.nn.Linear](2, 1)
        self.layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
        self.layer.bias = PyroSample(lambda _: dist.Normal(0.0, 1.0).expand([1]).to_event(1))

    @PyroSample
    def noise(self):
        return dist.Uniform(0.0, 10.0, validate_args=True)

    def forward(self, points):
        mean, noise = self.layer(points[:, :2])[:, 0], self.noise
        with pyro.plate("rows", len(points)):
            pyro.sample("y", dist.Normal(mean, noise), obs=points[:, 2])


@pytest.mark.parametrize("guide", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
def test_a_network_with_priors_and_a_prior_that_is_replaced(agree, guide):
    def script(cls):
        net = Network()
        svi = build(cls, net, guide(net))
        yield from steps(svi, 5, POINTS)
        net.layer.weight = PyroSample(dist.Laplace(1.0, 0.1).expand([1, 2]).to_event(2))
        yield from steps(svi, 4, POINTS)

    assert agree(script) == 2 + 2


@pytest.mark.parametrize(
    ("prior", "guide"),
    [
        (dist.LKJCholesky, autoguide.AutoNormal),
        (dist.LKJCholesky, autoguide.AutoMultivariateNormal),
        (dist.LKJ, autoguide.AutoDelta),
        (dist.LKJ, autoguide.AutoNormal),
    ],
)
def test_correlation_priors(agree, prior, guide):
    def correlated(points):
        matrix = pyro.sample("matrix", prior(3, torch.tensor(2.0)))
        form = "covariance_matrix" if prior is dist.LKJ else "scale_tril"
        with pyro.plate("rows", len(points)):
            pyro.sample("x", dist.MultivariateNormal(torch.zeros(3), **{form: matrix}), obs=points)

    def script(cls):
        return steps(build(cls, correlated, guide(correlated), slowly()), 6, POINTS)

    assert agree(script) == 3


@pytest.mark.parametrize("name", ["iaf", *FLOWS, *WITHOUT_INVERSE])
def test_flows_as_guides(agree, name):
    def located(points):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        pyro.sample("x", dist.Normal(mean, 1.0).expand(points.shape).to_event(2), obs=points)

    def script(cls):
        if name == "iaf":
            guide = autoguide.AutoIAFNormal(located, num_transforms=2)
        else:
            flow = partial(T.iterated, 2, (FLOWS | WITHOUT_INVERSE)[name])
            guide = autoguide.AutoNormalizingFlow(located, flow)
        return steps(build(cls, located, guide, slowly()), 6, POINTS)

    assert agree(script) == 3


@pytest.mark.parametrize("name", FLOWS)
def test_flows_as_densities(agree, name):
    def script(cls):
        flow = FLOWS[name](3)
        base = dist.Normal(torch.zeros(3), 1.0).to_event(1)
        density = dist.TransformedDistribution(base, [flow, T.Permute(torch.tensor([2, 0, 1]))])

        def observed(_):
            pyro.module("flow", flow)
            with pyro.plate("rows", len(POINTS)):
                pyro.sample("x", density, obs=POINTS)

        svi = build(cls, observed, lambda _: None, slowly())
        for _ in range(6):
            yield svi.step(DATA)
            density.clear_cache()

    assert agree(script) == 3


@pytest.mark.parametrize(
    "select",
    [
        lambda data, keep: data[keep > 0],
        lambda data, keep: data * keep.sum().item(),
        lambda data, keep: data * keep.tolist()[0],
        lambda data, keep: data + data[keep[0]],
    ],
)
def test_a_closed_over_tensor_that_is_read_may_change(agree, select):
    def script(cls):
        keep = torch.arange(12) % 2
        svi = build(cls, lambda data: model(select(data, keep)))
        yield from steps(svi, 4)
        keep.numpy()[0] = 1  # leaves the tensor's version as it was
        yield from steps(svi, 3)
        keep = keep.clone()
        yield svi.step(DATA)
        keep = torch.arange(12) % 3 + 2
        yield from steps(svi, 3)

    assert agree(script) == 1 + 1 + 1 + 1
