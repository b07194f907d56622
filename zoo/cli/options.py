"""The flags that stand for the library's options, and their values by Python name."""

from collections.abc import Callable
from typing import Any

import click

from zoo.cli import values

Command = Callable[..., None]
Flags = dict[str, dict[str, Any]]
"""Each flag, followed by its Python name if that differs, and its settings for click."""

PARSING: Flags = {
    "--sep": {"type": values.separator, "metavar": "CHAR", "help": "Between cells, or 'tab'."},
    "--decimal": {"type": click.Choice([".", ","]), "help": "The decimal mark."},
    "--dayfirst/--monthfirst": {"default": None, "help": "How to read 01/02/2024."},
    "--encoding": {"metavar": "NAME", "help": "The text encoding, if not UTF-8."},
    "--header": {"type": values.line, "metavar": "LINE", "help": "The line of names, or 'none'."},
    "--footer": {"type": int, "metavar": "N", "help": "Rows to skip at the end."},
    "--missing": {"multiple": True, "help": "Another spelling of a gap. Repeatable."},
    "--text": {"multiple": True, "metavar": "COL", "help": "Keep as written. Repeatable."},
    "--sheet": {"metavar": "NAME", "help": "The worksheet of an Excel file."},
    "--key": {"metavar": "NAME", "help": "The array of an .npz file."},
    "--size": {"type": values.sizes, "metavar": "H,W", "help": "Resize images."},
}

COLUMNS: Flags = {
    "--target": {"multiple": True, "metavar": "COL", "help": "An outcome to predict. Repeatable."},
    "--drop": {"multiple": True, "metavar": "COL", "help": "A column to ignore. Repeatable."},
    "--type types": {
        "multiple": True,
        "callback": lambda _, __, texts: values.assignments(texts, "--type"),
        "metavar": "COL=KIND",
        "help": "Treat a column as a number, category or date. Repeatable.",
    },
    "--sample-weight": {"metavar": "COL", "help": "How many times each row counts."},
    "--exposure": {"metavar": "COL", "help": "What the expected outcome is in proportion to."},
    "--event": {"metavar": "COL", "help": "1 if the outcome was seen, 0 if it is a lower bound."},
    "--group": {"metavar": "COL", "help": "Rows that share an effect and are held out together."},
    "--time": {"metavar": "COL", "help": "Held-out rows are the latest in it."},
    "--standardize/--no-standardize": {"default": None, "help": "Whether to rescale numbers."},
}

_NUMBER = {"type": values.number_or_word, "metavar": "X"}
_COUNT = {"type": values.number_or_word, "metavar": "N"}

RECIPE: Flags = {
    "--hidden": {"type": values.sizes, "metavar": "N,N", "help": "Layer sizes; 'none' is linear."},
    "--activation": {"metavar": "NAME", "help": "Between layers, such as relu or tanh."},
    "--prior": {"metavar": "NAME", "help": "On the weights: normal or laplace."},
    "--prior-scale": _NUMBER | {"help": "The prior's width. Unset, it is settled from the data."},
    "--likelihood": {
        "multiple": True,
        "callback": lambda _, __, texts: values.one_or_by_column(texts, "--likelihood"),
        "metavar": "NAME",
        "help": "Such as normal, poisson or ordinal. Or COL=NAME, repeatable.",
    },
    "--noise": _NUMBER | {"help": "A standard deviation, shared, per-column or input-dependent."},
    "--rules/--no-rules": {"default": None, "help": "Whether a VAE keeps the table's rules."},
    "--latent": {"type": values.size_or_sizes, "metavar": "N", "help": "Its size; N,N is a stack."},
    "--latent-prior": {"metavar": "NAME", "help": "The prior on a VAE's latent."},
    "--flow": _COUNT | {"help": "Flow steps after the encoder."},
    "--beta": _NUMBER | {"help": "Multiplies each row's KL."},
    "--importance-samples": _COUNT | {"help": "Per row, in training."},
    "--free-bits": _NUMBER | {"help": "The KL that each latent gets free."},
    "--convolutional/--dense": {"default": None, "help": "The kind of network, for images."},
    "--layers": _COUNT | {"help": "Layers of a Gaussian process."},
    "--inducing": _COUNT | {"help": "Inducing points in each layer."},
    "--kernel": {"multiple": True, "metavar": "NAME", "help": "Repeat it for a sum of kernels."},
    "--lengthscale": _NUMBER | {"help": "Fix the kernel's lengthscale."},
    "--variance": _NUMBER | {"help": "Fix the kernel's variance."},
    "--horizon": _COUNT | {"help": "Steps that a training window runs free."},
    "--linear/--no-linear": {"default": None, "help": "Whether it adds to a linear system."},
    "--lags": _COUNT | {"help": "Past steps that a recurrent model sees."},
}

TRAINING: Flags = {
    "--steps": {"type": int, "metavar": "N", "help": "Training steps. Unset, it stops by itself."},
    "--batch-size": {"type": int, "metavar": "N", "help": "Rows per step."},
    "--lr": {"type": float, "metavar": "X", "help": "The learning rate."},
    "--kl-weight": _NUMBER | {"help": "Multiplies the weights' KL."},
    "--members": _COUNT | {"help": "Guides to train and mix."},
    "--validation": _NUMBER | {"help": "The share of rows to hold out, or a file of rows."},
    "--seed": {"type": int, "metavar": "N", "help": "The same seed gives the same result."},
    "--device": {"metavar": "NAME", "help": "Such as cpu or cuda."},
    "--compile/--no-compile": {"default": None, "help": "Whether to compile the training step."},
}


def flags(table: Flags) -> Callable[[Command], Command]:
    """A decorator that adds an option for each flag in the table."""

    def add(command: Command) -> Command:
        for flag, settings in reversed(table.items()):
            command = click.option(*flag.split(), **settings)(command)
        return command

    return add


def by_name(table: Flags) -> dict[str, click.Option]:
    return {str(own.name): own for own in (click.Option(flag.split()) for flag in table)}


def given(options: dict[str, Any], table: Flags) -> dict[str, Any]:
    """Those of the table's options that were set, so that the library's defaults hold."""
    found = {}
    for name, settings in zip(by_name(table), table.values(), strict=True):
        if options[name] if settings.get("multiple") else options[name] is not None:
            found[name] = options[name]
    return found
