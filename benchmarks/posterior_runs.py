"""One run on one reference posterior, in a process of its own: FILE SIDE SEED OUT.

Each side imports only what it needs, since its start-up is counted.
"""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

DRAWS, PATIENCE = 1000, 900
"""A peer's draws, after as many of warm-up, and the seconds after which Pyro's run is given up."""

Run = tuple[dict[str, np.ndarray], dict[str, Any]]
"""Draws (chains, draws, *shape) by site, and whatever else the side reports."""


def ours(name: str, data: dict[str, Any], guide: str, seed: int) -> Run:
    import zoo
    from benchmarks.posterior_models import MODELS

    warnings.simplefilter("ignore", zoo.Notice)
    fit = zoo.fit(MODELS[name], guide, data, seed=seed, progress=False)
    chains = fit.settings["members"]
    draws = fit.posterior(fit.settings["draws"])
    by_chain = {k: v.reshape(chains, -1, *v.shape[1:]) for k, v in draws.items()}
    return by_chain, {"ok": fit.diagnose().ok, "chosen": fit.settings["guide"]}


def with_pyro(name: str, data: dict[str, Any], seed: int) -> Run:
    import pyro
    import torch
    from pyro.infer import MCMC, NUTS

    from benchmarks.posterior_models import MODELS

    def watch(*_: Any) -> None:
        if time.process_time() > PATIENCE:
            raise TimeoutError

    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(seed)
    given = {k: torch.tensor(v).double() if isinstance(v, list) else v for k, v in data.items()}
    sampler = MCMC(NUTS(MODELS[name]), DRAWS, disable_progbar=True, hook_fn=watch)
    try:
        sampler.run(**given)
    except TimeoutError:
        return {}, {}
    return {k: v.numpy() for k, v in sampler.get_samples(group_by_chain=True).items()}, {}


def with_numpyro(name: str, data: dict[str, Any], seed: int) -> Run:
    import jax
    from numpyro.infer import MCMC, NUTS

    from benchmarks.posterior_peers import MODELS

    sampler = MCMC(NUTS(MODELS[name]), num_warmup=DRAWS, num_samples=DRAWS, progress_bar=False)
    given = {k: jax.numpy.array(v) if isinstance(v, list) else v for k, v in data.items()}
    sampler.run(jax.random.key(seed), **given)
    return {k: np.asarray(v) for k, v in sampler.get_samples(group_by_chain=True).items()}, {}


if __name__ == "__main__":
    file, side, seed, out = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]
    problem = file.stem, json.loads(file.read_text())["data"]
    peer = {"Pyro": with_pyro, "NumPyro": with_numpyro}.get(side)
    draws, report = peer(*problem, seed) if peer else ours(*problem, side, seed)
    print(json.dumps(report | {"seconds": time.process_time()}))
    np.savez(out, **draws)
