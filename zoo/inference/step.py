"""The whole training step for all members: batch selection, gradient, clipping and Adam."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.data.messages import notify
from zoo.inference import backends, tracing
from zoo.inference.gradient import Gradient

BETAS = (0.9, 0.99)
CLIP = 3.0
"""A gradient is clipped at this many times the recent norm, which needs no scale."""


class State(NamedTuple):
    """Each field has a row per member."""

    parameters: Tensor
    momentum: Tensor
    variance: Tensor
    norm: Tensor

    @classmethod
    def start(cls, parameters: Tensor) -> "State":
        zeros = torch.zeros_like(parameters)
        return cls(parameters, zeros, zeros.clone(), parameters.new_zeros(len(parameters), 1))


def corrected(rate: Tensor, count: Tensor) -> Tensor:
    """The learning rate with Adam's bias correction for step number `count`, from 1."""
    return rate * (1 - BETAS[1] ** count).sqrt() / (1 - BETAS[0] ** count)


def _update(state: State, slope: Tensor, rate: Tensor) -> tuple[State, Tensor]:
    """Adam (Kingma and Ba 2015). A member whose gradient is not finite takes it as zero.

    Also gives which members' gradients were finite.
    """
    norm = slope.square().sum(1, keepdim=True).sqrt()
    sound = norm.isfinite()
    recent = torch.where(state.norm > 0, state.norm, norm)
    clipped = torch.minimum(norm, CLIP * recent)
    slope = torch.where(sound, slope * (clipped / (norm + 1e-30)), 0.0)
    momentum = BETAS[0] * state.momentum + (1 - BETAS[0]) * slope
    # The floor keeps a dead unit's moments out of the slow denormal range.
    variance = BETAS[1] * state.variance + (1 - BETAS[1]) * slope.square() + 1e-20
    momentum = torch.where(momentum.abs() < 1e-20, 0.0, momentum)
    parameters = state.parameters - rate * momentum / variance.sqrt()
    recent = torch.where(sound, 0.9 * recent + 0.1 * clipped, state.norm)
    return State(parameters, momentum, variance, recent), sound


def _step(gradients: tracing.Function) -> tracing.Function:
    """(*state, x, y, rows, rate, dials, normal, uniform, *constants) ↦ (*state, report)."""

    def step(*inputs: Tensor) -> Sequence[Tensor]:
        state = State(*inputs[:4])
        x, y, rows, rate, dials, normal, uniform, *constants = inputs[4:]
        noise = [v.view(len(rows), v.numel() // len(rows)) for v in (normal, uniform)]
        report, slope = gradients([state.parameters, dials, x[rows], y[rows], *noise], constants)
        state, sound = _update(state, slope, rate)
        return (*state, torch.where(sound, report, torch.nan))

    return step


def _in_turn(gradient: tracing.Function) -> tracing.Function:
    def each(stacked: list[Tensor], constants: list[Tensor]) -> Sequence[Tensor]:
        results = [gradient(*own, *constants) for own in zip(*stacked, strict=True)]
        return [torch.stack(column) for column in zip(*results, strict=True)]

    return each


def _at_once(gradient: tracing.Function) -> tracing.Function:
    def each(stacked: list[Tensor], constants: list[Tensor]) -> Sequence[Tensor]:
        return torch.vmap(lambda *own: gradient(*own, *constants), randomness="different")(*stacked)

    return each


class Step(NamedTuple):
    run: backends.Runner
    constants: list[Tensor]
    path: str
    """One of compiled, traced and eager."""


def make_step(
    gradient: Gradient, inputs: list[Tensor], path: str, on_compile: Callable[[], None]
) -> Step:
    """The step on the given path, or on the next best one with a notice that says why."""
    if path != "eager":
        try:
            return _from_trace(gradient, inputs, path, on_compile)
        except tracing.TraceError as error:
            notify(f"Training runs in plain Pyro, which is slower, because {error}.")
    step = _step(_in_turn(gradient.eager))
    return Step(lambda arguments: step(*arguments), [], "eager")


def _from_trace(
    gradient: Gradient, inputs: list[Tensor], path: str, on_compile: Callable[[], None]
) -> Step:
    graph = gradient.trace()
    constants = [constant.contiguous() for constant in graph.constants]
    inputs = [*inputs, *constants]

    def build() -> torch.fx.GraphModule:
        members = _at_once if len(inputs[0]) > 1 else _in_turn
        try:
            return tracing.record(_step(members(gradient.replay(graph))), inputs)
        except RuntimeError as error:
            raise tracing.TraceError(str(error).splitlines()[0]) from error

    if path == "compiled" and not backends.has_compiler():
        notify(backends.NO_COMPILER)
    elif path == "compiled":
        key = graph.fingerprint() + hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        try:
            run = backends.compiled(key, build, inputs, any_length=(4, 5), on_compile=on_compile)
            return Step(run, constants, "compiled")
        except backends.CompileError as error:
            notify(f"The step could not be compiled, so training is slower. {error}")
    return Step(backends.interpreted(build(), inputs), constants, "traced")
