"""The deep recurrent Gaussian process (Mattos et al. 2016), trained by free simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self, cast

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn.functional import pad

from zoo.core.encoding import TrainingData, scales
from zoo.core.network_program import NetworkProgram
from zoo.core.priors import Priors
from zoo.core.program import LatentProgram, shortcut
from zoo.core.schedule import Schedule
from zoo.data import Schema
from zoo.data.batch import Batch, Layout, Weights
from zoo.data.frames import at_most
from zoo.data.roles import refuse_roles
from zoo.data.source import Source
from zoo.errors import COUNT, NUMBER, DataError, one_of
from zoo.inference.holdout import Fold, Holdout, Score, calibrate
from zoo.inference.loop import TrainingLoop
from zoo.inference.minibatch import MinibatchSVI
from zoo.inference.pipeline import Inference, Method, Options, RowProblem
from zoo.likelihoods.likelihood import Likelihood
from zoo.models.gp.stack import rows_given
from zoo.models.recipe import Recipe
from zoo.models.series.dynamics import Dynamics
from zoo.models.series.fit import SequenceFit
from zoo.models.series.reading import read_sequences
from zoo.models.series.simulation import Simulation, window_after
from zoo.models.series.windows import apart, cut, disturbed, filled, spans
from zoo.predictive.held_out import HeldOutPredictions
from zoo.results.fit import Fit
from zoo.results.record import Record

_ORIGINS = 4
"""Of the backtests in a tail. More show coverage by horizon better, and each is a simulation."""


class RecurrentModel(NetworkProgram, LatentProgram):
    """V ~ N(0, I);  εₜ ~ N(0, I);  yₜ ~ p(y | dynamics(V, first rows, controls, ε)).

    A row is a window, run free for `overlap` steps from its first `lags` (Doerr et al. 2018). Each
    step lies in that many windows, so each window counts for that much less. `model(x, y)` takes
    windows from `cut`, or a stretch of one sequence, (steps, controls) and (steps, outcomes).

    The states are integrated out by drawing one run of each window, so the log density is a lower
    bound. Errors in the dynamics pile up along a run, and are trained away.
    Without y, it simulates.

    With a linear system, what the run leaves unexplained is a disturbance that builds up as that
    system's does, times a learned factor. Each step is scored by its own marginal, as it is
    simulated: the joint density would reward predicting one step ahead instead.
    """

    network: Dynamics
    growth: Tensor
    """The variance of the linear system's disturbance along a window."""

    def __init__(
        self, layout: Layout, dynamics: Dynamics, likelihood: Likelihood, horizon: int
    ) -> None:
        super().__init__(layout, Priors(dynamics.sites, "normal", 1.0, False), dynamics, likelihood)
        self.lags, self.overlap = dynamics.lags, horizon
        if dynamics.linear:
            self.log_disturbance = nn.Parameter(torch.zeros(likelihood.columns))
            self.register_buffer("growth", torch.zeros(horizon, likelihood.columns))

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y = self._windows(x, y)
        weights, seen = self.global_model(), None if y is None else ~y.isnan().all(-1, keepdim=True)
        with self.plate(x), poutine.scale(scale=1 / self.overlap):
            mean, variance, cost = self.network.marginals(weights, x, seen)
            pyro.factor("cost", -cost)
            likelihood = self.likelihood
            if self.network.linear:
                likelihood = disturbed(likelihood, self.disturbance_variance(mean.shape[1]))
            steps = rows_given(likelihood, mean, variance, observed=y is not None)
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

        runs = [self.network.run_free(weights, each, noise) for each in windows]
        return torch.cat(runs, 2).transpose(1, 2)

    def disturbance_variance(self, steps: int) -> Tensor:
        """(steps, outcomes), from the start of a run."""
        linear = self.network.linear
        if not linear:
            return torch.zeros(steps, self.likelihood.columns, device=self.device)
        growth = self.growth if steps == self.overlap else linear.variance(steps).to(self.growth)
        return (2 * self.log_disturbance).exp() * growth

    def disturbances(self, noise: Tensor) -> Tensor:
        """The paths that standard Normal noise (runs, steps, outcomes) stands for."""
        linear = self.network.linear
        return self.log_disturbance.exp() * linear.response(noise) if linear else 0 * noise

    def window(self, controls: Tensor, past: Batch | None) -> Tensor:
        """The one window that runs on from at least `lags` steps, or else from steady controls."""
        steps = pad(controls.to(self.device), (0, self.likelihood.columns), value=torch.nan)
        history, levels = steps[:1].expand(self.lags, -1), None
        if past is not None:
            past, linear = past.to(self.device), self.network.linear
            y = linear.filled(past) if linear else filled(past.y)
            history = torch.cat([past.x, y], 1)[-self.lags :]
            levels = linear.levels(past)[-1:] if linear else None
        return self._forecast(torch.cat([history, steps])[None], levels)

    def _forecast(self, x: Tensor, levels: Tensor | None = None) -> Tensor:
        """The windows, with the linear system's forecasts between the controls and outcomes."""
        linear = self.network.linear
        if not linear or x.shape[-1] > len(linear.centre):
            return x
        levels = x.new_zeros(len(x), linear.outcomes) if levels is None else levels
        controls, outcomes = x.split([linear.controls, linear.outcomes], -1)
        return torch.cat([controls, linear.forecast(x, levels), outcomes], -1)

    def _cut(self, data: Batch, lengths: Sequence[int]) -> Batch:
        x, y = cut(data.x, data.y, lengths, self.lags, self.overlap)
        if not (linear := self.network.linear):
            return Batch(x, y)
        if data.y.isnan().any():
            whole = torch.cat([linear.filled(sequence) for sequence in apart(data, lengths)])
            x = cut(data.x, whole, lengths, self.lags, self.overlap)[0]
        levels = [
            linear.levels(sequence)[spans(len(sequence), self.lags, self.overlap)[0] - self.lags]
            for sequence in apart(data, lengths)
        ]
        return Batch(self._forecast(x, torch.cat(levels)), y)

    def _windows(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if x.dim() == 3:
            return self._forecast(x), y
        x, outcomes = (
            part.to(self.priors.scale.dtype) for part in _columns(x, x if y is None else y)
        )
        if y is None:
            return self.window(x, None), None
        rows = self._cut(Batch(x, outcomes), [len(y)])
        return rows.x, rows.y

    def as_rows(self, data: Batch) -> Batch:
        return self._cut(data, self.layout.lengths)

    @property
    def row_count(self) -> int:
        return sum(length - self.lags + self.overlap - 1 for length in self.layout.lengths)

    def schedule(self) -> Schedule:
        """Nearby errors are alike and count for too much, so the layers can learn a disturbance.

        So the KL weight rises tenfold from cycle to cycle. Under the heaviest the layers fall
        silent, which leaves the linear system. A short tail's score is noisy, so a heavier weight
        is kept unless it scores clearly worse.
        """
        usual = replace(
            super().schedule(),
            batch_size=8,
            members=4,
            cycles=(1000,),
            patience=None,
            regularisers={"kl_weight": 0.3, "p": 0.003},
            factor=10.0,
            tie=0.02,
            untuned={"p": 0.1},
        )
        if not (network := self.network).linear:
            return usual.fixing(kl_weight=0.3)
        left = network.gain / network.spread[network.controls :]
        gained = -left.where(left > 0, 1.0).log().sum()
        return replace(usual, cycles=(1000, 500, 500), head_start=gained)

    def start_from(self, rows: Batch) -> None:
        """From the sequences end to end."""
        self.likelihood.start_from(rows.y)
        if linear := self.network.linear:
            linear.choose(apart(rows, self.layout.lengths))
            linear.stand_back(self.overlap)
            self.growth[:] = linear.variance(self.overlap)
            for family in self.likelihood.families:
                if isinstance(noise := family.log_noise, nn.Parameter):
                    start = (self.growth[0] / 4 + 1e-12).log() / 2
                    noise.data[:] = start if len(noise) > 1 else start.max()
        self.network.start_from(at_most(1000, self.as_rows(rows).x))


def _columns(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if len(x) != len(y):
        raise DataError(f"x has {len(x)} rows and y has {len(y)}. They must match.")
    return x[:, None] if x.dim() == 1 else x, y[:, None] if y.dim() == 1 else y


class Tails(Holdout):
    """The end of each sequence is held out, and scored by simulating it.

    Windows overlap, so a random fold of them would hold nothing that training had not seen.
    """

    def __init__(
        self, data: Batch, loop: TrainingLoop, schedule: Schedule, _: Batch | None
    ) -> None:
        """The data is the sequences end to end, from which the loop's windows were cut."""
        self._data, self._models = data, [cast(RecurrentModel, m.model) for m in loop.members]
        self._sequences = apart(data, self._models[0].layout.lengths)
        super().__init__(loop, schedule)

    def split(self) -> list[Fold]:
        model, members, kept, cuts = self._models[0], self.loop.members, [], []
        for sequence in self._sequences:
            length = len(sequence)
            held_out = round(length * self.schedule.held_out / len(self._data))
            cuts.append((sequence, first := max(length - held_out, model.lags + 1)))
            kept.append(spans(length, model.lags, model.overlap)[1] <= first)
        y = torch.cat([sequence.y[first:] for sequence, first in cuts])
        if y.isnan().all():
            return []
        self.loop.loader.train_on([torch.cat(kept).nonzero()[:, 0]] * len(members))
        self._refit([sequence[:first] for sequence, first in cuts])
        self._tails = [(sequence, first) for sequence, first in cuts if first < len(sequence)]
        self._windows = [window_after(model, *tail) for tail in self._tails]
        return [Fold(members, Batch(torch.arange(len(y)), y))]

    def _refit(self, sequences: list[Batch]) -> None:
        """What least squares fits must not see the ends before they are scored either."""
        for model in self._models:
            if model.network.linear:
                model.network.linear.refit(sequences)
        windows = self._models[0].as_rows(self._data).x
        for rows in (self.loop.data, self.loop.loader.data):
            rows.x.copy_(windows)

    def score(self, widen: Tensor) -> Score:
        """The noise is never narrowed: a tail is short, and its errors are alike."""
        members, rows = self.folds[0]
        simulation = Simulation(members, self._windows, 4 * len(members))
        widen, total = calibrate(
            members, lambda: simulation.mixture(rows).cell_log_prob(rows.y).sum(0), least=1.0
        )
        return Score(float(total.nan_to_num(-1e6).sum()) / len(rows), widen)

    def assess(self, widen: Tensor) -> tuple[HeldOutPredictions, Tensor]:
        """The predictions are from before any widening, which would pass by construction.

        They include runs from several origins in the last tail, with its steps for times.
        """
        (members, rows), (sequence, first) = self.folds[0], self._tails[-1]
        predictions = Simulation(members, self._windows).held_out(rows.y)
        origins = range(first, len(sequence), -(-(len(sequence) - first) // _ORIGINS))
        windows = [window_after(self._models[0], sequence, at) for at in origins]
        time = np.concatenate([np.arange(at, len(sequence)) for at in origins])
        origin = np.repeat(origins, len(sequence) - np.array(origins))
        pit = Simulation(members, windows, 4 * len(members)).held_out(sequence.y[time])["pit"]
        self._refit(self._sequences)
        return predictions | {"backtest_pit": pit, "time": time, "origin": origin}, widen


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
    linear: whether the layers add to the best linear system. "auto" does so for up to 4 outcomes.
    likelihood: "normal" or "student-t".
    noise: a fixed standard deviation in the outcome's units, or "shared" or "per-column".
    """

    likelihood: Annotated[str, one_of("auto", "normal", "student-t")] = "auto"
    noise: Annotated[float | str, NUMBER, one_of("auto", "shared", "per-column")] = "auto"
    layers: Annotated[int, COUNT] = 2
    lags: Annotated[int, COUNT] = 10
    latent: Annotated[int | str, COUNT, "auto"] = "auto"
    inducing: Annotated[int | str, COUNT, "auto"] = "auto"
    horizon: Annotated[int, COUNT] = 40
    linear: Annotated[bool | str, True, False, "auto"] = "auto"

    guide: ClassVar[str] = "block-diagonal"

    def prepare(self, source: Source, method: Method, options: Options) -> RowProblem:
        refuse_roles(source.roles.keys() - {"time"})
        if source.validation is not None:
            raise DataError(
                "`validation` takes rows only for a table or images. Give a share of them."
            )
        return super().prepare(source, method, options)

    @property
    def most_rows_held(self) -> float:
        return math.inf

    def describe(self, source: Source) -> TrainingData:
        schema, rows, lengths = read_sequences(source, self.lags)
        layout = self.layout(rows.x, rows.y, lengths, scales(schema.outcomes).tolist())
        return TrainingData(schema, replace(layout, standardized=bool(source.standardize)), rows)

    def check_folds(self) -> None:
        raise DataError("Random folds would break a sequence. Use evaluate on later rows.")

    def inference(self, problem: RowProblem) -> Inference:
        return MinibatchSVI(partial(Tails, problem.data.rows))

    def kept_rows(self, schema: Schema) -> str | None:
        forecasts = schema.inputs is None and "time" in dict(schema.roles)
        return "A forecast runs on from the last training rows" if forecasts else None

    def wrap(self, record: Record) -> Fit:
        return SequenceFit(record)

    def layout(self, x: Tensor, y: Tensor, lengths: list[int], units: Any) -> Layout:
        """For sequences of these lengths, end to end in x (steps, controls) and y."""
        columns, ends = y.shape[1], x.aminmax(dim=0) if x.numel() else ()
        return Layout(
            rows=len(y),
            inputs=(self.lags + self.horizon, x.shape[1] + columns),
            families=(self.family(0),) * columns,
            classes=(0,) * columns,
            units=tuple(units),
            missing=bool(y.isnan().any()),
            lengths=tuple(lengths),
            control_range=tuple((*row.tolist(),) for row in ends),
        )

    def resolve_defaults(self, layout: Layout, compact: bool = False) -> Self:
        outcomes = len(layout.families)
        latent = min(outcomes + 1, 4) if isinstance(self.latent, str) else self.latent
        sizes = {"latent": latent, "inducing": 8 + 6 * latent}
        return self._resolved(**sizes, noise="per-column", linear=outcomes <= 4)

    def program(self, layout: Layout, learn_prior: bool = False) -> RecurrentModel:
        assert layout.inputs is not None
        outcomes, sizes = len(layout.families), (int(self.latent), int(self.inducing))
        controls, linear = layout.inputs[1] - outcomes, bool(self.linear)
        dynamics = Dynamics(controls, outcomes, self.layers, self.lags, *sizes, linear)
        dynamics.control_range = layout.control_range if linear else ()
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
        model = self.resolve_defaults(layout).program(layout).to(x.device)
        model.start_from(Batch(x, y))
        return model
