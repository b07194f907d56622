"""Where the training step runs. Members stay on the CPU, to be scored, asked and saved there."""

import os

import torch

from zoo.runtime.isolation import isolated
from zoo.runtime.ranks import Ranks
from zoo.training.member import Member, MemberSpec

LEAST_WORK = 20_000_000
"""Weights times rows in a step. A smaller step is over on a CPU before a GPU has launched it."""


def is_heavy(spec: MemberSpec, batch_size: int | None) -> bool:
    with isolated(0):
        model = spec.recipe.program(spec.layout, spec.learn_prior)
    # A convolution uses each weight at every pixel.
    convolutional = any(len(shape) > 2 for shape in model.sites.shapes.values())
    rows = min(batch_size or model.defaults().batch_size, spec.layout.rows)
    return convolutional or model.sites.size * rows >= LEAST_WORK


def auto(spec: MemberSpec, batch_size: int | None, ranks: Ranks) -> torch.device:
    """CUDA for a heavy step, one card to a rank. It depends on the job, never on a timing."""
    cards, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if not all(ranks.gather(local < cards)) or not is_heavy(spec, batch_size):
        return torch.device("cpu")
    index = local if ranks.size > 1 else torch.cuda.current_device()
    return torch.zeros((), device=torch.device("cuda", index)).device


def twin(spec: MemberSpec, member: Member, device: torch.device) -> Member | None:
    """A copy of the member on another device. Moving it would leave an AutoGuide's trace behind."""
    if device.type == "cpu":
        return None
    with isolated(0):
        (copy,) = spec.build(device=device)
    copy.load_state_dict(member.state_dict())
    return copy
