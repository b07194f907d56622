"""The conditions under which a graph is still the user's step.

`Call` splits a step's arguments into what selects a graph and what is fed to it. `Watch` holds the
variables that the model can reach, so that a change to one is seen on the very next step.
"""

import dis
import types
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Integral, Real
from operator import getitem, is_
from pathlib import PurePath
from typing import Any

import pyro
import torch
from pyro.params.param_store import ParamStoreDict
from torch import Tensor

from zoo.compile.tracing import Refusal, is_users

_DEEPEST = 20
"""Levels of nesting beyond which an argument is taken to contain itself."""
_IMMUTABLE = (str, bytes, range, Enum, PurePath, torch.Size, torch.dtype, torch.device)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, partial)
_CODE = (torch.nn.Module, type, *_FUNCTIONS)


class Call:
    """Two calls have the same `signature` when they differ only in tensors' and numbers' values.

    Containers and plain objects are taken apart at every call, so no change to one goes unseen.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.code: list[Any] = []
        """Functions, modules and classes, whose variables are to be watched as the model's are."""
        modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        given = self._describe(args, 0)
        self.signature = given, self._describe(kwargs, 0) if kwargs else ("dict", ()), modes

    def _describe(self, value: Any, depth: int) -> tuple[Any, ...]:
        kind = type(value)
        if kind is Tensor:
            self.tensors.append(value)
            return "tensor", value.shape, value.dtype, value.is_cpu, value.requires_grad
        if depth > _DEEPEST:
            raise Refusal("an argument contains itself", "Pass only the parts that the model reads")
        depth += 1
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return "sequence", kind, *[self._describe(item, depth) for item in value]
        if kind is dict:
            return "dict", tuple(value), *[self._describe(item, depth) for item in value.values()]
        if kind is bool or value is None or isinstance(value, _IMMUTABLE):
            return "itself", kind, value
        if isinstance(value, float | int | Real):
            self.numbers.append(value)
            return "number", kind
        if isinstance(value, _CODE) and isinstance(value, Hashable):
            self.code.append(value)
            return "itself", kind, value
        # Any other constructor may keep state outside the attributes, and a copy must die quietly.
        plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
        if not plain or hasattr(kind, "__del__"):
            raise Refusal(
                f"an argument is or holds a value of type {kind.__name__}",
                "Pass a plain tensor, a number or a string in its place",
            )
        self.code += kind.__mro__
        state: Any = object.__getstate__(value)
        if state is None and isinstance(value, Hashable):  # a marker, known by its identity
            return "itself", kind, value
        parts = state if isinstance(state, tuple) else (state, None)  # `__dict__` and `__slots__`
        return "object", kind, *[self._describe(dict(part or {}), depth) for part in parts]

    def inputs(self, lifted: Collection[int]) -> list[Tensor]:
        """The tensors, then the numbers at the `lifted` positions as tensors."""
        tensors = [tensor.contiguous() for tensor in self.tensors]
        double = any(tensor.dtype is torch.float64 for tensor in tensors)
        return tensors + [_as_tensor(self.numbers[position], double) for position in lifted]

    def rebuilt(self, inputs: Sequence[Tensor], lifted: Collection[int]) -> "Call":
        """A copy with `inputs` in place of the values they were made from."""
        stand_ins = dict(zip(lifted, inputs[len(self.tensors) :], strict=True))
        tensors = iter(inputs)
        numbers = (stand_ins.get(*entry) for entry in enumerate(self.numbers))

        def argument(form: tuple[Any, ...]) -> Any:
            value = _build(form, tensors, numbers)
            # `beta *= 2` changes no number of the caller's, as `options.beta *= 2` does.
            return value.clone() if form[0] == "number" and isinstance(value, Tensor) else value

        (_, _, *args), (_, names, *values), _ = self.signature
        built = tuple(map(argument, args))
        return Call(built, dict(zip(names, map(argument, values), strict=True)))

    def was_changed(self) -> bool:
        """Whether an item or an attribute of an argument has been assigned to since."""
        now = Call(self.args, self.kwargs)
        leaves = zip(self.tensors + self.numbers, now.tensors + now.numbers, strict=True)
        return now.signature != self.signature or any(old is not new for old, new in leaves)


def _build(form: tuple[Any, ...], tensors: Iterator[Tensor], numbers: Iterator[Any]) -> Any:
    tag, kind, *rest = form
    if tag in ("tensor", "number"):
        return next(tensors if tag == "tensor" else numbers)
    if tag == "itself":
        return rest[0]
    parts = [_build(part, tensors, numbers) for part in rest]
    if tag == "dict":
        return dict(zip(kind, parts, strict=True))
    if tag == "sequence":
        return list(parts) if kind is list else tuple.__new__(kind, parts)
    made, (attributes, slots) = kind.__new__(kind), parts
    if attributes:
        vars(made).update(attributes)
    for name, value in slots.items():
        object.__setattr__(made, name, value)
    return made


def _as_tensor(number: Any, double: bool) -> Tensor:
    """A float keeps all its digits if it may meet data in double precision."""
    if not isinstance(number, float) and isinstance(number, Integral):
        return torch.scalar_tensor(int(number), dtype=torch.int64)
    return torch.scalar_tensor(number, dtype=torch.float64 if double else None)


Slot = tuple[Any, Any]
"""A container and a key."""

