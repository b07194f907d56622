"""Finding the table in a grid: its header, its rows, and what surrounds them."""

import re
from collections import Counter
from itertools import islice

import pandas as pd

from zoo.data.messages import LINE
from zoo.data.reading.grids import Grid
from zoo.data.reading.numerals import UNIT, is_number
from zoo.data.spelling import tidy, unescape
from zoo.errors import DataError, notify

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


def _filled(row: list[str]) -> list[int]:
    return [at for at, text in enumerate(row) if text.strip()]


def _header_line(grid: Grid) -> int:
    """The first line that spans most of the table. Titles and notes above it do not."""
    top = dict(islice(grid.items(), 200))
    counts = Counter(at for row in top.values() for at in _filled(row))
    used = sum(count > len(top) / 10 for count in counts.values())
    usual = Counter(map(len, reversed(top.values()))).most_common(1)[0][0]

    def spans(row: list[str]) -> bool:
        filled = _filled(row)
        beside_index = filled == [1] and used == 2
        return len(row) >= min(used, usual) and (len(filled) > used / 2 or beside_index)

    first = next(iter(top))
    line = next((n for n, row in top.items() if spans(row)), first)
    names, below = top[line], next((row for n, row in top.items() if n > line), [])
    numeric = [a.strip() for a, b in zip(names, below, strict=False) if is_number(b.strip())]
    numeric = [name for name in numeric if name]
    counted = len(numeric) > 1 and numeric == [str(at) for at in range(len(numeric))]
    if numeric and all(map(is_number, numeric)) and not counted:
        raise DataError(
            f"Line {line} holds numbers such as {numeric[0]!r} where column names belong. Use "
            f"zoo.read(path, header=False) if there are no names, header={first} if line {first} "
            'has them, and sep=";" if commas are decimal marks.'
        )
    if line != first:
        notify(f"Took line {line} for the header and skipped what is above. header= overrides it.")
    return line


def _ends_in_totals(rows: list[list[str]]) -> bool:
    last = [text.strip() for text in rows[-1]]
    words = [at for at in _filled(last) if not is_number(UNIT.sub("", last[at]).strip())]
    if len(rows) < 3 or len(words) != 1 or len(_filled(last)) < 2:
        return False
    at = words[0]
    return bool(_SUMMARY.fullmatch(last[at])) and all(
        row[at : at + 1] != [rows[-1][at]] for row in rows[:-1]
    )


def table_in(
    grid: Grid, header: int | bool | None, footer: int | None, empty_rows: bool
) -> pd.DataFrame:
    """A frame of text cells, indexed by line number, with or without its rows of empty cells."""
    # In a file of one column, a quoted empty cell is a gap, and a blank line is an empty row.
    lone = all(len(row) <= 1 for row in grid.values())
    empty = [n for n, row in grid.items() if (lone or row[1:]) and not "".join(row).strip()]
    grid = {n: row for n, row in grid.items() if "".join(row).strip() or (lone and row == [""])}
    if not grid:
        raise DataError("The file is empty. It needs a line of column names, then rows.")
    start = _header_line(grid) if header is None else int(header)
    if start and start not in grid:
        raise DataError(f"header={header} names a line with nothing on it. Lines count from 1.")
    lines = [n for n in grid if n > start]
    if lines and not lone and set("".join(grid[lines[0]])) <= set("- "):
        notify(f"Skipped line {lines.pop(0)}, which holds only dashes.")
    if footer is None and lines and _ends_in_totals([grid[n] for n in lines]):
        notify(f"Left out line {lines[-1]}, which looks like totals. footer=0 keeps it.")
        footer = 1
    lines = lines[: max(len(lines) - (footer or 0), 0)]
    if footer and lines and _ends_in_totals([grid[n] for n in lines]):
        notify(f"Kept line {lines[-1]}, which looks like totals. footer={footer + 1} skips it.")
    if not lines:
        raise DataError("The table is empty: it has column names but no rows.")
    names = grid[start] if start else [f"x{at}" for at in range(len(grid[lines[0]]))]
    width, needed = len(names), max(_filled(names), default=0) + 1
    for n in lines:
        row = grid[n]
        if len(row) != width:
            if len(row) < needed or _filled(row[width:]):
                raise DataError(
                    f"Line {n} has {len(row)} cell(s) where the header has {width}. Quote cells "
                    "that hold the separator, or give the right sep=, header= (its "
                    "line) or footer= (rows to skip at the end)."
                )
            grid[n] = (row + [""] * width)[:width]
    # Made afresh, a column's cells lie together in memory, and each later pass is much quicker.
    columns: list[list[str]] = [[] for _ in names]
    for first in range(0, len(lines), 1000):
        rows = (grid[n] for n in lines[first : first + 1000])
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
            column += "\0".join(cells).split("\0")
    kept = [at for at in range(width) if names[at].strip() or "".join(columns[at]).strip()]
    frame = pd.DataFrame({at: columns[at] for at in kept}, pd.Index(lines, name=LINE), dtype=object)
    if empty_rows:
        inside = [n for n in empty if n > start and not (footer and n > lines[-1])]
        frame = frame.reindex(sorted({*lines, *inside}), fill_value="")
    titles = [unescape(tidy(names[at])) or f"Unnamed: {at}" for at in kept]
    return frame.set_axis(titles, axis=1)
