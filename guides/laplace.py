"""The Laplace approximation, with a curvature that is supplied after training."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoLaplaceApproximation
from torch import Tensor


class GaussNewtonLaplace(AutoLaplaceApproximation):
    """A point while it trains, and N(mode, precision⁻¹) once `set_precision` has been called.

    The exact Hessian that Pyro uses is indefinite away from a mode, so the caller supplies a
    Gauss-Newton matrix. That describes the network linearised at the mode (Immer et al. 2021),
    and predictions must go through the linearised network too.
    """

    def set_precision(self, precision: Tensor) -> None:
        # With J the reversal, chol(J P J) = L gives the lower factor J L⁻ᵀ J of P⁻¹.
        factor = torch.linalg.cholesky(precision.flip(0, 1))
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        self.register_buffer("scale_tril", inverse.T.flip(0, 1).to(self.loc).contiguous())

    def clear_precision(self) -> None:
        self._buffers.pop("scale_tril", None)

    @property
    def has_precision(self) -> bool:
        return "scale_tril" in self._buffers

    def mode(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        """The mode, or another vector in its layout, by site name."""
        unpacked = self._unpack_latent(self.loc if flat is None else flat)
        return {site["name"]: value for site, value in unpacked}

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        if not self.has_precision:
            return super().get_posterior(*args, **kwargs)
        return dist.MultivariateNormal(self.loc, scale_tril=self.scale_tril, validate_args=False)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if prefix + "scale_tril" in state:
            self.register_buffer("scale_tril", self.loc.new_empty(2 * self.loc.shape))
        super()._load_from_state_dict(state, prefix, *rest)
