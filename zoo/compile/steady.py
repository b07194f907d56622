"""Let a model read values that are the same at every step, such as a permutation or a mask."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from zoo.compile.refusal import Refusal
from zoo.runtime.dispatch import Watcher

aten = torch.ops.aten

_PUTS = (aten.index_put, aten.index_put_, aten._index_put_impl_)
READS = (
    "it branches on a tensor or reads a number out of one",
    "Keep the value a tensor, and choose with `torch.where`",
)
_RESHAPES = (
    "the shape of a result depends on the data",
    "Keep every element, and leave some out with `torch.where` or `poutine.mask`",
)


class Steady(Watcher):
    """Follows where values come from. One is steady if no input or random draw went into it.

    What the model reads of a steady value is fixed in the graph, which is therefore valid only
    while the closed-over tensors behind that value, the `pinned` ones, keep their contents.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.pinned: dict[int, Tensor] = {}
        # By storage, so that a write through a view counts. `None` is for what is not steady.
        self._sources: dict[int, dict[int, Tensor] | None] = dict.fromkeys(map(storage, inputs))
        self._made: dict[int, Tensor] = {}

    def pin(self, values: Any, otherwise: tuple[str, str] = READS) -> None:
        if (sources := self.behind(values)) is None:
            raise Refusal(*otherwise)
        self.pinned |= sources

    def behind(self, values: Any) -> dict[int, Tensor] | None:
        """The closed-over tensors that the values come from, by `id`, if they are steady."""
        found: dict[int, Tensor] = {}
        for tensor in _tensors(values):
            if (own := self._sources.setdefault(storage(tensor), {})) is None:
                return None
            if id(tensor) not in self._made:
                own[id(tensor)] = tensor
            found |= own
        return found

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8) or not index.dim():
            return [index]
        self.pin(index, _RESHAPES)
        with _disable_current_modes():
            return [axis.clone() for axis in index.nonzero(as_tuple=True)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        indexes = func is aten.index.Tensor
        reshapes = torch.Tag.dynamic_output_shape in func.tags and not indexes
        if reshapes or torch.Tag.data_dependent_output in func.tags:
            self.pin((args, kwargs), _RESHAPES if reshapes else READS)
            with _disable_current_modes():
                return func(*args, **kwargs)
        sources = self.behind((args, kwargs))
        if indexes or (func.overloadpacket in _PUTS and self.behind(args[1]) is not None):
            args = args[0], [axis for own in args[1] for axis in self._positions(own)], *args[2:]
        if torch.Tag.nondeterministic_seeded in func.tags:
            sources = None
        result = func(*args, **kwargs)
        for tensor in _tensors(result) + targets(func, args, kwargs):
            self._made[id(tensor)] = tensor
            self._sources[storage(tensor)] = None if sources is None else dict(sources)
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def targets(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose contents an operation overwrites."""
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    return _tensors([given.get(formal.name) for formal in formals if formal.is_write])


def storage(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata
