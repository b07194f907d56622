"""One column: what training saw of it, and its values as numbers and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from zoo.data import dates
from zoo.data.cells import convert, counts, floats, labels
from zoo.data.frames import at_most
from zoo.data.spelling import BLANKS, Label, label, meaning
from zoo.errors import DataError, notify

Kind = Literal["number", "date", "category", "text", "key"]
POOLED = ("text", "key")
"""The kinds of input that stand for their effects on the outcome: see `zoo.data.effects`."""
MOST_COUNTED = 4
"""A key's value is its number of training rows, up to this. More would tell how sure its effect is
for longer, and would set a new row apart from training rows, which count only the others."""
UNSEEN = -1.0
"""The code of a label that training never saw."""
MAX_CLASSES = 10_000
"""The most classes of a declared category. Each costs a feature in every row."""
OUTLIER = 30
"""A cell is an outlier this many times the width of its column's middle 90% beyond that middle.
A lower ratio clips real long tails; a higher one lets more slips of the keyboard set the scale."""
_FEWEST_DISTINCT = 10
"""The distinct values that an outcome needs before any is an outlier. The width of fewer says too
little of what it can be."""
_FEWEST_IN_A_TAIL = 5
"""The distinct values beyond a jump that make them a real tail, such as of large claims, and not
slips or a code. Fewer would let slips set the mean, and more would clip rarer real values."""


@dataclass(frozen=True)
class Column:
    """What training saw of one column: enough to turn its cells into numbers, and numbers back.

    A cell has three forms. The user's own may be text, a date or a label. `values` makes it a
    float in the user's units, where dates count seconds since 1970 on their wall clock and
    categories count from 0. A model sees that encoded, as (value − shift) / scale. `decode` and
    `restore` go back. The fields' names and defaults are part of the file format.
    """

    name: str
    kind: Kind = "number"
    shift: float = 0.0
    scale: float = 1.0
    classes: tuple[Label, ...] = ()
    whole: bool = False
    decimals: int = 0  # How many the values were recorded to, if they are not whole and it is few.
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0  # Stands in for a missing value among the features.
    gaps: bool = False  # Whether training had missing values.
    dtype: str = "float64"  # As pandas spells it, or "ordered" for an ordered categorical.
    levels: tuple[Label, ...] = ()  # A categorical's own categories, in its order.
    lenient: bool = False  # The user declared the kind, so other cells count as missing.
    resolution: str = "us"  # The coarsest unit of time that holds every date.
    zone: str | None = None
    cycles: tuple[float, ...] = ()  # The periods, in seconds, that are features of a date.
    limits: tuple[float, ...] = ()  # It had outliers: inputs and training outcomes are clipped.
    ceiling: float = np.inf  # The natural limit of a share or a percentage, which samples keep.
    instants: bool = False  # Its seconds count in UTC, and not on the wall clock of its zone.
    local_cycles: bool = False  # Its cycles follow that wall clock all the same.
    terms: tuple[Label, ...] = ()  # A key's labels, or the hashes of a text's words.
    counts: tuple[int, ...] = ()  # The training rows that have each term.
    rows: int = 0  # All those that the counts are among.
    effects: tuple[tuple[float, ...], ...] = ()  # Of each term, on each part of the outcome.

    @property
    def is_pooled(self) -> bool:
        return self.kind in POOLED

    @cached_property
    def effect_table(self) -> np.ndarray:
        return np.array(self.effects or np.zeros((len(self.terms), 0)))

    @classmethod
    def of(cls, series: pd.Series, kind: Kind, standardize: bool, lenient: bool) -> "Column":
        """Describe a training column that already has the dtype of its `kind`."""
        name = str(series.name)
        if kind == "category":
            return cls._of_labels(name, series)
        zone = dates.zone_of(series) if kind == "date" else None
        values = dates.to_seconds(series, zone) if kind == "date" else floats(series)
        missing = np.isnan(values)
        known = values[~missing] if missing.any() else values
        low, high = float(known.min()), float(known.max())
        # In units of the range, so that neither 1e-200 nor 1e200 is lost in a square.
        span = high - low or 1.0
        if not np.isfinite(span):
            raise DataError(f"Column {name!r} spans more than a float can hold. Rescale it.")
        unit = (known - low) / span
        mean = low + span * float(unit.mean())
        column = cls(name, kind, low=low, high=high, mean=mean, gaps=bool(missing.any()))
        if standardize or kind == "date":
            column = replace(column, shift=mean, scale=span * float(unit.std()) or 1.0)
        if kind == "date":
            column = replace(column, resolution=(step := dates.resolution(known)), zone=zone)
            cycles = dates.cycles(known, step)
            return replace(column, cycles=cycles, dtype=series.dt.unit, lenient=lenient)
        whole = _is_rounded(known, 0)
        # Among fewer than 20 values, few decimals may be chance.
        exact = (d for d in range(1, 7) if len(known) >= 20 and _is_rounded(known, d))
        column = replace(column, whole=whole, decimals=0 if whole else next(exact, 0))
        return replace(column, dtype=str(series.dtype), lenient=lenient)

    @classmethod
    def _of_labels(cls, name: str, series: pd.Series) -> "Column":
        seen, dtype = counts(series), series.dtype
        if len(seen) > MAX_CLASSES:
            raise DataError(
                f"Column {name!r} has {len(seen):,} categories and the limit is "
                f"{MAX_CLASSES:,}. Group the rare ones, or drop the column."
            )
        levels = tuple(dict.fromkeys(map(label, getattr(dtype, "categories", ()))))
        classes = sorted(seen, key=lambda value: (isinstance(value, str), value))
        if ordered := getattr(dtype, "ordered", False):
            classes = [level for level in levels if level in seen]
        column = cls(name, "category", classes=tuple(classes), levels=levels, high=len(seen) - 1.0)
        missing = sum(seen.values()) < len(series)
        return replace(column, dtype="ordered" if ordered else str(dtype), gaps=missing)

    def as_instants(self, series: pd.Series, local_cycles: bool = True) -> "Column":
        """Times of day in a zone as instants. A wall clock runs back for an hour each autumn."""
        if not self.zone or self.resolution in ("Y", "M", "D"):
            return self
        utc = Column.of(series.dt.tz_convert("UTC"), "date", True, self.lenient)
        utc = replace(utc, zone=self.zone, instants=True)
        return replace(utc, cycles=self.cycles, local_cycles=True) if local_cycles else utc

    def generated(self, series: pd.Series) -> "Column":
        """As a column of a table that a model writes."""
        near = (top for top in (1.0, 100.0) if self.low >= 0 and top / 2 < self.high <= top)
        return replace(self, ceiling=next(near, np.inf)) if self.kind == "number" else self

    def wall_clock(self, values: np.ndarray) -> np.ndarray:
        """A date's `values` as seconds on the clock of its zone."""
        return dates.rezoned(values, "UTC", self.zone) if self.instants else values

    def clip_outliers(self, series: pd.Series, standardize: bool) -> "Column":
        """As an input whose scale no outlier sets. Those count as just beyond the other cells."""
        if self.kind != "number" or not standardize:
            return self
        values = self.values(series)
        known = values[~np.isnan(values)]
        # Thinned rows clear most columns quickly, but they may miss every 1 of a flag.
        for rows in (at_most(100_000, known), known):
            low, high = np.quantile(np.unique(rows), [0.05, 0.95], method="nearest")
            reach = OUTLIER * (high - low)
            if low - reach <= self.low and self.high <= high + reach:
                return self
        return self._clipped(values, low - reach, high + reach, standardize)

    def clip_outcome_outliers(self, values: np.ndarray, standardize: bool) -> "Column":
        """As an outcome, whose long tail is real. Only a few cells far beyond it are outliers."""
        known = values[~np.isnan(values)]
        low = np.quantile(known, 0.01, method="higher")
        high = np.quantile(known, 0.99, method="lower")
        distinct = np.unique(known)
        if ((distinct >= low) & (distinct <= high)).sum() < _FEWEST_DISTINCT:
            return self
        least = -_before_jump(-distinct[distinct <= low][::-1], -high)
        most = _before_jump(distinct[distinct >= high], low)
        return self._clipped(known, least, most, standardize)

    def _clipped(self, values: np.ndarray, least: float, most: float, standardize: bool) -> Self:
        if least <= self.low and self.high <= most:
            return self
        inside = values[(values >= least) & (values <= most)]
        margin = np.ptp(inside) / 2 if (inside % 1).any() else np.ceil(np.ptp(inside) / 2)
        limits = float(inside.min() - margin), float(inside.max() + margin)
        notify(
            f"Column {self.name!r} runs from {self.low:g} to {self.high:g}, but nearly all of it "
            f"lies far inside that, so it is clipped at {limits[0]:g} and {limits[1]:g}. Correct "
            "its outliers, or give its logarithm."
        )
        rest = Column.of(pd.Series(values.clip(*limits)), "number", standardize, False)
        return replace(self, shift=rest.shift, scale=rest.scale, mean=rest.mean, limits=limits)

    def values(self, series: pd.Series) -> np.ndarray:
        """float64 in the user's units: NaN if missing, `UNSEEN` for a label that is no class.

        Of text it is the log of its length, and of a key its training rows, or NaN if it is new.
        """
        if self.kind == "text":
            rows, texts = labels(series)
            return np.log1p([*(len(str(text)) or np.nan for text in texts), np.nan])[rows]
        if self.kind == "key":
            return self.key_values[np.nan_to_num(self.codes(series), nan=UNSEEN).astype(int)]
        if self.kind != "category":
            series = convert(series, self.kind, self.lenient)
            if self.instants and series.dt.tz is None:
                return dates.rezoned(dates.to_seconds(series, None), self.zone, "UTC")
            zone = "UTC" if self.instants else self.zone
            return dates.to_seconds(series, zone) if self.kind == "date" else floats(series)
        return self.codes(series)

    @cached_property
    def key_values(self) -> np.ndarray:
        """By code, and last for a new key."""
        return np.array([*self.counts, np.nan]).clip(max=MOST_COUNTED)

    @cached_property
    def _codes(self) -> tuple[dict[Label, float], dict[object, float]]:
        """By label, and by a label's `meaning` where only one has it."""
        exact = {value: float(code) for code, value in enumerate(self.classes or self.terms)}
        loose: dict[object, float] = {}
        for meant, code in zip(map(meaning, exact), exact.values(), strict=True):
            loose[meant] = UNSEEN if meant in loose else code
        return exact, loose

    def codes(self, series: pd.Series) -> np.ndarray:
        """Each cell's position among the classes or the keys, or else NaN or `UNSEEN`."""
        exact, loose = self._codes

        def code_of(value: Label) -> float:
            if value in exact:
                return exact[value]
            if isinstance(value, str) and value.lower() in BLANKS:
                return np.nan
            return loose.get(meaning(value), UNSEEN)

        rows, found = labels(series)
        return np.array([*map(code_of, found), np.nan])[rows]

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """In the user's units. What float32 cannot tell from an end or a round value is that."""
        values = encoded.astype(float) * self.scale + self.shift
        for near in (values.round(self.decimals), self.low, self.high):
            with np.errstate(over="ignore"):
                same = np.asarray((near - self.shift) / self.scale, np.float32) == encoded
            values = np.where(same, near, values)
        return values

    def restore(self, values: np.ndarray, sample: bool) -> Any:
        """An array in the column's own dtype from `values` in the user's units."""
        if self.kind == "date":
            values = np.clip(values, -9.2e9, 9.2e9) if self.dtype == "ns" else values
            zone = "UTC" if self.instants else self.zone
            stamps = dates.from_seconds(values, self.resolution if sample else "us", zone)
            return (stamps.tz_convert(self.zone) if zone else stamps).as_unit(self.dtype)
        if self.kind == "category":
            return self._labels(values)
        if sample:
            values = np.maximum(values, 0) if self.low >= 0 else values
            values = np.minimum(values, 0) if self.high <= 0 else values
            values = np.rint(values) + 0.0 if self.whole else values  # Adding 0.0 clears -0.0.
            values = values.round(self.decimals) + 0.0 if self.decimals else values
        if self.low == self.high and not self.lenient:
            values = np.where(np.isnan(values), np.nan, self.low)
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if dtype.kind == "m":
            return pd.to_timedelta(values, unit="s").astype(dtype)
        if dtype.kind in "biu":
            if not sample:
                return values
            values = np.clip(values, *((0, 1) if dtype.kind == "b" else _limits(dtype)))
        return self._cast(values, np.isnan(values).any())

    def _labels(self, values: np.ndarray) -> Any:
        codes = np.nan_to_num(np.clip(np.rint(values), 0, self.high), nan=-1).astype(int)
        found = np.array([*self.classes, None], dtype=object)[codes]
        if self.levels:
            return pd.Categorical(found, list(self.levels), ordered=self.dtype == "ordered")
        return self._cast(found, (codes < 0).any())

    def _cast(self, values: np.ndarray, missing: bool) -> Any:
        try:
            dtype = pd.api.types.pandas_dtype(self.dtype)
        except (TypeError, ImportError):  # Saved where pandas had other dtypes.
            return values
        if missing and isinstance(dtype, np.dtype) and dtype.kind in "biu":  # These hold no NaN.
            return pd.array(values, "boolean") if dtype.kind == "b" else values.astype(float)
        if isinstance(dtype, np.dtype):
            return values if dtype.kind in "SU" else values.astype(dtype)
        return pd.Series(values).astype(dtype).array


def _is_rounded(values: np.ndarray, decimals: int) -> bool:
    """The first values are tried first, since they usually show that it is not."""
    return all((part == part.round(decimals)).all() for part in (values[:5000], values))


def _before_jump(rising: np.ndarray, origin: float) -> float:
    """The last value before a jump of `OUTLIER` times the width of everything back to `origin`.

    A jump that many distinct values lie beyond leads to a real tail, and does not count.
    """
    rising = rising[-_FEWEST_IN_A_TAIL:]
    return float(rising[np.argmax([*(np.diff(rising) > OUTLIER * (rising[:-1] - origin)), True])])


def _limits(dtype: Any) -> tuple[float, float]:
    """An integer type's range, in floats that convert without wrapping round."""
    info = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return float(info.min), float(np.floor(np.nextafter(info.max + 1.0, 0)))
