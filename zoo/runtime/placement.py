"""Fits live on the CPU, whatever device the user has made torch's default."""

from collections.abc import Callable
from functools import cached_property, wraps
from inspect import isfunction
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def on_cpu(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def placed(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.get_default_device().type == "cpu":  # The context slows every torch call.
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return placed


class OnCpu:
    """A subclass's methods and properties are all `on_cpu`."""

    def __init_subclass__(cls) -> None:
        own: Any
        for name, own in list(vars(cls).items()):
            if isfunction(own):
                setattr(cls, name, on_cpu(own))
            elif isinstance(own, property) and own.fget:
                setattr(cls, name, own.getter(on_cpu(own.fget)))
            elif isinstance(own, cached_property):
                own.func = on_cpu(own.func)
