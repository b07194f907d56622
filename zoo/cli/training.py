"""The commands that train, `fit`, `compare` and `demo`, and `list`, which shows the choices."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import click
from click import argument, echo, option

import zoo
from zoo.cli.command import as_flags, is_first_rank, main, table_output
from zoo.cli.options import COLUMNS, RECIPE, TRAINING, by_name, file, number_or_word
from zoo.errors import DataError, notify

include_data = option("--include-data", is_flag=True, help="Let the saved fit hold training rows.")


@main.command(flags=COLUMNS | RECIPE | TRAINING)
@argument("data", type=file, nargs=-1, required=True)
@option("-o", "--output", type=file, required=True, help="Where to save the fit.")
@include_data
@option("--model", metavar="NAME", help="One from `zoo list`. The default is bnn.")
@option("--guide", metavar="NAME", help="One from `zoo list`, or auto.")
@option("--checkpoint", type=file, help="Save progress here, and resume from it.")
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar, and a diagnosis that is ok.")
def fit(data: list[Path], output: Path, quiet: bool = False, **options: Any) -> None:
    """Fit a model to DATA, save it and print its diagnosis.

    DATA is a table (.csv, .tsv, .xlsx, .parquet), an array (.npy, .npz) or a folder of images.
    A recurrent model takes one table for each sequence. Options left out are chosen from the data.
    """
    model, guide = options.pop("model", "bnn").lower(), options.pop("guide", "auto")
    recipe = _recipe(model, {k: options.pop(k) for k in by_name(RECIPE) if k in options})
    if len(data) > 1 and model != "recurrent-gp":
        raise DataError(f"--model {model} takes one DATA file, and got {len(data)}. Join them.")
    rows = list(data) if len(data) > 1 else data[0]
    may_keep_rows = model.endswith("-gp") or (model == "gplvm" and not recipe.protect)
    if not (with_rows := options.pop("include_data", False)) and may_keep_rows:
        _check_savable(recipe, guide, rows, options)
    result = zoo.fit(recipe, guide, rows, progress=not quiet, **options)
    if is_first_rank():
        result.save(output, with_rows)
        diagnosis = result.diagnose()
        if not (quiet and diagnosis.ok):
            echo(as_flags(str(diagnosis)), err=True)
    if result.settings.get("interrupted"):
        raise SystemExit(130)


def _check_savable(recipe: Any, guide: str, rows: object, options: dict[str, Any]) -> None:
    """Refuse now what `save` would refuse after training. It depends on the data."""
    from zoo.data.roles import ROLES
    from zoo.data.source import Source
    from zoo.fitting import method_of
    from zoo.inference.pipeline import Options, is_share
    from zoo.results.fit import refuse_kept_rows

    columns = {name: options[name] for name in by_name(COLUMNS) if name in options}
    roles = {role: columns.pop(role) for role in ROLES if role in columns}
    source = Source(rows, roles=roles, **columns)
    training = {k: options[k] for k in by_name(TRAINING) if k in options}
    training = {k: v for k, v in training.items() if k != "validation" or is_share(v)}
    with source.closing, warnings.catch_warnings(action="ignore", category=zoo.Notice):
        problem = recipe.prepare(source, method_of(guide), Options(**training))
    refuse_kept_rows(problem.recipe.kept_rows(problem.data.schema))


def _recipe(name: str, options: dict[str, Any]) -> Any:
    from zoo.models import RECIPES

    if (recipe := RECIPES.get(name.lower())) is None:
        raise DataError(f"Unknown model {name!r}. Choose from {', '.join(RECIPES)}.")
    if len(options.get("kernel", ())) == 1:
        options = options | {"kernel": options["kernel"][0]}
    known = set(inspect.signature(recipe).parameters)
    if "network" in known:
        known.discard("layers")  # there it names the layers of a module
    if unknown := [by_name(RECIPE)[key] for key in options if key not in known]:
        flag = "/".join(unknown[0].opts + unknown[0].secondary_opts)
        raise DataError(f"{flag} does not apply to --model {name}. Leave it out.")
    return recipe(**options)


@main.command(flags=COLUMNS | TRAINING)
@argument("data", type=file)
@table_output
@option("--save", type=file, metavar="FIT", help="Save the best pair, fitted to every row.")
@include_data
@option("--pair", multiple=True, metavar="MODEL:GUIDE", help="Such as bnn:dropout. Repeatable.")
@option("--folds", type=number_or_word, metavar="N", help="Unset, up to five.")
@option("-q", "--quiet", is_flag=True, help="Hide the progress bar.")
def compare(save: Path | None = None, quiet: bool = False, **options: Any) -> Any:
    """Rank pairs of a model and a guide on held-out rows of DATA: by default, ones that suit it."""
    pairs = {text: _pair(text) for text in options.pop("pair", ())}
    with_rows = options.pop("include_data", False)
    table = zoo.compare(pairs or None, progress=not quiet, **options)
    if not (fits := table.pop("fit").dropna().to_dict()):
        raise DataError(f"Every pair failed. {table.index[0]}: {table['error'].iloc[0]}")
    if save:
        best = table.index[0]
        name = next((k for k, fit in fits.items() if with_rows or not fit._kept_rows()), best)
        fits[name].save(save, with_rows)
        if name != best:
            notify(f"Saved {name!r}, as {best!r} is saved only with include_data=True.")
    return table.map(_shown).reset_index()


def _pair(text: str) -> tuple[Any, str]:
    from guides.catalogue import Choice

    model, _, guide = text.partition(":")
    if guide not in ("", "auto", "nuts"):
        Choice.of(guide)  # A slip is refused now, and not after the other pairs have run.
    return _recipe(model, {}), guide or "auto"


def _shown(cell: object) -> object:
    if isinstance(cell, float):
        return float(f"{cell:.5g}")
    return as_flags(cell) if isinstance(cell, str) else cell


@main.command("list")
def list_choices() -> None:
    """List the models and the guides. Any model takes any guide."""
    import guides
    from zoo.models import RECIPES

    sections = {
        "Models": {
            k: (inspect.getdoc(recipe) or "").split("\n")[0] for k, recipe in RECIPES.items()
        },
        "Guides": {name: guides.describe(name) for name in guides.names()},
        "In place of a guide": {
            "nuts": "Pyro's No-U-Turn sampler: a yardstick for a small BNN",
            "prior": guides.describe("prior"),
        },
    }
    page = click.get_current_context().make_formatter()
    for title, rows in sections.items():
        with page.section(title):
            page.write_dl(list(rows.items()))
    echo(page.getvalue(), nl=False)


@main.command()
@option("--steps", type=click.IntRange(1), help="Training steps for each of the two fits.")
def demo(steps: int | None = None) -> None:
    """Fit a BNN and a VAE to real data, and draw both under ./zoo-demo."""
    from zoo import datasets

    (folder := Path("zoo-demo")).mkdir(exist_ok=True)
    echo("A Bayesian network predicts how diabetes progresses, from 342 patients.")
    patients = datasets.diabetes()
    unseen = patients.sample(100, random_state=0)
    seen = patients.drop(unseen.index)
    bnn = zoo.fit(zoo.BNN(), "mean-field", seen, target="progression", steps=steps)
    scores = ", ".join(f"{name} {value:.3g}" for name, value in bnn.evaluate(unseen).items())
    echo(f"{bnn.diagnose()}\nOn {len(unseen)} other patients: {scores}")
    _save(bnn.plot(unseen), folder / "predictions.png")

    echo("\nA VAE learns to write digits, from 1,797 images.")
    digits = datasets.digits()[0]
    vae = zoo.fit(zoo.VAE(), "map", digits, steps=steps or 700, compile=False)
    echo(vae.diagnose())
    _save(vae.plot(), folder / "digits.png")


def _save(figure: Any, path: Path) -> None:
    from zoo.runtime.files import replacing

    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=130)
    echo(f"Wrote {path}")
