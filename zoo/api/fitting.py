"""`zoo.fit`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from guides.catalogue import Choice, GuideLike
from guides.laplace import GaussNewtonLaplace
from zoo.api import sampling
from zoo.api.settings import of_training
from zoo.errors import DataError, notify
from zoo.io.record import Record
from zoo.models import RecurrentGP
from zoo.models.recipe import Recipe
from zoo.options import require, require_flag
from zoo.preparation import columns, sequences
from zoo.preparation.stream import Rows, Stream
from zoo.results import sequence
from zoo.results.diagnosing import convergence, examined
from zoo.results.loading import fit_of
from zoo.runtime.allocation import Allowance
from zoo.runtime.archive import digest
from zoo.runtime.files import check_writable
from zoo.runtime.isolation import isolated
from zoo.runtime.ranks import Ranks
from zoo.training import devices
from zoo.training.curvature import add_curvature
from zoo.training.identity import identity, start_together
from zoo.training.loop import TrainingLoop
from zoo.training.member import MEMORY_LIMIT, Member, MemberSpec
from zoo.tuning.checkpoint import Checkpoint
from zoo.tuning.defaults import Options, wants_few_weights
from zoo.tuning.stages import Plan, Result, Tuner, train
from zoo.tuning.tails import TailTuner

MOST_PARAMETERS = MEMORY_LIMIT // 40


@torch.inference_mode(False)
def fit(
    model: Recipe,
    guide: GuideLike,
    data: Any,
    y: Any = None,
    *,
    target: str | int | Iterable[str | int] | None = None,
    drop: str | int | Iterable[str | int] = (),
    types: Mapping[Any, str] | None = None,
    standardize: bool = True,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    kl_weight: float | str = "auto",
    members: int | str = "auto",
    validation: float | str = "auto",
    seed: int = 0,
    device: str | torch.device = "auto",
    compile: bool | str = "auto",
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Any:
    """Train a model with a guide by minibatch SVI, and return the fit.

    model: a recipe, such as `zoo.BNN()` or `zoo.VAE(latent=8)`.
    guide: one of `guides.names()`, a guide class, a `functools.partial` of one, or "auto".
        "nuts" samples a small BNN: `members` chains of `steps` draws each.
    data: an array, a tensor, a pandas or Polars frame, or a path.
    y, target: the outcome, as values or as columns of `data`. A VAE needs none.
    drop, types: columns to ignore, and kinds ("number", "category", "date") to insist on.
    steps: None stops when held-out rows stop improving.
    kl_weight: multiplies the KL of the weights. At 1 the objective is the ELBO.
    members: how many guides are trained independently and mixed.
    validation: the share of rows that each member holds out while it is tuned and recalibrated.
        The last stage trains on them too. At 0 nothing is tuned or recalibrated.
    compile: whether the step is compiled to machine code. "auto" does so for long fits.
    checkpoint: a file that is kept up to date in training, from which the same call resumes.

    Ctrl-C returns the best fit so far. Large Parquet files and memory-mapped arrays are streamed.
    Under `torchrun`, the ranks train one fit together.

    Every "auto" is settled from the training rows, and `fit.settings` says how. A value that you
    give is never tuned, but a batch holds at most every row, and `lr` falls if training diverges.
    """
    if not isinstance(model, Recipe):
        raise DataError(
            f"model must be a recipe such as zoo.BNN() or zoo.VAE(), not {model!r}. Give a module "
            "as zoo.BNN(network=module), and train a Pyro model of your own with zoo.SVI."
        )
    options = Options(steps, batch_size, lr, kl_weight, members, validation, seed, device, compile)
    where, seed, ranks = options.where(), int(seed), Ranks.join()
    if checkpoint is not None and ranks.rank == 0:
        require("checkpoint", checkpoint, isinstance(checkpoint, str | os.PathLike), "a path")
        check_writable(checkpoint)
    require_flag("standardize", standardize)
    require_flag("progress", progress)
    name = guide if isinstance(guide, str) else None
    reading = {"target": target, "drop": drop, "types": types, "standardize": standardize}
    if name == "nuts":
        if checkpoint is not None or ranks.size > 1:
            raise DataError("nuts runs in one process, with no checkpoint. For those, use a guide.")
        return fit_of(sampling.sample(model, data, y, options, progress, **reading))
    with _as_bad_input():
        choice = Choice.of(model.guide if name == "auto" else guide)
    with ExitStack() as closing:
        with isolated(seed):
            if isinstance(model, RecurrentGP):
                rows = Rows(*sequences.describe(model, data, y, **reading))
            elif stream := Stream.of(model, data, y, ranks):
                rows = stream.describe(model, seed, closing, **reading)
            else:
                rows = Rows(*columns.describe(model, data, y, **reading))
            recipe = model.settle(rows.layout, wants_few_weights(choice))
            learn_prior = choice.entry.has_density and recipe.open_prior
            spec = MemberSpec(recipe, rows.layout, choice, learn_prior)
            if device == "auto":
                where = devices.auto(spec, batch_size, ranks)
            built = _build(spec, options, rows)
        plan = options.plan(spec, built)
        if rows.scratch:
            plan = replace(plan, held_out=rows.can_hold_out(plan.held_out, validation != "auto"))
        saved = None
        if checkpoint is not None or ranks.size > 1:
            own = _identity(spec, options, rows, plan, ranks)
            start_together(built, own, ranks)
            saved = None if checkpoint is None else Checkpoint(checkpoint, own, ranks)
        hidden = not progress or ranks.rank > 0
        with tqdm(total=steps, desc="starting", unit=" steps", disable=hidden, leave=False) as bar:
            run = TrainingLoop(
                built,
                *built[0].model.as_rows(rows.x, rows.y),
                batch_size=options.rows_per_step(built[0].model),
                path=options.path(plan, built),
                seed=seed,
                bar=bar,
                scratch=rows.scratch,
                ranks=ranks,
                twin=devices.twin(spec, built[0], where),
            )
            tuner = partial(TailTuner, rows.x, rows.y) if rows.layout.lengths else Tuner
            result = train(run, plan, saved, tuner)
    _complete(run, result)
    settings = of_training(spec, run, plan, result)
    settings |= {"standardize": bool(standardize) and not settings.get("pretrained"), "seed": seed}
    return _judged(rows, spec, run, settings, result)


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """`guides` does not know `DataError`, and refuses its options with a `ValueError`."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise DataError(str(error)) from error


