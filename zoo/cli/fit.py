"""`zoo fit`."""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import (
    PARSING_NAMES,
    PathType,
    flags,
    names,
    parsing_options,
    refuse_overwriting,
    source,
    take,
)
from zoo.cli.values import assignment, number_or_word, size_or_sizes, sizes
from zoo.errors import DataError, Notice
from zoo.files import check_writable

_RECIPE: dict[str, dict[str, Any]] = {
    "--hidden": {"type": sizes, "metavar": "N,N", "help": "Layer sizes, or 'none' for linear."},
    "--prior": {"metavar": "NAME", "help": "On the weights: normal or laplace."},
    "--likelihood": {"metavar": "NAME", "help": "Such as normal, student-t or categorical."},
    "--noise": {
        "type": number_or_word,
        "metavar": "STD",
        "help": "A fixed standard deviation, or shared, per-column or input-dependent.",
    },
    "--latent": {"type": size_or_sizes, "metavar": "N", "help": "Its size, or N,N for a stack."},
    "--latent-prior": {"metavar": "NAME", "help": "The prior on a VAE's latent."},
    "--flow": {"type": number_or_word, "metavar": "N", "help": "Flow steps after the encoder."},
    "--beta": {"type": float, "metavar": "X", "help": "Multiplies each row's KL."},
    "--importance-samples": {"type": int, "metavar": "N", "help": "Per row, in training."},
    "--free-bits": {"type": float, "metavar": "X", "help": "The KL that each latent gets free."},
    "--convolutional/--dense": {"default": None, "help": "A VAE's networks, for images."},
    "--layers": {"type": int, "metavar": "N", "help": "Layers of a Gaussian process."},
    "--inducing": {"type": int, "metavar": "N", "help": "Inducing points in each layer."},
    "--kernel": {"multiple": True, "metavar": "NAME", "help": "Repeat it for a sum of kernels."},
    "--lengthscale": {"type": float, "metavar": "X", "help": "Fix the kernel's lengthscale."},
    "--variance": {"type": float, "metavar": "X", "help": "Fix the kernel's variance."},
    "--horizon": {"type": int, "metavar": "N", "help": "Steps that a training window runs free."},
    "--lags": {"type": int, "metavar": "N", "help": "Past steps that a recurrent model sees."},
}


@click.command()
@click.argument("data", type=PathType(), nargs=-1, required=True)
@option("-o", "--output", type=PathType(), required=True, help="Where to save the fit.")
@option("--model", default="bnn", metavar="NAME", help="One from `zoo list`. The default is bnn.")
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
@option("--standardize/--no-standardize", default=None, help="Whether to rescale numbers.")
@flags(_RECIPE)
@option("--steps", type=int, metavar="N", help="Training steps. Unset, it stops by itself.")
@option("--batch-size", type=int, metavar="N", help="Rows per step.")
@option("--lr", type=float, metavar="X", help="The learning rate.")
@option("--kl-weight", type=number_or_word, metavar="X", help="Multiplies the weights' KL.")
@option("--members", type=number_or_word, metavar="N", help="Guides to train and mix.")
@option("--validation", type=number_or_word, metavar="X", help="The share of rows to hold out.")
@option("--seed", type=int, metavar="N", help="The same seed gives the same fit.")
@option("--device", metavar="NAME", help="Such as cpu or cuda.")
@option("--compile/--no-compile", default=None, help="Whether to compile the training step.")
@option("--checkpoint", type=PathType(), help="Save progress here, and resume from it.")
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar, and a diagnosis that is ok.")
@parsing_options
def fit(
    data: tuple[Path, ...], output: Path, model: str, guide: str, quiet: bool, **options: Any
) -> None:
    """Fit a model to DATA, save it and print its diagnosis.

    DATA is a table (.csv, .tsv, .xlsx, .parquet), an array (.npy, .npz) or a folder of images.
    A recurrent model takes one table for each sequence. Options left out are settled from the data.
    """
    refuse_overwriting(output, *data)
    if options["checkpoint"] and options["checkpoint"].resolve() == output.resolve():
        raise DataError("--checkpoint and -o name the same file. Give each its own.")
    if os.environ.get("RANK", "0") == "0":
        check_writable(output)
    else:  # Under torchrun, rank 0 speaks for all.
        warnings.simplefilter("ignore", Notice)
    from zoo.cli.wording import as_flags
    from zoo.inference.ranks import is_first

    recipe = _recipe(model, take(options, names(_RECIPE)))
    if len(data) > 1 and not hasattr(recipe, "lags"):
        raise DataError(f"--model {model} takes one DATA file, and got {len(data)}. Join them.")
    types = dict(options.pop("types"))
    labels = [name for name, kind in types.items() if kind == "category"]
    parsing = {name: options.pop(name) for name in PARSING_NAMES}
    tables = [source(path, dict(parsing), labels) for path in data]
    rows, settings = tables if len(tables) > 1 else tables[0], take(options, list(options))
    result = zoo.fit(recipe, guide, rows, types=types, progress=not quiet, **settings)
    if is_first():
        result.save(output)
        diagnosis = result.diagnose()
        if not (quiet and diagnosis.ok):
            click.echo(as_flags(str(diagnosis)), err=True)
    if result.settings.get("interrupted"):
        raise SystemExit(130)


def _recipe(name: str, options: dict[str, Any]) -> Any:
    from zoo.models import RECIPES

    if name.lower() not in RECIPES:
        raise DataError(f"Unknown model {name!r}. Choose from {', '.join(RECIPES)}.")
    recipe = RECIPES[name.lower()]
    if kernels := options.pop("kernel"):
        options["kernel"] = kernels if len(kernels) > 1 else kernels[0]
    known = set(inspect.signature(recipe).parameters)
    if "network" in known:
        known.discard("layers")  # there it names the layers of a module
    for flag, own in zip(_RECIPE, names(_RECIPE), strict=True):
        if own in options.keys() - known:
            raise DataError(f"{flag} does not apply to --model {name}. Leave it out.")
    return recipe(**options)
