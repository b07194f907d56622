"""Writing tables so that a spreadsheet runs no label as a formula."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import pandas as pd

from zoo.data.spelling import escape
from zoo.errors import DataError

_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
"""The size of an Excel worksheet."""
_WRITERS = {".csv": "pandas", ".tsv": "pandas", ".parquet": "pyarrow", ".xlsx": "openpyxl"}


def check_table_path(path: str | os.PathLike[str]) -> None:
    """Refuse a format that `write_table` could not write."""
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise DataError(f"Cannot write a table to {path}. Use .csv, .tsv, .parquet or .xlsx.")
    if not find_spec(_WRITERS[suffix]):
        raise DataError(f"To write {path}, pip install 'pyro-zoo[files]'.")


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str] | None) -> None:
    """Write `frame` without its index: CSV to standard output, or a file by its suffix."""
    from zoo.runtime.files import replacing  # It imports torch, which reading data does not need.

    if path is None:
        # As bytes where possible, so that a redirected table is UTF-8 under any locale.
        sys.stdout.flush()
        _delimited(frame, getattr(sys.stdout, "buffer", sys.stdout), ",")
        sys.stdout.flush()
        return
    check_table_path(path)
    suffix = Path(path).suffix.lower()
    try:
        with replacing(path) as scratch:
            if suffix == ".parquet":
                frame.rename(columns=str).to_parquet(scratch, index=False)
            elif suffix == ".xlsx":
                _workbook(frame, scratch)
            else:
                _delimited(frame, scratch, "," if suffix == ".csv" else "\t")
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from error


def _escaped(value: Any) -> Any:
    return escape(value) if isinstance(value, str) else value


def _printable(column: pd.Series) -> pd.Series:
    known = column.dropna()
    if column.dtype.kind == "f" and (known % 1 == 0).all() and (known.abs() < 1e15).all():
        return column.astype("Int64")
    if column.dtype.kind in "biufmM":
        return column
    return pd.Series([_escaped(value) for value in column], column.index, dtype=object)


def _delimited(frame: pd.DataFrame, sink: Path | IO[Any], sep: str) -> None:
    rows = frame.reset_index(drop=True)
    printed = pd.DataFrame({at: _printable(column) for at, (_, column) in enumerate(rows.items())})
    header = [_escaped(name) for name in frame.columns]
    # A row of bare separators would be skipped on the way back in.
    missing = "NaN" if rows.isna().all(axis=1).any() else ""
    printed.to_csv(sink, sep=sep, index=False, header=header, na_rep=missing, lineterminator="\n")


def _workbook(frame: pd.DataFrame, path: Path) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(frame) >= _SHEET_ROWS or frame.shape[1] > _SHEET_COLUMNS:
        raise DataError(f"A worksheet cannot hold {frame.shape} cells. Use .csv or .parquet.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell_of(value: Any) -> Any:
        value = value.isoformat() if getattr(value, "tzinfo", None) else value
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
        cell.data_type, cell.quotePrefix = "s", escape(value) != value
        return cell

    for row in (tuple(frame.columns), *frame.itertuples(index=False, name=None)):
        sheet.append([cell_of(value) for value in row])
    book.save(path)
