"""The training step for all members, as one pure function that can be traced and compiled.

It has three parts: the optimiser, one member's gradient, and the step that joins them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyro
import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from zoo.compile import tracing
from zoo.compile.backends import Job, Runner
from zoo.compile.batched import assign, unflatten
from zoo.compile.noise import Noise
from zoo.core.member import Member, Terms, terms
from zoo.core.schedule import has_bfloat16
from zoo.data.batch import Batch
from zoo.errors import first_line, notify
from zoo.runtime.isolation import temporarily

BETAS = (0.9, 0.99)
"""Adam's. A longer memory of the variance is steadier, and slower to follow a short run."""
CLIP = 3.0
"""A gradient is clipped at this many times the recent norm, which needs no scale."""
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
"""Muon's polynomial (Jordan et al. 2024), which trades exact orthogonality for few turns."""


class State(NamedTuple):
    """Each field has a row per member. Only the parameters that Adam moves have a variance."""

    parameters: Tensor
    momentum: Tensor
    variance: Tensor
    norm: Tensor

    @classmethod
    def start(cls, parameters: Tensor, groups: Sequence["Group"]) -> "State":
        sizes = parameters.shape[1], sum(group.size for group in groups if not group.matrix), 1
        return cls(parameters, *(parameters.new_zeros(len(parameters), size) for size in sizes))


class Group(NamedTuple):
    """A run of the flat parameters, whose learning rate is `factor` times the fit's."""

    size: int
    factor: float = 1.0
    matrix: tuple[int, ...] = ()
    """Its shape, with a row for each unit or filter, if it takes Muon's steps."""
    bfloat16: bool = False
    """Whether those are worked out in bfloat16."""


def groups_of(member: Member) -> list[Group]:
    """A model's rates apply under guides that keep each site's location apart."""
    schedule, sites = member.model.schedule(), member.model.sites.shapes
    found = {id(loc): name for name in sites if (loc := member.shared.location(name)) is not None}
    groups: list[Group] = []
    points = {id(value): name.removeprefix("model.") for name, value in member.named_parameters()}
    named = found | {key: name for key, name in points.items() if name in schedule.muon}
    bfloat16 = schedule.bfloat16 and has_bfloat16(member.model.device)
    for parameter in member.parameters():
        site = named.get(id(parameter))
        factor = schedule.rate_factors.get(site, 1.0) if found else 1.0
        matrix = (*parameter.flatten(1).shape,) if site in schedule.muon else ()
        group = Group(parameter.numel(), factor, matrix, bfloat16)
        if groups and not group.matrix and groups[-1][1:] == group[1:]:
            group = group._replace(size=groups.pop().size + group.size)
        groups.append(group)
    return groups


