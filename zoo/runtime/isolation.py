"""Keeping a fit apart from the rest of the process.

Pyro and torch hold much of their state globally. Nothing that the caller has set there may change
a fit's answers, and a fit leaves all of it as it was found.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from inspect import isfunction
from numbers import Integral
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import pyro
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.errors import require

# Pyro's handler stack, its parameter store and torch's generator belong to the whole process.
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit another thread's half-done work.
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


def seed_of(seed: int | None) -> int:
    """The seed as torch takes it, or a fresh one."""
    if seed is None:
        return torch.Generator().seed()
    valid = isinstance(seed, Integral) and 0 <= seed < 2**64
    require("seed", seed, valid, "a whole number from 0 up, or None")
    return int(seed)


T = TypeVar("T")


@contextmanager
def temporarily(assign: Callable[[T], object], value: T, afterwards: T) -> Iterator[None]:
    """Assign one value for the length of a block, and the other however the block ends."""
    try:
        assign(value)
        yield
    finally:
        assign(afterwards)


def precision(dtype: torch.dtype) -> AbstractContextManager[None]:
    """New tensors are of this type."""
    return temporarily(torch.set_default_dtype, dtype, torch.get_default_dtype())


def _exact_products() -> AbstractContextManager[None]:
    """`set_float32_matmul_precision("medium")` would round a CPU's products to bfloat16."""
    with suppress(RuntimeError):  # torch gives no answer once a single backend has been set
        if (before := torch.get_float32_matmul_precision()) != "highest":
            return temporarily(torch.set_float32_matmul_precision, "highest", before)
    return nullcontext()


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """Hold the lock, with an empty parameter store, no outer handlers and a private generator.

    With no seed, the draws are fresh ones. New tensors are float32, whatever the user's default.
    Anomaly detection is off, since training skips a step whose gradient is not finite.
    """
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with (
        _LOCK,
        torch.random.fork_rng(devices),
        pyro.get_param_store().scope(),
        pyro.settings.context(module_local_params=False),
        pyro.poutine.block(),
        precision(torch.float32),
        _exact_products(),
        torch.autograd.set_detect_anomaly(False),
    ):
        seed = seed_of(seed)
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield


P = ParamSpec("P")


def in_default_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Run on the CPU and in full precision, whatever the caller's default device and autocast."""

    @functools.wraps(function)
    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        # Each context slows every torch call, so it is entered only where it changes something.
        with ExitStack() as stack:
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return function(*args, **kwargs)

    return plain


class InDefaultModes:
    """A subclass's methods and properties are all `in_default_modes`."""

    def __init_subclass__(cls) -> None:
        member: Any
        for name, member in list(vars(cls).items()):
            if isfunction(member):
                setattr(cls, name, in_default_modes(member))
            elif isinstance(member, property) and member.fget:
                setattr(cls, name, member.getter(in_default_modes(member.fget)))
            elif isinstance(member, functools.cached_property):
                member.func = in_default_modes(member.func)


class Watcher(TorchDispatchMode):
    """The base of whatever watches torch's operations. Subclasses write `dispatch`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here runs under `torch.compile`, and guarding against it costs a long import."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, *args, **(kwargs or {}))

    def dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Called in place of each operation `func(*args, **kwargs)`."""
        raise NotImplementedError


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and mappings, in order."""
    if isinstance(values, Tensor):
        return [values]
    items = values.values() if isinstance(values, Mapping) else values
    nested = isinstance(values, tuple | list | Mapping)
    return [tensor for item in items for tensor in tensors_in(item)] if nested else []


@functools.cache
def _argument_names(func: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in func._schema.arguments)


class Allowance(Watcher):
    """Raise `refusal` once tensors made from bare sizes would pass `values` in all.

    Other operations give results in proportion to tensors that exist already.
    """

    def __init__(self, values: int, refusal: Exception) -> None:
        super().__init__()
        self._limit = self._left = values
        self._refusal = refusal

    def dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_argument_names(func), args, strict=False)) | kwargs
        size = given.get("size")
        asked = abs(math.prod(size)) if isinstance(size, list | tuple) else 0
        if func.overloadpacket is torch.ops.aten.eye:
            asked = given["n"] * given.get("m", given["n"])
        elif func.overloadpacket is torch.ops.aten.repeat:
            asked = given["self"].numel() * math.prod(given["repeats"])
        if not func.is_view:
            self._left -= asked
        if self._left < 0 or asked > self._limit:
            raise self._refusal
        return func(*args, **kwargs)


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 shares among all instances.

        With Pyro's lock it can deadlock two threads, and a fork inherits it held.
        """

        def __init__(self, func: Any) -> None:
            super().__init__(func)
            self.lock = nullcontext()
