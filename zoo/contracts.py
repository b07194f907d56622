"""Contracts."""

from dataclasses import dataclass

import torch
from torch import Tensor

ROWS = "rows"
"""The name of the plate over rows. Sites inside it are per row, and all others are global."""


@dataclass(frozen=True)
class Layout:
    """What a model needs to know about its data, without the data."""

    rows: int
    inputs: tuple[int, ...] | None
    """The shape of a row's inputs. None for a latent model of all the data."""
    families: tuple[str, ...]
    """The likelihood of each modelled column."""
    classes: tuple[int, ...]
    """Each modelled column's number of classes, or zero."""
    units: tuple[float, ...]
    """How many of the user's units make one of the model's, in each modelled column."""
    image: tuple[int, ...] | None = None
    """(C, H, W) if the modelled columns are pixels."""
    gaps: bool = False
    continuous: tuple[int, ...] = ()
    """The inputs that take more than two values."""
    integer_inputs: bool = False
    input_units: tuple[float, ...] = ()
    """As `units`, for each input. Empty if they are all one."""
    locations: tuple[float, ...] = ()
    """The recipe's `locations` as the model takes them, row after row."""
    lengths: tuple[int, ...] = ()
    """The steps in each sequence, if the rows are sequences laid end to end."""

    def is_noisy(self, noise: bool | None = None) -> bool:
        """Whether samples get the likelihood's noise. On grey or colour it is only speckle."""
        return self.image is None or self.families[0] == "bernoulli" if noise is None else noise

    def example(self) -> tuple[Tensor, Tensor]:
        """Two rows of the right shape and type, for a guide's first call."""
        dtype = torch.long if self.integer_inputs else torch.float32
        x = torch.zeros(2, *self.inputs or (0,), dtype=dtype)
        return x, torch.ones(2, len(self.families))


@dataclass(frozen=True)
class TrainingDefaults:
    """How a model is best trained where the user does not say. None leaves it to the usual rule."""

    batch_size: int = 128
    members: int | None = None
    stage: int | None = None
    """Steps in the first stage."""
    doublings: int = 3
    """The most further stages, each twice as long as the last."""
    kl_weights: tuple[float, ...] | None = None
    """To be tried under a guide with a density, weakest first. A single one is not tuned."""
    holds_out: bool = True
    warms_up: bool = True
    """Whether the KL weights rise from zero over the first steps."""
