"""What the package raises and warns. Imports little, so the command can catch these cheaply."""

import math
import sys
import warnings
from collections.abc import Callable, Collection, Sized
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import FrameType
from typing import Any


class DataError(ValueError):
    """The input cannot be used as given. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """Training could not produce a usable fit."""


class Notice(UserWarning):
    """Something was decided on the user's behalf, such as leaving a column out."""


def notify(message: str) -> None:
    """Warn with a `Notice` attributed to the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    # torch's decorators put a frame of their own between the caller and `zoo.fit`.
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("zoo", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Of its message, or its class if it has none."""
    return (str(error) or repr(error)).splitlines()[0]


def is_positive(value: Any, whole: bool = False) -> bool:
    number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    return number and 0 < value < math.inf


def require(option: str, value: Any, valid: bool, expected: str) -> None:
    if not valid:
        raise DataError(f"{option} must be {expected}, not {value!r}.")


@dataclass(frozen=True, repr=False)
class Allowed:
    """Some values that an option may take: in words, as a test, and as plain Python."""

    words: str
    holds: Callable[[Any], object]
    plain: Callable[[Any], Any] = lambda value: value

    def __repr__(self) -> str:
        return self.words


COUNT = Allowed("a positive whole number", lambda value: is_positive(value, whole=True), int)
NUMBER = Allowed("a positive number", is_positive, float)


def one_of(*choices: str) -> Allowed:
    return Allowed(f"one of {', '.join(choices)}", lambda v: isinstance(v, str) and v in choices)


def checked(option: str, value: Any, *allowed: object) -> Any:
    """The value as plain Python. Each of `allowed` is `Allowed`, or one value such as "auto"."""
    single = isinstance(value, str) or not isinstance(value, Sized)
    for each in allowed:
        if isinstance(each, Allowed) and each.holds(value):
            return each.plain(value)
        if single and value == each:
            return each
    raise DataError(f"{option} must be {' or '.join(map(repr, allowed))}, not {value!r}.")


def check_options(holder: Any) -> None:
    """Make a dataclass's fields `checked`, where `Annotated` lists what they allow.

    Its module must not postpone annotations, which would leave them as text.
    """
    for field in fields(holder):
        if allowed := getattr(field.type, "__metadata__", ()):
            value = checked(field.name, getattr(holder, field.name), *allowed)
            object.__setattr__(holder, field.name, value)


def require_count(option: str, value: Any, optional: bool = False) -> None:
    if not (optional and value is None):
        checked(option, value, COUNT)


def require_level(level: Any) -> float:
    require("level", level, is_positive(level) and level < 1, "between 0 and 1, such as 0.9")
    return float(level)


def require_flag(option: str, value: Any, *words: str) -> Any:
    return checked(option, value, True, False, *words)


def require_one_of(option: str, value: Any, choices: Collection[str]) -> None:
    checked(option, value, one_of(*choices))