_MOST_SLOTS, _MOST_ITEMS = 1000, 100
"""Variables watched in all, and in one container. Each costs a look-up at every step."""
_PLAIN = (bool, int, float, str, type(None))
_OPAQUE = (Tensor, pyro.poutine.Trace, ParamStoreDict, pyro.infer.SVI, pyro.optim.PyroOptim)
_GONE = object()


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """All that compiled code assumes of an input."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.requires_grad


class Watch:
    """Remembers what each slot holds."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        pairs = list(slots)
        self._containers = [container for container, _ in pairs]
        self.keys = [key for _, key in pairs]
        self.values = self._read()

    def _read(self) -> list[Any]:
        values = [_GONE] * len(self.keys)
        for position, slot in enumerate(zip(self._containers, self.keys, strict=True)):
            with suppress(LookupError, ValueError):
                values[position] = getitem(*slot)
        return values

    def untouched(self) -> bool:
        try:
            return all(map(is_, map(getitem, self._containers, self.keys), self.values))
        except (LookupError, ValueError):
            return False

    def changed(self) -> list[Any]:
        """The keys whose new value would need another graph."""
        entries = list(zip(self.keys, self.values, self._read(), strict=True))
        # If two names shared a tensor and now differ, there is no telling which the model reads.
        heirs = {id(old): new for _, old, new in entries if isinstance(old, Tensor)}
        return [
            key
            for key, old, new in entries
            if heirs.get(id(old), new) is not new or not (old is new or _alike(old, new))
        ]

    def follow(self) -> dict[int, Tensor]:
        """Accept the present values. Returns the rebound tensors, by their predecessors' `id`."""
        before, self.values = self.values, self._read()
        pairs = zip(before, self.values, strict=True)
        return {id(old): new for old, new in pairs if old is not new and isinstance(old, Tensor)}

    def assign(self, key: str, value: Any) -> None:
        for container, name in zip(self._containers, self.keys, strict=True):
            if isinstance(name, str) and name == key:
                container[key] = value

    def revert(self) -> dict[int, tuple[Any, Any]]:
        """Undo all rebinding. Returns those slots' keys and values, by position."""
        reverted = {}
        for position, (old, new) in enumerate(zip(self.values, self._read(), strict=True)):
            if new is not old and not (isinstance(old, _PLAIN) and _alike(old, new)):
                with suppress(TypeError):  # a class's attributes cannot be set this way
                    self._containers[position][self.keys[position]] = old
                reverted[position] = self.keys[position], old
        return reverted

    def forget(self, positions: Iterable[int]) -> None:
        for position in sorted(positions, reverse=True):
            del self._containers[position], self.keys[position], self.values[position]


def _alike(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor):
        return isinstance(new, Tensor) and layout(old) == layout(new)
    return type(old) is type(new) and isinstance(old, _PLAIN) and old == new


@dataclass
class _Cell:
    """A closure's variable, as a container."""

    _cell: types.CellType

    def __getitem__(self, name: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self._cell.cell_contents = value


def _wrapped(value: Any) -> Sequence[Any]:
    """What a value holds that cannot be rebound, and so needs no slot."""
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType):
        return [value.__defaults__]
    if isinstance(value, property):
        return [value.fget]
    return value[:_MOST_ITEMS] if isinstance(value, tuple) else ()


def reachable(roots: Iterable[Slot]) -> list[Slot]:
    """Slots found through closures, globals, attributes and small containers, nearest first.

    A user's object also holds what the model never reads, such as a step counter. So its
    attributes are followed only once some of the user's code that was found mentions their name.
    """
    mentioned = {"forward", "__call__", "training", "_parameters", "_buffers", "_modules"}
    found, seen = dict[tuple[int, Any], Slot](), dict[int, Any]()
    queue, unmentioned = deque(roots), list[Slot]()

    def visit(value: Any) -> None:
        if id(value) in seen or isinstance(value, _PLAIN + _OPAQUE):
            return
        seen[id(value)], parts = value, _wrapped(value)
        if isinstance(value, list | dict):
            keys = value if isinstance(value, dict) else range(len(value))
            queue.extend((value, key) for key in islice(keys, _MOST_ITEMS))
        elif isinstance(value, types.FunctionType):
            code, names = value.__code__, value.__globals__
            queue.extend(zip(map(_Cell, value.__closure__ or ()), code.co_freevars, strict=True))
            ops = list(_instructions(code)) if is_users(names.get("__name__")) else []
            queue.extend((names, op.argval) for op in ops if op.opname == "LOAD_GLOBAL")
            mentioned.update(op.argval for op in ops if op.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        elif isinstance(value, type | types.ModuleType):
            if is_users(getattr(value, "__module__", value.__name__)):
                unmentioned.extend((vars(value), name) for name in vars(value))
        elif not parts and hasattr(value, "__dict__"):
            whole = type(value).__module__.startswith(("torch.", "pyro."))
            (queue if whole else unmentioned).extend((vars(value), name) for name in vars(value))
            parts = type(value).__mro__
        for part in parts:
            visit(part)

    while queue and len(found) < _MOST_SLOTS:
        container, key = slot = queue.popleft()
        with suppress(LookupError, ValueError):
            value = container[key]
            if not isinstance(value, dict | set) or value:  # a module has a dozen empty ones
                found.setdefault((id(container), key), slot)
                visit(value)
        if not queue:
            queue.extend(slot for slot in unmentioned if slot[1] in mentioned)
            unmentioned[:] = [slot for slot in unmentioned if slot[1] not in mentioned]
    return list(found.values())


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
