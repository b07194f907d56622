"""`zoo simulate`: running a saved fit to sequences."""

from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import PathType, parsing_options, refuse_overwriting, source
from zoo.errors import DataError


@click.command()
@click.argument("path", metavar="FIT", type=PathType())
@click.argument("controls", type=PathType(), required=False)
@option("--history", type=PathType(), help="The rows, controls and outcomes, just before.")
@option("--steps", type=int, metavar="N", help="How far to run a fit that has no controls.")
@option("-o", "--output", type=PathType(), help="A .csv, .tsv, .xlsx or .parquet file.")
@option("--draws", type=int, metavar="N", help="Function draws to mix.")
@option("--seed", default=0, metavar="N", help="Of the draws and the noise.")
@parsing_options
def simulate(
    path: Path,
    controls: Path | None,
    history: Path | None,
    steps: int | None,
    output: Path | None,
    draws: int | None,
    seed: int,
    **parsing: Any,
) -> None:
    """Run a recurrent fit through CONTROLS, with error bars. Prints CSV unless -o is given."""
    refuse_overwriting(output, *filter(None, (path, controls, history)))
    from zoo.data import write_table

    fit: Any = zoo.load(path)
    if not fit.model.layout.lengths:
        raise DataError(f"{path} is no fit to sequences. Use `zoo fit --model recurrent-gp`.")
    inputs = fit.schema.inputs
    labels = list(filter(inputs.as_text, inputs.names)) if inputs else []
    tables = [file and source(file, dict(parsing), labels) for file in (controls, history)]
    write_table(fit.simulate(*tables, steps=steps, draws=draws, seed=seed).to_frame(), output)
