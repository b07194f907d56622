"""Handing a fit's predictions to the checks. Each kind of fit chooses among these."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from zoo.core.encoding import clip_outliers, log_jacobian
from zoo.core.member import Member, chain_draws
from zoo.data import Column, Table
from zoo.data.batch import Batch
from zoo.diagnostics import Check, chains, checks, horizons, outcomes
from zoo.diagnostics.diagnosis import FEWEST_ROWS, inapplicable, skipped
from zoo.diagnostics.outcomes import heavy_tails
from zoo.diagnostics.shift import drift, outline_of, profile_of, shift
from zoo.inference.holdout import Correction, row_keys
from zoo.inference.importance import log_ratios, pareto_k
from zoo.predictive.held_out import HeldOutPredictions, gather, shuffled, spread_out
from zoo.predictive.posterior import PosteriorPredictive
from zoo.results.exporting import log_likelihoods
from zoo.results.record import Record
from zoo.runtime.files import digest

OUTLINED_ROWS = 1000
"""The training rows that a summary is made from. More would steady it, and slow every fit."""
_PROFILED_CELLS = 1 << 20
"""Of the rows that columns are compared on. More see smaller drift, and slow every fit."""
_FEWEST_DRAWS, _MOST_DRAWS = 200, 4000
"""Of the guide, for its k-hat. With fewer, the tail that k describes is too short to judge."""
_RATIO_WORK, _RATIO_WEIGHTS = 5e9, 2e6
"""The most draws × rows × weights, and draws × weights, that a fit spends on its k-hat."""
_PIT_EDGES = np.linspace(0, 1, 11)
_HIDDEN_BY_GROUPS = (
    "Held-out groups differ by more than the inputs explain. To see what the inputs add within a "
    "group, call importance() on new rows of known groups."
)
_UNSEEN = "Pass rows that the fit has not seen to diagnose()."
NONE_HELD_OUT = f"No rows were held out. {_UNSEEN}"


def _cells(record: Record, rows: Batch) -> tuple[np.ndarray, Sequence[Column]] | None:
    """Of a table, the cells that are watched for drift: its inputs, if it has any."""
    table = record.schema.inputs or record.schema.outcomes
    if not isinstance(table, Table):
        return None
    rows = spread_out(rows, max(OUTLINED_ROWS, _PROFILED_CELLS // table.feature_shape[0]))
    if record.schema.inputs is None:
        return rows.y.numpy(), table.modelled.columns
    x = rows.x if rows.unknown is None else rows.x.masked_fill(rows.unknown, torch.nan)
    return table.cells(x.numpy()), table.watched


def profile(record: Record) -> Mapping[str, np.ndarray]:
    """What `profile_of` found of the training rows. An older file has it only with its rows."""
    if "tallies" in record.summary:
        return record.summary
    found = record.data and _cells(record, record.data)
    return profile_of(*found) if found else {}


def drifted(record: Record, rows: Batch) -> pd.DataFrame | None:
    """See `Fit.drift`. None if the fit has no columns, or no `profile` of them."""
    if not ((known := profile(record)) and (found := _cells(record, rows))):
        return None
    layout, time = record.spec.layout, dict(record.schema.roles).get("time")
    frame = drift(*found, known, not (layout.lengths or layout.groups or time))
    if time and time.name in frame.index:  # Later rows are meant to lie beyond the earlier in it.
        frame.loc[time.name, "drifted"], frame.loc[time.name, "reason"] = False, ""
    # A generated table may model one column as several variables.
    worst = frame.sort_values(["drifted", "distance"]).groupby(level=0).tail(1)
    return worst.loc[frame.index.unique()]


def located(record: Record, rows: Batch) -> np.ndarray:
    """Where rows lie: their inputs if the fit has any, or else the rows themselves."""
    if record.schema.inputs is not None or not rows.y.shape[1]:
        x, table = rows.x.cpu().flatten(1).float().numpy(), record.schema.inputs
        if (time := dict(record.schema.roles).get("time")) and isinstance(table, Table):
            # The checks are already of later rows, which all lie beyond the earlier in time.
            x = x * np.array([name != time.name for name in table.names])[table.owners]
        return x
    return as_points(record, rows.y)


def as_points(record: Record, y: Tensor) -> np.ndarray:
    """Numbers in standard deviations, with a missing one at the mean, and then one-hot classes."""
    classes, values = np.array(record.spec.layout.classes), y.cpu().numpy()
    numbers = values[:, classes == 0]
    if "mean" in record.summary:
        numbers = (numbers - record.summary["mean"]) / record.summary["spread"]
    hot = [values[:, [at]] == np.arange(classes[at]) for at in np.flatnonzero(classes)]
    return np.hstack([np.nan_to_num(numbers, posinf=1e6, neginf=-1e6), *hot], dtype=np.float32)


def elbo(record: Record) -> float:
    """The bound on the log evidence of all training rows, in the user's units. NaN if none.

    It is averaged over the last steps, when the learning rate is near zero, and over members.
    """
    settings, layout = record.settings, record.spec.layout
    plain = settings["kl_weight"] == 1 and settings.get("beta", 1) == 1
    plain = plain and not record.members[0].model.log_density  # Its loss is not that bound.
    if chain_draws(record.members) or not (plain and record.spec.choice.entry.has_density):
        return np.nan
    assert record.data is not None
    last = slice(-max(settings["steps"] // 10, 1), None)
    means = {name: np.nanmean(values[last], dtype=float) for name, values in record.history.items()}
    units = (log_jacobian(layout, record.data) * record.data.counts().numpy()).mean()
    return float(layout.rows * (means["likelihood"] - means["local_kl"] + units) - means["kl"])


def no_loo(settings: dict[str, Any], sampled: bool, roles: Collection[str] = ()) -> str | None:
    """PSIS-LOO is silently wrong unless the draws approximate the untempered posterior."""
    obstacles = {
        "kl_weight is not 1, so the posterior is tempered": settings["kl_weight"] != 1,
        "several members are mixed": settings["members"] > 1 and not sampled,
        "rows have weights, groups or times": {"sample_weight", "group", "time"} & {*roles},
        "it was recalibrated": settings.get("recalibrated"),
    }
    return next((why for why, holds in obstacles.items() if holds), None)


def leave_one_out(record: Record, obstacle: str | None) -> Check:
    if obstacle or record.data is None:
        return inapplicable("loo", obstacle or "the fit was saved without its training data")
    rows, vectorised = spread_out(record.data), record.members[0].model.vectorised
    draws = chain_draws(record.members) or (1000 if vectorised else 200)
    posterior = PosteriorPredictive(record.members, draws)
    return checks.loo(log_likelihoods(posterior, rows))


def _ratio_draws(first: Member) -> int:
    weights, rows = first.model.sites.size, first.model.layout.rows
    return int(min(_MOST_DRAWS, _RATIO_WORK / (weights * rows), _RATIO_WEIGHTS / weights))


def _no_ratios(record: Record, no_density: str | None) -> str | None:
    if chain_draws(record.members):
        return "a sampler has no guide"
    first = record.members[0]
    large = _ratio_draws(first) < _FEWEST_DRAWS or not first.model.vectorised
    return no_density or ("it is worked out only for small dense networks" if large else None)


def guide_ratios(record: Record, rows: Batch, no_density: str | None) -> dict[str, np.ndarray]:
    """The first member's importance ratios, under the noise that it was trained with."""
    first = record.members[0]
    if _no_ratios(record, no_density) or len(rows) < first.model.layout.rows:
        return {}
    correction = Correction.of(first)
    Correction.none(correction.widen).apply([first])
    try:
        ratios = log_ratios(first, rows, record.settings["kl_weight"], _ratio_draws(first))
    finally:
        correction.apply([first])
    return {"log_ratios": ratios.cpu().numpy()}


