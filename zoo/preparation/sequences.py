"""Matching a recurrent recipe to the user's sequences."""

from typing import Any

import numpy as np
import torch

from zoo.contracts import Batch
from zoo.data.series import prepare_series
from zoo.preparation.columns import TrainingData
from zoo.preparation.encoding import scales


def describe(recipe: Any, data: Any, y: Any, **reading: Any) -> TrainingData:
    """The rows are the controls and outcomes of all sequences, end to end."""
    schema, sequences = prepare_series(data, y, recipe.lags, **reading)
    x, values = (torch.as_tensor(np.concatenate(part)) for part in zip(*sequences, strict=True))
    lengths, units = [len(own) for _, own in sequences], scales(schema.outcomes).tolist()
    return TrainingData(schema, recipe.layout(x, values, lengths, units), Batch(x, values))
