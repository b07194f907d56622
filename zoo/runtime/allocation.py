"""Refusing a tensor before it is made."""

import math
from typing import Any

import torch

from zoo.runtime.dispatch import Watcher

aten = torch.ops.aten


class Allowance(Watcher):
    """Raise `refusal` once tensors made from bare sizes would pass `values` in all.

    Other operations give results in proportion to tensors that exist already.
    """

    def __init__(self, values: int, refusal: Exception) -> None:
        super().__init__()
        self._limit = self._left = values
        self._refusal = refusal

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        size = given.get("size")
        asked = abs(math.prod(size)) if isinstance(size, list | tuple) else 0
        if func.overloadpacket is aten.eye:
            asked = given["n"] * given.get("m", given["n"])
        elif func.overloadpacket is aten.repeat:
            asked = given["self"].numel() * math.prod(given["repeats"])
        if not func.is_view:
            self._left -= asked
        if self._left < 0 or asked > self._limit:
            raise self._refusal
        return func(*args, **(kwargs or {}))
