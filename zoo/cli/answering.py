"""The commands that use a saved fit: predictions, scores, samples and reports."""

from pathlib import Path
from typing import Any

from click import argument, echo, option

import zoo
from zoo.cli.command import check_destinations, main, table_output
from zoo.cli.options import Flags, assignments, file, levels
from zoo.errors import DataError

_LEVEL: Flags = {"--level": {"type": float, "metavar": "X", "help": "Of the interval; 0.9."}}
_INTERVALS = _LEVEL | {
    "--quantiles": {"type": levels, "metavar": "Q,Q", "help": "Adds a column for each."}
}
_DRAWS: Flags = {
    "--draws": {"type": int, "metavar": "N", "help": "Weight draws to mix."},
    "--seed": {"type": int, "metavar": "N", "help": "Of the draws."},
}
_saved_fit = argument("path", metavar="FIT", type=file)
_keep = option("--keep", multiple=True, metavar="COL", help="Copy it from DATA. Repeatable.")
_rows_output = option("-o", "--output", type=file, help="A table; for images, .png or .npy.")


def _load(path: Path, command: str) -> Any:
    """The fit at `path`, if it has the method that `command` calls."""
    fit = zoo.load(path)
    if command not in (usable := [name for name in _NEEDS if hasattr(fit, name)]):
        others = " or ".join(f"`zoo {name}`" for name in usable)
        raise DataError(f"{path} {_NEEDS[command]} With this fit, use {others}.")
    return fit


_NEEDS = {
    "predict": "cannot predict rows. That takes a bnn or deep-gp with a --target.",
    "simulate": "is no fit to sequences. That takes --model recurrent-gp.",
    "generate": "cannot draw rows.",
    "impute": "cannot fill missing values. That takes a vae or gplvm with no --target.",
}


@main.command(flags=_INTERVALS | _DRAWS)
@_saved_fit
@argument("data", type=file)
@_keep
@table_output
def predict(
    path: Path, data: Path, level: float = 0.9, quantiles: Any = (), keep: Any = (), **options: Any
) -> Any:
    """Predict each row of DATA, with error bars."""
    prediction = _load(path, "predict").predict(data, **options)
    return _beside(data, keep, prediction.to_frame(level, quantiles=quantiles))


def _beside(data: Path, keep: Any, answers: Any) -> Any:
    """The answers, after the columns of the data to `keep` (None for all), as they are written."""
    import pandas as pd

    from zoo.data.frames import named, native
    from zoo.data.spelling import listing, require

    if keep == ():
        return answers
    if not isinstance(rows := native(data, lambda _: True), pd.DataFrame):
        if keep is None:
            return answers
        raise DataError("--keep names columns, but the data is no table.")
    rows = named(rows, "x")
    rows = rows[require(keep or [*rows.columns], [*rows.columns], "named in --keep")]
    if taken := [name for name in rows if name in answers]:
        raise DataError(f"The answer has its own {listing(taken)}. Rename it in the data.")
    return pd.concat([part.reset_index(drop=True) for part in (rows, answers)], axis=1)


