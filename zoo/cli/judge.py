"""`zoo compare` and `zoo report`: which pair to use, and whether to trust a fit."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import PathType, parsing_options, refuse_overwriting, source, take
from zoo.cli.values import assignment, number_or_word
from zoo.errors import DataError
from zoo.files import replacing


@click.command()
@click.argument("data", type=PathType())
@option("-o", "--output", type=PathType(), help="A .csv, .tsv, .xlsx or .parquet file.")
@option("--save", type=PathType(), metavar="FIT", help="Save the best pair, fitted to every row.")
@option(
    "--pair",
    "pairs",
    multiple=True,
    metavar="MODEL:GUIDE",
    help="Such as bnn:dropout. Repeatable. Unset, a set that suits the data.",
)
@option("--target", multiple=True, metavar="COL", help="An outcome to predict. Repeatable.")
@option("--drop", multiple=True, metavar="COL", help="A column to ignore. Repeatable.")
@option(
    "--type",
    "types",
    type=assignment,
    multiple=True,
    metavar="COL=KIND",
    help="Treat a column as a number, category or date. Repeatable.",
)
@option("--folds", type=int, metavar="N", help="Unset, up to five.")
@option("--steps", type=int, metavar="N", help="Training steps. Unset, each fit stops by itself.")
@option("--kl-weight", type=number_or_word, metavar="X", help="Multiplies the weights' KL.")
@option("--members", type=number_or_word, metavar="N", help="Guides to train and mix.")
@option("--seed", type=int, metavar="N", help="Of the folds and the fits.")
@option("--compile/--no-compile", default=None, help="Whether to compile the training step.")
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar.")
@parsing_options
def compare(
    data: Path,
    output: Path | None,
    save: Path | None,
    pairs: tuple[str, ...],
    quiet: bool,
    **options: Any,
) -> None:
    """Rank pairs of a model and a guide on held-out rows of DATA. Prints CSV unless -o is given."""
    import pandas as pd

    from zoo.data import write_table

    refuse_overwriting(output, data)
    refuse_overwriting(save, data)
    if output and save and output.resolve() == save.resolve():
        raise DataError("-o and --save name the same file. Give each its own.")
    with ExitStack() as stack:
        table_path, fit_path = (p and stack.enter_context(replacing(p)) for p in (output, save))
        if table_path:
            write_table(pd.DataFrame({"name": []}), table_path)  # a wrong suffix is refused now
        named, types = {text: _pair(text) for text in pairs}, dict(options.pop("types"))
        rows = source(data, options, [name for name, kind in types.items() if kind == "category"])
        settings = take(options, list(options))
        table = zoo.compare(named or None, rows, types=types, progress=not quiet, **settings)
        best = table.pop("fit").iloc[0]
        if best is None:
            raise DataError(f"Every pair failed. {table.index[0]}: {table['error'].iloc[0]}")
        write_table(table.round(4).reset_index(), table_path)
        if fit_path:
            best.save(fit_path)


def _pair(text: str) -> tuple[Any, str]:
    from zoo.models import RECIPES

    model, _, guide = text.partition(":")
    if model.lower() not in RECIPES:
        raise DataError(f"--pair {text} must begin with a model: one of {', '.join(RECIPES)}.")
    return RECIPES[model.lower()](), guide or "auto"


@click.command()
@click.argument("path", metavar="FIT", type=PathType())
@click.argument("data", type=PathType(), required=False)
@option("-o", "--output", type=PathType(), help="The page. Unset, FIT with the suffix .html.")
@parsing_options
def report(path: Path, data: Path | None, output: Path | None, **parsing: Any) -> None:
    """Write one HTML page on a fit: its verdict, then plots. DATA is rows that it has not seen."""
    from zoo.data import Table

    fit: Any = zoo.load(path)
    output = output or path.with_suffix(".html")
    refuse_overwriting(output, *filter(None, (path, data)))
    tables = [c for c in (fit.schema.inputs, fit.schema.outcomes) if isinstance(c, Table)]
    labels = [name for table in tables for name in table.names if table.as_text(name)]
    fit.report(output, data and source(data, parsing, labels))
    click.echo(f"Wrote {output}.", err=True)
