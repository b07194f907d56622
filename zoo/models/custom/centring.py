"""Taking the funnels out of a hierarchical model, with no change to its code.

In z ~ Normal(μ, σ) with a latent σ, a sampler does best on z itself where the data pins it, and on
(z − μ)/σ where it does not. Gorinova et al. (2020) learn a fixed point between the two. But the
best point moves with σ. So the rest of the model is summed up as one Normal observation of each
entry, and z is standardised by its posterior given that and its parents (Tan 2021). Any such
summary leaves the posterior as it is: a poor one only helps less.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, distributions
from torch.distributions import AffineTransform, ComposeTransform, Transform, biject_to, constraints

from guides.base import Site
from zoo.core.handlers import elementwise
from zoo.inference.density import Density
from zoo.inference.gaussian import Normal

_SCALED = (
    distributions.Normal,
    distributions.Laplace,
    distributions.Cauchy,
    distributions.StudentT,
)
_CORRELATED = (distributions.MultivariateNormal, dist.MultivariateStudentT)
_PROBES = 61
"""Entries this far apart share a probe of the curvature. A prime keeps a table's columns apart."""
_LEAST_SHARE = 0.05
"""Of an entry's precision that is its prior's. Below it in every entry, a site has no funnel."""


class Evidence(NamedTuple):
    """What the rest of the model says of each entry z: exp(pull·z − precision·z²/2)."""

    precision: Tensor
    pull: Tensor


def _unbounded(site: Site) -> Any:
    """The site's prior on the unconstrained scale, if it has a location and a scale there."""
    fn = elementwise(site["fn"])
    return fn.base_dist if isinstance(fn, distributions.LogNormal) else fn


class _Correlated(Transform):
    """With z = μ + Lε, ε given the evidence has the precision I + LᵀQL, which is RRᵀ."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, loc: Tensor, tril: Tensor, evidence: Evidence) -> None:
        super().__init__()
        inner = tril.mT @ (evidence.precision[..., None] * tril) + torch.eye(tril.shape[-1])
        root = torch.linalg.cholesky(inner)
        self._factor = torch.linalg.solve_triangular(root, tril.mT, upper=False)
        slope = (evidence.pull - evidence.precision * loc)[..., None, :]
        self._loc = loc + self._spread((self._factor * slope).sum(-1))
        self._volume = (tril.diagonal(0, -2, -1) / root.diagonal(0, -2, -1)).log().sum(-1)

    def _spread(self, u: Tensor) -> Tensor:
        return (u[..., None] * self._factor).sum(-2)

    def _call(self, x: Tensor) -> Tensor:
        return self._loc + self._spread(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return ((y - self._loc)[..., None] * self._factor.inverse()).sum(-2)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._volume


def bijection(site: Site) -> Transform:
    """From real numbers to the site's values. It is recentred if its `infer` has `evidence`."""
    fn, plain = _unbounded(site), biject_to(site["fn"].support)
    if (evidence := site["infer"].get("evidence")) is None:
        return plain
    if isinstance(fn, _CORRELATED):
        return ComposeTransform([_Correlated(fn.loc, fn.scale_tril, evidence), plain])
    sd = fn.scale * (1 + evidence.precision * fn.scale.square()).rsqrt()
    mean = fn.loc + sd.square() * (evidence.pull - evidence.precision * fn.loc)
    return ComposeTransform([AffineTransform(mean, sd), plain])


def funnels(sites: Mapping[str, Site]) -> dict[str, Any]:
    """The priors whose scale is not a constant, among sites that were run with gradients."""
    priors = {name: _unbounded(site) for name, site in sites.items()}
    priors = {name: fn for name, fn in priors.items() if isinstance(fn, _SCALED + _CORRELATED)}
    return {name: fn for name, fn in priors.items() if _scale(fn).requires_grad}


def _scale(fn: Any) -> Tensor:
    return fn.scale_tril.diagonal(0, -2, -1) if isinstance(fn, _CORRELATED) else fn.scale


@torch.enable_grad()
def evidence(density: Density, normal: Normal, priors: Mapping[str, Any]) -> dict[str, Evidence]:
    """The density's slope and curvature at the Normal's centre, less those of each site's prior."""
    found, start, nudges = {}, 0, 0.1 * normal.mean_field().sd
    for name, shape in density.shapes.items():
        at, start = torch.arange(start, start + shape.numel()), start + shape.numel()
        if name not in priors:
            continue
        probe, entry = 1 + (at - at[0]) % _PROBES, at - at[0]
        points = normal.loc.repeat(int(probe.max()) + 1, 1)
        points[probe, at] += nudges[at]
        z = points[:, at].to(_scale(priors[name]).dtype).requires_grad_()
        (own,) = torch.autograd.grad(priors[name].log_prob(z.view(-1, *shape)).sum(), z)
        slopes = density(points)[1][:, at] - own
        precision = ((slopes[0] - slopes[probe, entry]) / nudges[at]).nan_to_num(0, 0, 0)
        pull = (slopes[0] + precision * points[0, at]).where(precision > 0, 0.0)
        each = Evidence(*(part.view(shape).to(z.dtype) for part in (precision.clamp(min=0), pull)))
        if (1 / (1 + each.precision * _scale(priors[name]) ** 2)).max() > _LEAST_SHARE:
            found[name] = each
    return found
