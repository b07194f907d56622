"""Delimited text and Excel sheets as rows of text cells, keyed by line number."""

import csv
import io
import re
from collections import Counter
from datetime import time, timedelta
from itertools import islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from zoo.data.messages import listing
from zoo.data.spelling import escape
from zoo.errors import DataError, notify

Grid = dict[int, list[str]]
UNCALCULATED = "#FORMULA!"
"""Stands for a formula whose value the workbook does not store."""
_ZEROS = (0, time(), timedelta())  # as a number, a date and a duration


def _regularity(text: str, sep: str) -> float:
    """The share of the first lines that `sep` cuts into the usual number of cells, if several."""
    rows = csv.reader(io.StringIO(text[:100_000]), delimiter=sep, skipinitialspace=True)
    widths = Counter(len(row) for row in islice(rows, 200) if "".join(row).strip())
    count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
    return count / widths.total() if width > 1 else 0


def text_grid(path: Path, sep: str | None, encoding: str | None) -> tuple[Grid, str]:
    """The rows of a CSV or TSV file, and the separator that they were split at."""
    try:
        text = path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or name its "
            'encoding, as in zoo.read(path, encoding="cp1252") or encoding="utf-16".'
        ) from error
    if "\0" in text:
        raise DataError(f'{path} holds zero bytes. Remove them, or try encoding="utf-16-le".')
    if declared := re.match(r'"?sep=(.)"?\n', text):
        sep, text = sep or declared[1], text[declared.end() - 1 :]
    sep = sep or max(
        "\t;,|", key=lambda mark: (r := _regularity(text, mark), not r and mark == ",")
    )
    reader = csv.reader(io.StringIO(text), delimiter=sep, skipinitialspace=True, strict=True)
    grid, line = {}, 1
    try:
        for row in reader:
            grid[line], line = row, reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Check its quotation marks.") from error
    lines = [n for n, row in grid.items() if row]
    fences = {n for n in lines[:1] + lines[-1:] if re.fullmatch(r"```\w*", sep.join(grid[n]))}
    last = max(set(lines) - fences, default=0)
    return {n: row for n, row in grid.items() if n <= last and n not in fences}, sep


def _text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if isinstance(cell.value, float):
        # A fourth decimal keeps a true number from reading as a group of thousands.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", str(cell.value))
    marked = cell.data_type == "s" and cell.style_array.quotePrefix
    return escape(cell.value) if marked else str(cell.value)


def _awaits_calculation(file: IO[bytes]) -> bool:
    """XlsxWriter stores 0 for a formula, and says so only by this flag, which openpyxl assumes."""
    with ZipFile(file) as parts:
        books = (parts.read(name) for name in parts.namelist() if name.endswith("workbook.xml"))
        return any(re.search(rb'fullCalcOnLoad="(1|true)"', book) for book in books)


def sheet_grid(path: Path, sheet: str | None) -> Grid:
    """The rows of one worksheet: by default the first that holds anything."""
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        names = [page.title for page in book.worksheets]
        if sheet is not None and sheet not in names:
            raise DataError(f"{path} has no sheet {sheet!r}. Its sheets are {listing(names)}.")
        for page in book.worksheets:
            page.reset_dimensions()  # Some programs declare a size smaller than the sheet.
        used = [name for name in names if any(map(any, book[name].values))] or names
        if sheet is None and len(used) > 1:
            notify(f"Read the first of the sheets {listing(used)}. Choose another with sheet=.")
        rows, valueless = [], []
        placeholders = (None, *_ZEROS) if _awaits_calculation(file) else (None,)
        for row in book[sheet or used[0]].iter_rows():
            rows.append([_text(cell) for cell in row])
            # A formula that came to "" has the type "str".
            empty = (cell for cell in row if cell.value in placeholders and cell is not EMPTY_CELL)
            valueless += [(cell.row, cell.column) for cell in empty if cell.data_type != "str"]
        if valueless:  # openpyxl gives a workbook's values or its formulas, never both.
            page = openpyxl.load_workbook(file, read_only=True)[sheet or used[0]]
            page.reset_dimensions()
            cells = (cell for row in page.iter_rows() for cell in row if cell.data_type == "f")
            for line, at in {(cell.row, cell.column) for cell in cells}.intersection(valueless):
                rows[line - 1][at - 1] = UNCALCULATED
    width = max(map(len, rows), default=0)
    while rows and not any(rows[-1]):  # Formatting alone can make a sheet longer.
        rows.pop()
    return {n: row + [""] * (width - len(row)) for n, row in enumerate(rows, 1)}
