"""What guides need to know about a model's sites.

A model may leave hints in a site's `infer`:

- `init`: a function of no arguments that gives the starting value;
- `input_axis`: the axis that dropout masks, or None for a site that stays a point;
- `reads_inputs`: true for a weight that multiplies the raw inputs;
- `stratified`: true if draws along a leading plate should drop each unit equally often.
"""

from collections.abc import Callable
from typing import Any

import torch
from pyro.infer.autoguide import init_to_median
from torch import Tensor
from torch.distributions import constraints

Program = Callable[..., Any]
Site = dict[str, Any]


class Amortised:
    """A model with per-row latents that brings its own encoder for them."""

    def without_rows(self, *args: Any, **kwargs: Any) -> Any:
        """Sample the sites that all rows share, and nothing else."""
        raise NotImplementedError

    def local_guide(self, *args: Any, **kwargs: Any) -> Any:
        """Sample the per-row sites."""
        raise NotImplementedError


def split(model: Program) -> tuple[Program, Program]:
    """The part of a model that a guide covers, and the guide for the rest."""
    if isinstance(model, Amortised):
        return model.without_rows, model.local_guide
    return model, lambda *args, **kwargs: None


def is_real(site: Site) -> bool:
    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def init_like_network(site: Site) -> Tensor:
    """Start matrices at random with variance at most 1/fan_in, and other sites at their median.

    Pyro's defaults start all hidden units alike, which a point guide never undoes.
    """
    if "init" in site.get("infer", ()):
        return site["infer"]["init"]()
    shape = site["fn"].shape()
    if len(shape) < 2 or not is_real(site):
        return init_to_median(site, num_samples=51)
    draws = site["fn"].sample((5,))
    centre = draws.median()
    spread = (draws - centre).abs().median() / 0.6745
    if spread < (limit := shape[1:].numel() ** -0.5):
        return draws[0]
    return centre + limit * torch.randn_like(draws[0])
