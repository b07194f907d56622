"""Recording torch code as an ONNX graph, by watching it run once.

Only operations that depend on the graph's inputs are recorded. All else runs as usual and becomes
constants, so the code may use Pyro, `vmap` and any Python on what is fixed. `torch.onnx.export`
takes none of those. Shapes are those of the run, and code may not branch on a recorded value: it
says so with `Graph.either` and with the effect `repeated`.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

from zoo.errors import DataError
from zoo.runtime.isolation import Watcher, tensors_in

aten = torch.ops.aten

Step = Callable[..., Sequence[Tensor]]

_RENAMED = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_not": "Not", "logical_not": "Not"}
_RENAMED |= {"maximum": "Max", "minimum": "Min", "mm": "MatMul", "bmm": "MatMul", "mv": "MatMul"}
_ALIKE = "Abs Add Asinh Ceil Cos Div Erf Exp Floor Log Mul Neg Pow Reciprocal Relu Round Sigmoid"
_ALIKE += " Sign Sin Sqrt Sub Tanh"
_ELEMENTWISE = {name.lower(): name for name in _ALIKE.split()} | _RENAMED
_TESTS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "isnan": "IsNaN"}
_TESTS |= {"ge": "GreaterOrEqual"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
_ONLY_SINGLE = {"Asinh", "Cos", "Erf"}
"""Operators that ONNX Runtime may lack in double precision."""
_MOVES = {"view", "_unsafe_view", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze"}
_MOVES |= {"slice", "select", "split", "split_with_sizes", "unbind", "index", "index_select"}
_MOVES |= {"repeat", "clone", "detach", "alias", "flip", "roll"}
"""Operations that only rearrange their first argument."""


def _cholesky(matrix: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    columns, places = [], torch.arange(matrix.shape[-1])
    for k in range(len(places)):
        columns.append(matrix[..., k] * (places >= k) / matrix[..., k, k, None].sqrt())
        matrix = matrix - columns[-1][..., None] * columns[-1][..., None, :]
    return torch.stack(columns, -1), torch.zeros(matrix.shape[:-2], dtype=torch.int32)


def _inverse(matrix: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """By Gauss and Jordan with no pivoting, which suits a triangular or positive definite one."""
    eye = torch.eye(size := matrix.shape[-1]).to(matrix)
    both = torch.cat([matrix, eye.expand_as(matrix)], -1)
    for k in range(size):
        row = both[..., k, :] / both[..., k, k, None]
        both = both - (both[..., k] - eye[k])[..., None] * row[..., None, :]
    return both[..., size:], torch.zeros(matrix.shape[:-2], dtype=torch.int32)


def _float_of_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """The positive float32 that these 32 bits spell."""
    exponent = (bits.double() / 2**23).floor()
    fraction = bits.double() / 2**23 - exponent + (exponent > 0)
    return (fraction * (np.log(2) * (exponent.clamp(min=1) - 127)).exp()).to(dtype)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """With `where`, since ONNX does not promise that its Clip or Max keeps a NaN."""
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, *rest: Any) -> Any:
    along = (-1, *[1] * (x.dim() - 2))
    slope = (1 if weight is None else weight) * (var + rest[-1]).rsqrt()
    offset = (0 if bias is None else bias) - mean * slope
    return x * slope.view(along) + offset.view(along), mean, var


_REWRITTEN: dict[str, Callable[..., Any]] = {
    "any": lambda x, *axes, **kept: x.int().sum(*axes, **kept) > 0,
    "clamp": _clamp,
    "copy": lambda like, x, *_: x.to(like.dtype).expand_as(like),
    "erfc": lambda x: 1 - x.erf(),
    "expm1": lambda x: x.exp() - 1,
    "floor_divide": lambda a, b: (a.double() / b).floor().to(a.dtype),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "linalg_cholesky_ex": _cholesky,
    "linalg_inv_ex": _inverse,
    "log1p": lambda x: (x + 1).log(),
    "copysign": lambda x, sign: x.abs().where(sign >= 0, -x.abs()),
    "native_batch_norm": _batch_norm,
    "ne": lambda a, b: ~(a == b),
    "remainder": lambda a, b: a - (a / b).floor() * b,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "searchsorted": lambda knots, x: (knots[..., None, :] < x[..., None]).int().sum(-1),
    "_is_all_true": lambda _: torch.tensor(True),  # a distribution's check of its arguments
}
"""Operations in terms of simpler ones. torch's own decompositions serve for many more."""
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's, into its core operations, and out of those few of them that have no node here."""
    more = get_decompositions([aten.addmm, aten.elu, aten.gelu, aten._log_softmax, aten._softmax])
    return dict(core_aten_decompositions().items()) | more