@main.command(flags=_INTERVALS | _DRAWS)
@_saved_fit
@argument("count", metavar="[STEPS]", type=int, required=False)
@option("--steps", "-n", type=int, metavar="N", help="How many times ahead, in place of STEPS.")
@table_output
@option("--plot", type=file, help="Draw a fan chart in this .png, .svg or .pdf file.")
def forecast(
    path: Path, plot: Path | None = None, level: float = 0.9, quantiles: Any = (), **options: Any
) -> Any:
    """Continue a fit with --time for STEPS, with error bars."""
    from zoo.runtime.files import replacing

    if len(steps := [options.pop(name) for name in ("count", "steps") if name in options]) != 1:
        raise DataError("Say once how far to go, as in `zoo forecast FIT 12`.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DataError(f"A chart is a .png, .svg or .pdf file, and {plot} is none of them.")
    if "time" not in (fit := zoo.load(path)).settings:
        raise DataError(f"{path} was fitted without --time, so it has no coming times.")
    ahead = fit.forecast(*steps, **options)
    table = ahead.to_frame(level, quantiles=quantiles).reset_index(allow_duplicates=True)
    if plot:
        with replacing(plot) as scratch:
            ahead.plot().savefig(scratch)
    return table


@main.command(flags=_DRAWS)
@_saved_fit
@argument("data", type=file)
@table_output
def evaluate(path: Path, data: Path, **options: Any) -> Any:
    """Score a fit on DATA, rows that it has not seen."""
    import pandas as pd

    return pd.DataFrame([zoo.load(path).evaluate(data, **options)])


@main.command()
@_saved_fit
@argument("data", type=file)
@_keep
@table_output
def score(path: Path, data: Path, keep: Any = None) -> Any:
    """Give the rows of DATA with their log densities. Low ones mark anomalies."""
    import pandas as pd

    fit = zoo.load(path)
    if hasattr(fit, "log_prob"):
        found = fit.log_prob(data)
    else:
        found = _load(path, "predict").predict(data).log_prob(fit.schema.split(data)[1])
    return _beside(data, keep, pd.DataFrame({"log_prob": found}))


@main.command()
@_saved_fit
@argument("data", type=file)
@table_output
def drift(path: Path, data: Path) -> Any:
    """Say which columns of DATA differ from the training rows, and how."""
    return zoo.load(path).drift(data).reset_index()


@main.command(flags=_LEVEL)
@_saved_fit
@argument("data", type=file, required=False)
@option("--effect", metavar="COL", help="Give this column's effect.")
@option("--rows", is_flag=True, help="Give what each column adds to each row's prediction.")
@option("--label", metavar="CLASS", help="With --rows: whose probability. Unset, the last.")
@option("--outcome", metavar="COL", help="With --rows: which of several.")
@_keep
@table_output
def explain(path: Path, data: Path | None = None, effect: str | None = None, **options: Any) -> Any:
    """Say what drives a fit: each column's importance on DATA, or with no DATA its parameters."""
    fit = _load(path, "predict")
    if options.pop("rows", False):
        if data is None or effect is not None or "level" in options:
            raise DataError("--rows needs DATA, and takes no --effect or --level.")
        return _beside(data, options.pop("keep", ()), fit.explain(data, **options))
    for name in sorted(options.keys() - {"level"}):
        raise DataError(f"--{name} applies only with --rows.")
    if effect is not None:
        return fit.effect(effect, data, **options).reset_index(drop=True)
    return (fit.importance(data, **options) if data else fit.summary(**options)).reset_index()


@main.command(flags=_DRAWS)
@_saved_fit
@argument("controls", type=file, required=False)
@option("--history", type=file, help="The rows, controls and outcomes, just before.")
@option("--steps", type=int, metavar="N", help="How far to run a fit that has no controls.")
@table_output
def simulate(path: Path, **options: Any) -> Any:
    """Run a recurrent fit through CONTROLS, with error bars."""
    return _load(path, "simulate").simulate(**options).to_frame()


@main.command(flags=_LEVEL | {"--draws": _DRAWS["--draws"]})
@_saved_fit
@option("-o", "--output", type=file, help="The file. Unset, FIT with the suffix .onnx.")
def export(path: Path, output: Path | None = None, **options: Any) -> None:
    """Write a network as one ONNX file, which ONNX Runtime serves with no torch."""
    fit, output = _load(path, "predict"), output or path.with_suffix(".onnx")
    check_destinations({"path": path, "output": output})
    fit.export(output, **options)
    echo(f"Wrote {output}.", err=True)


@main.command()
@_saved_fit
@argument("data", type=file, required=False)
@option("-o", "--output", type=file, help="The page. Unset, FIT with the suffix .html.")
def report(path: Path, data: Path | None = None, output: Path | None = None) -> None:
    """Write one HTML page on a fit: its verdict, then plots. DATA is rows that it has not seen."""
    fit, output = zoo.load(path), output or path.with_suffix(".html")
    check_destinations({"path": path, "output": output})
    if output.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"Cannot write a report to {output}. Use .html.")
    fit.report(output, data)
    echo(f"Wrote {output}.", err=True)


