"""Free simulation of sequences, as a predictive distribution for each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guides.laplace import GaussNewtonLaplace
from zoo.models.priors import Weights
from zoo.models.windows import filled
from zoo.predictive.held_out import HeldOutPredictions
from zoo.predictive.mixture import Mixture
from zoo.predictive.passes import linearised
from zoo.predictive.posterior import PosteriorPredictive
from zoo.runtime.isolation import isolated
from zoo.training.member import Member

DRAWS, PAIRS = 48, 3
"""Function draws, and the opposite pairs of noisy runs along each."""


class Stretch(NamedTuple):
    """The controls of some steps, and the last `lags` rows before them if they are known."""

    controls: Tensor
    history: Tensor | None

    @classmethod
    def after(cls, x: Tensor, y: Tensor, first: int, lags: int) -> "Stretch":
        """A sequence from step `first` on."""
        return cls(x[first:], history_of(x[:first], y[:first], lags))


def history_of(x: Tensor, y: Tensor, lags: int) -> Tensor:
    return torch.cat([x, filled(y)], 1)[-lags:]


@dataclass(frozen=True)
class _Runs(Mixture):
    """A mixture whose latent samples are runs, which a sample follows from start to end."""

    quiet: Tensor
    """Each draw's run without noise: (draws, rows, columns)."""

    def functions(self) -> Tensor:
        return self.quiet

    def sample(self, draw: Tensor) -> Tensor:
        run = (draw + torch.arange(len(draw)) // len(self.quiet)) % self.parts[0][1].shape[2]
        result, first = self.quiet.new_empty(len(draw), *self.quiet.shape[1:]), 0
        for likelihood, f in self.parts:
            own = (draw >= first) & (draw < first + len(f))
            result[own] = likelihood(f[draw[own] - first, :, run[own]]).sample()
            first += len(f)
        return result


def _simulated(member: Member, weights: Weights, stretches: Any) -> Tensor:
    network: Any = member.model.network

    def run(weights: Weights, stretches: Any) -> Tensor:
        return torch.cat(network.simulate(weights, stretches, PAIRS), 1)

    if isinstance(member.shared, GaussNewtonLaplace) and member.shared.has_precision:
        mode = {
            name: at.expand_as(weights[name]).clone() for name, at in member.shared.mode().items()
        }
        return linearised(run, mode, weights, stretches)
    return run(weights, stretches)


class Simulation(PosteriorPredictive):
    """Runs through some stretches, laid end to end. A row's only input is its number, in `steps`.

    A draw is one function for every layer. The start, the shocks and the observation noise vary
    within it, so they count as aleatoric.
    """

    def __init__(
        self,
        members: Sequence[Member],
        stretches: Sequence[Stretch],
        draws: int | None = None,
        seed: int | None = 0,
    ) -> None:
        super().__init__(members, draws or -(-DRAWS // len(members)) * len(members), seed)
        self.noise = torch.zeros(1, 2 * PAIRS, 0)
        self.steps = torch.arange(sum(len(stretch.controls) for stretch in stretches))
        moved = [[None if t is None else t.to(self.device) for t in own] for own in stretches]
        self._outputs = []
        for index, member in enumerate(self.members):
            blocks = []
            for (_, own_seed), weights in zip(self._plan[index], self._weights(index), strict=True):
                with isolated(own_seed + 1), torch.no_grad():
                    blocks.append(_simulated(member, weights, moved))
            self._outputs.append(torch.cat(blocks))

    def mixture(self, x: Tensor, y: Tensor | None = None, noise: Tensor | None = None) -> Mixture:
        outputs = [own[:, x] for own in self._outputs]
        parts = [
            (member.model.likelihood, own[:, :, 1:])
            for member, own in zip(self.members, outputs, strict=True)
        ]
        equal = [outputs[0].new_zeros(len(x), 2 * PAIRS)] * len(parts)
        return _Runs(parts, equal, torch.cat([own[:, :, 0] for own in outputs]))

    def evidence(self, y: Tensor) -> HeldOutPredictions:
        """What the checks need to know about outcomes y of these steps."""
        y = y.to(self.device)
        with isolated(0):
            pit = self.over_rows(lambda mixture, rows: mixture.pit(y[rows]), self.steps)
        mean = self.over_rows(lambda mixture, _: mixture.moments()[0], self.steps)
        return {name: v.cpu().numpy() for name, v in {"y": y, "mean": mean, "pit": pit}.items()}
