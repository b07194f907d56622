"""The parts of `benchmarks.forecasts` on a few rows of known functions, beside scikit-learn."""

import time
import warnings

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import zoo
from benchmarks.harness import Ledger

_DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
_WIDTHS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(x: np.ndarray) -> np.ndarray:
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(x: np.ndarray) -> np.ndarray:
    return -np.exp(-(_WIDTHS * (x[:, None] - _CENTRES) ** 2).sum(2)) @ _DEPTHS


def friedman(x: np.ndarray) -> np.ndarray:
    a, b, c, d, e = x.T[:5]
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


FUNCTIONS = {"branin": (branin, 2, 0), "hartmann": (hartmann, 6, 0), "friedman": (friedman, 10, 1)}
"""On the unit cube, with their inputs and noise."""
SEARCHES = {"branin": (5, 40, 0.397887), "hartmann": (10, 80, -3.322368)}
"""The random evaluations, all evaluations, and the minimum."""


def peer(x: np.ndarray, y: np.ndarray) -> GaussianProcessRegressor:
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(x.shape[1])) + kernels.WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)


def ours(x: np.ndarray, y: np.ndarray) -> zoo.OutcomeFit:
    return zoo.fit(zoo.DeepGP(), "auto", x, y, progress=False)


def scores(name: str, rows: int, seed: int) -> dict[str, float]:
    (function, inputs, noise), rng = FUNCTIONS[name], np.random.default_rng(seed)
    x = rng.random((rows + 500, inputs))
    y = function(x) + noise * rng.normal(size=len(x))
    clock, fits = [time.process_time()], []
    for method in (ours, peer):
        fits.append(method(x[:rows], y[:rows]))
        clock.append(time.process_time())
    prediction, (mean, sd) = fits[0].predict(x[rows:]), fits[1].predict(x[rows:], return_std=True)
    return {
        "log-likelihood": prediction.log_prob(y[rows:]).mean(),
        "peer's log-likelihood": norm.logpdf(y[rows:], mean, sd).mean(),
        "rmse": np.sqrt(np.mean((prediction.mean - y[rows:]) ** 2)),
        "peer's rmse": np.sqrt(np.mean((mean - y[rows:]) ** 2)),
        "seconds": clock[1] - clock[0],
        "peer's seconds": clock[2] - clock[1],
    }


def regression(ledger: Ledger) -> pd.DataFrame:
    scores("branin", 20, 0)  # warms both
    for name in FUNCTIONS:
        for rows in (20, 50, 100, 200):
            for seed in range(5):
                ledger.once(scores, name=name, rows=rows, seed=seed)
    return ledger.frame().drop(columns="seed").groupby(["name", "rows"], sort=False).mean()


def regret(name: str, method: str, seed: int) -> dict[str, float]:
    """Each turn offers 500 random points, and 500 around the best so far."""
    (function, inputs, _), (first, total, least) = FUNCTIONS[name], SEARCHES[name]
    rng = np.random.default_rng(seed)
    x = rng.random((first, inputs))
    while len(x) < total:
        y, reach = function(x), 10 ** rng.uniform(-2.5, -0.5, (500, 1))
        near = x[y.argmin()] + reach * rng.normal(size=(500, inputs))
        offered = np.concatenate([rng.random((500, inputs)), near.clip(0, 1)])
        if method == "zoo":
            (pick,) = ours(x, y).suggest(offered)
        else:
            mean, sd = peer(x, y).predict(offered, return_std=True)
            z = (y.min() - mean) / sd
            pick = (sd * (z * norm.cdf(z) + norm.pdf(z))).argmax()
        x = np.concatenate([x, offered[pick, None]])
    return {"regret": function(x).min() - least}


def search(ledger: Ledger) -> pd.DataFrame:
    for name in SEARCHES:
        for seed in range(10):
            for method in ("zoo", "peer"):
                ledger.once(regret, name=name, method=method, seed=seed)
    return ledger.frame().groupby(["name", "method"])["regret"].describe()
