"""One member's loss and gradient as a pure function, run by Pyro or from its trace."""

from collections.abc import Sequence

import pyro
import torch
from torch import Tensor

from zoo.compile import tracing
from zoo.compile.noise import Noise
from zoo.training.member import Member
from zoo.training.objective import Terms, terms


class Gradient:
    """(parameters, hyperparameters, x, y, normal, uniform) ↦ (the loss's terms, its gradient).

    Parameters and gradient are flat vectors. `hyperparameters` holds the weights on the global and
    the local KL, then the values of `member.hyperparameters()`.
    """

    def __init__(self, member: Member, x: Tensor, y: Tensor) -> None:
        self._member, self._parameters = member, list(member.parameters())
        member.model.network.stateless = True
        self._hyperparameters = [y.new_ones(()), y.new_ones(()), *member.hyperparameters().values()]
        with Noise() as noise:  # the only run with Pyro's validation
            self._terms(x, y)
        self.noise_sizes = noise.sizes
        vectors = [y.new_full((size,), 0.5) for size in noise.sizes]
        self._example = [*self._parameters, *self._hyperparameters, x, y, *vectors]

    def _terms(self, x: Tensor, y: Tensor) -> Terms:
        member = self._member.train()
        try:
            return terms(
                member.model, member.guide, x, member.model.augment(y), self._hyperparameters[1]
            )
        finally:
            member.eval()

    def _run(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, y, normal, uniform = inputs[-4:]
        with torch.enable_grad():
            with Noise(normal, uniform):
                parts = self._terms(x, y)
            loss = parts.loss(*self._hyperparameters[:2])
            grads = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.stack(parts).detach(), torch.cat([grad.reshape(-1) for grad in grads])

    def eager(self, flat: Tensor, hyperparameters: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        load(self._member, flat)
        for dial, value in zip(self._hyperparameters, hyperparameters, strict=True):
            dial.copy_(value)
        with pyro.validation_enabled(False):
            return self._run(*rest)

    def trace(self) -> tracing.Graph:
        return tracing.trace(self._run, self._example)

    def replay(self, graph: tracing.Graph) -> tracing.Function:
        """`eager` with no Pyro in it. It takes the graph's constants as further arguments."""
        module = tracing.without_mutation(graph, self._example)

        def run(flat: Tensor, hyperparameters: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return module(*_unflatten(flat, self._parameters), *hyperparameters.unbind(), *rest)

        return run


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def flatten(member: Member) -> Tensor:
    return torch.cat([parameter.detach().reshape(-1) for parameter in member.parameters()])


@torch.no_grad()
def load(member: Member, flat: Tensor) -> None:
    parameters = list(member.parameters())
    for parameter, value in zip(parameters, _unflatten(flat, parameters), strict=True):
        parameter.copy_(value)
