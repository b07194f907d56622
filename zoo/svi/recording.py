"""Trace one whole step, and refuse it unless it is a function of tensors alone."""

import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.util import get_rng_state, set_rng_state
from torch import Tensor

from zoo.compile.tracing import Graph, TraceError, trace
from zoo.svi.arguments import Call
from zoo.svi.modes import Journal, TensorsOnly, storage
from zoo.svi.parameters import Parameters
from zoo.svi.watch import Watch

LossAndGrads = Callable[..., Any]


@dataclass(frozen=True)
class Recording:
    """The graph takes `Parameters.tensors`, the update's numbers, `Call.inputs` and its constants.

    It updates its inputs in place and returns the loss, the gradients and every random draw.
    Returning the draws keeps the unused ones, so it consumes the generator as Pyro does.
    """

    graph: Graph
    written: list[bool]
    """For each constant, whether the step changes it."""


@contextmanager
def rng_restored() -> Iterator[None]:
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def record_step(
    function: LossAndGrads, call: Call, lifted: Collection[int], params: Parameters, watch: Watch
) -> Recording:
    """Raises `TraceError`. Leaves tensors, watched variables and generators as they were."""
    # Fresh objects, since the model may also reach an argument by another name.
    arguments = [tensor.detach() for tensor in call.inputs(lifted)]
    inputs = [*params.tensors, params.placeholder(), *arguments]
    if any(tensor.requires_grad for tensor in call.tensors):
        raise TraceError("an argument requires a gradient")

    def once() -> tuple[Graph, set[int]]:
        journal, mode = Journal(), TensorsOnly(params.values)

        def step(*_: Tensor) -> list[Tensor]:
            args, kwargs = call.rebuilt(arguments, lifted)
            # oneDNN's LSTM keeps what its gradient needs only while autograd is on.
            with journal, torch.backends.mkldnn.flags(enabled=False):
                with mode, pyro.poutine.trace(param_only=True) as capture:
                    loss = function(*args, **kwargs)
                if set(capture.trace.nodes) != set(params.names) or not mode.grads:
                    raise TraceError("its parameters vary from step to step, or get no gradient")
                params.update(mode.grads, inputs[len(params.tensors)])
            return [loss, *mode.grads, *journal.draws]

        try:
            graph = trace(step, inputs)
        finally:
            journal.undo()
            rebound = watch.revert()
        for name, value in rebound:
            if isinstance(value, int | float) or any(value is t for t in _closed_over(graph)):
                raise TraceError(f"it assigns to `{name}`, which it also reads")
        return graph, journal.written()

    with rng_restored():
        before = _python_generators()
        (first, _), (graph, written) = once(), once()
        if _python_generators() != before:
            raise TraceError("it draws from NumPy's or Python's random generator")
    if first.fingerprint() != graph.fingerprint() or not all(
        map(_identical, first.constants, graph.constants)
    ):
        raise TraceError("two traces differ, so it uses randomness or state from outside torch")
    graph = _tidied(graph, {id(tensor) for tensor in _closed_over(first)})
    _check_memory([*params.tensors, *graph.constants], arguments, written)
    if any(tensor.requires_grad for tensor in graph.constants):
        raise TraceError("it uses a tensor that requires a gradient but is no Pyro parameter")
    return Recording(graph, [storage(tensor) in written for tensor in graph.constants])


def _python_generators() -> bytes:
    return pickle.dumps(get_rng_state() | {"torch": None})


def _identical(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _constant_nodes(graph: Graph) -> list[torch.fx.Node]:
    nodes = graph.module.graph.find_nodes(op="placeholder")
    return nodes[len(nodes) - len(graph.constants) :]


def _closed_over(graph: Graph) -> list[Tensor]:
    """The constants themselves, where `graph.constants` has aliases of them."""
    return [node.meta["val"] for node in _constant_nodes(graph)]


def _tidied(graph: Graph, lasting: set[int]) -> Graph:
    """One input for each tensor that outlives a step, and none for scalars made within it."""
    operations = graph.module.graph
    kept: dict[int, torch.fx.Node] = {}
    start = next(node for node in operations.nodes if node.op != "placeholder")
    for node in _constant_nodes(graph):
        value = node.meta["val"]
        if id(value) not in lasting and value.dim() == 0 and value.is_cpu:
            with operations.inserting_before(start):
                full = torch.ops.aten.full.default
                heir = operations.call_function(full, ([], value.item()), {"dtype": value.dtype})
        else:
            heir = kept.setdefault(id(value), node)
        if heir is not node:
            node.replace_all_uses_with(heir)
            operations.erase_node(node)
    graph.module.recompile()
    return Graph(graph.module, [node.meta["val"] for node in kept.values()])


def _check_memory(held: list[Tensor], arguments: list[Tensor], written: set[int]) -> None:
    if not all(tensor.is_cpu for tensor in (*held, *arguments)):
        raise TraceError("a tensor is not on the CPU")
    if written.intersection(map(storage, arguments)):
        raise TraceError("it changes an argument in place")
    changed = [tensor for tensor in held if storage(tensor) in written]
    if len(set(map(storage, changed))) < len(changed) or not all(map(is_dense, changed)):
        raise TraceError("a tensor that the step changes shares its memory with another")


def is_dense(tensor: Tensor) -> bool:
    """Whether a copy has the same strides, as the backends assume of their inputs."""
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()
