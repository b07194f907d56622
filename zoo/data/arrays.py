"""Arrays for a user's own network, which keep their shape and every column."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.data.reading.folders import LabelledImages
from zoo.data.reading.sources import is_numeric, native
from zoo.errors import DataError


@dataclass(frozen=True)
class Arrays:
    """Rows of `feature_shape`, as (x − shift) / scale along their first axis, or as token ids."""

    feature_shape: tuple[int, ...]
    shift: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    tokens: int = 0
    """If not zero, the values are whole numbers below this."""

    @classmethod
    def of(cls, x: np.ndarray, standardize: bool, tokens: int) -> "Arrays":
        shape = x.shape[1:] or (1,)
        if tokens or not standardize:
            return cls(shape, tokens=tokens)
        flat = x.reshape(len(x), shape[0], -1)
        shift, scale = np.nanmean(flat, (0, 2), float), np.nanstd(flat, (0, 2), float)
        return cls(shape, tuple(shift.tolist()), tuple(np.where(scale > 0, scale, 1).tolist()))

    def count(self, data: Any) -> int:
        return len(self._stack(data))

    def features(self, data: Any) -> np.ndarray:
        """int64 token ids, or finite float32. A gap in standardised data counts as the mean."""
        x = self._stack(data)
        if self.tokens:
            wrong, expected = (x < 0) | (x >= self.tokens) | (x % 1 != 0), "a known token id"
        else:
            if self.shift:
                along = (-1,) + (1,) * (x.ndim - 2)
                x = (x - np.reshape(self.shift, along)) / np.reshape(self.scale, along)
                x[np.isnan(x)] = 0
            wrong, expected = ~(np.abs(x) <= np.finfo(np.float32).max), "a finite number"
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            raise DataError(f"Row {at[0]} holds {x[at]}, which is not {expected}. Correct it.")
        return x.astype(np.int64 if self.tokens else np.float32, order="C")

    def _stack(self, data: Any) -> np.ndarray:
        data = native(data)
        x = np.asarray(data.images if isinstance(data, LabelledImages) else data)
        for rows in (x, x[..., None], x[None]):
            if is_numeric(rows) and rows.shape[1:] == self.feature_shape:
                return rows
        raise DataError(
            f"Expected numeric rows of shape {self.feature_shape}, but got {x.dtype} of shape "
            f"{x.shape}."
        )