def k_hat(record: Record, no_density: str | None) -> Check:
    if "log_ratios" not in record.summary:
        why = _no_ratios(record, no_density) or "it needs all the training rows at once"
        return inapplicable("k-hat", why)
    if not np.isfinite(ratios := record.summary["log_ratios"]).all():
        return inapplicable("k-hat", "some log densities are not finite")
    return checks.k_hat(pareto_k(torch.as_tensor(ratios).double()), len(ratios))


def divergences(members: Sequence[Member]) -> Check:
    if not chain_draws(members):
        return inapplicable("divergences", "only a sampler has them")
    return chains.divergences(
        torch.cat([member.shared.chain.diverging for member in members]).cpu().numpy()
    )


def training_summary(record: Record, rows: Batch, log_density: np.ndarray) -> dict[str, np.ndarray]:
    """What later checks need to know of the training rows, with the density of some of them."""
    found = {
        "train_log_density": np.sort(log_density),
        "digest": fingerprint(_as_given(record, rows)),
    }
    return found | outline(record, rows) | latest_times(rows)


def latest_times(rows: Batch) -> dict[str, np.ndarray]:
    """The part of the summary that a forecast carries on from."""
    return {} if rows.time is None else {"latest_times": rows.time.unique()[-100:].numpy()}


def outline(record: Record, rows: Batch) -> dict[str, np.ndarray]:
    """The part of the summary that `distance` needs."""
    if record.spec.layout.integer_inputs:
        return {}
    columns = profile_of(*found) if (found := _cells(record, rows)) else {}
    return outline_of(located(record, shuffled(rows, OUTLINED_ROWS))) | columns


