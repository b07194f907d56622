"""Large data, a chunk of rows at a time, and the one pass that finds the rows to describe it by.

A chunk is a dict of the parts that go row by row: "data", "y", and any role given as values.
"""

import math
import mmap
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from zoo.data.cells import floats, labels, natural
from zoo.data.column import MAX_CLASSES
from zoo.data.dates import to_seconds
from zoo.data.files import Configured, is_parquet, parquet_set, reading, several
from zoo.data.frames import is_images, is_numeric, named, native
from zoo.data.kinds import MOST_CATEGORIES
from zoo.data.roles import is_name, paired
from zoo.data.schema import are_named, check_lengths
from zoo.data.source import Source
from zoo.data.spelling import fold
from zoo.errors import DataError
from zoo.runtime.ranks import Ranks

MOST_CELLS = 1 << 24
"""A file or map with more cells is streamed, which saves memory. A smaller one is read whole."""
Chunks = Iterable[tuple[int, dict[str, Any]]]
"""Each chunk, after the number of its first row."""


def taken(values: Any, rows: Any) -> Any:
    """Some rows of an array or a frame, or of each in a dict."""
    if isinstance(values, dict):
        return {name: taken(part, rows) for name, part in values.items()}
    return None if values is None else getattr(values, "iloc", values)[rows]


def joined(pieces: Sequence[Any]) -> Any:
    """Such rows, end to end."""
    if isinstance(first := pieces[0], dict):
        return {name: joined([piece[name] for piece in pieces]) for name in first}
    if not isinstance(first, pd.DataFrame | pd.Series):
        return None if first is None else np.concatenate(pieces)
    # Pieces of a file may list different categories, which pandas would make plain values of.
    categorical = first.select_dtypes("category") if isinstance(first, pd.DataFrame) else ()
    whole, kinds = pd.concat(pieces), dict.fromkeys(categorical, "category")
    return whole.astype(kinds) if kinds else whole


class Held:
    """Rows that can be sliced: in memory, or mapped into it."""

    def __init__(self, data: Any) -> None:
        self._data = data if isinstance(data, np.memmap) else native(data)
        if not getattr(self._data, "shape", ()):
            raise DataError(f"Expected rows in an array or a frame, not {type(data).__name__}.")
        self.shape = self._data.shape

    def at(self, start: int, stop: int) -> Any:
        data = self._data
        if not isinstance(data, np.ndarray):
            return data.iloc[start:stop].set_axis(range(start, stop))
        rows = np.array(data[start:stop])
        # Pages that were read count as this process's memory until they are handed back. Those
        # of a copy-on-write map may hold the user's changes.
        if isinstance(data, np.memmap) and data.mode in ("r", "r+", "w+") and os.name == "posix":
            data._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
        return native(rows)

    def chunks(self, span: slice, size: int) -> Iterator[tuple[int, Any]]:
        for start in range(span.start, span.stop, size):
            yield start, self.at(start, min(start + size, span.stop))


