"""Training a guide on a user's model, in the loop that trains the recipes.

The guide sees a model with the same sites in standard units, where the starting Normal is N(0, I).
So one learning rate suits every model. The loop's rows are the ELBO's particles.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from pyro.nn import PyroModule
from torch import Tensor, nn
from tqdm.auto import tqdm

from guides.base import over_globals
from guides.catalogue import Choice
from zoo.compile.noise import Noise
from zoo.core.handlers import sites_of
from zoo.core.member import Member, check_memory
from zoo.core.program import Sites
from zoo.core.schedule import Schedule
from zoo.data.batch import ROWS, Batch
from zoo.data.rows import RowSource
from zoo.diagnostics import Check, checks
from zoo.errors import TrainingError
from zoo.inference.density import TracedDensity
from zoo.inference.gaussian import Normal, curvature, lbfgs, parameter_units
from zoo.inference.importance import Widened
from zoo.inference.loop import TrainingLoop
from zoo.inference.pipeline import Options
from zoo.inference.training import Result, loss_error, train

_RATE = 0.08
"""In standard units. A higher rate gets there sooner, and leaves more noise to quieten."""
_LEAST_GAIN = 1e-4
"""Nats that each step must earn. With less, a settled guide trains on for next to nothing."""
_CYCLES = (50, 50, 100, 200, 400, 800)
"""Steps. The guide starts close to its optimum, so most runs stop after the short ones."""


class Objective(PyroModule):
    """What the training loop asks of a model, for one that is no more than a factor."""

    device, beta, importance_samples = torch.device("cpu"), 1.0, 1
    sites = Sites({}, 0, {}, 0, 0)

    def schedule(self) -> Schedule:
        return Schedule()

    def hyperparameters(self) -> dict[str, Tensor]:
        return {}

    def augment(self, rows: Batch) -> Batch:
        return rows

    def refresh(self, *args: Any) -> None:
        pass


class _Standardised(Objective):
    """The density in standard units, as a Pyro model whose rows are the ELBO's particles.

    Its N(0, 1) priors cancel in its factor. They let a guide use a closed-form KL.
    """

    def __init__(
        self, density: TracedDensity, frame: Normal, centred: bool, real: list[str]
    ) -> None:
        super().__init__()
        self._density, self._centred = density, centred
        shapes, size = density.shapes, density.size
        self.sites = Sites(shapes, size, {}, 0, 0)
        self._units = parameter_units(density, frame)
        self.offsets = nn.Parameter(torch.zeros(len(self._units)))
        first = torch.zeros(size) if centred else frame.loc[:size] / frame.factor
        self.frame = frame._replace(loc=frame.loc - frame.spread(first.double()))
        pieces = first.float().split([shape.numel() for shape in shapes.values()])
        self._hints = {
            name: {"init": piece.view(shape).clone} | ({} if name in real else {"input_axis": None})
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }

    def prior(self, *args: Any) -> list[Tensor]:
        values = []
        for name, shape in self.sites.shapes.items():
            normal = dist.Normal(0.0, 1.0).expand(shape).to_event()
            fn = normal if self._centred else normal.mask(False)
            values.append(pyro.sample(name, fn, infer=dict(self._hints[name])))
        return values

    def points(self, values: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The sites' values (count, size), and the model's points that they stand for."""
        flat = [
            value.expand(count, *shape).reshape(count, -1)
            for value, shape in zip(values, self.sites.shapes.values(), strict=True)
        ]
        u = torch.cat([torch.zeros(count, 0), *flat], 1).double()
        moved = torch.cat([u.new_zeros(self.sites.size), self._units * self.offsets])
        return u, self.frame.loc + moved + self.frame.spread(u)

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        with pyro.plate(ROWS, len(x), dim=-1):
            u, points = self.points(self.prior(), len(x))
            values, grads = self._density.batched(points.detach())
            # Particles outside the support pull nothing. The checks count them afterwards.
            sound = values.isfinite() & grads.isfinite().all(1)
            values = values.where(sound, values.where(sound, torch.nan).nanmean())
            values = values + (grads.where(sound[:, None], 0) * (points - points.detach())).sum(1)
            if self._centred:
                values = values - dist.Normal(0.0, 1.0).log_prob(u).sum(1)
            pyro.factor("density", (values + self.frame.log_volume).float())


