"""`zoo fit`."""

import inspect
from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import PathType, parsing_options, refuse_overwriting, source, take
from zoo.cli.values import assignment, number_or_word, sizes
from zoo.errors import DataError
from zoo.files import replacing

_RECIPE = ("hidden", "latent", "prior", "likelihood", "noise")


@click.command()
@click.argument("data", type=PathType())
@option("-o", "--output", type=PathType(), required=True, help="Where to save the fit.")
@option("--model", default="bnn", metavar="NAME", help="bnn (the default) or vae.")
@option("--guide", default="auto", metavar="NAME", help="One from `zoo list`, or auto.")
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
@option("--hidden", type=sizes, metavar="N,N", help="Layer sizes, or 'none' for a linear model.")
@option("--latent", type=int, metavar="N", help="The size of a VAE's latent.")
@option("--prior", metavar="NAME", help="On the weights: normal or laplace.")
@option("--likelihood", metavar="NAME", help="Such as normal, student-t, poisson or categorical.")
@option(
    "--noise",
    type=number_or_word,
    metavar="STD",
    help="A fixed standard deviation, or shared, per-column or input-dependent.",
)
@option("--steps", type=int, metavar="N", help="Training steps. Unset, it stops by itself.")
@option("--batch-size", type=int, metavar="N", help="Rows per step.")
@option("--lr", type=float, metavar="X", help="The learning rate.")
@option("--kl-weight", type=number_or_word, metavar="X", help="Multiplies the weights' KL.")
@option("--members", type=number_or_word, metavar="N", help="Guides to train and mix.")
@option("--validation", type=number_or_word, metavar="X", help="The share of rows to hold out.")
@option("--seed", type=int, metavar="N", help="The same seed gives the same fit.")
@option("--device", metavar="NAME", help="Such as cpu or cuda.")
@option("--compile/--no-compile", default=None, help="Whether to compile the training step.")
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar, and a diagnosis that is ok.")
@parsing_options
def fit(data: Path, output: Path, model: str, guide: str, quiet: bool, **options: Any) -> None:
    """Fit a model to DATA, save it and print its diagnosis.

    DATA is a table (.csv, .tsv, .xlsx, .parquet), an array (.npy, .npz) or a folder of images.
    Options left out are settled from the data.
    """
    refuse_overwriting(output, data)
    with replacing(output) as scratch:
        recipe = _recipe(model, take(options, _RECIPE))
        types = dict(options.pop("types"))
        rows = source(data, options, [name for name, kind in types.items() if kind == "category"])
        settings = take(options, list(options))
        result = zoo.fit(recipe, guide, rows, types=types, progress=not quiet, **settings)
        result.save(scratch)
    diagnosis = result.diagnose()
    if not (quiet and diagnosis.ok):
        click.echo(diagnosis, err=True)


def _recipe(name: str, options: dict[str, Any]) -> Any:
    from zoo.models import RECIPES

    if name.lower() not in RECIPES:
        raise DataError(f"Unknown model {name!r}. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name.lower()]
    if unknown := sorted(options.keys() - inspect.signature(recipe).parameters.keys()):
        raise DataError(f"--{unknown[0]} does not apply to --model {name}. Leave it out.")
    return recipe(**options)
