"""Stochastic variational inference on minibatches of rows, for an ensemble of guides."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from zoo.core.encoding import can_hold_out
from zoo.core.member import MEMORY_LIMIT, Member, MemberSpec, start_from
from zoo.core.schedule import Schedule
from zoo.core.stream import past_frozen_layers
from zoo.data.batch import Batch
from zoo.diagnostics import checks
from zoo.errors import DataError, notify
from zoo.inference import devices
from zoo.inference.checkpoint import Checkpoint, identity, start_together
from zoo.inference.finishing import match_margins, pool
from zoo.inference.holdout import Correction, Holdout, QuickHoldout
from zoo.inference.laplace import add_curvature
from zoo.inference.loop import TrainingLoop
from zoo.inference.pipeline import (
    MOST_HELD_OUT,
    Inference,
    Options,
    Posterior,
    RowProblem,
    of_model,
)
from zoo.inference.training import Result, train
from zoo.predictive.posterior import past_backbone
from zoo.runtime.files import digest
from zoo.runtime.isolation import Allowance, isolated

MOST_PARAMETERS = MEMORY_LIMIT // 40
"""Over all members. Each takes 40 bytes in training."""
_FEWEST_TO_STOP_ON, _NEW_ROWS_PER_HELD_OUT = 16, 8
"""Of an update's new rows. Holding out more stops it more surely, and leaves fewer to learn."""
_FEWEST_UPDATE_STEPS = 20
"""Fewer would end an update before Adam's moments have settled."""
_UPDATE_AVERAGING = 0.5
"""An update's weights are good already and each step adds noise, so their mean is a long one."""


@dataclass(frozen=True)
class MinibatchSVI(Inference[RowProblem]):
    """Trains the members under the model's schedule. With a `start`, it goes on from there."""

    holdout: Callable[[TrainingLoop, Schedule, Batch | None], Holdout] | None = None
    """How rows are held out and scored, for a model whose rows are not independent."""

    name, ignores, minibatches = "SVI", (), True

    def run(
        self, problem: RowProblem, options: Options, start: Posterior | None = None
    ) -> Posterior:
        options = replace(options, batch_size=options.batch_size or problem.data.batch_size)
        with isolated(options.seed):
            members, schedule = _continued(problem, start) if start else _begun(problem, options)
        checkpoint = _checkpoint(problem, options, schedule, members)
        hidden = not options.progress or options.ranks.rank > 0
        with tqdm(
            total=options.steps, desc="starting", unit=" steps", disable=hidden, leave=False
        ) as bar:
            loop, given = _loop(problem, options, schedule, members, bar)
            if given is None and loop.loader.source.streamed:
                most = can_hold_out(loop.data, schedule.held_out, options.validation != "auto")
                schedule = replace(schedule, held_out=most)
            kind = self.holdout or (Holdout if schedule.cycles else QuickHoldout)
            holdout = kind(loop, schedule, given) if schedule.held_out else None
            result = train(
                loop, schedule, holdout if holdout and holdout.folds else None, checkpoint
            )
        try:
            return _finished(problem, loop, schedule, result, start)
        except KeyboardInterrupt:  # Training must not be lost to it. A second Ctrl-C gives up.
            return _finished(problem, loop, schedule, result._replace(interrupted=True), start)


