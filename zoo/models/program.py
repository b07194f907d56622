"""The contract between a model and the code that trains it and predicts with it."""

from typing import Any

import pyro
import torch
from pyro.nn import PyroModule, pyro_method
from torch import Tensor

from zoo.contracts import ROWS, Layout, TrainingDefaults
from zoo.models.likelihood import Likelihood
from zoo.models.networks import Network
from zoo.models.priors import Priors, Weights


class Program(PyroModule):
    """A Pyro model `model(x, y)`: weights from a prior, then y given network(weights, ·).

    x is (rows, *inputs), or (rows, 0) if there are none. y is (rows, columns), with NaN for gaps.
    """

    latent = 0
    """The size of each row's latent."""
    beta = 1.0
    """The weight on each row's KL."""
    overlap = 1
    """How many of the rows that `as_rows` makes hold each observation."""
    importance_samples = 1
    """Above one, training calls the model's `importance_bound` in place of `forward`."""

    def __init__(
        self, layout: Layout, priors: Priors, network: Network, likelihood: Likelihood
    ) -> None:
        super().__init__(name=type(self).__name__)
        self.layout, self.priors, self.network = layout, priors, network
        self.likelihood = likelihood

    @pyro_method
    def global_model(self, *args: Any, **kwargs: Any) -> Weights:
        return self.priors()

    @property
    def noise_size(self) -> int:
        """How many standard Normal numbers make one draw of a row's latent."""
        return self.latent

    def defaults(self) -> TrainingDefaults:
        return TrainingDefaults()

    def learned(self) -> dict[str, Any]:
        """The options that training settled, under their own names and in the user's units."""
        return {"prior_scale": self.priors.learned_scale()} if self.priors.log_factors else {}

    def as_rows(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The encoded training data as the rows that batches are drawn from."""
        return x, y

    def start_from(self, x: Tensor, y: Tensor) -> None:
        """Set the constants and starting values that come from the training rows."""
        self.network.start_from(x)
        self.likelihood.start_from(y)

    def plate(self, batch: Tensor) -> pyro.plate:
        """These rows, as a batch out of all that were seen at build."""
        subsample = torch.arange(len(batch), device=batch.device)
        return pyro.plate(ROWS, self.layout.rows, subsample=subsample, dim=-1)

    def given(self, x: Tensor) -> Tensor:
        """Inputs in the shape and type that the network takes."""
        x = x.reshape(len(x), *self.layout.inputs or (0,))
        return x if self.layout.integer_inputs else x.to(self.priors.scale.dtype)

    def observed(self, y: Tensor | None) -> Tensor | None:
        """An outcome of shape (N,) would otherwise broadcast silently against (N, 1)."""
        if y is None:
            return None
        return y.reshape(len(y), self.likelihood.columns).to(self.priors.scale.dtype)

    def augment(self, y: Tensor) -> Tensor:
        """The outcomes as one training step should see them."""
        return y

    def network_inputs(self, x: Tensor, y: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """What the network is fed (rows × samples, ...), and log p(z)/q(z) (rows, samples).

        `noise` (rows or 1, samples, noise_size) is standard Normal. It becomes draws from the
        encoder if y is given, and from the prior otherwise.
        """
        return x, noise.new_zeros(len(x), 1)
