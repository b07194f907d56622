"""Importance ratios between the posterior and a guide."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from guides.base import SiteGuide
from zoo.models.priors import Weights
from zoo.runtime.isolation import isolated
from zoo.training.member import Member

_ACTIVATIONS = 1 << 20


class _KeepingNoise(Messenger):
    """Scores a full-rank draw by the noise that made it, which a solve may fail to recover."""

    def _pyro_sample(self, msg: Any) -> None:
        if isinstance(q := msg["fn"], dist.MultivariateNormal):
            noise = dist.Normal(torch.zeros_like(q.loc), 1.0).to_event(1)
            affine = dist.transforms.LowerCholeskyAffine(q.loc, q.scale_tril, cache_size=1)
            msg["fn"] = dist.TransformedDistribution(noise, [affine])


@torch.no_grad()
def log_ratios(member: Member, x: Tensor, y: Tensor, kl_weight: float, draws: int) -> Tensor:
    """log p(y | x, w) / kl_weight + log p(w) − log q(w), at draws of w from the guide.

    That tempered posterior is the one which the guide was trained to match. The model must be
    deterministic given its weights, and the guide must have a density.
    """
    model, guide = member.model, member.shared
    x, y = model.given(x.to(model.priors.scale.device)), y.to(model.priors.scale.device)

    def log_likelihood(weights: Weights) -> Tensor:
        return model.likelihood(model.network(weights, x)).log_prob(y).double().sum()

    def log_density(trace: poutine.Trace) -> Tensor:
        sites = (s for s in trace.nodes.values() if s["type"] == "sample")
        return torch.stack([s["fn"].log_prob(s["value"]).double() for s in sites]).sum(0)

    with isolated(0), pyro.validation_enabled(False):
        with pyro.plate("draws", draws, dim=-1):
            sample = guide.sample_globals if isinstance(guide, SiteGuide) else guide
            q = poutine.trace(_KeepingNoise()(sample)).get_trace(*member.example())
            p = poutine.trace(poutine.replay(model.global_model, trace=q)).get_trace()
        widest = max(site.shape[0] for site in model.priors.sites)
        chunk = max(1, _ACTIVATIONS // (len(x) * widest))
        fit = torch.vmap(log_likelihood, chunk_size=chunk)(p.nodes["_RETURN"]["value"])
        return fit / kl_weight + log_density(p) - log_density(q)