@contextmanager
def as_bad_input() -> Iterator[None]:
    """`guides` does not know `DataError`, and refuses its options with a `ValueError`."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise DataError(str(error)) from error


def _begun(problem: RowProblem, options: Options) -> tuple[list[Member], Schedule]:
    """New members, and their schedule."""
    spec = problem.spec
    refusal = DataError(
        f"The model needs over {MEMORY_LIMIT // 2**30} GB of memory to train, which is the limit. "
        "Use smaller layers, fewer members or fewer columns."
    )
    with as_bad_input(), Allowance(MEMORY_LIMIT // 8, refusal):
        members = spec.build(range(1))
    count = options.schedule(spec, members[0]).members
    if count * sum(p.numel() for p in members[0].parameters()) > MOST_PARAMETERS:
        raise refusal
    members += spec.build(range(1, count))
    start_from(members, problem.data.rows)
    for member in members if problem.data.constants else ():
        member.get_submodule("model").load_state_dict(problem.data.constants or {}, strict=False)
    if caveat := members[0].shared.caveat():
        notify(caveat)
    return members, options.schedule(spec, members[0], problem.validation)


def _continued(problem: RowProblem, start: Posterior) -> tuple[list[Member], Schedule]:
    """Copies of the start's members for the new layout, and a schedule for going on with them."""
    members = problem.spec.build(range(len(start.members)))
    for member, old in zip(members, start.members, strict=True):
        state = member.state_dict()
        for name, value in old.state_dict().items():
            if name in state:  # A Laplace approximation's curvature is found afresh.
                # Values that are by group keep their start for a new one.
                state[name][tuple(map(slice, value.shape))] = value
        member.model.extend_to(problem.data.rows)
    Correction.none(problem.data.rows.y[0]).apply(members)
    settings, before, rows = start.settings, start.members[0].model, problem.spec.layout.rows
    usual, new = before.schedule(), rows - before.layout.rows
    kept = "kl_weight", "beta_nll", *usual.augmentations
    schedule = replace(
        usual,
        lr=settings["lr"] / 2,
        batch_size=settings["batch_size"],
        regularisers={name: settings[name] for name in kept if settings.get(name)},
        tuned=(),
        laplace_spread=settings.get("laplace_spread", 1.0),
        warm_up=0.0,
        averaging=_UPDATE_AVERAGING if usual.averaging else 0.0,
        refit=False,
        held_out=0,
        seen_rows=before.layout.rows,
    )
    epoch = max(_FEWEST_UPDATE_STEPS, math.ceil(rows / schedule.batch_size))
    if usual.cycles or new < _FEWEST_TO_STOP_ON or not settings["validation"]:
        share = max(new / rows, 0.1 if usual.cycles else 0)  # A cycle must undo its own noise.
        return members, schedule.lasting(max(epoch, math.ceil(settings["steps"] * share)))
    held_out = min(new // _NEW_ROWS_PER_HELD_OUT, MOST_HELD_OUT // len(members))
    patience = min(epoch, usual.patience or epoch)
    return members, replace(schedule, held_out=held_out, patience=patience)


def _checkpoint(
    problem: RowProblem, options: Options, schedule: Schedule, members: list[Member]
) -> Checkpoint | None:
    """Check that the ranks, and any checkpoint, are of this very fit.

    The device and the path are left out: they change only the rounding.
    """
    spec, data, ranks = problem.spec, problem.data, options.ranks
    if options.checkpoint is None and ranks.size == 1:
        return None
    incidental = "device", "compile", "progress", "checkpoint", "ranks"
    parts = spec.recipe.options() | {k: v for k, v in vars(options).items() if k not in incidental}
    rows = digest(data.rows.fields().values())
    parts |= {
        "model": type(spec.recipe),
        "guide": (spec.choice.name, spec.choice.options),
        "data": (rows, data.source.digest, data.layout.lengths, data.schema.to_dict()),
        "schedule": str(schedule),
        "number of ranks": ranks.size,
    }
    found = identity(parts)
    if problem.validation is not None:
        found["validation"] = digest(problem.validation.fields().values())
    start_together(members, found, ranks)
    return None if options.checkpoint is None else Checkpoint(options.checkpoint, found, ranks)


def _loop(
    problem: RowProblem,
    options: Options,
    schedule: Schedule,
    members: list[Member],
    bar: "tqdm[Any]",
) -> tuple[TrainingLoop, Batch | None]:
    """The loop, and any held-out rows of the user's. Frozen layers are run on both just once."""
    data, given, ranks, where = problem.data, problem.validation, options.ranks, options.where()
    if options.device == "auto":
        where = devices.auto(problem.spec, options.batch_size, ranks)
    device_copy = devices.copy_to(problem.spec, members[0], where, data.rows)
    with isolated(options.seed):
        first = (device_copy or members[0]).model
        source = past_frozen_layers(first, data.source, problem.closing, ranks)
    loop = TrainingLoop(
        members,
        replace(source, sample=members[0].model.as_rows(source.sample)),
        batch_size=schedule.batch_size,
        path=options.path(schedule.usual_steps, members),
        seed=int(options.seed) + (len(source) if schedule.seen_rows else 0),
        bar=bar,
        ranks=ranks,
        device_copy=device_copy,
    )
    return loop, given and past_backbone(first, given)


def _finished(
    problem: RowProblem,
    loop: TrainingLoop,
    schedule: Schedule,
    result: Result,
    start: Posterior | None,
) -> Posterior:
    """Complete the trained members. It may be begun again, if it is cut short."""
    members = list(loop.members)
    Correction.none(result.widen).apply(members)
    for member in members if members[0].shared.needs_curvature else ():
        with isolated(loop.next_seed()):
            add_curvature(loop, member, loop.data, loop.loader.total, result.laplace_spread)
    (Correction.of(start.members[0]) if start else Correction.by(result.widen)).apply(members)
    pool(members, loop.data, loop.loader.reduced)
    for member in members:
        match_margins(member, loop.data)
    history, summary = dict(loop.history), {}
    if start:
        settings, verdict = start.settings, start.convergence
        history = {k: np.concatenate([old, history[k]]) for k, old in start.history.items()}
    else:
        settings = _settings(problem.spec, loop, schedule, result)
        verdict = checks.convergence(history["loss"], head_start=float(schedule.head_start))
        if result.last_gain is not None:
            # For each modelled column, so that one limit serves a number and an image.
            verdict = checks.stopped_improving(result.last_gain / len(result.widen), 0, loop.steps)
        summary = {"held_out_scores": np.array(result.scores)} if result.scores else {}
    if result.interrupted:
        said = f"Training was interrupted after {loop.steps:,} steps. This is the best fit so far."
        verdict = replace(verdict, passed=False, message=said)
        notify(said)
    settings = settings | {"steps": len(history["loss"]), "interrupted": result.interrupted}
    return Posterior(members, settings, history, verdict, result.predictions, summary, loop.data)


def _settings(
    spec: MemberSpec, loop: TrainingLoop, schedule: Schedule, result: Result
) -> dict[str, Any]:
    """Each option of the model and of training, as it was used."""
    settings, values = of_model(spec, loop.members[0].model), loop.hyperparameters
    for name, value in values.items():
        # A model without the option has one all the same, which stays at one.
        if settings.get(name) is None and (name in settings or name == "kl_weight" or value != 1):
            settings[name] = value if name == "kl_weight" else float(f"{value:.7g}")
    settings.setdefault("beta_nll", 0.0)
    if loop.members[0].shared.needs_curvature:
        settings["laplace_spread"] = result.laplace_spread
    return settings | {
        **{name: value for name, value in spec.choice.options.items() if name in values},
        "guide": spec.choice.name,
        "members": len(loop.members),
        "batch_size": loop.batch_size,
        "lr": schedule.lr * loop.slowdown,
        "validation": schedule.held_out / spec.layout.rows,
        "recalibrated": bool((result.widen != 1).any()) or result.laplace_spread != 1,
        "device": str(loop.device),
        "compile": loop.path == "compiled",
    }
