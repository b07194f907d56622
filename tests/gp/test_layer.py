"""Kernels against scikit-learn's, and the sparse layer against its own definition."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import kernels

from zoo.models.gp.layer import SparseLayer

REFERENCE = {
    "rbf": kernels.RBF(0.7),
    "matern32": kernels.Matern(0.7, nu=1.5),
    "matern52": kernels.Matern(0.7, nu=2.5),
    "periodic": kernels.ExpSineSquared(0.7, 2 * np.pi),
    "linear": kernels.DotProduct(0.0) * (1 / 0.7**2),
}
CHOICES = [*((name,) for name in REFERENCE), ("linear", "rbf", "periodic")]


def layer_and_prior(kernel, inducing=4):
    layer = SparseLayer("f", 1, 1, inducing, kernel, variance=2.0 * len(kernel))
    for part in layer.kernels:
        part.log_lengthscale.data.fill_(np.log(0.7))
    x = torch.linspace(-4, 4, 9)[:, None]
    return layer.requires_grad_(False), x, 2 * sum(REFERENCE[k](x.numpy()) for k in kernel)


@pytest.mark.parametrize("kernel", CHOICES)
def test_features_and_residual_add_up_to_the_kernel(kernel):
    layer, x, prior = layer_and_prior(kernel, inducing=9)
    weights = {"f.inducing": torch.zeros(1, 9)}
    features, residual = layer(weights).features(x)
    np.testing.assert_allclose(
        features.square().sum(1) + residual[:, 0], prior.diagonal(), 1e-4, 1e-4
    )
    layer.start_from(x)
    features, _ = layer(weights).features(x)
    np.testing.assert_allclose(features @ features.T, prior, atol=1e-3)


@pytest.mark.parametrize("kernel", CHOICES)
def test_paths_under_the_prior_have_the_kernel_as_covariance(kernel):
    layer, x, prior = layer_and_prior(kernel)
    paths = layer({"f.inducing": torch.randn(4000, 1, 4)} | layer.draw_paths(4000)).path(x)
    scale = np.sqrt(np.outer(prior.diagonal(), prior.diagonal()))
    assert (np.abs(np.cov(paths[..., 0].T) - prior) <= 4 * (2 / 4000) ** 0.5 * scale + 1e-4).all()


def test_paths_pass_through_the_inducing_values():
    layer, _, _ = layer_and_prior(("matern32",))
    given = layer({"f.inducing": torch.randn(50, 1, 4)} | layer.draw_paths(50))
    expected, _ = given.moments(layer.locations)
    np.testing.assert_allclose(given.path(layer.locations), expected, atol=0.01)


def test_the_gradient_through_the_factor_matches_finite_differences():
    layer, _, _ = layer_and_prior(("rbf", "linear"))
    weights, parameters = (
        {"f.inducing": torch.randn(1, 4).double()},
        ("moves", "parts.0.log_lengthscale"),
    )

    def whiten(*values):
        given = torch.func.functional_call(
            layer.double(), dict(zip(parameters, values, strict=True)), (weights,)
        )
        return given.whiten

    start = [layer.get_parameter(name).double().clone().requires_grad_() for name in parameters]
    assert torch.autograd.gradcheck(whiten, start, atol=1e-4)