class _Value(NamedTuple):
    """A tensor, as entries of one in the graph. So a chain of views costs one node, or none."""

    name: str
    shape: torch.Size
    entries: Tensor


def type_of(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(torch.zeros((), dtype=dtype).numpy().dtype)


class Graph(Watcher):
    """Nodes and constants. `body` adds to them whatever a function does with its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self._values: dict[int, _Value] = {}
        self._alive: list[Tensor] = []  # Tensors are known by identity.
        self._names = (f"zoo/{number}" for number in count())

    def node(self, operator: str, *inputs: str, results: int = 0, **attributes: Any) -> Any:
        """The name of its output, or a list of so many `results`."""
        names = [next(self._names) for _ in range(results or 1)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names if results else names[0]

    def constant(self, values: Any) -> str:
        stored = numpy_helper.from_array(np.asarray(values))
        stored.name = f"zoo/{hashlib.sha256(stored.SerializeToString()).hexdigest()[:16]}"
        return self.constants.setdefault(stored.name, stored).name

    def body(self, step: Step, *examples: Tensor) -> tuple[GraphProto, Sequence[Tensor]]:
        """A subgraph for one call, and that call's results. Call it with this mode entered."""
        outer, self.nodes = self.nodes, []
        given = [self._named(torch.zeros_like(x), next(self._names)) for x in examples]
        inputs = [self._described(self._values[id(x)].name, x) for x in given]
        results = step(*given)
        outputs = [self._described(self.node("Identity", self._name(x)), x) for x in results]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, next(self._names), inputs, outputs), results

    def record(self, step: Step, *examples: Tensor) -> tuple[GraphProto, Sequence[Tensor]]:
        with self, _Loops(self), torch.no_grad():
            return self.body(step, *examples)

    def either(self, condition: Tensor, then: Step, otherwise: Step) -> Sequence[Tensor]:
        (first, results), (second, _) = self.body(then), self.body(otherwise)
        branches = {"then_branch": first, "else_branch": second}
        names = self.node("If", self._name(condition), results=len(results), **branches)
        return [*map(self._named, map(torch.zeros_like, results), names)]

    def loop(self, step: Step, *state: Tensor) -> Sequence[Tensor]:
        """See `repeated`."""

        def turn(_: Tensor, __: Tensor, *state: Tensor) -> Sequence[Tensor]:
            finished, *after = step(*state)
            return ~finished, *after

        body = self.body(turn, torch.tensor(0), going := torch.tensor(True), *state)[0]
        starts = map(self._name, (going, *state))
        names = self.node("Loop", "", *starts, results=len(state), body=body)
        return [*map(self._named, map(torch.zeros_like, state), names)]

    @staticmethod
    def _described(name: str, like: Tensor) -> Any:
        return helper.make_tensor_value_info(name, type_of(like.dtype), like.shape)

    def _named(self, tensor: Tensor, value: str | _Value) -> Tensor:
        if isinstance(value, str):
            value = _Value(value, tensor.shape, torch.arange(tensor.numel()).view(tensor.shape))
        self._values[id(tensor)] = value
        self._alive.append(tensor)
        return tensor

    def _name(self, x: Any, dtype: torch.dtype | None = None) -> str:
        """In the graph, of a tensor or a number as this type."""
        if id(x) not in self._values:
            return self.constant(torch.as_tensor(x, dtype=dtype).detach().numpy())
        name, shape, entries = self._values[id(x)]
        if not torch.equal(entries.flatten(), torch.arange(shape.numel())):
            flat = self.node("Reshape", name, self.constant([-1]))
            name = self.node("GatherElements", flat, self.constant(entries.flatten().int()))
            shape = entries.flatten().shape
        if shape != x.shape:
            name = self.node("Reshape", name, self.constant(np.array(x.shape, np.int64)))
        return name if dtype in (None, x.dtype) else self.node("Cast", name, to=type_of(dtype))

    def dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        recorded = [id(x) in self._values for x in tensors_in((args, kwargs))]
        if not any(recorded) or name.startswith(("new_", "_linalg_check")) or "_like" in name:
            result = func(*args, **kwargs)
            return result.zero_() if "empty" in name else result  # Stray memory is never stored.
        if torch.Tag.data_dependent_output in func.tags:
            raise DataError("Cannot export this fit, because its network branches on its inputs.")
        # Such operations arrive whole from a rewriting.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if name.endswith("_"):
            plain = getattr(getattr(aten, name[:-1]), func._overloadname)
            return self._assigned(args[0], self.dispatch(plain, *args, **kwargs))
        rewritten = _float_of_bits if func is aten.view.dtype else _REWRITTEN.get(name)
        if not rewritten and name in _MOVES and not any(recorded[1:]):
            value, result = self._values[id(args[0])], func(*args, **kwargs)
            moved = tensors_in(func(value.entries.contiguous(), *args[1:], **kwargs))
            for tensor, entries in zip(tensors_in(result), moved, strict=True):
                self._named(tensor, value._replace(entries=entries))
            return result
        if not rewritten and (made := tensors_in(result := func(*args, **kwargs))):
            if not made[0].numel():
                return result
            if found := self._translated(name, made[0], *args, **kwargs):
                self._named(made[0], found)
                return result
        if not (simpler := rewritten or _decompositions().get(func)):
            raise DataError(f"Cannot export this fit, because ONNX has no form of torch's {name}.")
        with self:
            return simpler(*args, **kwargs)

    def _assigned(self, target: Tensor, value: Tensor) -> Tensor:
        """Change a tensor in place, and with it any that it is a view of."""
        name, base = self._name(value, target.dtype), target._base
        if base is not None:
            flat = self.constant([-1])
            at = torch.arange(base.untyped_storage().nbytes() // base.itemsize)
            at = at.as_strided(target.shape, target.stride(), target.storage_offset())
            old, new = (self.node("Reshape", part, flat) for part in (self._name(base), name))
            whole = self.node("ScatterElements", old, self.constant(at.flatten()), new)
            self._named(base, self.node("Reshape", whole, self.constant(base.shape)))
        return self._named(target.copy_(value), name)

    def _translated(self, name: str, out: Tensor, *args: Any, **kwargs: Any) -> str | None:
        """The node that gives `out`, if one operator does."""
        if name in _ELEMENTWISE and not kwargs:
            operator = _ELEMENTWISE[name]
            if operator in _ONLY_SINGLE:
                found = self.node(operator, self._name(args[0], torch.float32))
                return self.node("Cast", found, to=type_of(out.dtype))
            return self.node(operator, *(self._name(x, out.dtype) for x in args))
        if name in _TESTS:
            common = torch.result_type(args[0], args[-1])
            return self.node(_TESTS[name], *(self._name(x, common) for x in args))
        if name in _REDUCTIONS:
            axes = self.constant(np.array(args[1] or [] if args[1:] else [], np.int64))
            given = self._name(args[0], out.dtype)
            return self.node(_REDUCTIONS[name], given, axes, keepdims=int(any(args[2:])))
        match name, args:
            case "_to_copy", (x,):
                return self._name(x, out.dtype)
            case "where", (condition, *sides) if out.dtype != torch.bool:
                names = (self._name(x, out.dtype) for x in sides)
                return self.node("Where", self._name(condition), *names)
            case "cat", (parts, *axis):
                names = (self._name(x, out.dtype) for x in parts if x.numel())
                return self.node("Concat", *names, axis=axis[0] if axis else 0)
            case "gather", (x, axis, at):
                return self.node("GatherElements", self._name(x), self._name(at), axis=axis)
            case "index", (x, [Tensor(dtype=torch.int64) as at]):
                return self.node("Gather", self._name(x), self._name(at))
        return self._of_images(name, out, *args)

    def _of_images(self, name: str, out: Tensor, x: Any, *args: Any) -> str | None:
        match name, args:
            case "convolution", (weight, bias, strides, pads, dilations, False, _, groups):
                names = (self._name(part) for part in (x, weight, bias) if part is not None)
                shape = {"strides": strides, "pads": 2 * pads, "dilations": dilations}
                return self.node("Conv", *names, group=groups, **shape)
            case "max_pool2d_with_indices" | "avg_pool2d", (size, *rest):
                strides, pads, *more = rest + [[], [0, 0]][len(rest) :]
                shape = {"kernel_shape": size, "strides": strides or size, "pads": 2 * pads}
                if name == "avg_pool2d":
                    shape |= {"ceil_mode": any(more[:1]), "count_include_pad": all(more[1:2])}
                    own_divisor = any(more[2:])
                    return None if own_divisor else self.node("AveragePool", self._name(x), **shape)
                shape |= {"ceil_mode": any(more[1:]), "dilations": more[0] if more else [1, 1]}
                return self.node("MaxPool", self._name(x), **shape)
            case "constant_pad_nd", (pads, *value):
                ends = np.pad(np.reshape(pads, (-1, 2)), [(0, x.dim() - len(pads) // 2), (0, 0)])
                filler = self._name(value[0] if value else 0, out.dtype)
                return self.node("Pad", self._name(x), self.constant(ends[::-1].T.ravel()), filler)
        return None


class _Loops(Messenger):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def _pyro_repeated(self, msg: dict[str, Any]) -> None:
        msg["value"], msg["done"] = self._graph.loop(*msg["args"]), True
