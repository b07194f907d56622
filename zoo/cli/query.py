"""`zoo predict`, `zoo generate` and `zoo impute`: asking a saved fit."""

from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def _destination(output: Path | None, *inputs: Path) -> Iterator[Path | None]:
    """Where to write, checked before the work is done. None is standard output."""
    refuse_overwriting(output, *inputs)
    if output is None:
        yield None
        return
    with replacing(output) as scratch:
        yield scratch


def _rows(codec: Any, data: Path, parsing: dict[str, Any]) -> Any:
    from zoo.data import Table

    labels = list(filter(codec.as_text, codec.names)) if isinstance(codec, Table) else []
    return source(data, parsing, labels)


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
    with _destination(output, path, data) as destination:
        from zoo.data import write_table

        fit: Any = zoo.load(path)
        if not hasattr(fit, "predict"):
            use = (
                "`zoo simulate`"
                if hasattr(fit, "simulate")
                else "`zoo generate`, or fit a --target"
            )
            raise DataError(f"{path} has no outcome to predict. Use {use}.")
        prediction = fit.predict(_rows(fit.schema.inputs, data, parsing), draws=draws, seed=seed)
        write_table(prediction.to_frame(), destination)


@click.command()
@_saved_fit
@option("-n", default=100, show_default=True, metavar="N", help="How many to draw.")
@option("-o", "--output", type=PathType(), help="A table file; for images, a .png grid or .npy.")
@option(
    "--given",
    type=assignment,
    multiple=True,
    metavar="COL=VALUE",
    help="A column to hold fixed, or an input of a fit with an outcome. Repeatable.",
)
@option("--seed", type=int, metavar="N", help="Repeat a draw. Unset, each run differs.")
def generate(
    path: Path, n: int, output: Path | None, given: tuple[tuple[str, str], ...], seed: int | None
) -> None:
    """Draw new rows, images or outcomes. Prints CSV unless -o is given."""
    with _destination(output, path) as destination:
        from zoo.data import Images

        fit: Any = zoo.load(path)
        inputs, outcomes = fit.schema.inputs, fit.schema.outcomes
        if not hasattr(fit, "generate"):
            raise DataError(f"{path} is a fit of sequences. Use `zoo simulate`.")
        if isinstance(inputs, Images):
            raise DataError(f"{path} takes images as inputs. Use `zoo predict`.")
        if inputs is not None and not given:
            names = ", ".join(inputs.names)
            raise DataError(f"{path} needs --given COL=VALUE for each of {names}.")
        if given and inputs is None and isinstance(outcomes, Images):
            raise DataError(f"{path} has no columns, so --given does not apply. Use `zoo impute`.")
        if len(dict(given)) < len(given):
            raise DataError("--given names a column twice. Give each one value.")
        _check_image_output(outcomes, path, output)
        drawn = fit.generate(n, dict(given) or None, seed=seed)
        _write(drawn, outcomes, destination)


@click.command()
@_saved_fit
@click.argument("data", type=PathType())
@option("-o", "--output", type=PathType(), help="A table file; for images, a .png grid or .npy.")
@option("--draws", type=int, metavar="N", help="Sample N copies, numbered in a first column.")
@option("--seed", default=0, metavar="N", help="Of the sampler.")
@parsing_options
def impute(
    path: Path, data: Path, output: Path | None, draws: int | None, seed: int, **parsing: Any
) -> None:
    """Fill the gaps in DATA from a latent model. Prints CSV unless -o is given."""
    with _destination(output, path, data) as destination:
        import numpy as np
        import pandas as pd

        fit: Any = zoo.load(path)
        if not hasattr(fit, "impute"):
            raise DataError(f"{path} cannot fill gaps. Fit a vae or gplvm with no --target.")
        codec = fit.schema.outcomes
        _check_image_output(codec, path, output)
        result = fit.impute(_rows(codec, data, parsing), draws, seed=seed)
        if isinstance(result, list):
            name = "draw"
            while name in result[0]:
                name += "_"
            result = pd.concat(result, keys=range(1, len(result) + 1), names=[name]).reset_index(0)
        elif draws:
            result = np.concatenate(result)
        _write(result, codec, destination)


def _check_image_output(codec: Any, path: Path, output: Path | None) -> None:
    from zoo.data import Images

    if isinstance(codec, Images) and not (output and output.suffix.lower() in (".png", ".npy")):
        raise DataError(f"{path} generates images. Give -o a .png (a grid) or .npy file.")


def _write(rows: Any, codec: Any, output: Path | None) -> None:
    import numpy as np
    import pandas as pd
    from PIL import Image

    from zoo.data import Images, write_table
    from zoo.diagnostics.plots import image_grid

    if not (isinstance(codec, Images) and output):
        frame = pd.DataFrame(rows)
        unnamed = isinstance(rows, np.ndarray) and frame.shape[1] == len(codec.names)
        write_table(frame.set_axis(codec.names, axis=1) if unnamed else frame, output)
        return
    with output.open("wb") as file:
        if output.suffix.lower() == ".npy":
            np.save(file, rows)
        else:
            Image.fromarray(image_grid(codec.features(rows))).save(file, "PNG")
