"""The deep recurrent Gaussian process (Mattos et al. 2016), trained by free simulation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import pyro
import torch
from pyro import poutine
from torch import Tensor

from zoo.contracts import Batch, Layout, TrainingDefaults, Weights
from zoo.errors import DataError
from zoo.models.gp.dynamics import Dynamics
from zoo.models.gp.stack import rows_given
from zoo.models.likelihood import Likelihood
from zoo.models.network_program import NetworkProgram
from zoo.models.priors import Priors
from zoo.models.program import LatentProgram, shortcut
from zoo.models.recipe import Recipe
from zoo.models.windows import cut, window
from zoo.options import require_count, require_one_of


class RecurrentModel(NetworkProgram, LatentProgram):
    """V ~ N(0, I);  εₜ ~ N(0, I);  yₜ ~ p(y | dynamics(V, first rows, controls, ε)).

    A row is a window, run free for `overlap` steps from its first `lags` (Doerr et al. 2018). Each
    step lies in that many windows, so each window counts for that much less. `model(x, y)` takes
    windows from `cut`, or a stretch of one sequence, (steps, controls) and (steps, outcomes).

    The states are integrated out by drawing one run of each window, so the log density is a lower
    bound. Errors in the dynamics pile up along a run, and are trained away.
    Without y, it simulates.
    """

    network: Dynamics

    def __init__(
        self, layout: Layout, dynamics: Dynamics, likelihood: Likelihood, horizon: int
    ) -> None:
        super().__init__(layout, Priors(dynamics.sites, "normal", 1.0, False), dynamics, likelihood)
        self.lags, self.overlap = dynamics.lags, horizon

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self._windows(x, y)
        weights, seen = self.global_model(), None if y is None else ~y.isnan().all(-1, keepdim=True)
        with self.plate(x), poutine.scale(scale=1 / self.overlap):
            mean, variance, cost = self.network.marginals(weights, x, seen)
            pyro.factor("cost", -cost)
            steps = rows_given(self.likelihood, mean, variance, observed=y is not None)
            return pyro.sample("y", steps.to_event(1), obs=y)

    def without_rows(self, *args: Any, **kwargs: Any) -> Any:
        x = self.layout.example().x.to(self.device)
        return super().without_rows(x, x[:, self.lags :, -self.likelihood.columns :])

    def local_guide(self, *args: Any, **kwargs: Any) -> None:
        """No site is per row. A guide is thus built on the weights alone."""

    @shortcut
    def simulate(self, weights: Weights, windows: Sequence[Tensor], pairs: int) -> Tensor:
        """All draws at once, with the runs' noise in opposite pairs."""
        draws = len(next(iter(weights.values())))

        def noise(*shape: int) -> Tensor:
            half = torch.randn(draws, pairs, *shape).to(windows[0])
            return torch.cat([torch.zeros_like(half[:, :1]), half, -half], 1)

        runs = [self.network.run_free(weights, own, noise) for own in windows]
        return torch.cat(runs, 2).transpose(1, 2)

    def _windows(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if x.dim() == 3:
            return x, y
        x, outcomes = (
            part.to(self.priors.scale.dtype) for part in _columns(x, x if y is None else y)
        )
        if y is None:
            return window(x, None, self.lags, self.likelihood.columns), None
        return cut(x, outcomes, [len(y)], self.lags, self.overlap)

    def as_rows(self, data: Batch) -> Batch:
        return Batch(*cut(data.x, data.y, self.layout.lengths, self.lags, self.overlap))

    @property
    def row_count(self) -> int:
        return sum(length - self.lags + self.overlap - 1 for length in self.layout.lengths)

    def defaults(self) -> TrainingDefaults:
        usual = super().defaults()
        return replace(usual, batch_size=8, members=4, stage=1000, doublings=0, kl_weights=(0.3,))

    def start_from(self, rows: Batch) -> None:
        """From windows."""
        self.network.start_from(rows.x[:: 1 + len(rows) // 1000])
        self.likelihood.start_from(rows.y[self.overlap - 1 :, 0])


def _columns(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if len(x) != len(y):
        raise DataError(f"x has {len(x)} rows and y has {len(y)}. They must match.")
    return x[:, None] if x.dim() == 1 else x, y[:, None] if y.dim() == 1 else y


@dataclass(frozen=True, kw_only=True)
class RecurrentGP(Recipe):
    """A deep recurrent Gaussian process, for sequences that controls drive.

    `zoo.fit` gives a `SequenceFit`.

    layers: how many latent autoregressive layers lie between the controls and the outcomes.
    lags: how many past controls the first layer reads, or past states if there are no controls. A
        simulation starts from that many rows.
    latent: the states in each layer.
    inducing: the inducing points in each layer.
    horizon: the steps that a training window runs free. It should span the slowest motion.
    likelihood: "normal" or "student-t".
    noise: a fixed standard deviation in the outcome's units, or "shared" or "per-column".
    """

    layers: int = 2
    lags: int = 10
    latent: int | str = "auto"
    inducing: int | str = "auto"
    horizon: int = 40

    guide: ClassVar[str] = "block-diagonal"
    reads_sequences: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of("likelihood", self.likelihood, ("auto", "normal", "student-t"))
        self._number_or("noise", "auto", "shared", "per-column")
        self._count_or_auto("latent")
        self._count_or_auto("inducing")
        for option in ("layers", "lags", "horizon"):
            require_count(option, getattr(self, option))
            self._set(**{option: int(getattr(self, option))})

    def layout(self, x: Tensor, y: Tensor, lengths: list[int], units: Any) -> Layout:
        """For sequences of these lengths, end to end in x (steps, controls) and y."""
        columns = y.shape[1]
        return Layout(
            rows=len(y),
            inputs=(self.lags + self.horizon, x.shape[1] + columns),
            families=(self.family(0),) * columns,
            classes=(0,) * columns,
            units=tuple(units),
            gaps=bool(y.isnan().any()),
            lengths=tuple(lengths),
        )

    def settle(self, layout: Layout, compact: bool = False) -> Self:
        latent = min(len(layout.families) + 1, 4) if isinstance(self.latent, str) else self.latent
        return self._settled(latent=latent, inducing=8 + 6 * latent, noise="per-column")

    def program(self, layout: Layout, learn_prior: bool = False) -> RecurrentModel:
        assert layout.inputs is not None
        outcomes, sizes = len(layout.families), (int(self.latent), int(self.inducing))
        dynamics = Dynamics(layout.inputs[1] - outcomes, outcomes, self.layers, self.lags, *sizes)
        return RecurrentModel(layout, dynamics, self.likelihood_for(layout), self.horizon)

    def build(self, x: Tensor, y: Tensor | None = None) -> RecurrentModel:
        """The plain Pyro model for one sequence of controls x and outcomes y, in their own units.

        `model(x, y)` takes any stretch of it. With no controls, x is (steps, 0).
        """
        if y is None:
            raise DataError(
                "RecurrentGP.build needs outcomes y. With no controls, x is (steps, 0)."
            )
        x, y = (part.float() for part in _columns(x, y))
        layout = self.layout(x, y, [len(y)], [1.0] * y.shape[1])
        model = self.settle(layout).program(layout).to(x.device)
        model.start_from(model.as_rows(Batch(x, y)))
        return model
