"""Running a member's network over many draws of its weights, in passes that suit the cache."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from guides.laplace import GaussNewtonLaplace
from zoo.models.gp.stack import Stack
from zoo.models.priors import Weights
from zoo.training.member import Member

Function = Callable[[Weights, Tensor], Tensor]

_ACTIVATIONS = 1 << 17
"""Values in one layer of a forward pass, few enough to stay in the processor's cache."""


def as_predicted(member: Member, function: Function) -> Function:
    """A function of the member's weights, linearised for a Laplace approximation."""
    if isinstance(member.shared, GaussNewtonLaplace) and member.shared.has_precision:
        return partial(linearised, function, member.shared.mode())
    return function


def outputs(member: Member, function: Function, weights: Weights, inputs: Tensor) -> Tensor:
    """The function's outputs (draws, rows, width)."""
    network, apply = member.model.network, as_predicted(member, function)
    draws = len(next(iter(weights.values())))
    widest = max(site.shape[0] if site.shape else 1 for site in member.model.priors.sites)
    if isinstance(network, Stack):
        # Larger passes than the cache holds, since each one factorises the kernel again.
        widest = max(widest, 32)
    rows = min(len(inputs), max(128, _ACTIVATIONS // max(widest, inputs[0].numel())))
    group = max(1, _ACTIVATIONS // (rows * widest)) if network.vectorised else 1
    width = member.model.likelihood.width * (1 if function is network else 2)
    result = inputs.new_empty(draws, len(inputs), width, dtype=torch.float32)
    for first in range(0, draws, group):
        which = first if group == 1 else slice(first, first + group)
        own = {name: value[which] for name, value in weights.items()}
        run = apply if group == 1 else torch.vmap(apply, in_dims=(0, None))
        for start in range(0, len(inputs), rows):
            result[which, start : start + rows] = run(own, inputs[start : start + rows])
    return result


def linearised(function: Function, mode: Weights, weights: Weights, x: Tensor) -> Tensor:
    mode = {name: value.detach() for name, value in mode.items()}
    offsets = {name: weights[name] - mode[name] for name in mode}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's own use of TorchScript
        value, change = torch.func.jvp(lambda at: function(weights | at, x), (mode,), (offsets,))[
            :2
        ]
    return value + change
