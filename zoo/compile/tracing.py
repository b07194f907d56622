"""From a Python function that runs Pyro programs to a plain graph of tensor operations."""

import hashlib
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_tb
from typing import Any

import pyro
import torch
from torch import Tensor, fx

from zoo.errors import first_line
from zoo.runtime.isolation import Watcher

aten = torch.ops.aten

Function = Callable[..., Sequence[Tensor]]

_PACKAGES = {"torch", "pyro", "numpy", "pandas", "scipy", "opt_einsum", "zoo"}
"""Code from these, or from the standard library, is not the user's."""


class TraceError(Exception):
    """The function is not a fixed sequence of tensor operations. The message says why."""


class Refusal(TraceError):
    """`cause` follows "because", and `cure` is a sentence. Neither ends in a full stop."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause)
        self.cure = cure


def is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _PACKAGES and package not in sys.stdlib_module_names


def place(error: BaseException) -> str:
    """As " (file, line)": the user's innermost line that led to the error, or else Pyro's."""
    while error.__cause__ and isinstance(error, TraceError):
        error = error.__cause__
    lines = [
        (frame.f_globals.get("__name__", ""), Path(frame.f_code.co_filename).name, line)
        for frame, line in walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith("<eval_with_key>")  # a graph's own code
    ]
    found = [entry for entry in lines if is_users(entry[0])] or [
        entry for entry in lines if entry[0].startswith(("pyro.", "torch.distributions."))
    ]
    return " ({1}, line {2})".format(*found[-1]) if found else ""


def explained(error: Exception) -> str:
    """The cause, its place and the cure."""
    cure = error.cure if isinstance(error, Refusal) else "Use torch's own operations and generator"
    return f"{first_line(error).rstrip('.')}{place(error)}. {cure}."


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
    bounds = slice(start, end).indices(into.shape[dim])[:2]
    return NotImplemented if bounds == (start, end) else into.slice_scatter(x, dim, *bounds, step)


def _indexed_scatter(into: Tensor, x: Tensor, size: Any, stride: Any, offset: Any = None) -> Any:
    if not into.is_contiguous() or into.storage_offset():
        return NotImplemented
    positions = torch.arange(into.numel(), device=into.device).as_strided(size, stride, offset)
    return into.flatten().scatter(0, positions.flatten(), x.flatten()).view(into.shape)


# Operations that would only copy, alias or check a value, and two scatters that vmap cannot take.
# They go by name, so that torch may rename a private one and the import still succeeds.
_SIMPLER: dict[str, Callable[..., Any]] = {
    "aten::detach": lambda x: aten.alias.default(x),
    "aten::copy": lambda into, x, *_: x.to(into.dtype).expand(into.shape).contiguous(),
    "aten::slice_scatter": _bounded_scatter,
    "aten::as_strided_scatter": _indexed_scatter,
    "aten::_linalg_check_errors": lambda *_, **__: None,
}
_COPIES = ("aten::clone", "aten::_to_copy", "aten::_unsafe_view")


class _Recorder(Watcher):
    """Notes each operation as it runs. torch's `make_fx` also infers shapes, at ten times the cost.

    Tensors are known by identity, so each is held until the end.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.closed_over = fx.Graph(), dict[str, Any]()
        self._known: dict[int, tuple[Tensor, fx.Node]] = {}
        for number, tensor in enumerate(inputs):
            self._note(tensor, node := self.graph.placeholder(f"input_{number}"))
            node.meta["val"] = tensor

    def _note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._known[id(result)] = result, node
        for at, part in enumerate(result) if isinstance(result, list | tuple) else ():
            self._note(part, self.graph.call_function(operator.getitem, (node, at)))

    def node(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.node(part) for part in value]
        if isinstance(value, torch.Generator):
            raise TraceError("it uses a Generator of its own")
        if isinstance(value, Tensor) and id(value) not in self._known:
            self.closed_over[name := f"constant_{len(self.closed_over)}"] = value
            self._note(value, self.graph.get_attr(name))
        return self._known[id(value)][1] if isinstance(value, Tensor) else value

    def dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if simpler := _SIMPLER.get(func.name()):
            with self:
                if (result := simpler(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten.lift_fresh.default:  # a literal, which the function may go on to change
            func = aten.clone.default
        nodes, named = self.node(args), {name: self.node(part) for name, part in kwargs.items()}
        masked = func is not aten.index.Tensor or any(map(is_mask, args[1]))
        if torch.Tag.dynamic_output_shape in func.tags and masked:
            raise TraceError(f"the shape of {func}'s result depends on the data")
        name = f"v{len(self.graph.nodes)}"
        node = self.graph.create_node("call_function", func, tuple(nodes), named, name)
        if torch.Tag.data_dependent_output in func.tags and not _is_fixed(node):
            raise TraceError("it branches on a tensor or reads a number out of one")
        if torch.Tag.pointwise in func.tags and func._schema.is_mutable and _unshared(nodes[0]):
            node.target = _out_of_place(func, args, kwargs)
        self._note(result := func(*args, **kwargs), node)
        repeats = func.is_view or func.name() in _COPIES
        if repeats and all(map(torch.is_tensor, (result, args[0]))):
            forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (result, args[0])]
            node.meta["same"] = forms[0] == forms[1] and func is not aten.as_strided.default
        return result


def _unshared(node: Any) -> bool:
    """Whether the value was made by the function, and no other has its memory."""
    return _is_op(node) and not any(
        holder.target.name() == "aten::_unsafe_view"
        or any(result.alias_info for result in holder.target._schema.returns)
        for holder in (node, *list(node.users)[:-1])
    )


def _out_of_place(func: Any, args: Any, kwargs: Any) -> Any:
    """The operation that returns what this one writes, or else this one."""
    pure = getattr(getattr(aten, func._opname.removesuffix("_"), None), func._overloadname, func)
    if pure._schema.is_mutable:
        return func
    made = pure(*args, **kwargs)
    return pure if (made.dtype, made.stride()) == (args[0].dtype, args[0].stride()) else func


def _is_pure(graph: fx.Graph) -> bool:
    return not any(_is_op(node) and node.target._schema.is_mutable for node in graph.nodes)


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_fixed(node: Any) -> bool:
    """Whether the value is a tensor that the function closed over, or a copy of one."""
    copies = _is_op(node) and node.target.name() in (*_COPIES, "aten::_local_scalar_dense")
    return node.op == "get_attr" or (copies and all(map(_is_fixed, node.all_input_nodes)))


def record(function: Function, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Run `function(*inputs)` once and return its operations, less the unused ones.

    If none is in place, those that change nothing or repeat another go too.
    """
    with _Recorder(inputs) as recorder:
        results = tuple(function(*inputs))
    graph, seen = recorder.graph, dict[str, fx.Node]()
    graph.output(tuple(recorder.node(results)))
    for node in list(graph.nodes) if _is_pure(graph) else ():
        if node.op == "call_function" and not _is_random(node):
            key = f"{node.target}{node.args}{node.kwargs}"
            earlier: Any = node.args[0] if node.meta.get("same") else seen.setdefault(key, node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
    graph.eliminate_dead_code(lambda node: node.is_impure() and not _is_random(node))
    return fx.GraphModule(recorder.closed_over, graph)


def _is_op(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _is_random(node: Any) -> bool:
    """Whether it returns a random draw, and writes to nothing."""
    seeded = _is_op(node) and torch.Tag.nondeterministic_seeded in node.target.tags
    return seeded and not node.target._schema.is_mutable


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
    except (RuntimeError, ImportError, AttributeError) as error:  # or a private name has gone
        raise TraceError(first_line(error)) from error
    graph = module.graph
    constants = []
    last = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        constants.append(value.detach())
        with graph.inserting_after(last):
            last = graph.placeholder(f"closed_{len(constants)}")
        last.meta["val"] = value
        node.replace_all_uses_with(last)
        graph.erase_node(node)
    module.recompile()
    return Graph(module, constants)


def without_mutation(graph: Graph, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The same graph with no in-place operations, as `vmap` and the compiler need it."""
    if _is_pure(graph.module.graph):
        return graph.module
    detached = [tensor.detach() for tensor in (*inputs, *graph.constants)]
    return record(torch.func.functionalize(graph.module), detached)