def fingerprint(rows: Batch) -> np.ndarray:
    """What `is_training` knows these rows by, in any order."""
    return _digest(_sorted(rows))


def _digest(rows: Batch) -> np.ndarray:
    """Tells the training rows when they are given again, even to a fit saved without them."""
    few = shuffled(rows, 1000)
    fields = few.x, few.y
    return np.array(bytearray.fromhex(digest(each.float().nan_to_num() for each in fields)))


def _sorted(rows: Batch) -> Batch:
    """In an order that depends on their values alone."""
    return rows[torch.as_tensor(row_keys(rows).argsort())]


def errors_and_std(predictions: HeldOutPredictions, column: int) -> tuple[np.ndarray, np.ndarray]:
    mean, y, std = (predictions[name][:, column] for name in ("mean", "y", "std"))
    return mean - y, std


def pit_counts(predictions: HeldOutPredictions) -> np.ndarray:
    return np.histogram(predictions["pit"][~np.isnan(predictions["pit"])].clip(0, 1), _PIT_EDGES)[0]


def left_out(record: Record, predictions: HeldOutPredictions) -> dict[str, np.ndarray]:
    """The part of the summary that `fit.elpd` needs, if every training row was held out."""
    rows, layout, found = record.data, record.spec.layout, predictions.get("left_out", np.empty(0))
    if rows is None or (~np.isnan(found)).sum() < layout.rows:
        return {}
    return {"left_out": ((found + log_jacobian(layout, rows)) * rows.counts().numpy()).astype("f4")}


def _as_given(record: Record, rows: Batch) -> Batch:
    """Less the features of text and keys, which in training came from the other folds."""
    table = record.schema.inputs
    if not (isinstance(table, Table) and table.pooled_features.any()):
        return rows
    return replace(rows, x=rows.x[:, ~table.pooled_features])


def is_training(record: Record, rows: Batch) -> bool:
    """Whether these are all the training rows in any order, or mostly rows that the fit still has.

    Rows of a few coarse columns match by chance, so only those that occur once are counted. A
    saved fit holds no hash of single rows, which would show anyone whether a person was among them.
    """
    rows = _as_given(record, replace(rows, y=clip_outliers(record.schema.outcomes, rows.y.clone())))
    stored = record.summary.get("digest", ())  # Some are of the rows in the order given.
    if any(np.array_equal(stored, _digest(ordered)) for ordered in (_sorted(rows), rows)):
        return True
    if record.data is None:
        return False
    keys, counts = np.unique(row_keys(_as_given(record, record.data)), return_counts=True)
    return bool(np.isin(row_keys(rows), keys[counts == 1]).mean() > 0.5)


def recalibrated(record: Record, rows: int) -> Record:
    """Without the verdicts of training on intervals and probabilities that have since changed."""
    why = f"It was calibrated on {rows:,} rows, which cannot also judge it. {_UNSEEN}"
    summary = {name: kept for name, kept in record.summary.items() if name != "pit_counts"}
    voided = [skipped(name, why) for name in ("calibration", "predictive")]
    return replace(record, held_out=record.held_out + voided, summary=summary)


def renewed(
    record: Record, rows: Batch | None, judge: Callable[[HeldOutPredictions], list[Check]]
) -> list[Check]:
    """The verdicts from training, renewed as far as new inputs and outcomes allow."""
    far = distance(record, rows)
    verdicts = [record.convergence, *record.held_out, far]
    if rows is None or not rows.y.shape[1]:
        return verdicts
    if is_training(record, rows):
        why = "These are the training rows, which flatter the fit, so no check was run on them."
        return [*verdicts, skipped("shift", f"{why} {_UNSEEN}")]
    before = {"train_log_density": record.summary.get("train_log_density", np.empty(0))}
    fresh = judge(gather(record.members, rows, calibration=record.calibration) | before)
    if far.passed is False:  # Any fit scores lower on such rows.
        fresh = [check for check in fresh if check.name != "overfitting"]
    # Rows too few for a verdict do not clear a fault that training found.
    failed = {check.name for check in verdicts if check.passed is False}
    return verdicts + [c for c in fresh if c.passed is not None or c.name not in failed]


