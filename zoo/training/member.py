"""A model and its guide, and the plain description that both are rebuilt from."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor

from guides import BernoulliDropout
from guides.base import SiteGuide
from guides.catalogue import CATALOGUE, Choice, WithEncoder
from guides.laplace import GaussNewtonLaplace
from zoo.contracts import Layout
from zoo.errors import DataError
from zoo.models.gp.stack import Stack
from zoo.models.priors import Weights
from zoo.models.program import Program
from zoo.models.recipe import Recipe

MEMORY_LIMIT = 8 * 2**30
# The value, gradient, two moments and running average of each parameter, before and after a step.
_BYTES_PER_PARAMETER = 40

_serial = itertools.count()


class Member(PyroModule):
    """One member of a fit. Its name is unique, so that no two share parameters in Pyro's store."""

    def __init__(self, model: Program, guide: Any) -> None:
        super().__init__(name=f"fit{next(_serial)}")
        self.model, self.guide = model, guide

    @property
    def shared(self) -> Any:
        """The guide over the global sites."""
        return self.guide.shared if isinstance(self.guide, WithEncoder) else self.guide

    @property
    def is_point(self) -> bool:
        """Whether every draw of the weights is the same."""
        guide = self.shared
        if isinstance(guide, BernoulliDropout):
            return not (guide.masked_axes and guide.drop_probability > 0)
        if isinstance(guide, GaussNewtonLaplace):
            return not guide.has_precision
        return isinstance(guide, pyro.infer.autoguide.AutoDelta)

    @property
    def is_certain(self) -> bool:
        """Whether every draw is the same function. A GP's residual is random under any guide."""
        return self.is_point and not isinstance(self.model.network, Stack)

    def hyperparameters(self) -> dict[str, Tensor]:
        """The buffers that tuning may turn, by the name of their option."""
        hyperparameters = {"prior_scale": self.model.priors.scale}
        if isinstance(self.shared, BernoulliDropout):
            hyperparameters["p"] = self.shared.drop_probability
        if self.model.likelihood.can_balance:
            hyperparameters["balance"] = self.model.likelihood.balance
        return hyperparameters

    def example(self) -> tuple[Tensor, ...]:
        return tuple(t.to(self.model.priors.scale.device) for t in self.model.layout.example())

    def draw(self, count: int) -> Weights:
        """Whole draws of the weights, each (count, *shape)."""
        guide = self.shared
        sample = guide.sample_globals if isinstance(guide, SiteGuide) else guide
        draws = pyro.plate("draws", count, dim=-1)
        with pyro.poutine.trace() as tracer, pyro.poutine.mask(mask=False), draws:
            sample(*self.example())
        nodes = tracer.trace.nodes
        return {
            site.name: nodes[site.name]["value"].detach().expand(count, *site.shape)
            for site in self.model.priors.sites
        }

    def mean_weights(self) -> Weights:
        """The mean of the weights: one draw. It is estimated from draws if there is no formula."""
        guide = self.shared
        if isinstance(guide, BernoulliDropout):
            kept = 1 - guide.drop_probability
            means = {
                k: v * kept if k in guide.masked_axes else v for k, v in guide.median().items()
            }
        elif isinstance(guide, GaussNewtonLaplace):
            means = guide.mode()
        else:
            try:
                means = guide.median(*self.example())
            except (AttributeError, NotImplementedError):
                means = {name: draws.mean(0) for name, draws in self.draw(256).items()}
        return {name: value.detach()[None] for name, value in means.items()}


@dataclass(frozen=True)
class MemberSpec:
    """Everything about a member except its trained values. The recipe is settled."""

    recipe: Recipe
    layout: Layout
    choice: Choice
    learn_prior: bool

    def build(self, numbers: range = range(1), device: Any = "cpu") -> list[Member]:
        """The members with these numbers, each at a start of its own. Call it under `isolated`."""
        members = []
        for number in numbers:
            model = self.recipe.program(self.layout, self.learn_prior).to(device)
            self._check_memory([site.shape for site in model.priors.sites], numbers.stop)
            if number:
                model.network.restart()
            guide = self.choice.build(model, model.priors.size, model.network.init_scale)
            member = Member(model, guide).to(device)
            with torch.no_grad():
                guide(*member.example())  # a guide makes its parameters in its first call
            members.append(member.eval())
        return members

    def _check_memory(self, shapes: list[tuple[int, ...]], members: int) -> None:
        cost, weights = members * _BYTES_PER_PARAMETER, sum(map(math.prod, shapes))
        needed = self.choice.entry.parameters(shapes) * cost
        if needed > MEMORY_LIMIT:
            fit = [n for n, e in CATALOGUE.items() if e.parameters(shapes) * cost <= MEMORY_LIMIT]
            cure = f"These guides fit: {', '.join(fit)}. Or use" if fit else "Use"
            raise DataError(
                f"The {self.choice.name} guide over {weights:,} weights needs "
                f"{needed / 2**30:,.0f} GB of memory to train {members} member(s), and the limit "
                f"is {MEMORY_LIMIT // 2**30} GB. {cure} a smaller network or fewer members."
            )
