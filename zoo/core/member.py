"""A member of a fit: a model and its guide, what they are rebuilt from, and their objective."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.nn import PyroModule
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

import guides
from guides.base import GlobalGuide, Site, over_globals
from guides.catalogue import CATALOGUE, Choice
from zoo.core.adopted import BayesianModule
from zoo.core.handlers import is_per_row, scale_of, traced
from zoo.core.program import Program
from zoo.core.recipe import BaseRecipe
from zoo.data.batch import Batch, Layout, Weights
from zoo.errors import DataError
from zoo.runtime.isolation import temporarily

MEMORY_LIMIT = 8 * 2**30
"""Bytes that training may take. A job over it is refused, where it might have exhausted memory."""
_BYTES_PER_PARAMETER = 40
"""Its value, gradient, two moments and running average, before and after a step."""

DRAWS_AXIS = -4
"""Of the plate over draws, to the left of any plates that hold global sites."""

REFRESHING_ROWS = 1024
"""The training rows that `Member.refresh` takes its statistics from. More are steadier."""
_ROWS_PER_DRAW = 64
"""Of those, for batch normalisation. Fewer give more draws, and noisier batches."""

_serial = itertools.count()


class Member(PyroModule):
    """One member of a fit. Its name is unique, so that no two share parameters in Pyro's store."""

    model: Program

    def __init__(self, model: Program, guide: Any) -> None:
        super().__init__(name=f"fit{next(_serial)}")
        self.model, self.guide = model, guide

    @property
    def shared(self) -> GlobalGuide:
        return over_globals(self.guide)

    @property
    def is_certain(self) -> bool:
        """Whether every draw is the same function."""
        return self.shared.is_point and not (self.model.has_paths or self.model.layout.groups)

    def hyperparameters(self) -> dict[str, Tensor]:
        return self.model.hyperparameters() | self.shared.hyperparameters()

    def example(self) -> Batch:
        return self.model.layout.example().to(self.model.device)

    def draw(self, count: int) -> Weights:
        """Whole draws of the global sites, each (count, *shape)."""
        if self.shared.is_prior:  # A model need not broadcast over a plate of draws, as guides do.
            names, rows = self.model.sites.shapes, self.example()
            runs = (traced(self.model, rows) for _ in range(count))
            values = zip(*([run[name]["value"] for name in names] for run in runs), strict=True)
            return dict(zip(names, map(torch.stack, values), strict=True))
        draws = pyro.plate("draws", count, dim=DRAWS_AXIS)
        with pyro.poutine.trace() as tracer, pyro.poutine.mask(mask=False), draws:
            self.example().run(self.shared.sample_globals)
        found = tracer.trace.nodes
        return {
            name: found[name]["value"].detach().reshape(-1, *shape).expand(count, *shape)
            for name, shape in self.model.sites.shapes.items()
        }

    def mean_weights(self) -> Weights:
        """The mean of the weights: one draw. It is estimated from draws if there is no formula."""
        means = self.example().run(self.shared.mean_weights)
        means = means or {name: draws.mean(0) for name, draws in self.draw(256).items()}
        return {name: value.detach()[None] for name, value in means.items()}

    def refresh(self, rows: Batch) -> None:
        """Recompute the statistics of the training rows that depend on the trained weights.

        Batch normalisation takes them under the guide's noise, as it did in training. Those of the
        mean weights would be too narrow for the draws that make a prediction.
        """
        self.model.refresh(self.mean_weights, rows)
        for network in self.model.modules():
            if isinstance(network, BayesianModule) and network.is_normalised:
                with network.tracking(), temporarily(self.train, True, False):
                    for numbers in torch.arange(REFRESHING_ROWS).split(_ROWS_PER_DRAW):
                        terms(self.model, self.guide, rows[numbers % len(rows)])


