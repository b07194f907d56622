"""Dropout as a distribution over weights (Gal and Ghahramani 2016)."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from pyro.infer.autoguide import AutoDelta
from torch import Tensor
from torch.distributions import constraints, register_kl

from guides.base import Program, Site, SiteGuide, init_like_network, is_real
from guides.effects import Product


def _keep(shape: Any, p: Tensor, like: Tensor) -> Tensor:
    return (torch.rand(shape, dtype=like.dtype, device=like.device) >= p).to(like.dtype)


class DroppedWeights(dist.TorchDistribution):
    """W = M with each slice along `axis` (counted from the right) zeroed with probability p.

    `log_prob` is the log probability of the mask, so an ELBO gives Gal's objective up to a
    constant. It is no density, and that objective is no bound on the evidence.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True
    stratified = False

    def __init__(self, kept: Tensor, p: Tensor, axis: int, event_dim: int, rank: int) -> None:
        self.kept, self.p, self.axis, self.rank = kept, p, axis, rank
        cut = kept.dim() - event_dim
        super().__init__(kept.shape[:cut], kept.shape[cut:], validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def mean(self) -> Tensor:
        return (1 - self.p) * self.kept

    @property
    def _within_unit(self) -> list[int]:
        return [axis for axis in range(-self.rank, 0) if axis != self.axis]

    def expand(self, batch_shape: Any, _instance: Any = None) -> "DroppedWeights":
        kept = self.kept.expand(torch.Size(batch_shape) + self.event_shape)
        expanded = DroppedWeights(kept, self.p, self.axis, self.event_dim, self.rank)
        expanded.stratified = self.stratified
        return expanded

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = list(self._extended_shape(torch.Size(sample_shape)))
        for axis in self._within_unit:
            shape[axis] = 1
        if self.stratified and len(shape) > self.rank:  # a Latin hypercube over the first axis
            order, within = torch.rand(2, *shape, device=self.kept.device)
            return self.kept * ((order.argsort(0) + within) / shape[0] >= self.p)
        return self.kept * _keep(shape, self.p, self.kept)

    def _spread(self, per_unit: Tensor, shape: torch.Size) -> Tensor:
        """Share each unit's term among its weights, then sum over the event."""
        weights_per_unit = self.kept.shape[-self.rank :].numel() // self.kept.shape[self.axis]
        return sum_rightmost((per_unit / weights_per_unit).expand(shape), self.event_dim)

    def log_prob(self, value: Tensor) -> Tensor:
        # A unit whose weights are all zero looks the same either way, and counts as kept.
        changed = value != self.kept
        dropped = changed.any(self._within_unit, keepdim=True) if self.rank > 1 else changed
        return self._spread(torch.where(dropped, self.p, 1 - self.p).log(), changed.shape)

    def entropy(self) -> Tensor:
        per_unit = -torch.xlogy(self.p, self.p) - torch.xlogy(1 - self.p, 1 - self.p)
        return self._spread(per_unit, self.kept.shape)


@register_kl(DroppedWeights, torch.distributions.Independent)
@register_kl(DroppedWeights, torch.distributions.Normal)
@register_kl(DroppedWeights, torch.distributions.Laplace)
def _gal_limit(q: DroppedWeights, prior: Any) -> Tensor:
    """E[−log p(W)] − H(z), less its value at W = 0: (1 − p)‖M‖²/2σ² − H(z) for N(0, σ²)."""
    base = prior.base_dist if isinstance(prior, torch.distributions.Independent) else prior
    if base.event_shape:
        raise NotImplementedError
    at_zero = prior.log_prob(torch.zeros_like(q.kept))
    expected = q.p * at_zero + (1 - q.p) * prior.log_prob(q.kept)
    return at_zero.detach() - expected - q.entropy()  # a learned prior needs the whole gradient


@dataclass(frozen=True)
class _RowMask:
    kept: Tensor
    p: Tensor

    def __call__(self, product: Product, x: Tensor, bias: Tensor | None, of_bias: Any) -> Tensor:
        return product.apply(x * _keep(product.noise_shape(x), self.p, x), self.kept, bias)


class BernoulliDropout(SiteGuide, AutoDelta):
    """q(W): W = M·diag(z), with zᵢ ~ Bernoulli(1 − p) for each input unit i.

    Biases and other sites are points. Real sites of two or more dimensions are masked along
    axis 1, the input axis of torch's layers. `sites={name: axis}` overrides that, and an axis of
    None makes a point. Weights that are marked as reading the raw inputs, or that have a single
    input, are kept unless `drop_inputs` is set.
    """

    has_density = False

    def __init__(
        self,
        model: Program,
        p: float = 0.1,
        *,
        drop_inputs: bool = False,
        sites: Mapping[str, int | None] | None = None,
        init_loc_fn: Program = init_like_network,
        create_plates: Program | None = None,
    ) -> None:
        if not 0 <= p < 1:
            raise ValueError(f"p is the chance of dropping a unit and must be in [0, 1), not {p}.")
        super().__init__(model, init_loc_fn=init_loc_fn, create_plates=create_plates)
        self.register_buffer("drop_probability", torch.tensor(float(p)))
        self._drop_inputs = drop_inputs
        self._overrides = dict(sites or {})
        self.masked_axes: dict[str, int] = {}

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        found = dict(self.prototype_trace.iter_stochastic_nodes())
        for name, axis in self._overrides.items():
            if name not in found:
                raise ValueError(f"sites names {name!r}, but the model samples {sorted(found)}.")
            rank = found[name]["value"].dim()
            if axis is not None and not (is_real(found[name]) and -rank <= axis < rank):
                raise ValueError(
                    f"Cannot mask axis {axis} of {name!r}: it must be an axis of a real-valued "
                    f"site, and this one has {rank} axes and support {found[name]['fn'].support}."
                )
        axes = {name: self._default_axis(site) for name, site in found.items()} | self._overrides
        self.masked_axes = {name: axis for name, axis in axes.items() if axis is not None}

    def _default_axis(self, site: Site) -> int | None:
        shape, hints = site["value"].shape, site["infer"]
        axis = hints.get("input_axis", 1 if len(shape) >= 2 and is_real(site) else None)
        if axis is None or self._drop_inputs:
            return axis
        return None if hints.get("reads_inputs", shape[axis] == 1) else axis

    def factor(self, name: str, site: Site) -> tuple[dist.Distribution, _RowMask | None]:
        kept, event_dim = attrgetter(name)(self), site["fn"].event_dim
        if name not in self.masked_axes:
            return dist.Delta(kept, event_dim=event_dim), None
        rank, p = site["value"].dim(), self.drop_probability
        axis = self.masked_axes[name] % rank
        weights = DroppedWeights(kept, p, axis - rank, event_dim, rank)
        weights.stratified = site["infer"].get("stratified", False)
        return weights, _RowMask(kept, p) if axis == 1 else None

    @property
    def is_point(self) -> bool:
        return not (self.masked_axes and self.drop_probability > 0)

    def hyperparameters(self) -> dict[str, Tensor]:
        return {"p": self.drop_probability}

    def caveat(self) -> str | None:
        if self.masked_axes:
            return None
        return (
            "The network has no hidden units to drop, so the fit has no weight uncertainty. "
            "Use mean-field, or functools.partial(guides.BernoulliDropout, drop_inputs=True)."
        )

    def mean_weights(self, *args: Any) -> dict[str, Tensor]:
        kept = 1 - self.drop_probability
        return {k: v * kept if k in self.masked_axes else v for k, v in self.median().items()}

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The kept weights M and the points, which are the medians for p < 1/2."""
        sites = self.prototype_trace.iter_stochastic_nodes()
        return {name: attrgetter(name)(self).detach() for name, _ in sites}
