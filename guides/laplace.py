"""The Laplace approximation, with a curvature that is supplied after training."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoLaplaceApproximation
from torch import Tensor
from torch.distributions import biject_to

from guides.base import GlobalGuide, Site, is_real


class GaussNewtonLaplace(GlobalGuide, AutoLaplaceApproximation):
    """A point while it trains, and N(mode, precision⁻¹) once `set_curvature` has been called.

    The exact Hessian that Pyro uses is indefinite away from a mode, so the caller supplies a
    Gauss-Newton matrix. That describes the network linearised at the mode (Immer et al. 2021),
    and predictions must go through the linearised network too.
    """

    needs_curvature = True

    def set_curvature(self, fisher: Callable[..., Tensor], priors: Mapping[str, Any]) -> None:
        """Each prior counts as the Normal of equal variance, on the unconstrained scale."""
        precision = fisher(self.loc.detach(), self._by_site)
        variances = [_variance(priors[name]).detach().flatten() for name in self.mean_weights()]
        precision.diagonal().add_(1 / torch.cat(variances))
        # With J the reversal, chol(J P J) = L gives the lower factor J L⁻ᵀ J of P⁻¹.
        factor = torch.linalg.cholesky(precision.flip(0, 1))
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        self.register_buffer("scale_tril", inverse.T.flip(0, 1).to(self.loc).contiguous())

    def rescale(self, factor: float) -> None:
        self.scale_tril.mul_(factor)

    def forget_curvature(self) -> None:
        self._buffers.pop("scale_tril", None)

    @property
    def is_point(self) -> bool:
        return "scale_tril" not in self._buffers

    def _by_site(self, flat: Tensor) -> dict[str, Tensor]:
        unpacked = self._unpack_latent(flat)
        return {site["name"]: biject_to(site["fn"].support)(value) for site, value in unpacked}

    def mean_weights(self, *args: Any) -> dict[str, Tensor]:
        return self._by_site(self.loc)

    def linearised_at(self) -> dict[str, Tensor] | None:
        return None if self.is_point else self.mean_weights()

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        if self.is_point:
            return super().get_posterior(*args, **kwargs)
        return dist.MultivariateNormal(self.loc, scale_tril=self.scale_tril, validate_args=False)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if prefix + "scale_tril" in state:
            self.register_buffer("scale_tril", self.loc.new_empty(2 * self.loc.shape))
        super()._load_from_state_dict(state, prefix, *rest)


def _variance(site: Site) -> Tensor:
    prior = site["fn"]
    if is_real(site):
        # A prior with tails too long for a variance counts by its quartiles.
        with suppress(NotImplementedError):
            if prior.variance.isfinite().all():
                return prior.variance
        low, high = prior.sample((200,)).sort(0).values[[50, 149]]
        return ((high - low) / 1.35) ** 2
    return biject_to(prior.support).inv(prior.sample((1000,))).var(0)
