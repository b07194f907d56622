"""Parameters as they now stand in Pyro's store, with their optimisers' state."""

from array import array
from collections.abc import Sequence
from itertools import chain, islice
from operator import is_
from typing import Any

import pyro
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.distributions.constraints import Constraint

from zoo.compile.tracing import TraceError
from zoo.svi.optimisers import rule_for
from zoo.svi.watch import Slot, Watch, layout


class Parameters:
    """Refers to the store's and the optimisers' own tensors: there is no copy to keep in step.

    Raises `KeyError` if a parameter or its optimiser state does not exist yet. One graph serves
    all `Parameters` of equal `kind`.
    """

    def __init__(self, names: Sequence[str], optim: PyroOptim) -> None:
        if type(optim) not in (PyroOptim, PyroLRScheduler):
            raise TraceError(f"the optimiser is a {type(optim).__name__}")
        store = vars(pyro.get_param_store())
        self.names = names
        self.values: list[Tensor] = [store["_params"][name] for name in names]
        self.tensors = list(self.values)
        """The values, then the optimisers' moments."""
        self.kind: list[Any] = []
        self._rules, self._clips = [], []
        slots: list[Slot] = [
            (store, "_params"),
            (store, "_constraints"),
            (vars(optim), "optim_objs"),
        ]
        for name, value in zip(names, self.values, strict=True):
            if value._backward_hooks or value.is_complex():
                raise TraceError(f"parameter {name!r} has a gradient hook or is complex")
            held = optim.optim_objs[value]
            optimiser = getattr(held, "optimizer", held)  # a scheduler wraps one
            rule = rule_for(optimiser, value)
            self._rules.append(rule)
            self._clips.append(optim._get_grad_clip_args(value))
            self.tensors += [rule.state[moment] for moment in rule.moments]
            fixed = {k: v for k, v in rule.options.items() if k not in ("params", "lr")}
            constraint = store["_constraints"][name]
            self.kind.append((type(rule), fixed, self._clips[-1], _bounds(constraint)))
            slots += [(store["_params"], name), (store["_constraints"], name)]
            slots += [(optim.optim_objs, value), (vars(optimiser), "state")]
            slots += [(optimiser.state, value)] if rule.state else []
            slots += [(rule.options, key) for key in fixed]
            slots += [(rule.state, k) for k, v in rule.state.items() if isinstance(v, Tensor)]
        self.kind += map(layout, self.tensors)
        self._watch = Watch(slots)
        self._grads = [value.grad for value in self.values]
        self._marks = list(map(_mark, self.values))

    def untouched(self) -> bool:
        return (
            self._watch.untouched()
            and list(map(_mark, self.values)) == self._marks
            and all(map(is_, [value.grad for value in self.values], self._grads))
        )

    def same_objects(self, other: "Parameters") -> bool:
        return all(map(is_, self.values, other.values))

    def has_pending_gradients(self) -> bool:
        """Pyro's step would add to a gradient that the user's own `backward` has left."""
        return any(grad is not None and grad.any() for grad in self._grads)

    def advance(self) -> Tensor:
        """Count one update, and return the `numbers` for it."""
        numbers = array("d", chain.from_iterable([rule.advance() for rule in self._rules]))
        return torch.frombuffer(numbers, dtype=torch.float64)

    def placeholder(self) -> Tensor:
        """Stands in for `advance()` in a run whose update is thrown away."""
        return torch.ones(3 * len(self._rules), dtype=torch.float64)

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor], numbers: Tensor) -> None:
        moments = iter(self.tensors[len(self.values) :])
        rows = numbers.view(-1, 3)
        for position, rule in enumerate(self._rules):
            value, grad = self.values[position], _clipped(grads[position], **self._clips[position])
            own = list(islice(moments, len(rule.moments)))
            rule.update(value, grad, own, rows.to(value.dtype)[position])


def _bounds(constraint: Any) -> Any:
    """Equal for equal constraints, which a store that is loaded or refilled creates anew."""
    if isinstance(constraint, Constraint):
        return type(constraint), {name: _bounds(part) for name, part in vars(constraint).items()}
    return constraint if isinstance(constraint, int | float) else id(constraint)


def _mark(value: Tensor) -> tuple[Any, ...]:
    grad = value.grad
    return layout(value), grad is None or grad._version, not value._backward_hooks


def _clipped(
    grad: Tensor, clip_norm: float | None = None, clip_value: float | None = None
) -> Tensor:
    if clip_norm is not None:
        grad = grad * (clip_norm / (torch.linalg.vector_norm(grad) + 1e-6)).clamp(max=1)
    return grad if clip_value is None else grad.clamp(-clip_value, clip_value)