def _build(spec: MemberSpec, options: Options, rows: Rows) -> list[Member]:
    refusal = DataError(
        f"The model needs over {MEMORY_LIMIT // 2**30} GB of memory to train, which is the limit. "
        "Use smaller layers, fewer members or fewer columns."
    )
    with _as_bad_input(), Allowance(MEMORY_LIMIT // 8, refusal):
        members = spec.build(range(1))
    count = options.member_count(spec, members[0])
    if count * sum(p.numel() for p in members[0].parameters()) > MOST_PARAMETERS:
        raise refusal
    members += spec.build(range(1, count))
    x, y = members[0].model.as_rows(rows.x, rows.y)
    for member in members:
        member.model.start_from(x, y)
    if "p" in members[0].hyperparameters() and not members[0].shared.masked_axes:
        notify(
            "The network has no hidden units to drop, so the fit has no weight uncertainty. "
            "Use mean-field, or functools.partial(guides.BernoulliDropout, drop_inputs=True)."
        )
    return members


def _identity(
    spec: MemberSpec, options: Options, rows: Rows, plan: Plan, ranks: Ranks
) -> dict[str, str]:
    """The device and the path are left out: they change only the rounding."""
    recipe, choice = spec.recipe.options(), spec.choice
    parts = recipe | {k: v for k, v in vars(options).items() if k not in ("device", "compile")}
    parts |= {
        "model": type(spec.recipe),
        "guide": (choice.name, choice.options),
        "data": (
            digest([rows.x, rows.y]),
            rows.spooled,
            rows.layout.lengths,
            rows.schema.to_dict(),
        ),
        "training plan": asdict(plan),
        "number of ranks": ranks.size,
    }
    return identity(parts, bool(recipe.get("pretrained")))


def _complete(run: TrainingLoop, result: Result) -> None:
    for member in run.members:
        if isinstance(member.shared, GaussNewtonLaplace):
            with isolated(run.next_seed()):
                # A sample of the rows stands for all of them.
                weight = run.hyperparameters["kl_weight"] * (len(run.x) / run.loader.total)
                add_curvature(member, run.x, run.y, weight * member.model.overlap)
    result.correction.apply(run.members)


def _judged(
    rows: Rows, spec: MemberSpec, run: TrainingLoop, settings: dict[str, Any], result: Result
) -> Any:
    history = dict(run.history)
    verdict = convergence(history["loss"], result.last_gain, rows.y.shape[1])
    if result.interrupted:
        message = (
            f"Training was interrupted after {run.steps:,} steps. This is the best fit so far."
        )
        verdict = replace(verdict, passed=False, message=message)
        notify(message)
    members, data = list(run.members), (rows.x, rows.y)
    record = Record(rows.schema, spec, members, settings, history, verdict, [], data)
    examine = sequence.examined if rows.layout.lengths else examined
    return fit_of(examine(record, result.evidence))