class _Opposed(Noise):
    """Particles in opposite pairs, which takes most of the noise out of a location's gradient."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def _take(self, kind: int, shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
        if kind or tuple(shape[:1]) != (self._count,) or self._count % 2:
            return super()._take(kind, shape, dtype, device)
        half = super()._take(kind, (shape[0] // 2, *shape[1:]), dtype, device)
        return torch.cat([half, -half])


class _Particles(PyroModule):
    def __init__(self, guide: Any) -> None:
        super().__init__()
        self.single = guide

    def forward(self, x: Tensor, y: Tensor | None = None, paired: bool = True) -> None:
        with pyro.plate(ROWS, len(x), dim=-1), _Opposed(len(x)) if paired else nullcontext():
            self.single()


@dataclass(frozen=True)
class Trained:
    members: list[Member]
    settings: dict[str, Any]
    loss: Any
    convergence: Check

    @property
    def has_density(self) -> bool:
        return over_globals(self.members[0].guide.single).has_density

    @property
    def elbo(self) -> float:
        return -float(torch.as_tensor(self.loss[-len(self.loss) // 4 :]).nanmean())

    @torch.no_grad()
    def draws(self, count: int, widened: bool = False) -> tuple[Tensor, ...]:
        """Points from each member in turn, their log densities, and `Widened.log_ratio`."""
        each, found = -(-count // len(self.members)), []
        for member in self.members:
            model: Any = member.model
            noise = Widened(each, model.sites.size)
            with (
                pyro.validation_enabled(False),
                poutine.trace() as tracer,
                noise if widened else nullcontext(),
            ):
                member.guide(torch.zeros(each), paired=False)
            sites = sites_of(tracer.trace)
            points = model.points([sites[name]["value"] for name in model.sites.shapes], each)[1]
            scores = (site["fn"].log_prob(site["value"]).double() for site in sites.values())
            found.append(
                (points, sum(scores, torch.zeros(each)) - model.frame.log_volume, noise.log_ratio)
            )
        return tuple(
            torch.stack(column, 1).flatten(0, 1)[:count] for column in zip(*found, strict=True)
        )


def _frame(density: TracedDensity, normal: Normal, choice: Choice) -> Normal:
    """Standard units that leave the guide's family as it is."""
    if not choice.entry.affine:
        return normal.mean_field()
    if not choice.entry.has_density:
        normal = lbfgs(density, normal, torch.zeros(1, density.size).double(), 200, 1e-8)
    if normal.factor.dim() == 1:
        return normal
    # Triangular, so that a flow meets the sites in the model's own order: parents first.
    return normal._replace(factor=torch.linalg.qr(normal.factor)[1])


def _start_low_rank(guide: AutoLowRankMultivariateNormal, factor: Tensor) -> None:
    """Along the longest axes of the covariance FᵀF, which small steps take long to stretch to."""
    _, lengths, axes = torch.linalg.svd(factor.float() / guide.scale)
    rank = min(guide.cov_factor.shape)
    guide.cov_factor[:, :rank] = axes[:rank].T * (lengths[:rank] ** 2 - 1).clamp(min=0.01).sqrt()


def _curvature(density: TracedDensity, model: Any) -> Callable[..., Tensor]:
    def less_the_priors(mode: Tensor, by_site: Any) -> Tensor:
        centre = model.points(list(by_site(mode).values()), 1)[1].detach()
        values, axes = curvature(density, model.frame._replace(loc=centre[0]), 0.01)
        return ((axes * values.abs().clamp(min=1e-3)) @ axes.T - torch.eye(len(mode))).float()

    return less_the_priors


def train_guide(
    density: TracedDensity,
    normal: Normal,
    choice: Choice,
    options: Options,
    real: list[str],
    bar: "tqdm[Any]",
) -> Trained:
    """`real` names the sites that are unbounded on their own scales. Use `isolated`."""
    count = options.members_or(1)
    check_memory(choice, list(density.shapes.values()), count)
    frame, members = _frame(density, normal, choice), []
    centred = choice.entry.has_density or choice.entry.affine
    for _ in range(count):
        model: Any = _Standardised(density, frame, centred, real)
        guide = choice.build(model.prior, model.sites.size, 1.0, skewed=True)
        members.append(Member(model, _Particles(guide)))
        with torch.no_grad():
            guide()
            if isinstance(guide, AutoLowRankMultivariateNormal) and normal.factor.dim() == 2:
                _start_low_rank(guide, normal.factor / frame.factor)
    rows = Batch(torch.zeros(density.width, 0), torch.zeros(density.width, 0))
    seed = int(torch.randint(2**62, ()))
    run = TrainingLoop(
        members, RowSource(rows), batch_size=len(rows), path=density.path, seed=seed, bar=bar
    )
    # Adam's noise adds up over the parameters behind one coordinate, so it takes smaller steps.
    slower = (1 + choice.entry.per_weight(model.sites.size, 1) / 20) ** 0.5
    rate, gain = float(options.lr or _RATE / slower), _LEAST_GAIN / slower**2
    cycles = tuple(n * round(2 * slower - 1) for n in _CYCLES)
    schedule = Schedule(lr=rate, cycles=cycles, patience=1, least_gain=gain, warm_up=0.0)
    try:
        result = train(run, schedule.lasting(options.steps))
    except TrainingError as error:
        raise TrainingError(
            f"The {choice.name} guide diverged. The posterior may be improper, as under a flat "
            "prior on data that does not bound it. Give every site a proper prior, or lower `lr`."
        ) from error
    for member in members:
        shared = over_globals(member.guide.single)
        priors = sites_of(poutine.trace(model.prior).get_trace())
        shared.set_curvature(_curvature(density, member.model), priors)
    settings = {"guide": choice.name, "members": count, "steps": run.steps, "particles": len(rows)}
    settings |= {"lr": rate * run.slowdown, "interrupted": result.interrupted}
    return Trained(members, settings, run.history["loss"], converged(run, result))


def converged(run: TrainingLoop, result: Result) -> Check:
    loss = run.history["loss"]
    if result.interrupted:
        return Check("convergence", False, f"Training was interrupted after {run.steps:,} steps.")
    if result.last_gain is None:
        return checks.convergence(loss, "nats")
    noise = loss_error(torch.as_tensor(loss[-run.steps // 16 :]))
    return checks.stopped_improving(result.last_gain, noise, run.steps)
