"""`zoo.fit` for a GP whose function can be integrated out: when it is, how, and how it is judged.

Only a few hyperparameters are then unknown, so the Gaussian fit or NUTS takes all rows at once.
"""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from guides.catalogue import Choice
from zoo.core.encoding import TrainingData
from zoo.core.handlers import traced
from zoo.core.member import Member, MemberSpec, chain_draws
from zoo.data import Table
from zoo.data.batch import Batch
from zoo.data.dates import DAY
from zoo.data.rows import RowSource
from zoo.data.source import Source
from zoo.data.spelling import listing
from zoo.diagnostics import Check, checks, horizons, outcomes
from zoo.diagnostics.diagnosis import inapplicable
from zoo.errors import DataError, Notice, TrainingError, notify
from zoo.inference.density import Chains
from zoo.inference.draws import Draws, RecipeDensity, chain_guide
from zoo.inference.gaussian import GaussianFit, Normal, curvature, lbfgs, opposite_pairs, rounds
from zoo.inference.loop import TrainingLoop
from zoo.inference.pipeline import Inference, Method, Options, Posterior, Problem, RowProblem
from zoo.inference.training import train
from zoo.models.gp.averaging import LATEST, UNSETTLED, Averaged, averaged
from zoo.models.gp.exact import ExactModel
from zoo.models.gp.predictive import mixture_of
from zoo.models.gp.series import SeriesModel, as_series, series_column
from zoo.models.recipe import Recipe, validation_rows
from zoo.predictive.held_out import HeldOutPredictions, gather, shuffled, spread_out
from zoo.predictive.mixture import Mixture
from zoo.predictive.posterior import PosteriorPredictive
from zoo.results import forecasting, paths
from zoo.results.explaining import table_of
from zoo.results.outcome_fit import OutcomeFit
from zoo.results.parameters import DRAWS
from zoo.results.record import Record
from zoo.runtime.isolation import cached_property, isolated

_CLOSELY = 0.005
"""Nats a hyperparameter at which the Gaussian fit stops. Less would take more rounds."""
_RESTARTS = 8
"""The most times that L-BFGS starts again in the units of the curvature where it stalled."""
_DRAWS = 24
"""Of the hyperparameters, for the diagnosis. More are smoother, and each factorises the kernel."""
_TESTED, _MOST_AHEAD = 32, 1000
"""The most series that are backtested, and rows that are scored after each origin. More would
steady the verdicts, and slow every fit."""
_COUNTABLE, _REMOTE = 1e6, 1e3
"""Whole numbers beyond the first are taken as amounts, and an outcome that is so many times its
range above zero as any real number. Further on, float32 could not tell its values apart."""
_MOST_KURTOSIS = 4.0
"""Of the errors, where a Normal's is 3. Above it, robustness is worth more than exactness."""
_SHARPEST = 2e-3
"""SVI throws a hyperparameter that is known better than this, as a period is, off its peak."""
_MOST_UPDATED_ROWS = 2000
"""Updates may take an exact GP this far past its usual size, at a cost cubic in the rows."""
_NOT_FINITE = "The GP's evidence is not finite. Rescale the columns, or fix less."