class Parquet:
    """A file, or a folder of them. Only the row groups that hold the wanted rows are read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path):
            self._set = parquet_set(path)
            self.shape = (self._set.count_rows(), len(self._set.schema))

    def _batches(self, span: slice, size: int) -> Iterator[Any]:
        import pyarrow.dataset as ds

        # Left alone, Arrow reads whole row groups, and several at once.
        scan = ds.ParquetFragmentScanOptions(use_buffered_stream=True, pre_buffer=False)
        options = {"batch_readahead": 0, "use_threads": False, "fragment_scan_options": scan}
        start = 0
        for group in (g for file in self._set.get_fragments() for g in file.split_by_row_group()):
            stop = start + group.row_groups[0].num_rows
            if start < span.stop and stop > span.start:
                for batch in group.to_batches(self._set.schema, batch_size=size, **options):
                    yield batch[max(span.start - start, 0) : max(span.stop - start, 0)]
                    start += len(batch)
            start = stop

    def chunks(self, span: slice, size: int) -> Iterator[tuple[int, Any]]:
        import pyarrow as pa

        start, stop, waiting = span.start, span.start, []
        with reading(self._path):
            for batch in filter(len, self._batches(span, size)):
                waiting.append(batch)
                stop += len(batch)
                if 2 * (stop - start) >= size or stop == span.stop:
                    frame = pa.Table.from_batches(waiting).to_pandas()
                    yield start, frame.set_axis(range(start, stop))
                    start, waiting = stop, []


def large(data: Any) -> Held | Parquet | None:
    """The data as a stream, if it is of a kind that can be and too large to read whole."""
    source: Held | Parquet | None = None
    if isinstance(data, np.memmap):
        source = Held(data)
    elif isinstance(data, str | os.PathLike) and not isinstance(data, Configured):
        path = Path(data).expanduser()
        if is_parquet(path):
            source = Parquet(path)
        elif path.suffix.lower() == ".npy":
            with reading(path):
                source = Held(np.lib.format.open_memmap(path, "r"))
    return source if source and math.prod(source.shape) > MOST_CELLS else None


class Chunked:
    """A large file or map, with the values that the user gave beside it."""

    def __init__(self, data: Held | Parquet, beside: dict[str, Held]) -> None:
        self._data, self._beside, self.count = data, beside, data.shape[0]
        self.width = sum(math.prod(part.shape[1:]) for part in (data, *beside.values()))
        for name, part in beside.items():
            check_lengths(self.count, part.shape[0], name)

    @classmethod
    def of(cls, source: Source) -> "Chunked | None":
        """None if neither the data nor y is large."""
        data, y = large(source.data), large(source.y)
        if not data and not isinstance(y, Held):
            return None
        given = {role: values for role, values in source.roles.items() if not is_name(values)}
        given |= {} if source.y is None or isinstance(y, Held) else {"y": source.y}
        beside = {name: Held(paired(source.data, values, name)) for name, values in given.items()}
        return cls(data or Held(source.data), beside | ({"y": y} if isinstance(y, Held) else {}))

    def chunks(self, span: slice, size: int) -> Chunks:
        for start, data in self._data.chunks(span, size):
            beside = {
                name: part.at(start, start + len(data)) for name, part in self._beside.items()
            }
            yield start, {"data": data, "y": None} | beside


def surveyed(
    chunks: Chunks, sample: np.ndarray, extremes: "Extremes", ranks: Ranks
) -> tuple[np.ndarray, dict[str, Any]]:
    """Go through each rank's chunks once, for the rows of the `sample` and the extreme ones.

    Returns their numbers in order, and the rows as one chunk.
    """
    found = []
    for start, chunk in chunks:
        extremes.see(start, chunk)
        stop = start + count_of(chunk["data"])
        wanted = [rows[(rows >= start) & (rows < stop)] for rows in (sample, extremes.rows())]
        if len(numbers := np.union1d(*wanted)):
            found.append((numbers, taken(chunk, numbers - start)))
    shares, rare = zip(*ranks.gather((found, extremes.rows())), strict=True)
    numbers, rows = map(joined, zip(*(piece for share in shares for piece in share), strict=True))
    # A row that was the most extreme so far may since have been outdone.
    kept = np.flatnonzero(np.isin(numbers, np.concatenate([sample, *rare])))
    return numbers[kept], taken(rows, kept)


def count_of(values: Any) -> int:
    return len(next(iter(values.values())) if isinstance(values, dict) else values)


class Extremes:
    """The rows that a schema must see, and that a random sample could miss.

    For each column: a row with each label, its least and greatest value, a missing value and a
    fraction. Whole numbers count as labels where they are declared so, or may be `classes`.
    """

    def __init__(self, source: Source, classes: bool) -> None:
        self._source, self._classes = source, classes
        self._extremes: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        self._labels: dict[Hashable, dict[object, int]] = {}

    def rows(self) -> np.ndarray:
        found = [rows.ravel() for _, rows in self._extremes.values()]
        found += [np.fromiter(seen.values(), int) for seen in self._labels.values()]
        return np.concatenate([np.empty(0, int), *found])

    def see(self, start: int, chunk: dict[str, Any]) -> None:
        pictured = any(map(is_images, chunk.values()))
        for part, values in chunk.items():
            if values is None or are_named(values):
                continue
            if is_images(values := native(values)):
                self._see_images(part, start, values.reshape(len(values), -1))
                continue
            frame = named(values, "y" if part == "y" else "x")
            frame = frame.set_axis(range(start, start + len(frame)))
            at_once = is_numeric(values) and not np.isinf(values).any()
            if at_once:
                self._see_numbers(part, start, values.reshape(len(values), -1))
            for name, most in self._limits(part, list(frame.columns), pictured).items():
                if most or not at_once:
                    self._see_column((part, name), start, natural(frame[name]), most)

    def _limits(self, part: str, names: list[str], pictured: bool) -> dict[str, float]:
        """For each column in use, the most labels that it may have. Zero if numbers are not."""
        source, group = self._source, self._source.roles.get("group")

        def among(given: Iterable[Any]) -> set[str]:
            spelled = {f"x{n % len(names)}" if isinstance(n, Integral) else fold(n) for n in given}
            return {name for name in names if fold(name) in spelled}

        targets = {*names} if part == "y" else among(several(source.target))
        labelled = among(name for name, kind in (source.types or {}).items() if kind == "category")
        labelled |= {*names} if pictured else targets if self._classes else set()
        groups = names if part == "group" else among([group] if is_name(group) else [])
        unused = among(several(source.drop)) - targets if part == "data" else set()
        limits = {name: 1.0 * MAX_CLASSES * (name in labelled) for name in names}
        limits = {name: most for name, most in limits.items() if name not in unused}
        return limits | dict.fromkeys(groups, math.inf)

    def _see_images(self, key: Hashable, start: int, pixels: np.ndarray) -> None:
        if not is_numeric(pixels):
            return
        low, high = (f.reduce(pixels, axis=1).astype(float) for f in (np.fmin, np.fmax))
        if (infinite := np.isinf(low) | np.isinf(high)).any():
            raise DataError(f"Row {start + infinite.argmax()} has an infinite value. Replace it.")
        grey = ((pixels > low[:, None]) & (pixels < high[:, None])).any(1)
        self._see_numbers(key, start, np.stack([low, high, grey, np.isnan(pixels).any(1)], 1))

    def _see_column(self, key: Hashable, start: int, series: pd.Series, most: float) -> None:
        if (kind := series.dtype.kind) in "biufmM":
            values = to_seconds(series, None) if kind == "M" else floats(series)
            self._see_numbers(key, start, values[:, None])
            if most < math.inf and (kind == "M" or not most or (values % 1 > 0).any()):
                return
        # One beyond the limit, so that describing finds it broken.
        most, seen = 1 + (most or MOST_CATEGORIES), self._labels.setdefault(key, {})
        if (missing := series.isna().to_numpy()).any():
            seen.setdefault(None, start + int(missing.argmax()))
        if len(seen) <= most:
            codes, found = labels(series)
            for code, at in zip(*np.unique(codes, return_index=True), strict=True):
                if code >= 0 and len(seen) <= most:
                    seen.setdefault(found[code], start + int(at))

    def _see_numbers(self, key: Hashable, start: int, values: np.ndarray) -> None:
        values = values.astype(float, copy=False)
        missing = np.isnan(values)
        plain, negated = (np.where(missing, -np.inf, v) for v in (values, -values))
        sought = plain, negated, missing, (values != np.rint(values)) & ~missing
        best = np.array([scores.max(0) for scores in sought])
        rows = start + np.array([scores.argmax(0) for scores in sought])
        earlier, earlier_rows = self._extremes.get(key, (best, rows))
        rows = np.where(best > earlier, rows, earlier_rows)
        self._extremes[key] = np.maximum(best, earlier), rows
