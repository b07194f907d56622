"""A default VAE on seven tables: its samples beside ARF's, and its imputations beside miceforest's.

Each job has a new process, one thread and an empty cache. Imports are left out of its time.
"""

import multiprocessing
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.model_selection import StratifiedKFold, cross_val_score

import zoo
from benchmarks.harness import Ledger, parser, start
from benchmarks.panel import load as load_panel

TABLES = ["adult", "magic", "shoppers", "credit_g", "diamonds", "hotel_rates", "taxis"]


def load(folder: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    if name != "taxis":
        train, test, target, _ = load_panel(folder, name)
    else:
        rides = pd.read_csv(folder / "tables/taxis.csv.gz", parse_dates=["pickup", "dropoff"])
        rides = rides.sample(frac=1, random_state=0, ignore_index=True)
        train, test, target = rides[:3000], rides[3000:6000], "tip"
    flags = dict.fromkeys(train.select_dtypes(bool), str)
    return train.astype(flags).reset_index(drop=True), test.astype(flags), target


def plain(frame: pd.DataFrame) -> pd.DataFrame:
    """Dates as seconds, which the peers can take."""
    dates = frame.select_dtypes("datetime")
    return frame.assign(
        **{k: (own - pd.Timestamp(0)).dt.total_seconds() for k, own in dates.items()}
    )


def coded(frame: pd.DataFrame, train: pd.DataFrame) -> pd.DataFrame:
    """Labels as their ranks by frequency in training."""
    frame, train = plain(frame), plain(train)
    for name in train.select_dtypes(exclude="number"):
        ranks = {label: at for at, label in enumerate(train[name].value_counts().index)}
        frame[name] = frame[name].astype(object).map(ranks)
    return frame[list(train)].astype(float)


def vae(train: pd.DataFrame, n: int) -> pd.DataFrame:
    return zoo.fit(zoo.VAE(), "auto", train, progress=False).generate(n, gaps=True, seed=0)


def arf(train: pd.DataFrame, n: int) -> pd.DataFrame:
    """It takes no gaps, so they are a label. Its numbers move to the nearest seen in training."""
    from arfpy.arf import arf as forest

    np.in1d, train = np.isin, plain(train)
    labels = list(train.select_dtypes(exclude="number"))
    np.random.seed(0)
    model = forest(
        train.fillna(dict.fromkeys(labels, "")).astype(dict.fromkeys(labels, "category")),
        verbose=False,
    )
    model.forde()
    # It looks these up by position as well as by name, which pandas 3 no longer allows.
    model.factor_cols = pd.concat([model.factor_cols, model.factor_cols.reset_index(drop=True)])
    drawn = model.forge(n)
    for name in train.columns.difference(labels):
        seen = np.unique(train[name])
        drawn[name] = seen[np.searchsorted((seen[1:] + seen[:-1]) / 2, drawn[name])]
    return drawn


def rules_broken(rides: pd.DataFrame, train: pd.DataFrame) -> int:
    rides = plain(rides)
    broken = (rides.dropoff < rides.pickup) | (
        rides.total < rides.fare + rides.tip + rides.tolls - 1e-6
    )
    for end in ("pickup", "dropoff"):
        true = rides[f"{end}_zone"].map(train.groupby(f"{end}_zone")[f"{end}_borough"].first())
        named = true.notna() & rides[f"{end}_borough"].isin(train[f"{end}_borough"].dropna())
        broken |= named & (true.astype(object) != rides[f"{end}_borough"].astype(object))
    return int(broken.sum())


def sampling(folder: Path, name: str, side: str) -> dict[str, Any]:
    train, test, target = load(folder, name)
    began, count = time.process_time(), 10_000 if name == "taxis" else len(train)
    drawn = {"vae": vae, "arf": arf}[side](train, count)
    found = {"seconds": time.process_time() - began}
    found |= {"broken": rules_broken(drawn, train)} if name == "taxis" else {}
    known, real, fake = (coded(own, train) for own in (train, test, drawn[: len(train)]))
    both = pd.concat([real, fake[: len(real)]])
    if name == "taxis":
        both = both.assign(a=both.dropoff - both.pickup, b=both.total - both.fare - both.tip)
    folds, which = (
        StratifiedKFold(5, shuffle=True, random_state=0),
        np.arange(len(both)) < len(real),
    )
    judge = HistGradientBoostingClassifier(random_state=0)
    found["auc"] = cross_val_score(judge, both, which, cv=folds, scoring="roc_auc").mean()
    labels = list(plain(train).select_dtypes(exclude="number"))

    def points(rows: pd.DataFrame) -> np.ndarray:
        hot = [rows[[k]].to_numpy() == known[k].dropna().unique() for k in labels]
        return np.hstack(
            [((rows - known.mean()) / known.std()).drop(columns=labels).fillna(0), *hot]
        )

    def loss(rows: pd.DataFrame) -> float:
        """Of boosted trees that learn the target from these rows: a log loss or an RMSE."""
        kind = HistGradientBoostingClassifier if target in labels else HistGradientBoostingRegressor
        model = kind(random_state=0, early_stopping=True).fit(
            rows.drop(columns=target), rows[target]
        )
        x, y = real.drop(columns=target), real[target].to_numpy()
        if target in labels:
            return -np.log(model.predict_proba(x)[np.arange(len(y)), y.astype(int)]).mean()
        return np.mean((model.predict(x) - y) ** 2) ** 0.5

    nearest = [pairwise_distances_argmin_min(points(own), points(known))[1] for own in (fake, real)]
    found["distance"] = np.median(nearest[0]) / np.median(nearest[1])
    return found | {"loss": loss(fake) / loss(known)}


def imputing(folder: Path, name: str, side: str) -> dict[str, Any]:
    """The error is a mean over columns: the RMSE in deviations, or the share of wrong labels."""
    from miceforest import ImputationKernel

    truth, found = load(folder, name)[0], {}
    holed = truth.mask(np.random.default_rng(0).random(truth.shape) < 0.2)
    labels, began = list(plain(truth).select_dtypes(exclude="number")), time.process_time()
    if side == "vae":
        fit = zoo.fit(zoo.VAE(), "auto", holed, progress=False)
        guess = fit.impute(holed)
    else:
        rows = plain(holed).astype(dict.fromkeys(labels, "category"))
        kernel = ImputationKernel(rows, mean_match_candidates=0, random_state=0)
        kernel.mice(2, num_threads=1)
        guess = kernel.complete_data()
    found["seconds"] = time.process_time() - began
    true, hidden = coded(truth, truth), holed.isna() & truth.notna()
    misses = (coded(guess, truth) - true).where(hidden)
    errors = (misses**2).mean() ** 0.5 / true.std()
    errors[labels] = misses[labels].abs().clip(upper=1).mean()
    if side == "vae":
        numbers = true.columns.difference(labels)
        draws = [coded(own, truth)[numbers] for own in fit.impute(holed[:200], 39)]
        low, high = np.sort(draws, 0)[[1, -2]]
        inside = (true[numbers][:200] >= low) & (true[numbers][:200] <= high)
        found["coverage"] = inside.to_numpy()[hidden[numbers][:200]].mean()
    return found | {"error": errors.mean()}


def quietly(job: Any, key: dict[str, Any]) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    _ = zoo.fit
    return job(**key)


def cold(job: Any, **key: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(ZOO_CACHE=cache, OMP_NUM_THREADS="1")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(quietly, (job, key))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tables", nargs="*", default=TABLES)
    arguments.add_argument("--sides", nargs="*", default=["vae", "arf", "miceforest"])
    arguments.add_argument("--jobs", nargs="*", default=["sampling", "imputing"])
    options = start(arguments)
    for job, peer in ((sampling, "arf"), (imputing, "miceforest")):
        if job.__name__ in options.jobs:
            ledger = Ledger(options.out / f"tables_{job.__name__}.jsonl")
            for name in options.tables:
                for side in (own for own in ("vae", peer) if own in options.sides):
                    ledger.once(partial(cold, partial(job, options.data)), name=name, side=side)
            print(ledger.frame().set_index(["name", "side"]).unstack().round(3).to_string())


if __name__ == "__main__":
    main()
