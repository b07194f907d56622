"""Images in any layout and range as (N, C, H, W) in [0, 1], and back."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from zoo.data.frames import is_numeric, native, without_labels
from zoo.errors import DataError, notify

Layout = Literal["hw", "chw", "hwc"]
_CHANNELS = (1, 3, 4)


def _channels_first(images: np.ndarray, layout: Layout) -> np.ndarray:
    if layout == "hw":
        return images[:, None]
    return np.moveaxis(images, -1, 1) if layout == "hwc" else images


def _range(images: np.ndarray) -> tuple[float, float]:
    """The least and greatest pixel, NaN aside."""
    low, high = (float(f.reduce(images, axis=None)) for f in (np.fmin, np.fmax))
    if np.isinf([low, high]).any():
        at = np.argwhere(np.isinf(images))[0, 0]
        raise DataError(f"Image {at} has an infinite pixel. Replace it, with NaN if unknown.")
    return low, high


@dataclass(frozen=True)
class Images:
    """What a fit remembers of its images: the counterpart of a `Table`.

    Models see `shape`, (C, H, W), with the pixel values `low` and `high` mapped to 0 and 1. Results
    go back to the user's `layout` of axes and `dtype`. `binary` images had only two values.
    """

    shape: tuple[int, int, int]
    binary: bool
    low: float
    high: float
    layout: Layout
    dtype: str
    mean: float  # Of the encoded pixels. Stands in for a missing pixel among the features.

    @classmethod
    def of(cls, images: np.ndarray) -> "Images":
        """Describe training images (N, H, W), (N, C, H, W) or (N, H, W, C)."""
        if images.ndim > 4 or not is_numeric(images) or not images.size:
            raise DataError(
                "Images must be numbers of shape (N, H, W), (N, C, H, W) or (N, H, W, C), "
                f"but got {images.dtype} of shape {images.shape}."
            )
        last = images.shape[-1] in _CHANNELS and images.shape[1] not in _CHANNELS
        layout: Layout = "hw" if images.ndim == 3 else "hwc" if last else "chw"
        low, high = _range(images)
        if not low < high:
            raise DataError("Every pixel is the same or missing, so there is nothing to learn.")
        binary = not ((images > low) & (images < high)).any()
        if not binary and images.dtype == np.uint8:
            low, high = 0.0, 255.0
        elif not binary and low >= 0 and high <= 1:
            low, high = 0.0, 1.0
        mean = (float(np.nanmean(images, dtype=float)) - low) / (high - low)
        _, channels, height, width = _channels_first(images, layout).shape
        return cls((channels, height, width), binary, low, high, layout, images.dtype.name, mean)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.shape

    def count(self, data: Any) -> int:
        return len(self.stack(data))

    def features(self, data: Any) -> np.ndarray:
        """Finite float32 (N, C, H, W)."""
        return np.nan_to_num(self.encode(data), copy=False, nan=self.mean).reshape(-1, *self.shape)

    def encode(self, data: Any) -> np.ndarray:
        """float32 (N, C * H * W) in [0, 1], with NaN if missing."""
        images, span = self.stack(data), self.high - self.low
        if len(images):
            low, high = _range(images)
            found = f"These pixels span {low:g} to {high:g}, and the fit's {self.low:g} to "
            found += f"{self.high:g}. Scale images as they were in training."
            if low < self.low - span or high > self.high + span:
                raise DataError(found)
            if low < self.low - span / 4 or high > self.high + span / 4:
                notify(f"{found} What lies outside is clipped.")
            elif span > 16 and 0 <= low < high <= 1:
                notify(found)
        out = np.empty(images.shape, np.float32)
        np.subtract(images, self.low, out=out, dtype=float)
        out /= span
        return out.clip(0, 1, out=out).reshape(-1, int(np.prod(self.shape)))

    def decode(self, values: Any, *, sample: bool = False) -> np.ndarray:
        """Encoded (N, K) values in the user's layout and range, and with `sample` their dtype."""
        unit = np.asarray(native(values), dtype=float).reshape(-1, *self.shape)
        if self.layout != "chw":
            unit = unit[:, 0] if self.layout == "hw" else np.moveaxis(unit, 1, -1)
        images = self.low + (unit.clip(0, 1) if sample else unit) * (self.high - self.low)
        dtype = np.dtype(self.dtype)
        if dtype.kind != "f":
            exact = sample and not np.isnan(images).any()
            images, dtype = (np.rint(images), dtype) if exact else (images, np.dtype(np.float32))
        return np.ascontiguousarray(images, dtype=dtype)

    def stack(self, data: Any) -> np.ndarray:
        """(N, C, H, W) in the user's units: a view, if the data is an array."""
        images = without_labels(native(data))
        if not is_numeric(images):
            raise DataError("This fit takes images: a numeric array, a tensor or a folder.")
        layouts: tuple[Layout, ...] = (self.layout, "hw", "chw", "hwc")
        for batch in (images, images[None]):
            for layout in layouts:
                if batch.ndim == len(layout) + 1:
                    stack = _channels_first(batch, layout)
                    if stack.shape[1:] == self.shape:
                        return stack
        channels, height, width = self.shape
        raise DataError(
            f"Expected images {height} high and {width} wide with {channels} channel(s), but got "
            f"shape {images.shape}. zoo.read(path, size=({height}, {width})) resizes a folder."
        )
