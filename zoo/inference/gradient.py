"""One member's loss and gradient as a pure function, run by Pyro or from its trace."""

from collections.abc import Sequence

import pyro
import torch
from torch import Tensor

from zoo.inference import tracing
from zoo.inference.noise import Noise
from zoo.inference.objective import Terms, terms
from zoo.inference.pair import Pair


class Gradient:
    """(parameters, dials, x, y, normal, uniform) ↦ (the loss's terms, its gradient).

    Parameters and gradient are flat vectors. `dials` holds the weights on the global and the
    local KL, then the values of `pair.dials()`.
    """

    def __init__(self, pair: Pair, x: Tensor, y: Tensor) -> None:
        self._pair, self._parameters = pair, list(pair.parameters())
        pair.model.network.stateless = True
        self._dials = [y.new_ones(()), y.new_ones(()), *pair.dials().values()]
        with Noise() as noise:  # the only run with Pyro's validation
            self._terms(x, y)
        self.noise_sizes = noise.sizes
        vectors = [y.new_full((size,), 0.5) for size in noise.sizes]
        self._example = [*self._parameters, *self._dials, x, y, *vectors]

    def _terms(self, x: Tensor, y: Tensor) -> Terms:
        pair = self._pair.train()
        try:
            return terms(pair.model, pair.guide, x, pair.model.augment(y), self._dials[1])
        finally:
            pair.eval()

    def _run(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, y, normal, uniform = inputs[-4:]
        with torch.enable_grad():
            with Noise(normal, uniform):
                parts = self._terms(x, y)
            loss = parts.loss(*self._dials[:2])
            slopes = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.stack(parts).detach(), torch.cat([slope.reshape(-1) for slope in slopes])

    def eager(self, flat: Tensor, dials: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        load(self._pair, flat)
        for dial, value in zip(self._dials, dials, strict=True):
            dial.copy_(value)
        with pyro.validation_enabled(False):
            return self._run(*rest)

    def trace(self) -> tracing.Graph:
        return tracing.trace(self._run, self._example)

    def replay(self, graph: tracing.Graph) -> tracing.Function:
        """`eager` with no Pyro in it. It takes the graph's constants as further arguments."""
        module = tracing.without_mutation(graph, self._example)

        def run(flat: Tensor, dials: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return module(*_unflatten(flat, self._parameters), *dials.unbind(), *rest)

        return run


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def flatten(pair: Pair) -> Tensor:
    return torch.cat([parameter.detach().reshape(-1) for parameter in pair.parameters()])


@torch.no_grad()
def load(pair: Pair, flat: Tensor) -> None:
    parameters = list(pair.parameters())
    for parameter, value in zip(parameters, _unflatten(flat, parameters), strict=True):
        parameter.copy_(value)
