"""The arguments of a step, split into what selects a graph and what is fed to it."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from zoo.compile.tracing import TraceError


class Call:
    """Two calls have the same `signature` when they differ only in tensors' and numbers' values."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        self.signature = self._describe(args), (kwargs and self._describe(kwargs)) or None, modes

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tensor:
            self.tensors.append(value.contiguous())
            return value.shape, value.dtype, value.is_cpu, value.requires_grad
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return kind, *map(self._describe, value)
        if kind is dict:
            return tuple(value), *map(self._describe, value.values())
        if value is None or kind in (bool, str):
            return value
        if isinstance(value, float | Real):
            self.numbers.append(value)
            return kind
        raise TraceError(f"an argument is a {kind.__name__}, not a tensor, number or string")

    def inputs(self, lifted: Collection[int]) -> list[Tensor]:
        """The tensors, then the numbers at the `lifted` positions as tensors."""
        return self.tensors + [_as_tensor(self.numbers[position]) for position in lifted]

    def rebuilt(self, inputs: Sequence[Tensor], lifted: Collection[int]) -> tuple[Any, Any]:
        """`args` and `kwargs` with `inputs` in place of the values they were made from."""
        tensors = iter(inputs)
        stand_ins = dict(zip(lifted, inputs[len(self.tensors) :], strict=True))
        numbers = (stand_ins.get(*entry) for entry in enumerate(self.numbers))

        def replace(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return next(tensors)
            if isinstance(leaf, Real) and not isinstance(leaf, bool):
                number = next(numbers)
                # `beta *= 2` in the guide must not reach the model.
                return number.clone() if isinstance(number, Tensor) else number
            return leaf

        return tree_map(replace, (self.args, self.kwargs))


def _as_tensor(number: Any) -> Tensor:
    whole = not isinstance(number, float) and isinstance(number, Integral)
    return torch.scalar_tensor(number, dtype=torch.int64 if whole else None)