def corrected(rate: Tensor, count: Tensor) -> Tensor:
    """(..., 2): the learning rate with Adam's bias correction for step `count`, and without."""
    return torch.stack([rate * (1 - BETAS[1] ** count).sqrt() / (1 - BETAS[0] ** count), rate], -1)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values moved towards one (Jordan et al. 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    (a, b, c), whole = _NEWTON_SCHULZ, matrices @ matrices.mT
    # This bounds the largest singular value, squared, more tightly than the matrix's own norm.
    size = whole.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30
    unit = whole / size  # or the eighth powers of a small gradient would underflow
    bound = size * torch.linalg.vector_norm(unit @ unit, dim=(1, 2), keepdim=True).sqrt() + 1e-30
    # The turns of a wide matrix are gathered in a square one, which is applied once.
    wide, gram = matrices.shape[2] > 2 * matrices.shape[1], whole / bound
    x = (torch.ones_like(whole[:1, 0]).diag_embed() if wide else matrices) * bound.rsqrt()
    for turn in range(3):
        gram = (x @ whole if wide else x) @ x.mT if turn else gram
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x @ matrices if wide else x


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


def update(
    groups: Sequence[Group], state: State, grad: Tensor, rate: Tensor
) -> tuple[State, Tensor]:
    """Adam (Kingma and Ba 2015). A member whose gradient is not finite takes it as zero.

    Also gives which members' gradients were finite.
    """
    norm = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
    sound = norm.isfinite()
    recent = torch.where(state.norm > 0, state.norm, norm)
    clipped = torch.minimum(norm, CLIP * recent)
    grad = grad.nan_to_num(0.0, 0.0, 0.0) * torch.where(sound, clipped / (norm + 1e-30), 0.0)
    # The floors keep a dead unit's moments out of the slow denormal range.
    momentum = hardshrink(state.momentum.lerp(grad, 1 - BETAS[0]), 1e-20)
    steps, sizes = [], [group.size for group in groups]
    pieces = list(zip(groups, grad.split(sizes, 1), momentum.split(sizes, 1), strict=True))
    adam = [now for group, now, _ in pieces if not group.matrix]
    variance = state.variance.lerp(_joined(adam).square() + 1e-18, 1 - BETAS[1])
    roots = iter(variance.sqrt().split([now.shape[1] for now in adam], 1))
    for group, now, mean in pieces:
        if group.matrix:
            ahead = now.lerp(mean, BETAS[0]).unflatten(1, group.matrix)
            direction = orthogonalised(ahead.bfloat16() if group.bfloat16 else ahead).to(ahead)
            steps.append(group.factor * rate[1] * direction.flatten(1))
        else:
            steps.append(group.factor * rate[0] * mean / next(roots))
    parameters = state.parameters - _joined(steps)
    recent = torch.where(sound, 0.9 * recent + 0.1 * clipped, state.norm)
    return State(parameters, momentum, variance, recent), sound


class Gradient:
    """(parameters, hyperparameters, normal, uniform, *a batch's fields) ↦ (terms, gradient).

    Parameters and gradient are flat vectors. `hyperparameters` holds the weights on the global and
    the local KL, then the values of `member.hyperparameters()`.
    """

    def __init__(self, member: Member, rows: Batch) -> None:
        self._member, self._parameters, self._rows = member, list(member.parameters()), rows
        self.fields, self.groups = len(rows.fields()), groups_of(member)
        weights = [rows.y.new_ones(()), rows.y.new_ones(())]
        self._hyperparameters = [*weights, *member.hyperparameters().values()]
        with Noise() as noise:  # the only run with Pyro's validation
            self._terms(rows)
        self.noise_sizes = noise.sizes
        vectors = [rows.y.new_full((size,), 0.5) for size in noise.sizes]
        self._example = [*self._parameters, *self._hyperparameters, *vectors]
        self._example += rows.fields().values()

    def _terms(self, rows: Batch) -> Terms:
        model, guide = self._member.model, self._member.guide
        with temporarily(self._member.train, True, False):
            return terms(model, guide, model.augment(rows), self._hyperparameters[1])

    def _run(self, *inputs: Tensor) -> Sequence[Tensor]:
        normal, uniform, *fields = inputs[-2 - self.fields :]
        with torch.enable_grad():
            with Noise(normal, uniform):
                parts = self._terms(self._rows.holding(fields))
            loss = parts.loss(*self._hyperparameters[:2])
            grads = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.stack(parts).detach(), torch.cat([grad.reshape(-1) for grad in grads])

    def eager(self, flat: Tensor, hyperparameters: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        load(self._member, flat)
        assign(self._hyperparameters, hyperparameters)
        with pyro.validation_enabled(False):
            return self._run(*rest)

    def trace(self) -> tracing.Graph:
        return tracing.trace(self._run, self._example)

    def replay(self, graph: tracing.Graph) -> tracing.Function:
        """`eager` with no Pyro in it. It takes the graph's constants as further arguments."""
        module = tracing.without_mutation(graph, self._example)

        def run(flat: Tensor, hyperparameters: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return module(*unflatten(flat, self._parameters), *hyperparameters.unbind(), *rest)

        return run


def flatten(member: Member) -> Tensor:
    return torch.cat([parameter.detach().reshape(-1) for parameter in member.parameters()])


def load(member: Member, flat: Tensor) -> None:
    parameters = list(member.parameters())
    assign(parameters, unflatten(flat, parameters))


_REPORTED, _FIRST_FIELD = len(Terms._fields), 9
"""The numbers that a step reports, and where a batch's fields begin among its inputs."""


def _move(groups: Sequence[Group], *inputs: Tensor) -> Sequence[Tensor]:
    """(*state, rate, report, grad) ↦ (*state, report)."""
    rate, report, grad = inputs[4:]
    state, sound = update(groups, State(*inputs[:4]), grad, rate)
    return (*state, torch.where(sound, report, torch.nan))


def _body(
    one: tracing.Function, of: Gradient, at_once: bool, exchanges: bool, *inputs: Tensor
) -> Sequence[Tensor]:
    """(*state, rate, hyperparameters, *noise, rows, *fields, *constants) ↦ (*state, report).

    `one` is a single member's gradient. If the step `exchanges`, this is only its first half, and
    gives each member's report and gradient in one row, to be sent at once.
    """
    (hyperparameters, *noise, rows), rest = inputs[5:_FIRST_FIELD], inputs[_FIRST_FIELD:]
    noise = [v.view(len(rows), v.numel() // len(rows)) for v in noise]
    stacked = [inputs[0], hyperparameters, *noise, *(field[rows] for field in rest[: of.fields])]
    constants = rest[of.fields :]
    if at_once:
        found = torch.vmap(lambda *args: one(*args, *constants), randomness="different")(*stacked)
    else:
        results = [one(*args, *constants) for args in zip(*stacked, strict=True)]
        found = [torch.stack(column) for column in zip(*results, strict=True)]
    return [torch.cat([*found], 1)] if exchanges else _move(of.groups, *inputs[:5], *found)


def _after_exchange(groups: Sequence[Group], *inputs: Tensor) -> Sequence[Tensor]:
    """(*state, rate, reports and grads) ↦ (*state, report)."""
    return _move(groups, *inputs[:5], inputs[5][:, :_REPORTED], inputs[5][:, _REPORTED:])


class Step(NamedTuple):
    run: Runner
    constants: list[Tensor]
    path: str
    """One of compiled, traced and eager."""


def make_step(
    gradient: Gradient,
    inputs: list[Tensor],
    path: str,
    on_compile: Callable[[], None],
    exchange: Callable[[Tensor], None] | None = None,
) -> Step:
    """The step on the given path, or on the next best one with a notice that says why.

    `exchange` averages a tensor over ranks, in place. No graph can hold that, so it cuts the
    step in two.
    """
    eager = partial(_body, gradient.eager, gradient, False, bool(exchange))
    step = Step(lambda arguments: eager(*arguments), [], "eager")
    if path != "eager":
        try:
            job = _traced(gradient, inputs, bool(exchange))
            compiled, path = replace(job, on_compile=on_compile).runner(path)
            step = Step(compiled, [*job.inputs[len(inputs) :]], path)
        except tracing.TraceError as error:
            notify(f"Training runs in plain Pyro, which is slower, because {error}.")
    if exchange is None:
        return step
    example = [*inputs[:5], torch.nn.functional.pad(inputs[0], (_REPORTED, 0))]
    build = partial(tracing.record, partial(_after_exchange, gradient.groups), example)
    finish, _ = Job(_key(gradient, "update"), build, example).runner(step.path)

    def run(arguments: list[Tensor]) -> Sequence[Tensor]:
        kept = arguments[:5]
        (grads,) = step.run(arguments)
        exchange(grads)
        return finish([*kept, grads])

    return step._replace(run=run)


def _traced(gradient: Gradient, inputs: list[Tensor], exchanges: bool) -> Job:
    """The step with no Pyro in it. Its inputs go on with the graph's constants."""
    graph = gradient.trace()
    inputs = [*inputs, *(constant.contiguous() for constant in graph.constants)]

    def build() -> torch.fx.GraphModule:
        try:
            body = partial(_body, gradient.replay(graph), gradient, len(inputs[0]) > 1, exchanges)
            return tracing.record(body, inputs)
        except RuntimeError as error:
            raise tracing.TraceError(first_line(error)) from error

    data = range(_FIRST_FIELD, _FIRST_FIELD + gradient.fields)
    return Job(_key(gradient, f"{graph.fingerprint()} {exchanges}"), build, inputs, data)


def _key(gradient: Gradient, name: str) -> str:
    """The optimiser's code is part of a cached step, so this file is part of its key."""
    return f"{name} {gradient.groups} {Path(__file__).read_bytes()!r}"
