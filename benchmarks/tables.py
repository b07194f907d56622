"""A default VAE on Penguins and Titanic: its samples, and its imputations, beside other methods."""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import StratifiedKFold, cross_val_score

import zoo
from benchmarks.harness import Ledger, parser, start, with_error

IDENTIFIERS = {
    "penguins_raw": ["Sample Number", "Individual ID", "Comments", "Region", "Stage"],
    "titanic": ["name", "ticket", "cabin"],
}
Sampler = Callable[[pd.DataFrame, int, int], pd.DataFrame]


def table(options: argparse.Namespace, name: str) -> pd.DataFrame:
    """Dates become days, so that every method sees the same numbers and labels."""
    frame = pd.read_csv(options.data / "tables" / f"{name}.csv").drop(columns=IDENTIFIERS[name])
    if "Date Egg" in frame:
        frame["Date Egg"] = (pd.to_datetime(frame["Date Egg"]) - pd.Timestamp(2007, 1, 1)).dt.days
    return frame


def split(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    shuffled = frame.sample(frac=1, random_state=seed).reset_index(drop=True)
    return shuffled[len(frame) * 3 // 10 :], shuffled[: len(frame) * 3 // 10]


def labels_of(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes(exclude="number"))


def matrix(frame: pd.DataFrame, like: pd.DataFrame) -> pd.DataFrame:
    """Numbers standardised as in `like`, and labels one-hot. Gaps stay gaps."""
    numbers = like.select_dtypes("number")
    columns = dict(((frame[list(numbers)] - numbers.mean()) / numbers.std()).items())
    for name in labels_of(like):
        for level in sorted(like[name].dropna().unique()):
            columns[name, level] = (frame[name] == level).astype(float).mask(frame[name].isna())
    return pd.DataFrame(columns).astype(float)


def vae(train: pd.DataFrame, n: int, seed: int) -> pd.DataFrame:
    return zoo.fit(zoo.VAE(), "auto", train, seed=seed, progress=False).generate(n, seed=seed)


def copies(train: pd.DataFrame, n: int, seed: int) -> pd.DataFrame:
    """Training rows, with gaps filled from other rows: about the best AUC that can be had."""
    return (
        without_gaps(train, seed).sample(frac=1, random_state=seed).iloc[np.arange(n) % len(train)]
    )


def without_gaps(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    def fill(column: pd.Series) -> pd.Series:
        others = column.dropna().sample(len(column), replace=True, random_state=seed)
        return column.fillna(others.set_axis(column.index))

    return frame.apply(fill)


def copula(train: pd.DataFrame, n: int, seed: int) -> pd.DataFrame:
    """Empirical marginals, with ties spread at random, joined by a Normal's correlations."""
    rng = np.random.default_rng(seed)
    ranks = train.sample(frac=1, random_state=seed).rank(method="first")
    scores = ((ranks - 0.5) / ranks.count()).apply(stats.norm.ppf).fillna(0)
    levels = stats.norm.cdf(rng.multivariate_normal(np.zeros(train.shape[1]), scores.corr(), n))
    known = (train[name].dropna().sort_values().to_numpy() for name in train)
    picks = (own[(u * len(own)).astype(int)] for own, u in zip(known, levels.T, strict=True))
    return pd.DataFrame(dict(zip(train, picks, strict=True)))


def tvae(train: pd.DataFrame, n: int, seed: int) -> pd.DataFrame:
    """CTGAN's, which takes no gaps. Small batches, since its default takes one step an epoch."""
    from ctgan import TVAE

    few = [name for name in train if train[name].nunique() <= 10 or name in labels_of(train)]
    rows = without_gaps(train, seed)
    torch.manual_seed(seed)
    np.random.seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = TVAE(batch_size=100, epochs=300)
        model.fit(rows.reset_index(drop=True).astype(dict.fromkeys(labels_of(train), object)), few)
        drawn = model.sample(n)
    for name in train.select_dtypes("number"):
        known = train[name].dropna()
        decimals = next((d for d in range(7) if (known == known.round(d)).all()), 15)
        drawn[name] = drawn[name].clip(known.min(), known.max()).round(decimals)
    return drawn


def judge_samples(drawn: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """Samples get the gaps of the held-out rows, so that gaps alone give nothing away."""
    real, known = matrix(test, train).to_numpy(), matrix(train, train).to_numpy()
    fakes = matrix(drawn, train).to_numpy().reshape(-1, *real.shape)
    fakes = np.where(np.isnan(real), np.nan, fakes)
    which, folds = (
        np.arange(2 * len(real)) < len(real),
        StratifiedKFold(5, shuffle=True, random_state=0),
    )
    judge = HistGradientBoostingClassifier()
    aucs = [
        cross_val_score(judge, np.vstack([real, own]), which, cv=folds, scoring="roc_auc")
        for own in fakes
    ]

    def nearest(rows: np.ndarray) -> float:
        return np.median(pairwise_distances(np.nan_to_num(rows), np.nan_to_num(known)).min(1))

    return {"auc": np.mean(aucs), "distance_ratio": nearest(np.vstack(fakes)) / nearest(real)}


def hide(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < 0.2)


def iterative(holed: pd.DataFrame, one_hot: bool) -> pd.DataFrame:
    """scikit-learn's default imputer, with labels one-hot or as their codes."""
    levels = {name: sorted(holed[name].dropna().unique()) for name in labels_of(holed)}
    values = matrix(holed, holed)
    for name, own in levels.items() if not one_hot else ():
        values[name] = sum(code * values.pop((name, level)) for code, level in enumerate(own))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values[:] = IterativeImputer(random_state=0).fit_transform(values.to_numpy())
    result = holed.copy()
    for name in holed:
        if name not in levels:
            result[name] = values[name] * holed[name].std() + holed[name].mean()
        elif one_hot:
            scores = values[[(name, level) for level in levels[name]]].to_numpy()
            result[name] = np.take(levels[name], scores.argmax(1))
        else:
            result[name] = np.take(levels[name], values[name].round().astype(int), mode="clip")
    return result


def errors(guess: pd.DataFrame, holed: pd.DataFrame, truth: pd.DataFrame) -> dict[str, float]:
    hidden, labels = holed.isna() & truth.notna(), labels_of(truth)
    numbers = truth.drop(columns=labels)
    misses = ((guess[list(numbers)] - numbers) / numbers.std()).to_numpy(float)[
        hidden[list(numbers)]
    ]
    wrong = (guess[labels] != truth[labels]).to_numpy()[hidden[labels]]
    return {
        "rmse": np.sqrt(np.mean(misses**2)),
        "mae": np.abs(misses).mean(),
        "wrong": wrong.mean(),
    }


def judge_imputations(fit: Any, holed: pd.DataFrame, truth: pd.DataFrame) -> dict[str, float]:
    numbers = list(truth.select_dtypes("number"))
    draws = np.stack([own[numbers].to_numpy(float) for own in fit.impute(holed, 200)])
    low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="inverted_cdf")
    actual, hidden = (
        truth[numbers].to_numpy(float),
        (holed.isna() & truth.notna())[numbers].to_numpy(),
    )
    covered, many = (low <= actual) & (actual <= high), truth[numbers].nunique().to_numpy() > 10
    coverage = {"coverage": covered[hidden].mean(), "coverage_many": covered[hidden & many].mean()}
    return errors(fit.impute(holed), holed, truth) | coverage


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    options = start(arguments)
    samplers: dict[str, Sampler] = {"vae": vae, "copula": copula, "tvae": tvae, "copies": copies}
    samples, gaps = (Ledger(options.out / f"table_{part}.jsonl") for part in ("samples", "gaps"))

    def sampling(data: str, method: str, seed: int) -> dict[str, float]:
        train, test = split(table(options, data), seed)
        return judge_samples(samplers[method](train, 3 * len(test), seed), train, test)

    def imputing(data: str, method: str, seed: int) -> dict[str, float]:
        truth = table(options, data)
        holed = hide(truth, seed)
        if method != "vae":
            return errors(iterative(holed, method == "iterative, one-hot"), holed, truth)
        fit = zoo.fit(zoo.VAE(), "auto", holed, seed=seed, progress=False)
        return judge_imputations(fit, holed, truth)

    for seed in range(1, options.seeds + 1):
        for data in IDENTIFIERS:
            for method in samplers:
                samples.once(sampling, data=data, method=method, seed=seed)
            for method in ("vae", "iterative, one-hot", "iterative, codes"):
                gaps.once(imputing, data=data, method=method, seed=seed)
    for ledger in (samples, gaps):
        groups = ledger.frame().drop(columns="seed").groupby(["data", "method"])
        print(groups.agg(with_error).to_string())


if __name__ == "__main__":
    main()
