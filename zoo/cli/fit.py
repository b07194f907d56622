"""`zoo fit`."""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import held_out_file, refuse_overwriting, source, training
from zoo.cli.options import COLUMNS, PARSING, RECIPE, TRAINING, by_name, flags, given
from zoo.cli.values import PathType
from zoo.cli.wording import as_flags
from zoo.errors import DataError, Notice
from zoo.runtime.files import check_writable


@click.command()
@click.argument("data", type=PathType(), nargs=-1, required=True)
@option("-o", "--output", type=PathType(), required=True, help="Where to save the fit.")
@option("--model", default="bnn", metavar="NAME", help="One from `zoo list`. The default is bnn.")
@option("--guide", default="auto", metavar="NAME", help="One from `zoo list`, or auto.")
@flags(COLUMNS | RECIPE | TRAINING)
@option("--checkpoint", type=PathType(), help="Save progress here, and resume from it.")
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar, and a diagnosis that is ok.")
@flags(PARSING)
def fit(
    data: tuple[Path, ...],
    output: Path,
    model: str,
    guide: str,
    checkpoint: Path | None,
    quiet: bool,
    **options: Any,
) -> None:
    """Fit a model to DATA, save it and print its diagnosis.

    DATA is a table (.csv, .tsv, .xlsx, .parquet), an array (.npy, .npz) or a folder of images.
    A recurrent model takes one table for each sequence. Options left out are settled from the data.
    """
    refuse_overwriting(output, *data, held_out_file(options))
    if checkpoint and checkpoint.resolve() == output.resolve():
        raise DataError("--checkpoint and -o name the same file. Give each its own.")
    first = os.environ.get("RANK", "0") == "0"
    if first:
        check_writable(output)
    else:  # Under torchrun, rank 0 speaks for all.
        warnings.simplefilter("ignore", Notice)
    recipe = recipe_named(model, given(options, RECIPE))
    if len(data) > 1 and not recipe.reads_sequences:
        raise DataError(f"--model {model} takes one DATA file, and got {len(data)}. Join them.")
    tables = [source(path, options) for path in data]
    rows, settings = tables if len(tables) > 1 else tables[0], training(options)
    result = zoo.fit(recipe, guide, rows, progress=not quiet, checkpoint=checkpoint, **settings)
    if first:
        result.save(output)
        diagnosis = result.diagnose()
        if not (quiet and diagnosis.ok):
            click.echo(as_flags(str(diagnosis)), err=True)
    if result.settings.get("interrupted"):
        raise SystemExit(130)


def recipe_named(name: str, options: dict[str, Any]) -> Any:
    from zoo.models import RECIPES

    if name.lower() not in RECIPES:
        raise DataError(f"Unknown model {name!r}. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name.lower()]
    if len(options.get("kernel", ())) == 1:
        options = options | {"kernel": options["kernel"][0]}
    known = set(inspect.signature(recipe).parameters)
    if "network" in known:
        known.discard("layers")  # there it names the layers of a module
    if unknown := [own for own in options if own not in known]:
        own = by_name(RECIPE)[unknown[0]]
        flag = "/".join(own.opts + own.secondary_opts)
        raise DataError(f"{flag} does not apply to --model {name}. Leave it out.")
    return recipe(**options)
