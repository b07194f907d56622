"""Two torch modes under which Pyro's own `loss_and_grads` can be traced, and leaves no mark."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from zoo.compile.tracing import TraceError

aten = torch.ops.aten

_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__contains__),
    *(Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
    *(torch.equal, Tensor.equal, torch.allclose, Tensor.allclose),
}


def _peek(tensor: Tensor) -> float:
    with _disable_current_modes():
        return float(tensor.detach())


# Where Pyro's ELBOs leave the world of tensors, by caller, and what to do instead.
_DETOURS: dict[tuple[str, Any], Any] = {
    ("torch_item", Tensor.item): lambda loss: loss.detach().double(),
    ("loss_and_grads", Tensor.item): lambda loss: loss.detach().double(),
    ("warn_if_nan", Tensor.__bool__): lambda _: False,
    ("_get_common_scale", Tensor.__float__): _peek,  # read only to validate
    # Enumeration drops its terms of probability zero. Zeroing them keeps the shapes fixed.
    ("compute_expectation", Tensor.__bool__): lambda _: False,
    ("compute_expectation", Tensor.masked_select): lambda x, keep: x.where(keep, 0).reshape(-1),
}


class TensorsOnly(TorchFunctionMode):
    """Keep the loss a tensor, refuse other reads of a value, and collect `backward` in `grads`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self._parameters = parameters
        self.grads: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = sys._getframe(1)
        detour = _DETOURS.get((caller.f_code.co_name, func))
        if detour and caller.f_globals["__name__"].startswith("pyro."):
            return detour(*args)
        if func is Tensor.backward:
            return self._backward(args[0])
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise TraceError("it assigns to a tensor's `.data`")
        if func in _READS:
            while caller.f_back and caller.f_code.co_name in (
                "handle_torch_function",
                func.__name__,
            ):
                caller = caller.f_back
            place = f"{Path(caller.f_code.co_filename).name}, line {caller.f_lineno}"
            raise TraceError(f"it branches on a tensor or reads a number out of one ({place})")
        return func(*args, **(kwargs or {}))

    def _backward(self, loss: Tensor) -> None:
        new = torch.autograd.grad(loss, self._parameters, retain_graph=True, materialize_grads=True)
        self.grads = list(map(torch.add, self.grads, new) if self.grads else new)


class Journal(TorchDispatchMode):
    """Note each random draw, and what each in-place operation overwrites."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.native_batch_norm.default and args[3] is not None and args[5]:
            func = aten._native_batch_norm_legit.default  # admits that it writes the statistics
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            formals = func._schema.arguments
            given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
            targets = [given.get(formal.name) for formal in formals if formal.is_write]
            with _disable_current_modes():
                aliases = [t.data for t in tree_leaves(targets) if t is not None]
                self._overwritten += [(alias, alias.clone()) for alias in aliases]
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws.append(tree_leaves(result)[0])
        return result

    def written(self) -> set[int]:
        return {storage(tensor) for tensor, _ in self._overwritten}

    def undo(self) -> None:
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)


def storage(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata
