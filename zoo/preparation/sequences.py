"""Matching a recurrent recipe to the user's sequences."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.contracts import Layout
from zoo.data import Schema
from zoo.data.series import prepare_series
from zoo.models import RecurrentGP
from zoo.results.units import scales


def describe(
    recipe: RecurrentGP, data: Any, y: Any, **reading: Any
) -> tuple[Schema, Layout, Tensor, Tensor]:
    """The schema, the layout, and the encoded controls and outcomes of all sequences end to end."""
    schema, sequences = prepare_series(data, y, recipe.lags, **reading)
    x, values = (torch.as_tensor(np.concatenate(part)) for part in zip(*sequences, strict=True))
    lengths = [len(own) for _, own in sequences]
    return schema, recipe.layout(x, values, lengths, scales(schema.outcomes).tolist()), x, values
