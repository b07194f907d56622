"""`zoo compare` and `zoo report`: which pair to use, and whether to trust a fit."""

from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import (
    check_table_output,
    held_out_file,
    refuse_overwriting,
    saved_fit,
    source,
    table_output,
    training,
)
from zoo.cli.fit import recipe_named
from zoo.cli.options import COLUMNS, PARSING, TRAINING, flags
from zoo.cli.values import PathType, number_or_word
from zoo.cli.wording import as_flags
from zoo.errors import DataError
from zoo.runtime.files import check_writable


@click.command()
@click.argument("data", type=PathType())
@table_output
@option("--save", type=PathType(), metavar="FIT", help="Save the best pair, fitted to every row.")
@option(
    "--pair",
    "pairs",
    multiple=True,
    metavar="MODEL:GUIDE",
    help="Such as bnn:dropout. Repeatable. Unset, a set that suits the data.",
)
@option("--folds", type=number_or_word, default="auto", metavar="N", help="Unset, up to five.")
@flags(COLUMNS | TRAINING)
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar.")
@flags(PARSING)
def compare(
    data: Path,
    output: Path | None,
    save: Path | None,
    pairs: tuple[str, ...],
    folds: int | str,
    quiet: bool,
    **options: Any,
) -> None:
    """Rank pairs of a model and a guide on held-out rows of DATA. Prints CSV unless -o is given."""
    from zoo.data import write_table

    check_table_output(output, data, held_out_file(options))
    if save:
        refuse_overwriting(save, data, held_out_file(options))
        check_writable(save)
        if output and output.resolve() == save.resolve():
            raise DataError("-o and --save name the same file. Give each its own.")
    named, settings = {text: _pair(text) for text in pairs}, training(options)
    rows = source(data, options)
    table = zoo.compare(named or None, rows, folds=folds, progress=not quiet, **settings)
    best = table.pop("fit").iloc[0]
    if best is None:
        raise DataError(f"Every pair failed. {table.index[0]}: {table['error'].iloc[0]}")
    if save:
        best.save(save)
    write_table(table.map(_shown).reset_index(), output)


def _pair(text: str) -> tuple[Any, str]:
    from guides.catalogue import Choice

    model, _, guide = text.partition(":")
    if guide not in ("", "auto", "nuts"):
        Choice.of(guide)  # A slip is refused now, and not after the other pairs have run.
    return recipe_named(model, {}), guide or "auto"


def _shown(cell: Any) -> Any:
    if isinstance(cell, float):
        return float(f"{cell:.5g}")
    return as_flags(cell) if isinstance(cell, str) else cell


@click.command()
@saved_fit
@click.argument("data", type=PathType(), required=False)
@option("-o", "--output", type=PathType(), help="The page. Unset, FIT with the suffix .html.")
@flags(PARSING)
def report(path: Path, data: Path | None, output: Path | None, **parsing: Any) -> None:
    """Write one HTML page on a fit: its verdict, then plots. DATA is rows that it has not seen."""
    fit = zoo.load(path)
    output = output or path.with_suffix(".html")
    refuse_overwriting(output, path, data)
    if output.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"Cannot write a report to {output}. Use .html.")
    fit.report(output, data and source(data, parsing))
    click.echo(f"Wrote {output}.", err=True)