@dataclass(frozen=True)
class MemberSpec:
    """Everything about a member except its trained values. The recipe is settled."""

    recipe: BaseRecipe
    layout: Layout
    choice: Choice
    learn_prior: bool

    def build(self, numbers: range = range(1), device: Any = "cpu") -> list[Member]:
        """The members with these numbers, each at a start of its own. Call it under `isolated`."""
        members = []
        for number in numbers:
            model = self.recipe.program(self.layout, self.learn_prior)
            check_memory(self.choice, list(model.sites.shapes.values()), numbers.stop)
            model.to(device).prepare(number)
            guide = self.choice.build(model, model.sites.size, model.schedule().init_scale)
            member = Member(model, guide).to(device)
            with torch.no_grad():
                member.example().run(guide)  # a guide makes its parameters in its first call
            members.append(member.eval())
        return members


def start_from(members: Sequence[Member], rows: Batch) -> None:
    """A censored outcome starts as a guess at its value, or its bound would pass for a limit.

    The guess takes the hazard to stay what it was over the later half of the events. That sets the
    tail of a learned shape beyond the follow-up, where no row can.
    """
    if rows.event is not None:
        y, counts = rows.y, rows.counts()
        late = (y[:, 0] - y[rows.event].median()) * counts
        wait = late.clamp(min=0).sum() / counts[rows.event & (late >= 0)].sum()
        excess = -wait * torch.rand(len(y)).to(y).clamp(min=1e-3).log()
        excess = excess.ceil() if (y % 1 == 0).all() else excess
        rows = replace(rows, y=y + (excess * ~rows.event)[:, None])
    for member in members:
        member.model.start_from(rows)
        member.model.likelihood.start_roles(rows)


def check_memory(choice: Choice, shapes: Sequence[torch.Size], members: int) -> None:
    cost, weights = members * _BYTES_PER_PARAMETER, sum(shape.numel() for shape in shapes)
    needed = choice.entry.parameters(shapes) * cost
    if needed > MEMORY_LIMIT:
        fit = [n for n in guides.names() if CATALOGUE[n].parameters(shapes) * cost <= MEMORY_LIMIT]
        cure = f"These guides fit: {', '.join(fit)}. Or use" if fit else "Use"
        raise DataError(
            f"The {choice.name} guide over {weights:,} weights needs "
            f"{needed / 2**30:,.0f} GB of memory to train {members} member(s), and the limit "
            f"is {MEMORY_LIMIT // 2**30} GB. {cure} a smaller network or fewer members."
        )


def chain_draws(members: Sequence[Member]) -> int:
    """The draws in all chains, or zero for a guide."""
    return sum(len(chain.weights) for member in members if (chain := member.shared.chain))


Sites = dict[str, Site]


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


def terms(model: Program, guide: Any, rows: Batch, beta: Tensor | float = 1.0) -> Terms:
    """One-sample estimates, with noise per row and closed-form KLs wherever they exist.

    An importance-weighted bound is no sum of two parts, so `likelihood` is then whatever makes
    `likelihood − beta·local_kl` equal it.
    """
    if model.importance_samples > 1:
        return _importance_weighted(model, guide, rows, beta)
    q = traced(guide, rows)
    p = traced(replayed(guides.per_row(model), q), rows)
    local = rows.y.new_zeros(())
    for site, kl in _kls(q, p, per_row=True):
        kl = kl.sum() / model.beta
        if free := site["infer"].get("free_nats"):
            # Free bits (Kingma et al. 2016): below them, the KL is reported but pulls nothing.
            kl = torch.where(kl > free * len(rows), kl, kl.detach())
        local = local + kl
    return Terms(_log_likelihood(p).sum() / len(rows), local / len(rows), global_kl(q, p))


