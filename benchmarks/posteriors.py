"""A user's own model: accuracy, honesty and speed on eight reference posteriors."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import harness
from benchmarks.posterior_models import MODELS
from benchmarks.posterior_runs import DRAWS
from zoo.diagnostics.arviz import mixing

GUIDES = ["auto", "mean-field", "low-rank", "full-rank", "iaf", "laplace-approximation", "map"]
PEERS = ["Pyro", "NumPyro"]


def run(folder: Path, name: str, side: str, seed: int) -> dict[str, Any]:
    """The worst errors against the reference, and the least bulk ESS."""
    file = folder / "posteriors" / f"{name}.json"
    with tempfile.TemporaryDirectory() as scratch:
        command = ["-m", "benchmarks.posterior_runs", file, side, str(seed), f"{scratch}/draws.npz"]
        cold = os.environ | {"OMP_NUM_THREADS": "1", "ZOO_CACHE": scratch}
        row = json.loads(subprocess.check_output([sys.executable, *map(str, command)], env=cold))
        draws = dict(np.load(f"{scratch}/draws.npz"))
    columns, known = [], []
    for entry, own in json.loads(file.read_text())["reference"].items():
        site, _, at = entry.removesuffix("]").partition("[")
        if site in draws:  # Pyro's MCMC keeps no deterministic sites
            columns.append(draws[site][..., int(at) - 1] if at else draws[site])
            known.append((own["mean"], own["sd"]))
    if not columns:
        return row
    table, (mean, sd) = np.stack(columns, -1), np.transpose(known)
    row["mean"] = (np.abs(table.mean((0, 1)) - mean) / sd).max()
    row["sd"] = np.abs(table.std((0, 1)) / sd - 1).max()
    return row | ({} if side in GUIDES else {"ess": mixing(table)[1].min()})


def report(rows: pd.DataFrame) -> None:
    rows["name"] = rows["name"].str.partition("-")[0]
    for side in ("nuts", "auto"):
        own = rows[rows["side"] == side].groupby("name", sort=False)
        shown = own.agg({"mean": "max", "sd": "max", "ok": "mean", "chosen": " ".join})
        print(f"\n{side}: the worst errors over seeds\n{shown.round(2)}")
    fits = rows[rows["side"].isin(GUIDES)].astype({"ok": bool})
    inside = fits[["mean", "sd"]].max(axis=1) <= 0.25
    counts = pd.crosstab(fits["side"], [inside.rename("inside"), fits["ok"]], margins=True)
    print(f"\nThe diagnosis against the truth\n{counts}")
    print(fits[inside != fits["ok"]][["name", "side", "seed", "mean", "sd", "ok"]].round(2))
    if not {*PEERS} <= {*rows["side"]}:
        return
    # A run that was given up is credited with an ESS of all its draws.
    rows = rows[rows["seed"] == 0].assign(rate=rows["ess"].fillna(DRAWS) / rows["seconds"])
    seconds, rate = (
        rows.pivot_table(v, "name", "side", "median", sort=False) for v in ("seconds", "rate")
    )
    table = (
        seconds[["auto", "nuts", *PEERS]]
        .add_suffix(" s")
        .join(rate[["nuts", *PEERS]].add_suffix(" ESS/s"))
    )
    table["auto/Pyro s"], table["nuts/Pyro ESS/s"] = (
        seconds["auto"] / seconds["Pyro"],
        rate["nuts"] / rate["Pyro"],
    )
    print(f"\n{table.round(3).to_string()}\n\nMedians\n{table.median().round(3)}")


def main() -> None:
    arguments = harness.parser(__doc__)
    arguments.add_argument("--sides", nargs="*", default=["nuts", *GUIDES, *PEERS])
    arguments.add_argument("--seeds", type=int, default=1, help="of ours; the first is timed")
    options = harness.start(arguments)
    ledger = harness.Ledger(options.out / "posteriors.jsonl")
    for side in options.sides:
        for seed in range(1 if side in PEERS else options.seeds):
            for name in MODELS:
                ledger.once(partial(run, options.data), name=name, side=side, seed=seed)
    report(ledger.frame())


if __name__ == "__main__":
    main()
