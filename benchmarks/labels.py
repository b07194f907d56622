"""Active learning: the labels that each way of choosing needs to match 300 chosen at random.

Each split starts from the same 20 random rows, adds 20 a round, and refits the default network from
scratch. The error is the share of wrong labels on the test rows, or the RMSE of a number. Curves
are averaged over the splits and made monotone. The goal is where the random curve ends, and the
labels needed are where a curve first reaches it, interpolated between rounds.
"""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

import zoo
from benchmarks.harness import Ledger, parser, start, with_error
from benchmarks.panel import load

TABLES = ["segment", "phoneme", "diamonds"]
"""Several classes, two classes and a number."""
RULES = ["random", "plain", "diverse"]
BATCH = 20
LABELS = np.arange(BATCH, 301, BATCH)


def divided(folder: Path, name: str, split: int) -> tuple[pd.DataFrame, pd.DataFrame, str, bool]:
    """The panel's rows, dealt afresh into a pool and a test set of the panel's sizes."""
    train, test, target, classes = load(folder, name)
    rows = pd.concat([train, test]).sample(frac=1, random_state=split, ignore_index=True)
    return rows[: len(train)], rows[len(train) :], target, classes


def curve(folder: Path, name: str, split: int, rule: str) -> dict[str, Any]:
    pool, test, target, classes = divided(folder, name, split)
    known, errors, y = np.arange(BATCH), [], test[target].to_numpy()
    for _ in LABELS:
        fit = zoo.fit(
            zoo.BNN(), "auto", pool.iloc[known], target=target, seed=split, progress=False
        )
        guess = fit.predict(test)
        error = np.mean(guess.labels != y) if classes else np.mean((guess.mean - y) ** 2) ** 0.5
        errors.append(float(error))
        rest = np.setdiff1d(np.arange(len(pool)), known)  # in the pool's shuffled order
        if rule != "random":
            candidates = fit.predict(pool.iloc[rest].drop(columns=target))
            rest = rest[candidates.most_informative(BATCH, diverse=rule == "diverse")]
        known = np.append(known, rest[:BATCH])
    return {"errors": errors}


def falling(curves: np.ndarray) -> np.ndarray:
    return isotonic_regression(curves.mean(0), increasing=False).x


def needed(curves: np.ndarray, random: np.ndarray) -> float:
    """From errors (splits, rounds). Infinite if the goal is not reached."""
    errors, goal = falling(curves), falling(random)[-1]
    if errors[-1] > goal:
        return np.inf
    at = int(np.argmax(errors <= goal))
    around = [at, max(at - 1, 0)]
    return float(np.interp(goal, errors[around], LABELS[around]))


def summary(curves: np.ndarray, random: np.ndarray) -> dict[str, Any]:
    """`low` and `high` hold 80% of the ratios when the splits are resampled."""
    again = np.random.default_rng(0).integers(len(curves), size=(1000, len(curves)))
    ratios = [needed(curves[own], random[own]) / needed(random[own], random[own]) for own in again]
    low, high = np.quantile(ratios, [0.1, 0.9], method="nearest")
    labels = needed(curves, random)
    found = {"labels": labels, "ratio": labels / needed(random, random), "low": low, "high": high}
    return found | {"last error": with_error(pd.Series(curves[:, -1]))}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tables", nargs="*", default=TABLES)
    arguments.add_argument("--splits", type=int, default=5)
    options = start(arguments)
    warnings.simplefilter("ignore", zoo.Notice)
    ledger, splits = Ledger(options.out / "labels.jsonl"), range(options.splits)
    table: dict[tuple[str, str], dict[str, Any]] = {}
    for name in options.tables:
        for split in splits:
            for rule in RULES:
                ledger.once(partial(curve, options.data), name=name, split=split, rule=rule)
        errors = ledger.frame().set_index(["name", "rule", "split"]).errors
        curves = {rule: np.array([errors[name, rule, own] for own in splits]) for rule in RULES}
        table |= {(name, rule): summary(curves[rule], curves["random"]) for rule in RULES}
    print(pd.DataFrame.from_dict(table, orient="index").round(2).to_string())


if __name__ == "__main__":
    main()
