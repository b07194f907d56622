"""The evidence lower bound of one batch, in its three parts."""

from functools import partial
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

import guides
from zoo.contracts import ROWS


class Terms(NamedTuple):
    likelihood: Tensor
    """E log p(yₙ | w, zₙ), averaged over the batch's rows."""
    local_kl: Tensor
    """KL(q(zₙ) ‖ p(zₙ)), averaged over the batch's rows."""
    global_kl: Tensor
    """KL(q(w) ‖ p(w)), summed over the weights."""

    def loss(self, global_weight: Tensor | float, local_weight: Tensor | float) -> Tensor:
        """Nats per row. With weights of 1/N and 1, this is −ELBO/N."""
        return global_weight * self.global_kl + local_weight * self.local_kl - self.likelihood


def terms(model: Any, guide: Any, x: Tensor, y: Tensor, beta: Tensor | float = 1.0) -> Terms:
    """One-sample estimates, with noise per row and closed-form KLs wherever they exist.

    The plate's own scale is not used: the row count would be baked into a traced step. An
    importance-weighted bound is no sum of two parts, so `likelihood` is then whatever makes
    `likelihood − beta·local_kl` equal it.
    """
    weighted = getattr(model, "importance_samples", 1) > 1
    program = partial(model.importance_bound, beta=beta) if weighted else model
    q = poutine.trace(guide).get_trace(x, y)
    p = poutine.trace(poutine.replay(guides.per_row(program), trace=q)).get_trace(x, y)
    q_sites, p_sites = _samples(q), _samples(p)
    likelihood, kl = y.new_zeros(()), [y.new_zeros(()), y.new_zeros(())]
    for name, site in (q_sites | p_sites).items():
        if site["is_observed"] and name in p_sites:
            likelihood = likelihood + _log_prob(site)
            continue
        if name not in q_sites:
            raise ValueError(f"The guide does not sample the model's site {name!r}.")
        per_row = any(frame.name == ROWS for frame in site["cond_indep_stack"])
        if not (per_row and weighted):
            own = _kl(q_sites[name], p_sites.get(name))
            if free := site["infer"].get("free_nats"):
                # Free bits (Kingma et al. 2016): below them, the KL is reported but pulls nothing.
                own = torch.where(own > free * len(x), own, own.detach())
            kl[per_row] = kl[per_row] + own
    if weighted:
        bound, kl[True] = (part.sum() for part in p.nodes["_RETURN"]["value"])
        likelihood = bound + beta * kl[True]
    rows = len(x) * getattr(model, "overlap", 1)
    return Terms(likelihood / rows, kl[True] / rows, kl[False])


def _samples(trace: Any) -> dict[str, dict[str, Any]]:
    nodes = trace.nodes.items()
    return {name: s for name, s in nodes if s["type"] == "sample" and not site_is_subsample(s)}


def _log_prob(site: dict[str, Any]) -> Tensor:
    return site["fn"].log_prob(site["value"]).sum()


def _kl(q: dict[str, Any], p: dict[str, Any] | None) -> Tensor:
    if not (q["fn"].has_rsample or q["is_observed"]):
        raise ValueError(f"The guide's site {q['name']!r} must be reparameterisable.")
    if isinstance(q["fn"], Delta):
        # An AutoGuide keeps the Jacobian here, which Pyro's closed-form KL would drop.
        jacobian = torch.as_tensor(q["fn"].log_density).sum()
        return jacobian if p is None else jacobian - _log_prob(p)
    if p is None:
        # The entropy has the density's gradient, and no solve with a nearly singular factor.
        exact = isinstance(q["fn"], MultivariateNormal)
        return -q["fn"].entropy().sum() if exact else _log_prob(q)
    try:
        return kl_divergence(q["fn"], p["fn"]).sum()
    except NotImplementedError:
        return _log_prob(q) - _log_prob(p)
