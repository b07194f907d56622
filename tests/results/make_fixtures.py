"""Save a small fit of each model with its answers: `python -m tests.results.make_fixtures`.

The files stand for fits that users have saved. Only a model that has none gets one, so that a
change which breaks old files fails a test.
"""

import inspect
import json
from pathlib import Path

import numpy as np
import pandas as pd

from tests.problems import animals, fit
from zoo.models import RECIPES

FOLDER = Path(__file__).with_name("fixtures")
SMALL = {"hidden": (6,), "latent": 2, "inducing": 6, "lags": 2}


def answers(result, rows):
    found = result.evaluate(rows)
    if hasattr(result, "encode"):
        found["latents"] = result.encode(rows)
    elif hasattr(result, "simulate"):
        found["simulated"] = result.simulate(rows).mean
    else:
        found["predicted"] = result.predict(rows).to_frame()
    return {name: np.asarray(values, float).tolist() for name, values in found.items()}


def small(name):
    known = inspect.signature(RECIPES[name]).parameters
    return RECIPES[name](**{option: value for option, value in SMALL.items() if option in known})


def make(name):
    recipe = small(name)
    target = None if recipe.is_latent else "length"
    result = fit(recipe, "auto", animals(120), target=target, steps=200, members=1)
    result.save(FOLDER / f"{name}.zoo")
    rows = animals(8, seed=1).round(2).to_dict("list")
    expected = {"rows": rows, "answers": answers(result, pd.DataFrame(rows))}
    (FOLDER / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in RECIPES:
        if not (FOLDER / f"{name}.zoo").exists():
            make(name)