def _importance_weighted(model: Program, guide: Any, rows: Batch, beta: Tensor | float) -> Terms:
    """log (1/K) Σₖ p(y | zₖ)·(p(zₖ)/q(zₖ))^β for each row (Burda et al. 2016).

    A row's samples share one draw of the weights: redrawing them would break the bound.
    """
    count, kls = model.importance_samples, []
    if quick := model.importance_bound:
        q = traced(over_globals(guide).sample_globals, rows)
        p = traced(replayed(guides.per_row(lambda *xy: kls.append(quick(*xy, beta))), q), rows)
        bound, kl = _log_likelihood(p), kls[0]
    else:
        repeated = rows.map(partial(torch.repeat_interleave, repeats=count, dim=0))
        q = traced(guide, repeated)
        p = traced(replayed(model, q), repeated)
        sampled = _kls(q, p, per_row=True, exact=False)
        ratio = sum((kl for _, kl in sampled), rows.y.new_zeros(len(repeated))) / model.beta
        log_weights = (_log_likelihood(p) - beta * ratio).view(-1, count)
        bound, kl = log_weights.logsumexp(1) - math.log(count), ratio.detach()
    return Terms(bound.mean() + beta * kl.mean(), kl.mean(), global_kl(q, p))


def log_joint(model: Program, weights: Weights, rows: Batch) -> tuple[Tensor, Tensor]:
    """log p(these rows | w) and log p(w), for a model without latents."""
    p = traced(poutine.condition(model, data=weights), rows)
    prior = sum(_log_prob(site).sum() for site in p.values() if not is_per_row(site))
    return _log_likelihood(p).double().sum(), torch.as_tensor(prior)


def replayed(program: Any, q: Sites) -> Any:
    trace = poutine.Trace()
    trace.nodes.update(q)
    return poutine.replay(program, trace=trace)


def _weighted(values: Tensor, site: Site) -> Tensor:
    return scale_and_mask(values, scale_of(site), site["mask"])


def _log_prob(site: Site) -> Tensor:
    return _weighted(site["fn"].log_prob(site["value"]), site)


def _log_likelihood(p: Sites) -> Tensor:
    """(rows,), summed over any further plates."""
    scores = (_log_prob(site) for site in p.values() if site["is_observed"] and is_per_row(site))
    first, *rest = (each.flatten(0, -2).sum(0) if each.dim() > 1 else each for each in scores)
    return sum(rest, first)


def global_kl(q: Sites, p: Sites) -> Tensor:
    """A factor outside the plate over rows counts as part of the prior."""
    factors = (-_log_prob(s) for s in p.values() if s["is_observed"] and not is_per_row(s))
    parts = [part.sum() for part in (*(kl for _, kl in _kls(q, p, False)), *factors)]
    return sum(parts[1:], parts[0]) if parts else torch.zeros(())


def _kls(q: Sites, p: Sites, per_row: bool, exact: bool = True) -> list[tuple[Site, Tensor]]:
    p = {name: site for name, site in p.items() if not site["is_observed"]}
    for name in p.keys() - q.keys():
        raise ValueError(f"The guide does not sample the model's site {name!r}.")
    sites = ((name, site) for name, site in (q | p).items() if is_per_row(site) == per_row)
    return [(site, _kl(q[name], p.get(name), exact)) for name, site in sites]


def _kl(q: Site, p: Site | None, exact: bool) -> Tensor:
    if not (q["fn"].has_rsample or q["is_observed"]):
        raise ValueError(f"The guide's site {q['name']!r} must be reparameterisable.")
    if isinstance(q["fn"], Delta):
        # An AutoGuide keeps the Jacobian here, which Pyro's closed-form KL would drop.
        jacobian = _weighted(q["fn"].log_density.expand(q["fn"].batch_shape), q)
        return jacobian if p is None else jacobian - _log_prob(p)
    if p is None:
        # The entropy has the density's gradient, and no solve with a nearly singular factor.
        full = isinstance(q["fn"], MultivariateNormal)
        return -_weighted(q["fn"].entropy(), q) if full else _log_prob(q)
    ours, theirs = scale_of(q), scale_of(p)
    numbers = not (torch.is_tensor(ours) or torch.is_tensor(theirs))
    if exact and numbers and ours == theirs and q["mask"] is p["mask"]:
        with suppress(NotImplementedError):
            return _weighted(kl_divergence(q["fn"], p["fn"]), p)
    return _log_prob(q) - _log_prob(p)
