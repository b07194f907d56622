"""Forecasts, small experiments and free simulation with every default, beside their peers."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm

import zoo
from benchmarks import experiments
from benchmarks.harness import Ledger, parser, start

LEVELS = np.arange(1, 20) / 20
SEASONS = {"airline": 12, "nile": 1, "lynx": 1, "sunspots": 1, "nottingham": 12, "beer": 4}
SEASONS |= {"drug_sales": 12, "equipment_orders": 12}
SHARES = (0.6, 0.7, 0.8)
PR_SSM = {"actuator": 0.446, "drive": 0.332, "ballbeam": 0.045, "dryer": 0.083, "gas_furnace": 1.26}
PARTS = ("series", "mauna_loa", "length", "exact", "search", "systems", "sunspots")


def pinball(y: np.ndarray, quantiles: np.ndarray) -> float:
    """Twice the mean loss over LEVELS, which is close to the CRPS."""
    error = y[:, None] - quantiles
    return float(2 * np.maximum(LEVELS * error, (LEVELS - 1) * error).mean())


def ours(train: pd.DataFrame, steps: int) -> np.ndarray:
    fit = zoo.fit(zoo.DeepGP(), "auto", train, target="value", time="date", progress=False)
    return fit.forecast(steps).quantile(LEVELS)


def backtest(train: pd.DataFrame, test: pd.DataFrame, season: int) -> dict[str, float]:
    from statsforecast.models import AutoARIMA, AutoETS

    def peer(kind: Any) -> np.ndarray:
        levels = list(range(10, 100, 10))
        with warnings.catch_warnings(action="ignore"):
            model = kind(season_length=season)
            found = model.forecast(train["value"].to_numpy(float), len(test), level=levels)
        names = [*(f"lo-{v}" for v in levels[::-1]), "mean", *(f"hi-{v}" for v in levels)]
        return np.column_stack([found[name] for name in names])

    methods: dict[str, Callable[[], np.ndarray]] = {
        "zoo": lambda: ours(train, len(test)),
        "ets": lambda: peer(AutoETS),
        "arima": lambda: peer(AutoARIMA),
    }
    y, row = test["value"].to_numpy(float), {}
    for name, method in methods.items():
        before, quantiles = time.process_time(), method()
        row[f"{name} seconds"], row[name] = time.process_time() - before, pinball(y, quantiles)
        row[f"{name} covers"] = float(np.mean((quantiles[:, 0] <= y) & (y <= quantiles[:, -1])))
    return row


def split(data: Path, name: str, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    table = pd.read_csv(data / "series" / f"{name}.csv", parse_dates=["date"])
    first = int(share * len(table))
    return table[:first], table[first : first + len(table) // 5]


def series(data: Path, ledger: Ledger) -> pd.DataFrame:
    def job(name: str, share: float) -> dict[str, float]:
        return backtest(*split(data, name, share), SEASONS[name])

    for name in SEASONS:
        for share in SHARES:
            ledger.once(job, name=name, share=share)
    rows = ledger.frame().eval("over_ets = zoo / ets").eval("over_arima = zoo / arima")
    table = rows.drop(columns=["share", "zoo", "ets", "arima"]).groupby("name", sort=False).mean()
    return pd.concat([table, table.mean().to_frame("mean").T])


def mauna_loa(data: Path, ledger: Ledger) -> pd.DataFrame:
    table = pd.read_csv(data / "series" / "mauna_loa_monthly.csv", parse_dates=["month"])
    table = pd.DataFrame({"date": table["month"], "value": table["co2_ppm"]})

    def job(year: int) -> dict[str, float]:
        first = int((table["date"].dt.year < year).sum())
        return backtest(table[:first], table[first : first + 240], 12)

    for year in (1985, 1995, 2005):
        ledger.once(job, year=year)
    return ledger.frame()


def length(ledger: Ledger) -> pd.DataFrame:
    """A daily series with a week, a year, a wandering level and noise."""

    def job(rows: int) -> dict[str, float]:
        rng, day = np.random.default_rng(0), np.arange(rows)
        value = 100 + 5 * np.sin(2 * np.pi * day / 365.25) + 3 * (day % 7 > 4)
        value += 0.2 * rng.normal(size=rows).cumsum() + rng.normal(size=rows)
        table = pd.DataFrame({"date": pd.date_range("1990", periods=rows), "value": value})
        before = time.process_time()
        ours(table, 30)
        return {"seconds": time.process_time() - before}

    for rows in (100, 1000, 10_000):
        ledger.once(job, rows=rows)
    return ledger.frame()


def autoregression(past: np.ndarray, steps: int, lags: int, u: Any = None) -> np.ndarray:
    """The free run of a least-squares ARX model. `u` covers the past and the steps."""
    y = np.r_[past, np.zeros(steps)]

    def regressors(t: int) -> np.ndarray:
        return np.r_[1, y[t - lags : t], () if u is None else u[t - lags : t + 1]]

    weights = np.linalg.lstsq([regressors(t) for t in range(lags, len(past))], past[lags:])[0]
    for t in range(len(past), len(y)):
        y[t] = regressors(t) @ weights
    return y[len(past) :]


def rmse(errors: Any) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def systems(data: Path, ledger: Ledger, seeds: int) -> pd.DataFrame:
    def job(name: str, seed: int) -> dict[str, float]:
        table = pd.read_csv(next(data.glob(f"*/{name}.csv")))
        train, test = table[: len(table) // 2], table[len(table) // 2 :]
        before = time.process_time()
        fit = zoo.fit(zoo.RecurrentGP(), "auto", train, target="y", seed=seed, progress=False)
        linear = autoregression(train["y"].to_numpy(), len(test), 10, table["u"].to_numpy())
        peers = {"arx": rmse(linear - test["y"]), "pr-ssm": PR_SSM[name]}
        return fit.evaluate(test, history=train) | peers | {"seconds": time.process_time() - before}

    for seed in range(seeds):
        for name in PR_SSM:
            ledger.once(job, name=name, seed=seed)
    return ledger.frame()


def sunspots(data: Path, ledger: Ledger) -> pd.DataFrame:
    def job(share: float) -> dict[str, float]:
        train, test = split(data, "sunspots", share)
        fit = zoo.fit(zoo.RecurrentGP(), "auto", train, target="value", time="date", progress=False)
        linear = autoregression(train["value"].to_numpy(), len(test), 9)
        return fit.evaluate(test, history=train) | {"ar(9)": rmse(linear - test["value"])}

    for share in SHARES:
        ledger.once(job, share=share)
    return ledger.frame()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--seeds", type=int, default=1, help="of each system")
    options = start(arguments)
    parts: dict[str, Callable[[Ledger], pd.DataFrame]] = {
        "series": lambda ledger: series(options.data, ledger),
        "mauna_loa": lambda ledger: mauna_loa(options.data, ledger),
        "length": length,
        "exact": experiments.regression,
        "search": experiments.search,
        "systems": lambda ledger: systems(options.data, ledger, options.seeds),
        "sunspots": lambda ledger: sunspots(options.data, ledger),
    }
    ours(pd.DataFrame({"date": range(20), "value": norm.rvs(size=20, random_state=0)}), 1)  # warms
    for name in options.parts:
        table = parts[name](Ledger(options.out / f"forecasts_{name}.jsonl"))
        print(name, table.to_string(float_format="{:.4g}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
