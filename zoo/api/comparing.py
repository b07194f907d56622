"""`zoo.compare`: several pairs on the same folds, ranked by held-out log density."""

import inspect
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from guides.catalogue import GuideLike
from zoo.api import fitting
from zoo.api.folds import Folds
from zoo.data import Table
from zoo.errors import DataError, Notice, notify
from zoo.models import BNN, VAE, DeepGP
from zoo.models.families import COUNTS, family_of
from zoo.models.recipe import Recipe
from zoo.results.approximation import elbo
from zoo.results.supervised import OutcomeFit
from zoo.tuning.defaults import Options

Pairs = Mapping[str, tuple[Recipe, GuideLike]]

_SCORES = ("rmse", "coverage_90", "accuracy", "ece")
_NO_SEQUENCES = "Random folds would break a sequence. Use evaluate on later rows."
_MOST_GP_ROWS, _MOST_GP_INPUTS = 20_000, 50


@dataclass
class _Entry:
    """What one pair came to."""

    densities: np.ndarray = field(default_factory=lambda: np.empty(0))
    row: dict[str, Any] = field(default_factory=dict)


def compare(
    pairs: Pairs | None = None,
    data: Any = None,
    y: Any = None,
    *,
    folds: int | str = "auto",
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Fit each pair on the same folds, and rank them by the log density of the rows held out.

    pairs: `{"name": (model, guide), ...}`, or None for a set that suits the data.
    data, y, and further options such as `target` and `steps`: as for `zoo.fit`.
    folds: how many. "auto" cuts five, and uses as many of them as it takes to score 1,000 rows.

    The result has a row for each name, best first: `log_likelihood` per row with its `se`; its
    `difference` from the best, with the paired `difference_se`; the scores of `evaluate`; and of a
    last fit to all the rows, the `elbo` if that is a bound, `seconds`, whether its diagnosis is
    `ok`, and the `fit` itself. A pair that fails has only an `error`.
    """
    if data is None and pairs is not None and not isinstance(pairs, Mapping):
        pairs, data = None, pairs
    _check(pairs, data, options)
    recipes = [model for model, _ in (pairs or {}).values() if isinstance(model, Recipe)]
    split = Folds.of(data, y, recipes, folds, seed, options)
    pairs = pairs or usual_pairs(split)
    options |= {"seed": seed, "progress": False}
    entries, total = {}, len(pairs) * (len(split.tests) + 1)
    with tqdm(total=total, unit=" fits", disable=not progress, leave=False) as bar:
        for count, (name, (model, guide)) in enumerate(pairs.items()):
            bar.set_description_str(str(name))
            bar.update(count * (len(split.tests) + 1) - bar.n)
            try:
                entries[name] = _run(model, guide, (data, y), split, options, bar)
            except Exception as error:  # a user's own guide or network can raise anything
                cause = " ".join(str(error).split())
                entries[name] = _Entry(row={"error": f"{type(error).__name__}: {cause}"})
    return _ranked(entries)


def _check(pairs: Any, data: Any, options: dict[str, Any]) -> None:
    """Refuse at once what would make every pair fail."""
    shape = 'pairs must be None or a dict such as {"small": (zoo.BNN(), "dropout")}'
    if pairs is not None and not (isinstance(pairs, Mapping) and pairs):
        raise DataError(f"{shape}, not this {type(pairs).__name__}. Pass the data after it.")
    for name, pair in (pairs or {}).items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DataError(f"{shape}, but {name!r} is not a model and a guide.")
    if pairs and all(getattr(model, "reads_sequences", False) for model, _ in pairs.values()):
        raise DataError(_NO_SEQUENCES)
    if data is None:
        raise DataError("There is no data. Call zoo.compare(pairs, data, ...).")
    parameters = inspect.signature(fitting.fit).parameters
    known = set(parameters) - {"model", "guide", "checkpoint"}
    if unknown := sorted(options.keys() - known):
        raise DataError(f"compare has no option {unknown[0]!r}.")
    Options(**{f.name: options.get(f.name, parameters[f.name].default) for f in fields(Options)})


def usual_pairs(split: Folds) -> Pairs:
    """A linear baseline, the default, and its likeliest rivals."""
    inputs, outcomes = split.schema.inputs, split.schema.outcomes
    if inputs is None or len(outcomes.feature_shape) > 1:
        return {
            "linear vae": (VAE(hidden=()), "map"),
            "vae map": (VAE(), "map"),
            "vae mean-field": (VAE(), "mean-field"),
        }
    # The default network gives a heap its mass, which no density can be compared with.
    shared: Any = {"likelihood": "flexible"} if split.heaped else {}
    pairs: dict[str, tuple[Recipe, GuideLike]] = {
        "linear": (BNN(hidden=(), **shared), "mean-field")
    }
    pairs |= {f"bnn {guide}": (BNN(), guide) for guide in ("mean-field", "dropout")}
    table = isinstance(inputs, Table) and inputs.feature_shape[0] <= _MOST_GP_INPUTS
    if table and split.rows <= _MOST_GP_ROWS:
        pairs["gp"], pairs["deep gp"] = ((DeepGP(layers=n, **shared), "auto") for n in (1, 2))
    return pairs


def _fit(*arguments: Any, **options: Any) -> Any:
    fit = fitting.fit(*arguments, **options)
    if fit.settings.get("interrupted"):  # `zoo.fit` answers Ctrl-C with the fit so far
        raise KeyboardInterrupt
    return fit


def _run(
    model: Recipe, guide: GuideLike, given: Any, split: Folds, options: Any, bar: "tqdm[Any]"
) -> _Entry:
    if getattr(model, "reads_sequences", False):
        raise DataError(_NO_SEQUENCES)
    densities, scores = [], []
    for test in split.tests:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)  # the last fit gives them once
            fit = _fit(model, guide, *split.without(test), **options | split.reading)
            rows, outcomes = split.take(test)
            if isinstance(fit, OutcomeFit):
                densities.append(fit.predict(rows).log_prob(outcomes))
                scores.append(fit.evaluate(rows, outcomes))
            else:
                densities.append(fit.log_prob(rows, outcomes))
        bar.update()
    start = time.perf_counter()
    fit = _fit(model, guide, *given, **options)
    row = {"elbo": elbo(fit._record), "seconds": time.perf_counter() - start}
    row |= {"ok": fit.diagnose().ok, "fit": fit, **pd.DataFrame(scores).mean().filter(_SCORES)}
    return _Entry(np.concatenate(densities), row)


def _ranked(entries: dict[str, _Entry]) -> pd.DataFrame:
    scored = {name: entry.densities for name, entry in entries.items() if len(entry.densities)}
    best = max(scored.values(), key=lambda own: np.nan_to_num(own.mean(), nan=-np.inf), default=0)
    for name, own in scored.items():
        with np.errstate(invalid="ignore"):  # a row may be impossible under a likelihood
            pairs = (("log_likelihood", "se", own), ("difference", "difference_se", own - best))
            for mean, error, values in pairs:
                spread = values.std(ddof=1) / np.sqrt(len(values))
                entries[name].row |= {mean: values.mean(), error: spread}
    rows = [entry.row for entry in entries.values()]
    columns = ["log_likelihood", "se", "difference", "difference_se"]
    columns += [name for name in _SCORES if any(name in row for row in rows)]
    columns += ["elbo", "seconds", "ok", "error", "fit"]
    table = pd.DataFrame(rows, pd.Index(list(entries), name="name"), columns)
    table["ok"] = [row.get("ok", False) for row in rows]
    for name in ("error", "fit"):
        table[name] = pd.Series([row.get(name) for row in rows], table.index, object)
    if len({_measure(fit) for fit in table["fit"].dropna()}) > 1:
        notify(
            "Some pairs give probabilities where others give densities, so their log likelihoods "
            "cannot be compared. Give them all the same `likelihood`."
        )
    return table.sort_values("log_likelihood", ascending=False, kind="stable")


def _measure(fit: Any) -> tuple[bool, ...]:
    """Which columns get a probability. That of a count is a density too, at steps of one."""
    likelihood = fit.model.likelihood
    heaps = likelihood.in_order([family.heaps for family in likelihood.families]).tolist()
    masses = (family_of(f).discrete and f not in COUNTS for f in fit.model.layout.families)
    return (*masses, *heaps)
