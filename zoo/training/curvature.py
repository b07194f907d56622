"""The Gauss-Newton curvature that completes a Laplace approximation."""

import torch
from pyro import poutine
from torch import Tensor

from zoo.training.member import Member

_SCORES = 16_384
_BLOCK = 512


def add_curvature(member: Member, x: Tensor, y: Tensor, kl_weight: float) -> None:
    """Set the guide's precision to Σₙ Jₙᵀ Fₙ Jₙ / kl_weight plus the prior's.

    J is the network's Jacobian and F the likelihood's Fisher information, so the sum is the
    expected outer product of the score for outcomes drawn from the model. It is estimated that
    way, which serves every likelihood. A Laplace prior counts as the Normal of equal variance.
    """
    model, guide = member.model, member.shared
    mode = guide.loc.detach()

    def pull_back(inputs: Tensor, score: Tensor) -> Tensor:
        def along(flat: Tensor) -> Tensor:
            return (model.network(guide.mode(flat), inputs[None]) * score).sum()

        return torch.func.grad(along)(mode)

    passes = torch.randperm(len(x)).repeat(max(1, _SCORES // len(x)))[: 4 * _SCORES]
    fisher = mode.new_zeros(len(mode), len(mode), dtype=torch.float64)
    for rows in passes.split(_BLOCK):
        with torch.no_grad():
            noise = torch.randn(len(rows), 1, model.noise_size).to(mode)
            inputs, _ = model.network_inputs(x[rows], y[rows], noise)
            f = model.network(guide.mode(), inputs)
            drawn = torch.where(y[rows].isnan(), y[rows], model.likelihood(f).sample())
        with torch.enable_grad():
            (score,) = torch.autograd.grad(
                model.likelihood(f.requires_grad_()).log_prob(drawn).sum(), f
            )
        with torch.no_grad():
            scores = torch.vmap(pull_back)(inputs, score).double()
        fisher.addmm_(scores.T, scores)
    with torch.no_grad():
        priors = poutine.trace(model.global_model).get_trace().nodes
        variance = torch.cat([priors[name]["fn"].variance.reshape(-1) for name in guide.mode()])
    fisher *= len(x) / len(passes) / kl_weight
    fisher.diagonal().add_(1 / variance)
    guide.set_precision(fisher)
