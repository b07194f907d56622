"""Where the training step runs. Members stay on the CPU, to be scored, asked and saved there."""

import os

import torch

from zoo.inference.isolation import isolated
from zoo.inference.pair import Blueprint, Pair
from zoo.inference.ranks import Ranks

LEAST_WORK = 20_000_000
"""Weights times rows in a step. A smaller step is over on a CPU before a GPU has launched it."""


def is_heavy(blueprint: Blueprint, batch_size: int | None) -> bool:
    with isolated(0):
        model = blueprint.recipe.program(blueprint.layout, blueprint.learn_prior)
    # A convolution uses each weight at every pixel.
    convolutional = any(len(site.shape) > 2 for site in model.priors.sites)
    rows = min(batch_size or model.habits().batch_size, blueprint.layout.rows)
    return convolutional or model.priors.size * rows >= LEAST_WORK


def auto(blueprint: Blueprint, batch_size: int | None, ranks: Ranks) -> torch.device:
    """CUDA for a heavy step, one card to a rank. It depends on the job, never on a timing."""
    cards, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if not all(ranks.gather(local < cards)) or not is_heavy(blueprint, batch_size):
        return torch.device("cpu")
    index = local if ranks.size > 1 else torch.cuda.current_device()
    return torch.zeros((), device=torch.device("cuda", index)).device


def twin(blueprint: Blueprint, pair: Pair, device: torch.device) -> Pair | None:
    """A copy of the pair on another device. Moving it would leave an AutoGuide's trace behind."""
    if device.type == "cpu":
        return None
    with isolated(0):
        (copy,) = blueprint.build(device=device)
    copy.load_state_dict(pair.state_dict())
    return copy
