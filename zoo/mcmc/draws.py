"""Stand-in guides, which let weights that no guide made be used like a guide's."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor

from zoo.models.priors import Weights
from zoo.models.program import Program
from zoo.training.member import Member


class Draws(PyroModule):
    """One chain of a sampler: `count` flat draws of the weights, and of the noise's parameters.

    Under a plate it gives draws without replacement, in their order. So asking for `count` of
    them gives the chain itself.
    """

    weights: Tensor
    noise: Tensor
    diverging: Tensor

    def __init__(self, model: Program, count: int) -> None:
        super().__init__()
        self._shapes = {site.name: torch.Size(site.shape) for site in model.priors.sites}
        extra = sum(parameter.numel() for parameter in model.likelihood.parameters())
        self.register_buffer("weights", torch.zeros(count, model.priors.size))
        self.register_buffer("noise", torch.zeros(count, extra))
        self.register_buffer("diverging", torch.zeros(count, dtype=torch.bool))

    def by_site(self, flat: Tensor) -> Weights:
        pieces = flat.split([shape.numel() for shape in self._shapes.values()], -1)
        return {
            name: piece.reshape(flat.shape[:-1] + shape)
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def forward(self, *args: Any, **kwargs: Any) -> Weights:
        slots = pyro.sample("slots", dist.Delta(torch.zeros(())), infer={"is_auxiliary": True})
        count, wanted = len(self.weights), slots.numel()
        chosen = torch.randperm(count).repeat(-(-wanted // count))[:wanted].sort().values
        return {
            name: pyro.sample(name, dist.Delta(value, event_dim=len(self._shapes[name])))
            for name, value in self.by_site(self.weights[chosen.view(slots.shape)]).items()
        }

    def median(self, *args: Any, **kwargs: Any) -> Weights:
        """The mean, which `Member.mean_weights` asks for under this name."""
        return self.by_site(self.weights.mean(0))


class Untrained(Member):
    """A member's model with its prior for a guide. It shares the model and leaves it unchanged."""

    def __init__(self, member: Member) -> None:
        PyroModule.__init__(self)
        self.__dict__.update(model=member.model, guide=member.model.global_model)
