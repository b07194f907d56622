"""`zoo predict` and `zoo generate`: asking a saved fit."""

import inspect
from pathlib import Path
from typing import Any

import click
from click import option

import zoo
from zoo.cli.files import PathType, parsing_options, refuse_overwriting, source
from zoo.cli.values import assignment
from zoo.errors import DataError
from zoo.files import replacing

_saved_fit = click.argument("path", metavar="FIT", type=PathType())


@click.command()
@_saved_fit
@click.argument("data", type=PathType())
@option("-o", "--output", type=PathType(), help="A .csv, .tsv, .xlsx or .parquet file.")
@option("--draws", type=int, metavar="N", help="Weight draws to mix.")
@option("--seed", default=0, metavar="N", help="Of the weight draws.")
@parsing_options
def predict(
    path: Path, data: Path, output: Path | None, draws: int | None, seed: int, **parsing: Any
) -> None:
    """Predict each row of DATA, with error bars. Prints CSV unless -o is given."""
    refuse_overwriting(output, path, data)
    from zoo.data import Table, write_table

    fit: Any = zoo.load(path)
    inputs = fit.schema.inputs
    if inputs is None:
        raise DataError(f"{path} has no outcome to predict. Use `zoo generate`, or fit a --target.")
    labels = list(filter(inputs.as_text, inputs.names)) if isinstance(inputs, Table) else []
    prediction = fit.predict(source(data, parsing, labels), draws=draws, seed=seed)
    write_table(prediction.to_frame(), output)


@click.command()
@_saved_fit
@option("-n", default=100, show_default=True, metavar="N", help="How many to draw.")
@option("-o", "--output", type=PathType(), help="A table file; for images, a .png grid or .npy.")
@option(
    "--given",
    type=assignment,
    multiple=True,
    metavar="COL=VALUE",
    help="An input, for a fit with an outcome. Repeatable.",
)
@option("--seed", type=int, metavar="N", help="Repeat a draw. Unset, each run differs.")
def generate(
    path: Path, n: int, output: Path | None, given: tuple[tuple[str, str], ...], seed: int | None
) -> None:
    """Draw new rows, images or outcomes. Prints CSV unless -o is given."""
    refuse_overwriting(output, path)
    import pandas as pd

    from zoo.data import Images, write_table

    fit: Any = zoo.load(path)
    inputs, outcomes = fit.schema.inputs, fit.schema.outcomes
    if isinstance(inputs, Images):
        raise DataError(f"{path} takes images as inputs. Use `zoo predict`.")
    if inputs is not None and not given:
        raise DataError(f"{path} needs --given COL=VALUE for each of {', '.join(inputs.names)}.")
    if given and "given" not in inspect.signature(fit.generate).parameters:
        raise DataError(f"{path} has no inputs, so --given does not apply. Leave it out.")
    if isinstance(outcomes, Images) and not (output and output.suffix.lower() in (".png", ".npy")):
        raise DataError(f"{path} generates images. Give -o a .png (a grid) or .npy file.")
    drawn = fit.generate(n, seed=seed, **({"given": dict(given)} if given else {}))
    if isinstance(outcomes, Images) and output:
        _write_images(drawn, outcomes, output)
    else:
        write_table(pd.DataFrame(drawn).set_axis(outcomes.names, axis=1), output)


def _write_images(images: Any, codec: Any, output: Path) -> None:
    import numpy as np
    from PIL import Image

    from zoo.diagnostics.plots import image_grid

    with replacing(output) as scratch, scratch.open("wb") as file:
        if output.suffix.lower() == ".npy":
            np.save(file, images)
        else:
            Image.fromarray(image_grid(codec.features(images))).save(file, "PNG")