@dataclass(eq=False)
class ExactDensity(RecipeDensity):
    """log p(rows | θ) / kl_weight + log p(θ), for hyperparameters θ with a Normal prior."""

    spec: MemberSpec
    model: ExactModel
    rows: Batch
    kl_weight: float
    seed: int

    def __post_init__(self) -> None:
        self.shapes = self.model.sites.shapes

    @classmethod
    def of(cls, spec: MemberSpec, rows: Batch, options: Options) -> Self:
        with isolated(options.seed):
            model = spec.recipe.program(spec.layout).eval()
            model.start_from(rows)
        return cls(spec, model, rows, options.kl_weight_or(1.0), int(options.seed))

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        (mean, sd), (evidence, grads) = self.model.prior, self.model.evidence(points, self.rows)
        return self._with_prior(points, evidence), grads / self.kl_weight - (points - mean) / sd**2

    def _with_prior(self, points: Tensor, evidence: Tensor) -> Tensor:
        mean, sd = self.model.prior
        values = evidence / self.kl_weight - ((points - mean) / sd).square().sum(1) / 2
        return values.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def log_likelihood(self, points: Tensor, log_density: Tensor) -> Tensor:
        return self.kl_weight * (log_density - self._with_prior(points, torch.zeros(())))

    @cached_property
    def mode(self) -> Normal:
        """With the Laplace approximation as its spread and its `elbo`."""

        def score(points: Tensor) -> Tensor:
            return self._with_prior(points, self.model.evidence(points, self.rows, False)[0])

        sd, still = self.model.prior[1], torch.zeros_like(self.model.prior[:1])
        starts = [Normal(point, sd / 5) for point in self.model.starts(self.rows, score)]
        found = (lbfgs(self, start, still, 100, 0.01) for start in starts)
        best = max(found, key=lambda normal: normal.elbo)
        if best.elbo == -torch.inf:
            raise TrainingError(_NOT_FINITE)
        # A period can be 10,000 times sharper than the rest, which stalls L-BFGS far from the mode.
        for _ in range(_RESTARTS):
            values, axes = self._curvature(best.loc)
            height = best.elbo - float(best.log_volume + values.log().sum() / 2)
            peak = Normal(best.loc, (axes * values.rsqrt()).T * sd, height)
            best = lbfgs(self, peak, still, 100, 0.1)
            if best.elbo < height + float(sd.log().sum()) + 1:  # `lbfgs` counts the prior's units
                break
        return peak

    def _curvature(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """In units of the prior's deviations, and nowhere below half the prior's own."""
        values, axes = curvature(self, Normal(point, self.model.prior[1]), 1e-4)
        return values.clamp(min=0.5), axes

    @cached_property
    def _rounds(self) -> list[Normal]:
        """The rounds of the Gaussian fit. They see the cliffs that the mode's curvature misses."""
        noise = opposite_pairs(self.size, 12, dense=True)
        found = rounds(self, self.mode, noise, _CLOSELY * self.size)
        if not (finite := [normal for normal in found if normal.elbo > -torch.inf]):
            raise TrainingError(_NOT_FINITE)
        return finite

    @cached_property
    def normals(self) -> list[Normal]:
        """A guide that is trained as a point starts from the mode itself."""
        return self._rounds[-1:] if self.spec.choice.entry.has_density else [self.mode]

    def posterior(self, chains: Chains, sampler: str) -> Posterior:
        self.model.start[:] = chains.points.mean((0, 1))
        return super().posterior(chains, sampler)

    def settings(self) -> dict[str, Any]:
        fixed = {"prior_scale": 1.0, "beta_nll": 0.0, "batch_size": len(self.rows)}
        return super().settings() | fixed

    def guided(self, normals: list[Normal], options: Options) -> Posterior:
        """With no `steps`, the full-rank guide is the Gaussian fit itself. Others train from it."""
        self.model.start[:] = normals[0].loc
        count = options.members_or(1)
        members = [self._member() for _ in range(count)]
        lr, interrupted = float(options.lr or self.model.schedule().lr), False
        if self._is_solved(options):
            history, verdict = self._solved(members)
        else:
            history, verdict, interrupted = self._trained(members, options, lr)
        for model, member in [(self.model, members[0]), *((m.model, m) for m in members)]:
            model.start[:] = torch.cat([*member.mean_weights().values()], 1)[0]
        settings = {"guide": self.spec.choice.name, "members": count, "lr": lr}
        settings |= {"steps": len(history["loss"]), "interrupted": interrupted}
        return Posterior(members, self.settings() | settings, history, verdict)

    def _is_solved(self, options: Options) -> bool:
        return self.spec.choice.name == "full-rank" and not options.steps

    @torch.no_grad()
    def _member(self) -> Member:
        model = copy.deepcopy(self.model)
        try:
            guide = self.spec.choice.build(model, self.size, model.schedule().init_scale)
            member = Member(model, guide)
            member.example().run(guide)  # a guide makes its parameters in its first call
        except ValueError as error:
            raise DataError(str(error)) from error
        return member.eval()

    def _solved(self, members: list[Member]) -> tuple[dict[str, np.ndarray], Check]:
        path = self._rounds
        lower = torch.linalg.cholesky(path[-1].factor.T @ path[-1].factor).float()
        for member in members:
            member.guide.scale = lower.diagonal().clone()
            member.guide.scale_tril = lower / lower.diagonal()[:, None]
        columns = np.array([self._terms(normal) for normal in path], np.float32).T
        history = dict(zip(("loss", "likelihood", "local_kl", "kl"), columns, strict=True))
        return history, checks.stopped_improving(path[-1].elbo - path[-2:][0].elbo, 0.5, len(path))

    def _terms(self, normal: Normal) -> tuple[float, ...]:
        """As the training loop reports them."""
        (mean, sd), rows = self.model.prior, len(self.rows)
        squares = (((normal.loc - mean) / sd).square() + (normal.sd / sd).square()).sum() / 2
        kl = float(squares - len(sd) / 2 + sd.log().sum() - normal.log_volume)
        likelihood = self.kl_weight * float(normal.elbo - normal.log_volume + squares) / rows
        return self.kl_weight * kl / rows - likelihood, likelihood, 0.0, kl

    def _trained(
        self, members: list[Member], options: Options, lr: float
    ) -> tuple[dict[str, np.ndarray], Check, bool]:
        rows, sd, seed = self.rows, self.model.prior[1], int(options.seed)
        schedule = replace(self.model.schedule(), lr=lr).fixing(kl_weight=self.kl_weight)
        with tqdm(desc="training", unit=" steps", disable=not options.progress, leave=False) as bar:
            run = TrainingLoop(
                members, RowSource(rows), batch_size=len(rows), path="eager", seed=seed, bar=bar
            )
            interrupted = train(run, schedule.lasting(options.steps)).interrupted

        def less_the_prior(point: Tensor, _: Any) -> Tensor:
            values, axes = self._curvature(point.double())
            return (axes * (values - 1)) @ axes.T / sd / sd[:, None]

        for member in members:
            with torch.no_grad():
                member.shared.set_curvature(less_the_prior, traced(member.model, member.example()))
        verdict = checks.convergence(run.history["loss"])
        if interrupted:
            notify(message := f"Training was interrupted after {run.steps:,} steps.")
            verdict = replace(verdict, passed=False, message=message)
        return dict(run.history), verdict, interrupted


class SeriesDensity(ExactDensity):
    """Of a `SeriesModel`. Its importance draws are the default posterior, and start any other."""

    model: SeriesModel

    @cached_property
    def averaged(self) -> Averaged:
        with isolated(self.seed):
            return averaged(self.model, self.kl_weight)

    @cached_property
    def normals(self) -> list[Normal]:
        points = self.model.flat(self.averaged.points)
        return [Normal(points.mean(0), points.std(0).maximum(self.model.prior[1] / 100))]

    def _is_solved(self, options: Options) -> bool:
        return self.spec.choice.family is Draws

    def _solved(self, members: list[Member]) -> tuple[dict[str, np.ndarray], Check]:
        for member in members:
            member.guide.weights[:] = self.model.flat(self.averaged.points)
        evidence = self.averaged.evidence
        loss = -evidence * self.model.layout.series / len(self.rows)
        history = {"loss": loss, "likelihood": -loss, "local_kl": 0 * loss, "kl": 0 * loss}
        return history, checks.stopped_improving(evidence[-1] - evidence[-2], UNSETTLED, len(loss))

    def settings(self) -> dict[str, Any]:
        found = super().settings()
        return found | {"likelihood": "log-normal" if found["power"] < 0.5 else "normal"}

    def guided(self, normals: list[Normal], options: Options) -> Posterior:
        if not self._is_solved(options):
            return super().guided(normals, options)
        choice = Choice(Draws, {"count": len(self.averaged.points), "resampled": True})
        self.spec = replace(self.spec, choice=choice)
        found = super().guided(normals, options)
        return replace(found, settings=found.settings | {"guide": "importance"}, spec=self.spec)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExactProblem(RowProblem):
    """Its density comes with it, since the evidence at the mode has chosen the likelihood."""

    exact: ExactDensity

    def density(self, options: Options) -> ExactDensity:
        return self.exact


class ExactGaussianFit(GaussianFit):
    """The zoo chose it and the user did not, so options for minibatches pass without a notice."""

    def honoured(self, options: Options) -> Options:
        return options

    def run(self, problem: Problem, options: Options, start: Posterior | None = None) -> Posterior:
        solved = start is not None and start.settings["guide"] == "full-rank"
        return super().run(problem, replace(options, steps=None) if solved else options)


def exact_problem(
    model: Any, source: Source, given: TrainingData, method: Method, options: Options
) -> ExactProblem | None:
    """The problem, or None if the model or an option calls for minibatches."""
    if given.source.streamed or not (found := model.as_exact(given.layout)):
        return None
    (recipe, series), first = found, given.layout.families[0]
    sampled = isinstance(method, Inference)
    asked = {
        "batch_size": (options.batch_size or given.batch_size or math.inf) < given.layout.rows,
        "validation": options.validation not in ("auto", 0) and source.validation is None,
    }
    unused = [option for option, was in asked.items() if was and not sampled]
    if not (families := _families(model, given, series)) or (unused and not series):
        return None
    if unused:
        notify(f"A series is fitted whole and backtested, so {listing(unused)} is ignored.")
    usual = chain_guide() if series else Choice.of("full-rank")
    choice = chain_guide() if isinstance(method, Inference) else method or usual
    if series and (name := series_column(given)):
        notify(f"Times repeat and {name!r} tells the series apart, so it is taken as `group`.")
        source, first = replace(source, roles={**source.roles, "group": name}), None
    candidates = list[ExactProblem]()
    for family in families:
        with warnings.catch_warnings(action="ignore", category=Notice):
            data = given
            if family != first:
                data = replace(model, likelihood=family).read(source, options, whole=True)
        spec = MemberSpec(recipe, data.layout, choice, False)
        candidates.append(_posed(spec, data, options, series))
    if series:
        return replace(candidates[0], validation=validation_rows(source, data))
    best = max(candidates, key=lambda problem: _evidence(problem.exact))
    if first == "student-t" and _has_outliers(best.exact):
        return None
    by_svi = not sampled and (options.steps or choice.name != "full-rank")
    if by_svi and best.exact.mode.sd.min() < _SHARPEST:
        return None
    return replace(best, validation=validation_rows(source, best.data))


def extended_exactly(problem: RowProblem, options: Options, found: Any) -> ExactProblem:
    """For `fit.update`, which starts again. `found` is what `as_exact` says of a new fit."""
    spec, rows = problem.spec, problem.data.rows
    if rows.sample_weight is not None:
        raise DataError("An exact GP takes no weights. Fit anew with `sample_weight`.")
    if len(rows) > _MOST_UPDATED_ROWS and not found:
        raise DataError(f"{len(rows):,} rows are too many for this exact GP. Fit anew.")
    return _posed(spec, problem.data, options, bool(found and found[1]))


def _posed(spec: MemberSpec, data: TrainingData, options: Options, series: bool) -> ExactProblem:
    if not series:
        return ExactProblem(spec, data, exact=ExactDensity.of(spec, data.rows, options))
    spec = replace(spec, layout=as_series(data, spec.recipe.likelihood == "auto"))
    return ExactProblem(spec, data, exact=SeriesDensity.of(spec, data.rows, options))


def _families(model: Recipe, given: TrainingData, series: bool) -> list[str]:
    """Those whose evidence is compared. For series, the one that has the outcome's support."""
    first, table = given.layout.families[0], given.schema.outcomes
    assert isinstance(table, Table)
    low, high, whole = table.columns[0].low, table.columns[0].high, table.columns[0].whole
    if (model.likelihood, model.noise) != ("auto", "auto"):
        return [first] if first in ("normal", "log-normal") else []
    if series and (low < 0 or low > _REMOTE * (high - low) or not (low or 1e-9 < high < 1e12)):
        return ["normal"]
    if series:
        return ["poisson" if whole and high < _COUNTABLE else "log-normal" if low else "flexible"]
    if low > 0 and first == "log-normal":
        return ["normal", "log-normal"]
    return ["normal"] if first in ("normal", "student-t") else []


def _evidence(density: ExactDensity) -> float:
    """In the user's units."""
    layout = density.spec.layout
    return density.mode.elbo - layout.rows * math.log(layout.units[0]) / density.kl_weight


@torch.no_grad()
def _has_outliers(density: ExactDensity) -> bool:
    """Whether errors are mostly noise, and heavy-tailed. A sharp function's are only the latter."""
    (mean, sd), (_, noise) = (f[0].T for f in density.model.left_out(density.mode.loc[None]))
    squares = ((density.rows.y[:, 0] - mean) / sd).square()
    heavy = squares.square().mean() > _MOST_KURTOSIS * squares.mean().square()
    return bool(heavy and (noise / sd).square().median() > 0.5 and noise.min() > 0.02)


class ExactFit(OutcomeFit):
    """A fit of an exact GP, which holds its training rows even if it was saved without them."""

    @property
    def _training_rows(self) -> Batch:
        rows: Batch = self._record.data or self.model.rows
        if rows.time is not None or not self.model.layout.clock:
            return rows
        table, at = table_of(self.schema), self.model.layout.clock[0]
        times = table.columns[table.owners[at]].decode(rows.x[:, at].numpy())
        return replace(rows, time=torch.as_tensor(times))

    def _parameters(self) -> dict[str, Tensor]:
        """A date's lengths are in days. Where a column has several values, they are numbered."""
        table, members = table_of(self.schema), self._record.members
        columns, found = [table.columns[at] for at in table.owners], dict[str, Tensor]()
        points = PosteriorPredictive(members, chain_draws(members) or DRAWS).points()
        dated = [c.kind == "date" and c not in columns[:at] for at, c in enumerate(columns)]
        for name, draws in self.model.described(
            points, torch.tensor(dated) * (DAY - 1) + 1
        ).items():
            by_input = name in ("lengthscale", "period")
            labels = [f"{name}[{c.name}]" for c in columns] if by_input else [name]
            if groups := dict(self.schema.roles).get("group"):
                found |= {f"{name}[{g}]": draws[:, at] for at, g in enumerate(groups.classes)}
                continue
            labels *= draws.shape[1] // len(labels)
            for at, label in enumerate(labels):
                number = f" {labels[: at + 1].count(label)}" * (labels.count(label) > 1)
                found[label + number] = draws[:, at]
        return found

    def _on_training_rows(self, rows: Batch, held: HeldOutPredictions | None) -> HeldOutPredictions:
        """It passes through its own rows, so they would say nothing of new ones."""
        return held or super()._on_training_rows(rows, held)

    def _judge(self, predictions: HeldOutPredictions, seen: bool = False) -> list[Check]:
        if "time" not in predictions:
            return super()._judge(predictions, seen)
        # The errors of one forecast are far from independent.
        pit, *times = (predictions[name] for name in ("pit", "time", "origin"))
        signal = forecasting.against_naive(self._record, predictions)
        return [horizons.calibration(pit), horizons.coverage(pit, *times), signal]

    def _dependence(self, predictions: HeldOutPredictions) -> dict[str, np.ndarray]:
        """Within a series, its paths are those of the GP itself."""
        return paths.shared_error(predictions)

    def _elbo(self) -> float:
        return math.nan if self.settings["guide"] == "importance" else super()._elbo()

    def _plain_normals(self) -> list[int]:
        return []

    def _no_density(self) -> str:
        return "an exact GP's rows are not independent given its kernel"

    def _is_series(self, data: Any) -> bool:
        return self._runs_in_time if data is not None else super()._is_series(data)

    def _generates_together(self, rows: Batch) -> bool:
        return True

    def _quick_posterior(self, rows: Batch) -> PosteriorPredictive:
        return self._posterior(min(_DRAWS, self.model.usual_draws), 0)


class _Known(PosteriorPredictive):
    """Outputs (draws, rows, width) already worked out. A row's only input is its number."""

    def __init__(self, members: list[Member], f: Tensor) -> None:
        super().__init__(members[:1], len(f))
        self._f = f

    def mixture(self, rows: Batch, encoded: bool = False, noise: Tensor | None = None) -> Mixture:
        return mixture_of(self.members[0].model.likelihood, self._f[:, rows.x])


def _gathered(members: list[Member], f: Tensor, y: Tensor, **more: Tensor) -> HeldOutPredictions:
    rows = Batch(torch.arange(len(y)), y)
    found = gather(members, rows, posterior=_Known(members, f))
    return found | {
        name: shuffled(Batch(column, y), len(y)).x.numpy() for name, column in more.items()
    }


@torch.no_grad()
def judged(record: Record, density: ExactDensity, held: Batch | None) -> ExactFit:
    """With a diagnosis from rows that were left out, or for a series from backtests."""
    members, rows, model = record.members, density.rows, density.model
    draws = 1 if members[0].shared.is_point else min(_DRAWS, model.usual_draws)
    points = PosteriorPredictive(members, draws).points()
    found = [inapplicable("overfitting", "the function is integrated out, not fitted")]
    if held is not None:
        predictions = gather(members, held)
    elif isinstance(density, SeriesDensity):
        predictions = _backtests(members, density)
    else:
        predictions = _gathered(members, f := model.left_out(points)[0], rows.y)
        predictions["left_out"] = mixture_of(model.likelihood, f).log_prob(rows.y).numpy()
    if isinstance(density, SeriesDensity):  # Only the errors one step ahead are independent.
        each = density.model.each(rows)
        latest = [each[series][-LATEST:] for series in density.averaged.tested[:_TESTED]]
        settled = torch.cat([torch.arange(len(at)) >= len(at) // 5 for at in latest])
        rows = rows[torch.cat(latest)]
        with isolated(0):
            pit = mixture_of(model.likelihood, model.one_by_one(points, rows)).pit(rows.y)
        found.append(outcomes.residual_shape(pit[settled, 0].numpy()))
    fit = ExactFit(record)
    fit._run_diagnostics(predictions)
    record.held_out.extend(found)
    return fit


def _backtests(members: list[Member], density: SeriesDensity) -> HeldOutPredictions:
    """Forecasts from each origin, by candidates that are weighed on the rows before it alone."""
    rows, model, found = density.rows, density.model, density.averaged
    steps, each = model.process.steps(model.placed(rows.x)), model.each(rows)
    time: Any = rows.time
    parts, draws = [], min(_DRAWS, 1 + len(found.points) // 4)
    for origins, early in zip(found.origins, found.early[:, :draws], strict=True):
        points, origin, before = found.points[:draws].clone(), torch.full_like(time, math.nan), []
        points.unflatten(1, (-1, model.layout.series))[:, :, found.tested] = early.transpose(1, 2)
        for series, start in zip(found.tested[:_TESTED], origins, strict=False):
            at = each[series]
            later = at[steps[at] >= start][: 1 + min(len(at), LATEST) // 5]
            origin[later] = time[later[:1]]
            before.append(at[steps[at] < start][-4 * LATEST :])
        ahead = spread_out(Batch.of_inputs(origin.isfinite().nonzero()[:, 0]), _MOST_AHEAD).x
        f = model.outputs_at(model.flat(points), rows[ahead], rows[torch.cat(before)])[0]
        parts.append((f.transpose(0, 1), ahead, origin[ahead]))
    f, ahead, origin = (torch.cat(column) for column in zip(*parts, strict=True))
    more = {"time": time[ahead], "origin": origin, "group": model.group[ahead]}
    return _gathered(members, f.transpose(0, 1), rows.y[ahead], **more)
