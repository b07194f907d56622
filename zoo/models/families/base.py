"""The contract of a likelihood family."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Noise = str | Sequence[float]
"""How the noise is learned, or its fixed standard deviation in each column."""


class Family(nn.Module):
    """Maps outputs (..., columns, width) to a distribution with batch shape (..., columns)."""

    width = 1
    discrete = False
    filler = 0.0
    """A value in the support, which stands in for a gap before it is masked."""
    expects = "numbers"
    adjustable = False
    """Whether recalibration may set `widen` and `extra`, which otherwise change nothing."""
    widen: Tensor
    extra: Tensor

    @staticmethod
    def rules_out(y: Tensor) -> Tensor:
        """Which values lie outside the support. A gap does not."""
        return y.isinf()

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__()
        self.register_buffer("widen", torch.ones(columns))
        self.register_buffer("extra", torch.zeros(columns))

    def start_from(self, y: Tensor) -> None:
        """Set constants and starting values from the outcomes, which may hold NaN."""

    @staticmethod
    def cdf(cells: Any, y: Tensor) -> Tensor:
        """P(Y ≤ y) under a distribution that this family made. NaN for classes."""
        return y.new_full(cells.batch_shape, math.nan)

    def balanced(self, f: Tensor, balance: Tensor) -> Tensor:
        """The outputs of a training batch, with the same values but a reweighted gradient."""
        return f

    def features(self, y: Tensor) -> Tensor:
        """The values as an encoder should see them: (..., features)."""
        return y


def by_scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    result = function(*(argument.detach().cpu().numpy() for argument in arguments))
    return torch.as_tensor(result, device=arguments[0].device)
