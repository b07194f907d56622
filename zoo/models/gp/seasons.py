"""The seasons of a series: the calendar's, and any other lines in its spectrum."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter
from scipy.signal.windows import tukey

from zoo.data.calendar import usual_step

_USUAL_HARMONICS, _MOST_HARMONICS, _HIGHEST = 6, 24, 100
_MOST_FOUND, _FINER, _MOST_CELLS = 2, 32, 1 << 17
_SURE = 5.0
"""Noise alone passes for a season with a chance of about e to minus this."""
_CLEAR = 8.0
"""The power, over that of its neighbours, for which a high harmonic is kept."""

Season = tuple[float, ...]
"""Its period, the relative doubt about that, and the numbers of its harmonics."""


def _lines(t: np.ndarray, z: np.ndarray, step: float) -> tuple[np.ndarray, int]:
    """The periodogram over its local level, at `_FINER` points a cycle, and the cycles' span."""
    times, which = np.unique(t, return_inverse=True)
    cells = min(round(np.ptp(times) / step) + 1, _MOST_CELLS, 8 * len(times))
    grid = times[-1] - step * np.arange(cells)[::-1]
    values = np.interp(grid, times, np.bincount(which, z) / np.bincount(which))
    along = np.linspace(-1, 1, cells)
    values = values - np.polyval(np.polyfit(along, values, min(3, cells - 2)), along)
    power = np.abs(np.fft.rfft(values * tukey(cells, 0.3), _FINER * cells)) ** 2
    level = median_filter(power[::_FINER], 21, mode="mirror") / math.log(2)
    level = np.interp(np.arange(len(power)) / _FINER, np.arange(len(level)), level)
    return power / (level + 1e-10 * power.max() + 1e-300), cells


def _heights(lines: np.ndarray, cycles: np.ndarray, count: int) -> np.ndarray:
    """(..., count) at the harmonics of these numbers of cycles, and zero beyond the highest."""
    at = np.rint(_FINER * np.multiply.outer(cycles, np.arange(1, count + 1))).astype(int)
    inside = at < len(lines) + _FINER // 4
    return lines[at.clip(max=len(lines) - 1)] * inside


def _strongest(lines: np.ndarray, cells: int) -> float | None:
    """The cycles of the season that the highest peak is a harmonic of, if it is a sure one."""
    lowest = 3 * _FINER
    if len(lines) <= lowest or lines[lowest:].max() < 1.5 * (_SURE + math.log(cells / 2)):
        return None
    peak = (lowest + lines[lowest:].argmax()) / _FINER + np.linspace(-0.3, 0.3, 61)
    tried = np.concatenate([peak / k for k in range(1, _USUAL_HARMONICS + 1) if peak[30] >= 3 * k])
    heights = _heights(lines, tried, 2 * _USUAL_HARMONICS)
    # Each harmonic must pay its way, or half the frequency would always do as well.
    gains = np.where(heights > 0, (np.log1p(heights) - 1.5).clip(-0.5), 0).sum(1)
    return float(tried[gains.argmax()])


def seasons_of(t: np.ndarray, z: np.ndarray, calendar: Sequence[float]) -> tuple[Season, ...]:
    """For outcomes z at times t. The periods of the `calendar` are always among them."""
    step = usual_step(t)
    lines, cells = _lines(t, z, step)
    span, found = cells * step, []

    def take(period: float, doubt: float) -> None:
        count = min(int(period / step / 2 + 0.1), _HIGHEST)
        heights = _heights(lines, np.array(span / period), count)
        heights[:_USUAL_HARMONICS] = np.inf
        kept = np.argsort(-heights, kind="stable")[:_MOST_HARMONICS]
        found.append((period, doubt, *(1 + np.sort(kept[heights[kept] > _CLEAR])).tolist()))
        for cycles in span / period * (1 + kept[heights[kept] > _CLEAR]):
            lines[np.abs(np.arange(len(lines)) / _FINER - cycles) < 5] = 1

    for period in sorted(calendar):
        if period > 1.9 * step:
            take(period, 0.0)
    for _ in range(_MOST_FOUND):
        if (cycles := _strongest(lines, cells)) is None:
            break
        whole = max(round(cells / cycles), 2)
        # With few steps to a cycle, it is seldom by chance that their number is whole.
        if abs(cells / whole - cycles) < min(0.15, 0.15 * cycles / whole):
            take(whole * step, 0.0)
        else:
            take(max(span / cycles, 2 * step), 0.2 / cycles)
    return tuple(found)
