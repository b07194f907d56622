"""Plant faults in fits, and count how often the right check of `diagnose()` flags them."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

import zoo
from benchmarks import harness

ROWS = 500
FIRST_SEED = 9
"""Lower seeds were in view when the checks were designed."""
REGRESSION, CLASSES = ("concrete", "energy", "kin8nm"), ("cancer",)
TABLES = ("penguins", "oil")
PENGUINS = ["Species", "Island", "Culmen Length (mm)", "Culmen Depth (mm)", "Body Mass (g)", "Sex"]
RIGHT_CHECK = {
    "stopped after 20 steps": ("convergence", ""),
    "shuffled outcomes": ("signal", ""),
    "noise ten times too small": ("calibration", "too narrow"),
    "noise ten times too large": ("calibration", "too wide"),
    "heavy tails": ("predictive", "too heavy"),
    "every input shifted": ("shift", ""),
    "one input shifted": ("shift", ""),
    "collapsed VAE": ("latents", ""),
    "memorising VAE": ("copying", ""),
}

fit = partial(zoo.fit, progress=False)


def load(folder: Path, name: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Up to 500 training rows and 300 others. An outcome is the column `y`."""
    if name == "cancer":
        table = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    elif name == "penguins":
        table = pd.read_csv(folder / "tables/penguins_raw.csv")[PENGUINS].dropna()
    elif name == "oil":
        table = pd.read_csv(folder / "tables/oil_flow.csv").drop(columns="phase")
    else:
        source = np.load(folder / f"uci/{name}.npz")
        table = pd.DataFrame(source["x"]).add_prefix("x").assign(y=source["y"].ravel())
    table = table.sample(frac=1, random_state=seed).reset_index(drop=True)
    rows = min(ROWS, len(table) * 3 // 4)
    return table[:rows], table[rows : rows + 300]


def failures(diagnosis: zoo.Diagnosis) -> dict[str, str]:
    return {check.name: check.message for check in diagnosis if check.verdict == "FAIL"}


def sound_and_shifted(result: Any, test: pd.DataFrame, seed: int) -> dict[str, Any]:
    inputs = test.drop(columns="y") if result.schema.inputs else test
    spread = inputs.select_dtypes("number").std()
    one = np.random.default_rng(seed).choice(spread.index)
    moves = {"every input shifted": 2 * spread, "one input shifted": 4 * spread[[one]]}
    found = {
        "sound, default": result.diagnose(),
        "sound, default, on new rows": result.diagnose(test),
    }
    for fault, move in moves.items():
        found[fault] = result.diagnose(inputs.assign(**{k: inputs[k] + v for k, v in move.items()}))
    return found


def supervised(folder: Path, data: str, seed: int) -> dict[str, Any]:
    """The default fit, then a small network as it is and with each fault."""
    (train, test), rng = load(folder, data, seed), np.random.default_rng(seed)
    classes = data in CLASSES
    small = partial(zoo.BNN, hidden=(30,), likelihood="auto" if classes else "normal")
    options = {"steps": 600, "members": 1} if classes else {"steps": 1500, "compile": True}

    def diagnosis(model: zoo.BNN, y: Any = train["y"], options: Any = options) -> zoo.Diagnosis:
        return fit(model, "auto", train.assign(y=y), target="y", seed=seed, **options).diagnose()

    default = fit(zoo.BNN(), "auto", train, target="y", seed=seed)
    found = sound_and_shifted(default, test, seed)
    found["stopped after 20 steps"] = diagnosis(small(), options={"steps": 20, "members": 1})
    found["shuffled outcomes"] = diagnosis(small(), rng.permutation(train["y"]))
    if not classes:
        sound = fit(small(), "auto", train, target="y", seed=seed, **options)
        found["sound, small network"], error = sound.diagnose(), sound.evaluate(test)["rmse"]
        found["noise ten times too small"] = diagnosis(small(noise=error / 10))
        found["noise ten times too large"] = diagnosis(small(noise=error * 10))
        wild = train["y"] + 2 * error * rng.standard_t(2, len(train))
        found["heavy tails"] = diagnosis(small(), wild)
    return {"failed": {fault: failures(each) for fault, each in found.items()}}


def generative(folder: Path, data: str, seed: int) -> dict[str, Any]:
    train, test = load(folder, data, seed)
    found = sound_and_shifted(fit(zoo.VAE(), "auto", train, seed=seed), test, seed)
    quick = partial(fit, guide="map", seed=seed, validation=0, compile=False)
    plain = partial(zoo.VAE, importance_samples=1)
    found["stopped after 20 steps"] = quick(plain(), data=train, steps=20).diagnose()
    found["collapsed VAE"] = quick(plain(beta=50), data=train, steps=400).diagnose()
    # Few rows, a weak prior and a long run let the latent's prior put a component on each row.
    roomy = plain(prior_scale=30, likelihood="normal")
    found["memorising VAE"] = quick(roomy, data=train[:30], steps=2500, batch_size=30).diagnose()
    return {"failed": {fault: failures(diagnosis) for fault, diagnosis in found.items()}}


def summary(results: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for job in results.itertuples():
        for fault, failed in job.failed.items():  # type: ignore[union-attr]
            check, words = RIGHT_CHECK.get(fault, ("any", ""))
            flagged = bool(failed) if check == "any" else check in failed and words in failed[check]
            rows.append({"fault": fault, "check": check, "flagged": flagged})
            if flagged == (check == "any"):
                print(f"{job.data}, seed {job.seed}, {fault}: {failed or 'not flagged'}")
    return (
        pd.DataFrame(rows).groupby(["fault", "check"], sort=False)["flagged"].agg(["sum", "size"])
    )


def main() -> None:
    arguments = harness.parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=6)
    every = REGRESSION + CLASSES + TABLES
    arguments.add_argument("--sets", nargs="*", choices=every, default=every)
    options = harness.start(arguments)
    ledger = harness.Ledger(options.out / "diagnostics.jsonl")
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        for data in options.sets:
            job = generative if data in TABLES else supervised
            ledger.once(partial(job, options.data), data=data, seed=seed)
    counts = summary(ledger.frame())
    sound = counts.index.get_level_values("check") == "any"
    print(counts.to_string(), counts.groupby(np.where(sound, "sound", "faults")).sum(), sep="\n")


if __name__ == "__main__":
    main()
