"""A user's own model: accuracy, honesty and speed on eight reference posteriors."""

from typing import Any

import numpy as np
import torch


def stock(model: Any, data: dict[str, Any], seed: int) -> dict[str, np.ndarray]:
    import pyro
    from pyro.infer import MCMC, NUTS

    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(seed)
    given = {k: torch.tensor(v).double() if isinstance(v, list) else v for k, v in data.items()}
    sampler = MCMC(NUTS(model), 1000, disable_progbar=True)
    sampler.run(**given)
    return {k: v.numpy() for k, v in sampler.get_samples(group_by_chain=True).items()}
