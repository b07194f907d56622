"""`zoo predict` and `zoo simulate`: outcomes with error bars, from a saved fit."""

from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import check_table_output, saved_fit, source, table_output
from zoo.cli.options import PARSING, flags
from zoo.cli.values import PathType
from zoo.errors import DataError

_draws = option("--draws", type=int, metavar="N", help="Weight draws to mix.")
_seed = option("--seed", default=0, metavar="N", help="Of the draws.")


@click.command()
@saved_fit
@click.argument("data", type=PathType())
@table_output
@_draws
@_seed
@flags(PARSING)
def predict(
    path: Path, data: Path, output: Path | None, draws: int | None, seed: int, **parsing: Any
) -> None:
    """Predict each row of DATA, with error bars. Prints CSV unless -o is given."""
    from zoo.data import write_table
    from zoo.results.sequence import SequenceFit
    from zoo.results.supervised import OutcomeFit

    check_table_output(output, path, data)
    fit = zoo.load(path)
    if isinstance(fit, SequenceFit):
        raise DataError(f"{path} is a fit to sequences. Use `zoo simulate`.")
    if not isinstance(fit, OutcomeFit):
        raise DataError(f"{path} has no outcome to predict. Use `zoo generate`, or fit a --target.")
    write_table(fit.predict(source(data, parsing), draws=draws, seed=seed).to_frame(), output)


@click.command()
@saved_fit
@click.argument("controls", type=PathType(), required=False)
@option("--history", type=PathType(), help="The rows, controls and outcomes, just before.")
@option("--steps", type=int, metavar="N", help="How far to run a fit that has no controls.")
@table_output
@_draws
@_seed
@flags(PARSING)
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
    from zoo.data import write_table
    from zoo.results.sequence import SequenceFit

    check_table_output(output, path, controls, history)
    fit = zoo.load(path)
    if not isinstance(fit, SequenceFit):
        raise DataError(f"{path} is no fit to sequences. Use `zoo fit --model recurrent-gp`.")
    tables = [file and source(file, parsing) for file in (controls, history)]
    write_table(fit.simulate(*tables, steps=steps, draws=draws, seed=seed).to_frame(), output)