def distance(record: Record, rows: Batch | None) -> Check:
    """The `shift` check."""
    if rows is None:
        return skipped("shift", "Pass new rows to diagnose(), with or without outcomes.")
    if record.spec.layout.integer_inputs:
        return inapplicable("shift", "the inputs are codes, with no distances")
    check = shift(located(record, spread_out(rows)), record.summary, drifted(record, rows))
    if not rows.y.shape[1]:
        note = " They have no outcomes, so the other checks are those of training."
        return replace(check, message=check.message + note)
    return check


def densities(predictions: HeldOutPredictions) -> tuple[np.ndarray, np.ndarray]:
    """The log densities of training rows, and of these."""
    return predictions.get("train_log_density", np.empty(0)), predictions["log_density"]


def judge_outcomes(
    record: Record, predictions: HeldOutPredictions, seen: bool, normals: Collection[int]
) -> list[Check]:
    """The checks on predictions. `normals` are the columns whose noise is plainly Normal."""
    layout, (trained, held), ahead = record.spec.layout, densities(predictions), []
    if {"time", "pit"} <= predictions.keys() and not seen:
        ahead = [horizons.coverage(*(predictions[k] for k in ("pit", "time", "origin")))]
    if "group" in predictions:
        predictions = _thinned(predictions)
    y, numeric = predictions["y"], np.array(layout.classes) == 0
    errors = (predictions.get("mean", y) - y)[:, numeric]
    calibration, predictive, losses = [], [], []
    if "pit" in predictions:
        calibration.append(checks.interval_calibration(predictions["pit"]))
    for column, classes in enumerate(layout.classes):
        if classes:
            known = ~np.isnan(y[:, column])
            labelled = predictions[f"probs{column}"][known], y[known, column].astype(int)
            calibration.append(_about(record, column, checks.class_calibration(*labelled)))
            losses.append(outcomes.relative_log_loss(*labelled))
            check = outcomes.class_shares(*labelled, seen)
        else:
            losses.append(outcomes.relative_crps(predictions["crps"][:, column], y[:, column]))
            check = outcomes.residual_shape(predictions["pit"][:, column], seen)
            if check.passed and column in normals:
                shapes = record.summary.get(f"shape_scores{column}")
                check = heavy_tails(*errors_and_std(predictions, column), shapes) or check
        predictive.append(_about(record, column, check))
    worst = skipped("calibration", NONE_HELD_OUT) if seen else _worst(calibration)
    calibrated = bool(worst.passed and numeric.all())
    signal = outcomes.signal(predictions["log_ratio"], errors, y[:, numeric], seen)
    signal = signal if seen or len(y) < FEWEST_ROWS else outcomes.beats_constant(signal, losses)
    if signal.passed is False and len(y) < len(held) / 2:
        signal = skipped("signal", _HIDDEN_BY_GROUPS)
    overfitting = skipped("overfitting", NONE_HELD_OUT)
    overfitting = (
        overfitting if seen else outcomes.overfitting(trained, held, len(numeric), calibrated)
    )
    return [signal, overfitting, worst, _worst(predictive), *ahead]


def _thinned(predictions: HeldOutPredictions) -> HeldOutPredictions:
    """The checks count rows as independent, so a group keeps as many as its rows are worth."""
    group = np.unique(predictions["group"], return_inverse=True)[1]
    values = predictions["pit"][:, 0] if "pit" in predictions else predictions["log_density"]
    kept = outcomes.worth_keeping(values, group)
    by_row = predictions.keys() - {"train_log_density", "left_out"}
    return {k: values[kept] if k in by_row else values for k, values in predictions.items()}


def _about(record: Record, column: int, check: Check) -> Check:
    table = record.schema.outcomes
    assert isinstance(table, Table)
    prefix = f"{table.names[column]!r}: " if len(table.names) > 1 else ""
    return replace(check, message=prefix + check.message)


def _worst(verdicts: Iterable[Check]) -> Check:
    return min(verdicts, key=lambda check: ["FAIL", "note", "pass", "n/a"].index(check.verdict))
