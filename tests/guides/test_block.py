"""The block-diagonal Normal against torch's multivariate one."""

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import kl_divergence

from guides.block import Blocks


@pytest.fixture
def blocks():
    loc, scale = torch.randn(2, 3), torch.rand(2, 3) + 0.5
    factor = torch.randn(2, 3, 3).tril(-1) + scale.diag_embed()
    return Blocks(loc, scale, factor), dist.MultivariateNormal(loc, scale_tril=factor)


def test_density_and_kl_are_those_of_each_output_summed(blocks):
    q, each = blocks
    draws = q.expand([5]).rsample()
    torch.testing.assert_close(q.log_prob(draws), each.log_prob(draws).sum(1))
    prior = dist.MultivariateNormal(torch.zeros(3), 4 * torch.eye(3))
    found = kl_divergence(q, dist.Normal(0.0, 2.0).expand([2, 3]).to_event(2))
    torch.testing.assert_close(found, kl_divergence(each, prior).sum())


def test_draws_are_correlated_within_an_output_only(blocks):
    q, each = blocks
    spread = q.variance.sqrt().flatten()
    error = q.rsample((20_000,)).flatten(1).T.cov() - torch.block_diag(*each.covariance_matrix)
    assert (error / spread.outer(spread)).abs().max() < 4 * (2 / 20_000) ** 0.5
