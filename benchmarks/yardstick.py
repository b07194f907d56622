"""Each guide beside NUTS on data with a gap, and Occam's razor in the evidence bound."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import guides
import zoo
from benchmarks import harness
from zoo.diagnostics.plots import ACCENT, DATA, MODEL
from zoo.results.weighing import elbo

NOISE = 0.1
NETWORK = zoo.BNN(hidden=(10,), activation="tanh", prior_scale=2, noise=NOISE)
GRID = np.linspace(-4, 4, 161)
REGIONS = {"data": (abs(GRID) >= 1.25) & (abs(GRID) <= 2.5), "gap": abs(GRID) < 1}
PLAIN = {"kl_weight": 1, "members": 1, "validation": 0, "steps": 4000, "compile": False}

fit = partial(zoo.fit, progress=False)


def gapped() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(1.25, 2.5, 40) * np.repeat([-1, 1], 20)
    return x[:, None], np.sin(1.5 * x) + rng.normal(0, NOISE, 40)


def curves(guide: str) -> dict[str, Any]:
    """The same model throughout, but for "defaults", which is what `zoo.BNN()` does unasked."""
    if guide == "defaults":
        result = fit(zoo.BNN(), "auto", *gapped(), compile=False)
    else:
        options = {"steps": 500} if guide == "nuts" else PLAIN | {"batch_size": 40}
        result = fit(NETWORK, guide, *gapped(), **options)
    prediction, diagnosis = result.predict(GRID[:, None], draws=1000), result.diagnose()
    low, high = prediction.interval()
    found = {"mean": prediction.mean, "std": prediction.std, "low": low, "high": high}
    notes = {name: diagnosis[name].message for name in ("convergence", "divergences")}
    return {k: v.tolist() for k, v in found.items()} | notes | {"k-hat": diagnosis["k-hat"].value}


def table(results: pd.DataFrame) -> pd.DataFrame:
    """KL(NUTS ‖ guide) is between Normals with the predictions' means and variances."""
    mean, std = (np.array(results[name].tolist()) for name in ("mean", "std"))
    kl = np.log(std / std[0]) + (std[0] ** 2 + (mean - mean[0]) ** 2) / (2 * std**2) - 0.5
    columns = {
        f"{name}, {region}": values[:, points].mean(1)
        for name, values in (("std", std), ("KL", kl))
        for region, points in REGIONS.items()
    }
    return pd.DataFrame(columns | {"k-hat": results["k-hat"]}, results.index)


def draw(results: pd.DataFrame, path: Path) -> None:
    rows = -(-len(results) // 4)
    figure = Figure(figsize=(12, 2.4 * rows), layout="constrained")
    axes, truth = figure.subplots(rows, 4, sharex=True, sharey=True).ravel(), results.iloc[0]
    for ax, (guide, own) in zip(axes, results.iterrows(), strict=False):
        ax.fill_between(GRID, own["low"], own["high"], color=MODEL, alpha=0.25, lw=0, label="90%")
        ax.plot(GRID, own["mean"], color=MODEL, label="mean")
        ax.plot(GRID, truth["low"], color=ACCENT, lw=0.9, ls="--", label="90% under NUTS")
        ax.plot(GRID, truth["high"], color=ACCENT, lw=0.9, ls="--")
        ax.plot(*gapped(), ".", color=DATA, ms=3, label="data")
        ax.set(title=guide, ylim=(-2.6, 2.6))
    for ax in axes[len(results) :]:
        ax.set_axis_off()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


def bounds(shape: str, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (60, 1))
    y = x[:, 0] + (shape == "curve") * np.sin(3 * x[:, 0]) + rng.normal(0, 0.3, 60)
    options = PLAIN | {"steps": 2500, "batch_size": 60, "seed": seed}
    return {
        name: elbo(fit(zoo.BNN(hidden=hidden, noise="shared"), "auto", x, y, **options)._record)
        for name, hidden in (("linear", ()), ("network", (20,)))
    }


def main() -> None:
    options = harness.start(harness.parser(__doc__))
    ledger, names = harness.Ledger(options.out / "gap.jsonl"), ["nuts", *guides.names(), "defaults"]
    for guide in names:
        ledger.once(curves, guide=guide)
    results = ledger.frame().set_index("guide").loc[names]
    print(table(results).round(2), *results.loc["nuts", ["convergence", "divergences"]], sep="\n")
    draw(results, options.out / "gap.png")
    ledger = harness.Ledger(options.out / "occam.jsonl")
    for shape in ("line", "curve"):
        for seed in range(3):
            ledger.once(bounds, shape=shape, seed=seed)
    print(ledger.frame().round(1))


if __name__ == "__main__":
    main()
