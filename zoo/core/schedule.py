"""How a model is trained, as plain data. Each model gives its own from `Program.schedule`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

_SHARE_BEFORE_REFIT = 0.65
"""Of a given number of steps. More would tune better, and learn the held-out rows less well."""
_FEWEST_CYCLES = 3
"""That a given number of steps is cut into, if they tune. More are each too short to settle."""
_RATE_WARM_UP = 10
"""Steps over which a constant rate rises from zero, while Adam's moments are still guesses."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Training is a series of rounds. After each, held-out rows are scored and the best is kept.

    A round is either one of `cycles`, in which the learning rate falls to zero along a cosine, or,
    if there are none, a tenth more steps at a constant rate, of which the mean weights are scored.

    The `tuned` regularisers have a common strength, which starts at one and changes between
    rounds. So keeping the best round chooses both how long to train and how hard to regularise.
    """

    lr: float = 0.02
    batch_size: int = 128
    members: int = 1
    cheap_members: int = 1
    """The members under a guide with few numbers for each weight, if that is more."""

    cycles: tuple[int, ...] = ()
    """The steps in each."""
    steps: int = 0
    """Without cycles, the most steps. With them, the steps in all if the user gave that."""
    patience: int | None = None
    """The fewest steps without a gain after which it stops. With None it never stops early."""
    least_gain: float = 1e-6
    """Nats a row that each step must earn, so a long run has to gain more to go on."""
    tie: float = 0.008
    """Nats a row that a later round may lose and still be kept. It makes the better mixture."""
    averaging: float = 0.0
    """The share of the steps that the running mean of the weights spans."""
    warm_up: float = 0.25
    """The share of the first cycle in which the KL weights rise from zero, so no unit is pruned."""
    refit: bool = True
    """Whether it ends by training on every row, so that holding some out wastes none."""

    held_out: int = 0
    """The rows that each member holds out."""
    seen_rows: int = 0
    """How many of the first rows the members have learned already. None of those is held out."""
    calibrates: bool = True
    """Whether the noise is calibrated on held-out rows."""

    regularisers: Mapping[str, float] = field(default_factory=dict)
    """Starting values of `kl_weight`, `p`, `prior_scale` and `beta_nll`, if they are left open."""
    tuned: tuple[str, ...] = ("kl_weight", "p", "prior_scale")
    """Those that follow the strength."""
    factor: float = 1.0
    """Multiplies the strength after each cycle. Without cycles it follows the held-out error."""
    untuned: Mapping[str, float] = field(default_factory=dict)
    """Other values for some regularisers, for a run that has no rows or steps to tune them with."""
    augmentations: Mapping[str, float] = field(default_factory=dict)
    """Hyperparameters of `augment` that are zero, each with the value to take if that helps."""

    laplace_spread: float = 1.0
    """Multiplies the deviations of a Laplace approximation. It may fall if the prior is tuned."""
    init_scale: float = 0.01
    """The standard deviation that a Normal guide starts with."""
    rate_factors: Mapping[str | None, float] = field(default_factory=dict)
    """On `lr`, for a site's location, and under None for every other parameter."""
    muon: tuple[str, ...] = ()
    """The sites whose locations take orthogonalised steps, and such parameters of the model's."""
    bfloat16: bool = False
    """Whether those steps are worked out in bfloat16 where that is faster, as the model's are."""
    head_start: Tensor | float = 0.0
    """The nats a row that the model's start has gained before the first step."""

    @property
    def usual_steps(self) -> int:
        """About how long a run takes, which decides whether compiling it pays."""
        if self.cycles:
            return self.steps or sum(self.cycles[:3]) + self.refit * self.cycles[0]
        return self.steps if self.patience == self.steps else self.steps // 2

    def fixing(self, **values: float) -> Self:
        """The schedule with these regularisers held at these values."""
        return replace(
            self,
            regularisers={**self.regularisers, **values},
            untuned={**self.untuned, **values},
            tuned=tuple(name for name in self.tuned if name not in values),
        )

    def lasting(self, steps: int | None) -> Self:
        """The schedule for exactly this many steps, if a number is given."""
        if steps is None:
            return self
        if not self.cycles:
            return replace(self, steps=int(steps), patience=int(steps))
        refit = self.refit and self.held_out > 0
        room = math.ceil(steps * _SHARE_BEFORE_REFIT) if refit else int(steps)
        count = 1
        if self.held_out and ((self.tuned and self.factor != 1) or self.augmentations):
            count = max(_FEWEST_CYCLES, sum(end <= room for end in accumulate(self.cycles)))
        ends = [*accumulate(self.cycles[:count], initial=0)]
        lengths = (room * torch.tensor(ends) // ends[-1]).unique().diff().tolist()
        return replace(self, cycles=tuple(lengths), steps=int(steps), patience=None, refit=refit)

    def rates(self, rounds: int, steps: int, strength: float) -> Tensor:
        """The learning rates of the round after so many rounds and steps. Empty after the last."""
        if self.cycles:
            return cosine(self.lr, self.cycles[rounds] if rounds < len(self.cycles) else 0)
        numbers = steps + 1 + torch.arange(min(max(10, steps // 10), self.steps - steps))
        # As the outcomes' unexplained spread falls, the noise of training must fall with it.
        return self.lr * math.sqrt(strength) * (numbers / _RATE_WARM_UP).clamp(max=1)

    def regularised(self, strength: float) -> dict[str, float]:
        """The regularisers at this strength. A prior pulls with one over its squared scale."""
        factors = {name: strength ** (-0.5 if name == "prior_scale" else 1) for name in self.tuned}
        return {name: value * factors.get(name, 1) for name, value in self.regularisers.items()}


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for bfloat16. Emulating them is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return device.type == "cpu" and native and torch.backends.mkldnn.is_available()


def growing(steps: int) -> tuple[int, ...]:
    """Cycles from this length up. A run that is still gaining late has fine detail to learn."""
    return tuple(steps * times for times in (1, 1, 1, 2, 3, 4))


def cosine(peak: float, steps: int) -> Tensor:
    """Learning rates that rise for a fiftieth of the steps, and fall along half a cosine."""
    along = (torch.arange(steps) + 0.5) / max(steps, 1)
    return peak * (along / 0.02).clamp(max=1) * (1 + torch.cos(math.pi * along)) / 2