@main.command()
@_saved_fit
@option("-n", type=int, metavar="N", help="How many to draw. The default is 100.")
@_rows_output
@option("--given", multiple=True, metavar="COL=VALUE", help="Fix a column or input. Repeatable.")
@option("--gaps", is_flag=True, help="Leave cells empty as in the training rows.")
@option("--seed", type=int, metavar="N", help="Repeat a draw. Unset, each run differs.")
def generate(
    path: Path, n: int = 100, output: Path | None = None, given: Any = (), **options: Any
) -> None:
    """Draw new rows, images or outcomes."""
    from zoo.data import Images, Table
    from zoo.data.spelling import fold

    fit = _load(path, "generate")
    inputs, outcomes = fit.schema.inputs, fit.schema.outcomes
    if isinstance(inputs, Images):
        raise DataError(f"{path} takes images as inputs. Use `zoo predict`.")
    if inputs is not None and not given:
        raise DataError(f"{path} needs --given COL=VALUE for each of {', '.join(inputs.names)}.")
    if not isinstance(table := inputs or outcomes, Table) and given:
        raise DataError(f"{path} has no columns, so --given does not apply. Use `zoo impute`.")
    if "gaps" in options and inputs is not None:
        raise DataError(f"{path} has an outcome, so --gaps does not apply.")
    _check_output(outcomes, output)
    fixed = assignments(given, lambda name: fold(name) in map(fold, table.names))
    try:
        drawn = fit.generate(n, fixed or None, **options)
    except DataError as error:
        if "zoo.read(" not in str(error):
            raise
        cause = str(error).rpartition("zoo.read(")[0].rpartition(". ")[0]  # No file is read here.
        raise DataError(f"{cause}. Write numbers as 1234.5 and dates as 2024-01-31.") from error
    _write(drawn, outcomes, output)


@main.command()
@_saved_fit
@argument("data", type=file)
@_rows_output
@option("--draws", type=int, metavar="N", help="Sample N copies, numbered in a first column.")
@option("--seed", type=int, metavar="N", help="Of the sampler.")
def impute(path: Path, output: Path | None = None, **options: Any) -> None:
    """Fill the missing values in DATA from a latent model."""
    import numpy as np
    import pandas as pd

    from zoo.data import Images

    fit = _load(path, "impute")
    _check_output(codec := fit.schema.outcomes, output)
    result = fit.impute(**options)
    if "draws" in options and isinstance(codec, Images):
        result = np.concatenate(result)
    elif "draws" in options:
        copies, name = [_frame(copy, codec) for copy in result], "draw"
        while name in copies[0]:
            name += "_"
        result = pd.concat(copies, keys=range(1, len(copies) + 1), names=[name]).reset_index(0)
    _write(result, codec, output)


def _check_output(codec: object, output: Path | None) -> None:
    from zoo.data import Images
    from zoo.data.writing import check_table_path

    if isinstance(codec, Images):
        if not output or output.suffix.lower() not in (".png", ".npy"):
            raise DataError("This fit generates images. Give -o a .png (a grid) or .npy file.")
    elif output:
        check_table_path(output)


def _frame(rows: Any, codec: Any) -> Any:
    import pandas as pd

    frame = pd.DataFrame(rows)
    unnamed = not isinstance(rows, pd.DataFrame) and frame.shape[1] == len(codec.names)
    return frame.set_axis(codec.names, axis=1) if unnamed else frame


def _write(rows: Any, codec: Any, output: Path | None) -> None:
    import numpy as np
    from PIL import Image

    from zoo.data import Images, write_table
    from zoo.diagnostics.sample_plots import image_grid
    from zoo.runtime.files import replacing

    if not (isinstance(codec, Images) and output):
        write_table(_frame(rows, codec), output)
        return
    with replacing(output) as scratch, scratch.open("wb") as sink:
        if output.suffix.lower() == ".npy":
            np.save(sink, rows)
        else:
            Image.fromarray(image_grid(codec.features(rows))).save(sink, "PNG")
