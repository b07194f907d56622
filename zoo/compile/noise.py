"""Random numbers as an input, so that a step is a pure function of its arguments."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.runtime.isolation import Watcher

aten = torch.ops.aten

MOST_FRESH = 2048
"""New numbers of each kind drawn for a step. More cost time; fewer are shared between steps."""


class Noise(Watcher):
    """Answer torch's Normal, uniform and Bernoulli draws with successive slices of two vectors.

    With no vectors it draws afresh and only counts: `sizes` then says how long they must be.
    Other kinds of draw pass through to torch's generator.
    """

    def __init__(self, normal: Tensor | None = None, uniform: Tensor | None = None) -> None:
        super().__init__()
        self._sources = (normal, uniform)
        self.sizes = [0, 0]

    def _take(self, kind: int, shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
        source, start = self._sources[kind], self.sizes[kind]
        self.sizes[kind] += math.prod(shape)
        if source is None:
            return (torch.randn, torch.rand)[kind](shape, dtype=dtype, device=device)
        values = source[start : self.sizes[kind]].view(shape)
        return values.to(dtype=dtype or torch.get_default_dtype(), device=device, copy=True)

    def dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if func in (aten.randn.default, aten.rand.default):
            kind = int(func is aten.rand.default)
            return self._take(kind, args[0], kwargs.get("dtype"), kwargs.get("device"))
        if func not in _DRAWS or kwargs.get("generator"):
            return func(*args, **kwargs)
        kind, convert = _DRAWS[func]
        like = args[0]
        values = self._take(kind, like.shape, kwargs.get("dtype") or like.dtype, like.device)
        values = convert(values, *args)
        return like.copy_(values) if func._schema.is_mutable else values


def _normal(values: Tensor, _: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return values if (mean, std) == (0, 1) else mean + std * values


def _uniform(values: Tensor, _: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return low + (high - low) * values


_DRAWS: dict[Any, tuple[int, Callable[..., Tensor]]] = {
    aten.randn_like.default: (0, lambda e, _: e),
    aten.rand_like.default: (1, lambda u, _: u),
    aten.normal_.default: (0, _normal),
    aten.uniform_.default: (1, _uniform),
    aten.bernoulli.default: (1, lambda u, p: (u < p).to(p.dtype)),
}


def windows(
    sizes: Sequence[int], steps: int, generator: torch.Generator | None, device: Any = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Normal and uniform vectors of the given sizes, for each of `steps` steps.

    Drawing many afresh would cost as much as the rest of a step, so they are windows onto one fresh
    table. Up to `MOST_FRESH` numbers, no two overlap. Longer ones do, and come in a random order,
    so that no weight's noise follows another weight's last update. benchmarks/noise.py finds no
    effect of that on the posterior's spread.
    """
    order, found = torch.randperm(steps, generator=generator).tolist(), []
    for draw, size in zip((torch.randn, torch.rand), sizes, strict=True):
        shift = min(-(-size // 64) * 64, MOST_FRESH)  # aligned for vector loads
        table = draw(size + (steps - 1) * shift, generator=generator, dtype=torch.float32)
        each = table.to(device).as_strided((steps, size), (shift, 1)).unbind()
        found.append([each[at] for at in order])
    return zip(*found, strict=True)
