"""From the user's rows and units to the model's, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.contracts import Batch, Layout
from zoo.data import Codec, Schema, Table
from zoo.models.families import family_of


def encode(schema: Schema, inputs: Any, outcomes: Any) -> Batch:
    y = torch.as_tensor(schema.outcomes.encode(outcomes))
    if schema.inputs is None:
        return Batch(y.new_zeros(len(y), 0), y)
    return Batch(torch.as_tensor(schema.inputs.features(inputs)), y)


def tamed(codec: Codec, y: Tensor) -> Tensor:
    """Encoded training outcomes with their wild cells clipped. Rows to score keep theirs."""
    for at, column in enumerate(codec.columns if isinstance(codec, Table) else ()):
        if column.limits:
            y[:, at].clamp_(*((limit - column.shift) / column.scale for limit in column.limits))
    return y


def scales(codec: Codec) -> np.ndarray:
    """How many of the user's units make one of the model's, in each column."""
    if isinstance(codec, Table):
        return np.array([column.scale for column in codec.columns])
    return np.full(np.prod(codec.shape), codec.high - codec.low)


def log_jacobian(layout: Layout, y: Tensor) -> np.ndarray:
    """What to add to each row's log density. A probability, unlike a density, has no units."""
    continuous = [not family_of(family).discrete for family in layout.families]
    return -(~y.isnan()).cpu().numpy().astype(float) @ (np.log(layout.units) * continuous)


def in_user_units(codec: Codec, values: np.ndarray) -> np.ndarray:
    """(..., columns) as numbers, with classes left as their codes."""
    shift = [column.shift for column in codec.columns] if isinstance(codec, Table) else codec.low
    return values * scales(codec) + shift
