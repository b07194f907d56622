"""Censoring, groups, importance, effects and updates, beside lifelines and statsmodels.

`zoo.BNN()` with every default, on five splits.
"""

import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from lifelines import CoxPHFitter, KaplanMeierFitter, WeibullAFTFitter
from lifelines.utils import concordance_index
from scipy import stats

import zoo
from benchmarks.harness import Ledger, parser, start, with_error
from benchmarks.panel import load, protocol

SPLITS = 5
SURVIVAL = {
    "gbsg": ("rfstime", "status"),
    "lung": ("time", "status"),
    "flchain": ("futime", "death"),
}
COUNTIES = ["seen", "unseen"]
UPDATED = ["diamonds", "wages", "adult", "phoneme", "segment"]

fit = partial(zoo.fit, zoo.BNN(), "auto", progress=False)


def divided(table: pd.DataFrame, split: int, by: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One of five folds, of the rows or of the values of `by`."""
    codes = pd.factorize(table.index if by is None else by)[0]
    held = np.random.default_rng(0).permutation(codes.max() + 1)[codes] % SPLITS == split
    return table[~held], table[held]


def survival(folder: Path, name: str, split: int) -> dict[str, Any]:
    """Every side's risk is its area under the survival curve, and Brier scores are IPCW."""
    table = pd.read_csv(folder / "survival" / f"{name}.csv.gz")
    table = table.rename(columns=dict(zip(SURVIVAL[name], ["t", "seen"], strict=True)))
    train, test = divided(table.assign(seen=table.seen == table.seen.max()), split)
    grid = np.linspace(*train.t.quantile([0.1, 0.8]), 40)
    prediction = fit(train, target="t", event="seen").predict(test)
    curves = {"ours": np.stack([1 - prediction.cdf(at) for at in grid], 1)}
    plain = pd.get_dummies(pd.concat([train, test]), drop_first=True, dtype=float)
    plain = plain.fillna(plain[: len(train)].median()).assign(t=plain.t.clip(lower=0.5))
    for side, peer in (("cox", CoxPHFitter()), ("weibull", WeibullAFTFitter())):
        careful = {"step_size": 0.5} if side == "cox" else {}  # or Newton diverges on flchain
        peer.fit(plain[: len(train)], "t", "seen", fit_options=careful)
        curves[side] = peer.predict_survival_function(plain[len(train) :], times=grid).to_numpy().T
    watched = KaplanMeierFitter().fit(train.t, ~train.seen).survival_function_at_times
    t, seen = test.t.to_numpy()[:, None], test.seen.to_numpy()[:, None]
    ended = seen / watched(np.minimum(t[:, 0], grid[-1])).to_numpy()[:, None]
    weights = np.where(t > grid, 1 / watched(grid).to_numpy(), ended)
    found = {}
    for side, curve in curves.items():
        found[f"concordance/{side}"] = concordance_index(test.t, curve.sum(1), test.seen)
        found[f"brier/{side}"] = np.mean(weights * ((t > grid) - curve) ** 2)
    return found


def radon(folder: Path, name: str, split: int) -> dict[str, Any]:
    table = pd.read_csv(folder / "tables" / "radon.csv").rename(columns={"log.radon": "y"})
    train, test = divided(table, split, table.county if name == "unseen" else None)
    test = test[test.county.isin(train.county) == (name == "seen")]
    prediction = fit(train, target="y", group="county").predict(test)
    peer = sm.MixedLM.from_formula("y ~ basement + uranium", train, groups=train.county).fit()
    effects = {k: own.iloc[0] for k, own in peer.random_effects.items()}
    doubts = {k: own.iloc[0, 0] for k, own in peer.random_effects_cov.items()}
    variance = peer.scale + test.county.map(doubts).fillna(peer.cov_re.iloc[0, 0])
    normal = stats.norm(peer.predict(test) + test.county.map(effects).fillna(0), variance**0.5)
    found = {}
    for side, law in (("ours", prediction), ("mixedlm", normal)):
        # Across a tenth, so that the mass of a heap is never compared with a density.
        density = (law.cdf(test.y + 0.05) - law.cdf(test.y - 0.05)) / 0.1
        found[f"log density/{side}"] = np.log(density).mean()
        found[f"coverage/{side}"] = test.y.between(*law.interval(0.9)).mean()
    return found


def truth(x: pd.DataFrame) -> pd.Series:
    return (
        np.sin(2 * x.x0)
        + 0.5 * x.x1**2
        + 0.7 * x.x2
        + np.tanh(2 * x.x3) * (1 + 0.5 * x.x4)
        + x.x4 / 2
    )


def drivers(folder: Path, name: str, split: int) -> dict[str, Any]:
    """Each of the five that matter has two idle inputs that are correlated 0.7 with it."""
    rng = np.random.default_rng(split)
    x = rng.normal(size=(2000, 30))
    x[:, 5:15] = 0.7 * np.tile(x[:, :5], 2) + 0.51**0.5 * x[:, 5:15]
    table = pd.DataFrame(x).add_prefix("x")
    table["y"] = truth(table) + 0.5 * rng.normal(size=len(table))
    own, test, real = fit(table[:1500], target="y"), table[1500:], list(table.columns[:5])
    covered = []
    for column in real:
        curve = own.effect(column, test)
        true = np.array([truth(test.assign(**{column: at})).mean() for at in curve[column]])
        covered.append(((curve.low <= true) & (true <= curve.high)).mean())
    top = own.importance(test).index[:5]
    return {"on top/ours": int(top.isin(real).sum()), "band coverage/ours": np.mean(covered)}


def update(folder: Path, name: str, split: int) -> dict[str, Any]:
    """The loss is the panel's. The first fit also warms the process for both that are timed."""
    (train, test, target, classes), panel = load(folder, name), protocol(folder)
    train, old = train.sample(frac=1, random_state=split), len(train) * 10 // 11
    train = train[train[target].isin(train[target][:old])] if classes else train
    first, y, seconds, losses = fit(train[:old], target=target, seed=split), test[target], [], []
    for job in (partial(first.update, train[old:]), partial(fit, train, target=target, seed=split)):
        began, own = time.process_time(), job()
        seconds.append(time.process_time() - began)
        if classes:
            losses.append(-own.predict(test).log_prob(y).mean())
        else:
            losses.append(panel.pinball(y, own.predict(test).quantile(panel.LEVELS)))
    return {"time ratio/ours": seconds[0] / seconds[1], "loss ratio/ours": losses[0] / losses[1]}


JOBS = {survival: list(SURVIVAL), radon: COUNTIES, drivers: ["generated"], update: UPDATED}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--jobs", nargs="*", default=[job.__name__ for job in JOBS])
    options = start(arguments)
    warnings.simplefilter("ignore")
    for job in (own for own in JOBS if own.__name__ in options.jobs):
        ledger = Ledger(options.out / f"analyst_{job.__name__}.jsonl")
        for name in JOBS[job]:
            for split in range(SPLITS):
                ledger.once(partial(job, options.data), name=name, split=split)
        scores = ledger.frame().set_index("name").drop(columns="split")
        for column in [own for own in scores if not own.endswith("/ours")]:
            scores[f"{column}: ours less it"] = (
                scores[f"{column.split('/')[0]}/ours"] - scores[column]
            )
        print(scores.groupby("name", sort=False).agg(with_error).T.sort_index().to_string())


if __name__ == "__main__":
    main()
