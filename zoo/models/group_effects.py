"""A partly pooled effect for each group of rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

_START, _PRIOR = 0.5, 1.5
"""τ at first, and the scale of its half-Normal prior, in units of an output."""


class GroupEffects(nn.Module):
    """u_g = τ·z_g with z_g ~ N(0, 1), along each of `directions` of the likelihood's arguments.

    q(z_g) = N(loc, scale²) is fitted here, whatever the guide of the weights: under a point guide
    τ would collapse. A group that training did not see has the prior.
    """

    directions: Tensor
    sizes: Tensor
    level: Tensor
    """The mean of z over the groups. It is zero in training, which leaves the level to f."""
    tau_error: Tensor
    """The posterior deviation of log τ."""

    def __init__(self, count: int, directions: Tensor) -> None:
        super().__init__()
        self.register_buffer("directions", directions)
        self.register_buffer("sizes", torch.ones(count))
        self.register_buffer("level", torch.zeros(len(directions)))
        self.register_buffer("tau_error", torch.zeros(len(directions)))
        self.loc = nn.Parameter(torch.zeros(count, len(directions)))
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(0.5)))
        self.log_tau = nn.Parameter(torch.full((len(directions),), math.log(_START)))

    def start_from(self, group: Tensor, counts: Tensor, units: Tensor) -> None:
        self.sizes.zero_().index_add_(0, group, counts)
        self.directions[:] = self.directions.sign() * units

    def of(self, group: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of each row's z."""
        count = len(self.sizes)
        seen, at = (group < count)[:, None], group.clamp(max=count - 1)
        loc = (self.loc - self.loc.mean(0) + self.level).index_select(0, at)
        return loc * seen, (self.log_scale.index_select(0, at) * seen).exp()

    def hold(self, loc: Tensor, scale: Tensor) -> None:
        self.loc.data[:], self.log_scale.data[:], self.level[:] = loc, scale.log(), loc.mean(0)

    def moved(self, z: Tensor) -> Tensor:
        return (self.log_tau.exp() * z) @ self.directions

    def forward(self, group: Tensor, noise: Tensor | None) -> Tensor:
        loc, scale = self.of(group)
        return self.moved(loc if noise is None else loc + scale * noise)

    def cost(self, group: Tensor, drawn: bool) -> Tensor:
        """A row's share of its group's KL, or of −log p(z) if z is taken at its mean."""
        loc, scale = self.of(group)
        total = divergence(loc, scale if drawn else torch.ones_like(scale))
        return total / self.sizes.index_select(0, group.clamp(max=len(self.sizes) - 1))

    @torch.no_grad()
    def conditioned(
        self, score: Callable[[Tensor], Tensor], group: Tensor, passes: int, learn_tau: bool = False
    ) -> tuple[Tensor, Tensor]:
        """q(z) for groups numbered from zero, given each row's log likelihood `score(change)`.

        Each pass fits a parabola to a group's log likelihood at the three Gauss-Hermite nodes of
        its present q, and multiplies that Normal by the prior.
        """
        loc = self.loc.new_zeros(int(group.max()) + 1, len(self.directions), dtype=torch.float64)
        scale, nodes = torch.full_like(loc, 0.5), loc.new_tensor([-1.0, 0.0, 1.0]) * 3**0.5
        for _ in range(passes):
            for k in range(loc.shape[1]):
                z = loc.repeat(3, 1, 1)
                z[..., k] += nodes[:, None] * scale[:, k]
                scores = score(self.moved(z.to(self.loc))[:, group]).double()
                low, middle, high = loc.new_zeros(3, len(loc)).index_add_(1, group, scores)
                step = nodes[2] * scale[:, k]
                precision = ((2 * middle - low - high) / step.square()).clamp(min=0)
                pull = (high - low) / (2 * step) + precision * loc[:, k]
                if learn_tau:
                    factor = self._refit_tau(k, pull, precision)
                    pull, precision = pull * factor, precision * factor**2
                    loc[:, k] /= factor
                loc[:, k] += (pull / (1 + precision) - loc[:, k]).nan_to_num().clamp(-2, 2)
                scale[:, k] = (1 + precision).rsqrt().nan_to_num(1.0).clamp(min=1e-3)
        return loc.to(self.loc), scale.to(self.loc)

    def _refit_tau(self, k: int, pull: Tensor, precision: Tensor) -> Tensor:
        """Set τ² to its posterior mean, which a new group's spread needs. Returns τ's factor."""
        before = self.log_tau[k].exp()
        tau = torch.logspace(-3, 1, 400).to(pull)
        log_posterior = tau.log() - (tau / _PRIOR).square() / 2
        for a, h in zip(pull.split(4096), precision.split(4096), strict=True):
            ratio = (tau / before).square()[:, None]
            log_posterior += (ratio * a.square() / (1 + ratio * h) - (ratio * h).log1p()).sum(1) / 2
        weights = log_posterior.softmax(0)
        self.log_tau[k] = (weights @ tau.square()).log() / 2
        self.tau_error[k] = (weights @ (tau.log() - weights @ tau.log()).square()).sqrt()
        return self.log_tau[k].exp() / before


def divergence(loc: Tensor, scale: Tensor) -> Tensor:
    """KL(N(loc, scale²) ‖ N(0, 1)), summed over the directions."""
    return ((loc.square() + scale.square() - 1) / 2 - scale.log()).sum(-1)
