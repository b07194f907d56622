"""Dropout in convolutional networks: MNIST, and active learning."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from torch import manual_seed, nn

import guides
import zoo
from benchmarks.harness import Ledger, parser, start


def lenet(first: int = 20, second: int = 50, dense: int = 500) -> nn.Module:
    """The default sizes are those of Gal and Ghahramani (2015)."""
    return nn.Sequential(
        *(nn.Conv2d(1, first, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(first, second, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * second, dense), nn.ReLU(), nn.Linear(dense, 10)),
    )


def mnist(folder: Path, task: str, seed: int) -> dict[str, Any]:
    digits = np.load(folder / "images" / "mnist.npz")
    letters = np.load(folder / "images" / "notmnist.npz")["x_test"]
    manual_seed(seed)
    began = time.perf_counter()
    recipe, guide = (
        zoo.BNN(network=lenet(), prior_scale=5, augment=False),
        partial(guides.BernoulliDropout, p=0.25),
    )
    fit = zoo.fit(
        recipe, guide, digits["x_train"], digits["y_train"], steps=14_000, seed=seed, progress=False
    )
    result = {"seconds": time.perf_counter() - began}
    result |= fit.evaluate(digits["x_test"], digits["y_test"])
    both = fit.predict(np.concatenate([digits["x_test"], letters]))
    unfamiliar = np.arange(len(both)) >= len(digits["x_test"])
    for signal in ("entropy", "mutual_information"):
        result[f"auroc_{signal}"] = roc_auc_score(unfamiliar, getattr(both, signal))
    return result


def active(folder: Path, task: str, seed: int) -> dict[str, Any]:
    """From two labels a digit, ten more a round out of 1,000 fresh candidates (Gal et al. 2017)."""
    digits = dict(np.load(folder / "images" / "mnist.npz"))
    x, y, rng = digits["x_train"], digits["y_train"], np.random.default_rng(seed)
    labelled = np.concatenate([rng.choice(np.flatnonzero(y == d), 2, False) for d in range(10)])
    guide, options = partial(guides.BernoulliDropout, p=0.25), {"validation": 0, "compile": True}
    while True:
        manual_seed(seed)
        recipe = zoo.BNN(network=lenet(8, 16, 64), prior_scale=10)
        fit = zoo.fit(
            recipe,
            guide,
            x[labelled],
            y[labelled],
            steps=400,
            batch_size=20,
            seed=seed,
            progress=False,
            **options,
        )
        accuracy = fit.evaluate(digits["x_test"], digits["y_test"], weights="mean")["accuracy"]
        if accuracy >= 0.9 or len(labelled) >= 1000:
            return {"labels": len(labelled), "accuracy": accuracy}
        pool = rng.choice(np.setdiff1d(np.arange(len(x)), labelled), 1000, False)
        best = (
            np.arange(10) if task == "active-random" else fit.predict(x[pool]).most_informative(10)
        )
        labelled = np.append(labelled, pool[best])


TASKS = {
    "mnist": (mnist, 1),
    "active-information": (active, 3),
    "active-random": (active, 3),
}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    options = start(arguments)
    ledger = Ledger(options.out / "images.jsonl")
    for task in options.tasks:
        job, seeds = TASKS[task]
        for seed in range(seeds):
            ledger.once(partial(job, options.data), task=task, seed=seed)
    ledger.report("task")


if __name__ == "__main__":
    main()
