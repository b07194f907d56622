"""Whether overlapping windows of noise change a fit, beside noise that is all fresh."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

import zoo
from benchmarks.harness import Ledger, parser, start, with_error
from zoo.compile import noise

OPTIONS: dict[str, Any] = {"kl_weight": 1, "validation": 0, "compile": False, "progress": False}


def sliding(sizes: Any, steps: int, generator: Any, device: Any) -> Iterator[Any]:
    """The control: each window is the last one moved on by 64 numbers."""
    draws = zip((torch.randn, torch.rand), sizes, strict=True)
    tables = (draw(size + 64 * steps, generator=generator) for draw, size in draws)
    each = (t.as_strided((steps, size), (64, 1)) for t, size in zip(tables, sizes, strict=True))
    return zip(*each, strict=True)


SCHEMES = {
    "fresh": partial(mock.patch.object, noise, "MOST_FRESH", 1 << 30),
    "windows": partial(mock.patch.object, noise, "MOST_FRESH", noise.MOST_FRESH),
    "sliding": partial(mock.patch.object, noise, "windows", sliding),
}


def linear(guide: str, seed: int, inputs: int) -> dict[str, float]:
    """Each weight's spread over the exact one, 1/√(the precision's diagonal)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(128, inputs)) + 0.3 * rng.normal(size=(128, 1))
    y = x @ rng.normal(size=inputs) / inputs**0.5 + 0.3 * rng.normal(size=128)
    recipe = zoo.BNN(hidden=(), noise=0.3, prior_scale=1)
    fit = zoo.fit(recipe, guide, x, y, standardize=False, steps=2500, seed=seed, **OPTIONS)
    spread = fit.posterior(2000)["layer0.weight"][:, 0].std(0)
    ratios = spread * np.sqrt((x**2).sum(0) / 0.3**2 + inputs)
    return {"spread": float(ratios.mean())}


def network(guide: str, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3000, 8))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + 0.2 * rng.normal(size=3000)
    recipe = zoo.BNN(hidden=(50, 50), likelihood="normal", noise="shared", prior_scale=1)
    fit = zoo.fit(recipe, guide, x[:2000], y[:2000], steps=2000, members=1, seed=seed, **OPTIONS)
    prediction = fit.predict(x[2000:])
    return {
        "spread": float(prediction.epistemic_std.mean()),
        "log_likelihood": float(prediction.log_prob(y[2000:]).mean()),
    }


PROBLEMS = {
    "200 weights": (partial(linear, inputs=200), ("auto-normal",)),
    "3,000 weights": (partial(linear, inputs=3000), ("auto-normal",)),
    "network": (network, ("mean-field", "dropout", "auto-normal")),
}


def job(problem: str, guide: str, scheme: str, seed: int) -> dict[str, float]:
    with SCHEMES[scheme]():
        return PROBLEMS[problem][0](guide, seed)


def main() -> None:
    ledger = Ledger(start(parser(__doc__)).out / "noise.jsonl")
    for seed in range(4):
        for problem, (_, names) in PROBLEMS.items():
            for guide in names:
                for scheme in SCHEMES:
                    ledger.once(job, problem=problem, guide=guide, scheme=scheme, seed=seed)
    rows = ledger.frame().set_index(["problem", "guide", "seed"])
    fresh = rows[rows.scheme == "fresh"]
    for scheme in list(SCHEMES)[1:]:
        own = rows[rows.scheme == scheme]
        change = {"spread": own.spread / fresh.spread}
        change["log_likelihood"] = own.log_likelihood - fresh.log_likelihood
        print(
            f"\n{scheme} beside fresh\n{pd.DataFrame(change).groupby(level=[0, 1]).agg(with_error)}"
        )
    print(f"\nfresh\n{fresh.spread.groupby(level=[0, 1]).agg(with_error)}")


if __name__ == "__main__":
    main()
