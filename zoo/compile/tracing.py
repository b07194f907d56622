"""From a Python function that runs Pyro programs to a plain graph of tensor operations."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten

Function = Callable[..., Sequence[Tensor]]


class TraceError(Exception):
    """The function is not a fixed sequence of tensor operations. The message says why."""


@dataclass(frozen=True)
class Graph:
    """`module(*inputs, *constants)` repeats the traced function.

    Tensors that the function closed over are inputs too, so the graph holds no data.
    """

    module: fx.GraphModule
    constants: list[Tensor]

    def fingerprint(self) -> str:
        """The same for two graphs exactly when they compute the same on the same shapes."""
        inputs = [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]
        layout = [(value.shape, value.stride(), value.dtype, value.device) for value in inputs]
        return hashlib.sha256(f"{self.module.code}{layout}".encode()).hexdigest()


def _bounded_scatter(
    into: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if end is None or end <= into.shape[dim]:
        return NotImplemented
    return into.slice_scatter(x, dim, start, into.shape[dim], step)


def _indexed_scatter(into: Tensor, x: Tensor, size: Any, stride: Any, offset: Any = None) -> Any:
    if not into.is_contiguous() or into.storage_offset():
        return NotImplemented
    positions = torch.arange(into.numel(), device=into.device).as_strided(size, stride, offset)
    return into.flatten().scatter(0, positions.flatten(), x.flatten()).view(into.shape)


# Operations that would only copy, alias or check a value, and two scatters that vmap cannot take.
_SIMPLER: dict[Any, Callable[..., Any]] = {
    aten.detach.default: lambda x: aten.alias.default(x),
    aten.copy.default: lambda into, x, *_: x.to(into.dtype).expand(into.shape).contiguous(),
    aten.slice_scatter.default: _bounded_scatter,
    aten.as_strided_scatter.default: _indexed_scatter,
    aten._linalg_check_errors.default: lambda *_, **__: None,
}


def record(function: Function, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Run `function(*inputs)` once and return its operations, less the unused ones."""
    module = make_fx(lambda *args: tuple(function(*args)), decomposition_table=_SIMPLER)(*inputs)
    module.graph.eliminate_dead_code(
        lambda node: node.is_impure() and not _is_random(node) if _is_op(node) else node.is_impure()
    )
    module.recompile()
    return module


def _is_op(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _is_random(node: fx.Node) -> bool:
    op: Any = node.target
    return torch.Tag.nondeterministic_seeded in op.tags and not op._schema.is_mutable


def trace(function: Function, inputs: Sequence[Tensor]) -> Graph:
    """Trace `function(*inputs)`, which may take gradients.

    Inputs are followed by identity: a parameter in `inputs` is an input of the graph even where
    the function reaches it through a module or Pyro's store.
    """
    try:
        with pyro.validation_enabled(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = record(function, inputs)
            if module.graph.find_nodes(op="call_function", target=aten.mkldnn_rnn_layer.default):
                # It keeps what its gradient needs only while autograd is on.
                with torch.backends.mkldnn.flags(enabled=False):
                    module = record(function, inputs)
    except RuntimeError as error:
        if "get value out of a tracing tensor" in str(error):
            raise TraceError("it branches on a tensor or reads a number out of one") from error
        raise TraceError(str(error).splitlines()[0]) from error
    graph = module.graph
    for node in graph.nodes:
        if _is_op(node) and _has_varying_shape(node):
            raise TraceError(f"the shape of {node.target}'s result depends on the data")
    constants = []
    last = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if not isinstance(value, Tensor):
            raise TraceError(f"it uses a {type(value).__name__} of its own")
        constants.append(value.detach())
        with graph.inserting_after(last):
            last = graph.placeholder(f"constant_{len(constants)}")
        last.meta["val"] = value
        node.replace_all_uses_with(last)
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    module.recompile()
    return Graph(module, constants)


def _has_varying_shape(node: fx.Node) -> bool:
    op: Any = node.target
    if op is aten.index.Tensor:
        indices: Any = node.args[1]
        return any(i is not None and i.meta["val"].dtype == torch.bool for i in indices)
    return torch.Tag.dynamic_output_shape in op.tags


def without_mutation(graph: Graph, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The same graph with no in-place operations, as `vmap` and the compiler need it."""
    detached = [tensor.detach() for tensor in (*inputs, *graph.constants)]
    return record(torch.func.functionalize(graph.module), detached)
