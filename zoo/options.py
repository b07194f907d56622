"""Checks on the value of an option."""

import math
from collections.abc import Collection, Hashable
from numbers import Integral, Real
from typing import Any

from zoo.errors import DataError


def is_positive(value: Any, whole: bool = False) -> bool:
    number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    return number and 0 < value < math.inf


def require(option: str, value: Any, valid: bool, expected: str) -> None:
    if not valid:
        raise DataError(f"{option} must be {expected}, not {value!r}.")


def require_count(option: str, value: Any, optional: bool = False) -> None:
    valid = is_positive(value, whole=True) or (optional and value is None)
    require(option, value, valid, "a positive whole number")


def require_level(level: Any) -> float:
    require("level", level, is_positive(level) and level < 1, "between 0 and 1, such as 0.9")
    return float(level)


def require_flag(option: str, value: Any, *words: str) -> bool | str:
    """The value as a plain boolean, unless it is one of the words."""
    valid = isinstance(value, Hashable) and value in (True, False, *words)
    require(option, value, valid, " or ".join(map(repr, (True, False, *words))))
    return value if isinstance(value, str) else bool(value)


def require_one_of(option: str, value: Any, choices: Collection[str]) -> None:
    valid = isinstance(value, str) and value in choices
    require(option, value, valid, f"one of {', '.join(choices)}")
