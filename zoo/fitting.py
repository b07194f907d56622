"""`zoo.fit`."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack, cast, overload

import torch

from guides.catalogue import Choice, GuideLike
from zoo.data.roles import ROLES, check_known
from zoo.data.source import Source
from zoo.errors import DataError, require_flag
from zoo.inference.minibatch import as_bad_input
from zoo.inference.nuts import NUTS
from zoo.inference.pipeline import Fittable, Inference, Method, Options, is_share, run
from zoo.models import BNN, GPLVM, VAE, DeepGP, Recipe, RecurrentGP
from zoo.models.custom.fit import ProgramFit
from zoo.models.custom.own_guide import GuideFunction
from zoo.models.custom.recipe import CustomModel
from zoo.models.gp.lvm import GPLVMFit
from zoo.models.series.fit import SequenceFit
from zoo.results.latent_fit import LatentFit
from zoo.results.outcome_fit import OutcomeFit
from zoo.runtime.isolation import in_default_modes
from zoo.runtime.ranks import Ranks

Guide = GuideLike | Inference | Callable[..., Any]
Columns = str | int | Iterable[str | int]


class FitOptions(TypedDict, total=False):
    """The options of `fit` that do not decide which kind of fit comes back."""

    drop: Columns
    types: Mapping[Any, str] | None
    sample_weight: Any
    exposure: Any
    event: Any
    group: Any
    time: Any
    standardize: bool
    steps: int | None
    batch_size: int | None
    lr: float | None
    kl_weight: float | str
    members: int | str
    validation: Any
    seed: int
    device: str | torch.device
    compile: bool | str
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    init: Mapping[str, Any] | None


# fmt: off
@overload
def fit(model: BNN | DeepGP, guide: Guide, data: Any, y: Any = None, *,
        target: Columns | None = None, **options: Unpack[FitOptions]) -> OutcomeFit: ...
@overload
def fit(model: RecurrentGP, guide: Guide, data: Any, y: Any = None, *,
        target: Columns | None = None, **options: Unpack[FitOptions]) -> SequenceFit: ...
@overload
def fit(model: GPLVM, guide: Guide, data: Any, **options: Unpack[FitOptions]) -> GPLVMFit: ...
@overload
def fit(model: VAE, guide: Guide, data: Any, **options: Unpack[FitOptions]) -> LatentFit: ...
@overload
def fit(model: VAE | GPLVM, guide: Guide, data: Any, *,
        target: Columns, **options: Unpack[FitOptions]) -> OutcomeFit: ...
@overload
def fit(model: Recipe, guide: Guide, data: Any, y: Any = None, *,
        target: Columns | None = None, **options: Unpack[FitOptions]) -> Any: ...
@overload
def fit(model: Callable[..., Any], guide: Guide, data: Any, y: Any = None, *,
        target: str | None = None, **options: Unpack[FitOptions]) -> ProgramFit: ...
# fmt: on
@in_default_modes
@torch.inference_mode(False)
def fit(
    model: Recipe | Callable[..., Any],
    guide: Guide,
    data: Any,
    y: Any = None,
    *,
    target: Columns | None = None,
    drop: Columns = (),
    types: Mapping[Any, str] | None = None,
    sample_weight: Any = None,
    exposure: Any = None,
    event: Any = None,
    group: Any = None,
    time: Any = None,
    standardize: bool = True,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    kl_weight: float | str = "auto",
    members: int | str = "auto",
    validation: Any = "auto",
    seed: int = 0,
    device: str | torch.device = "auto",
    compile: bool | str = "auto",
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    init: Mapping[str, Any] | None = None,
) -> Any:
    """Train a model with a guide by minibatch SVI, and return the fit.

    That is an `OutcomeFit` if there is an outcome, a `LatentFit` or `GPLVMFit` if there is none, a
    `ConditionalImageFit` if it is images, a `SequenceFit` for sequences, and a `ProgramFit` for a
    model of your own.

    model: a recipe, such as `zoo.BNN()` or `zoo.VAE(latent=8)`. Or any Pyro model, whose `data` is
        a dict or table of its arguments, and whose `target` is the one that is observed.
    guide: one of `guides.names()`, a guide class, a `functools.partial` of one, or "auto".
        "nuts" samples a small BNN, an exact GP or your own model: `members` chains of `steps`.
        "prior" trains nothing, so the fit answers with the prior predictive.
        Your own model also takes any Pyro guide with its arguments, and trains it on minibatches.
    data: an array, a tensor, a pandas or Polars frame, a path, or a PyTorch `Dataset` or
        `DataLoader`. Your own network may also take a dict of arrays.
    y, target: the outcome, as values or as columns of `data`. A VAE needs none.
    drop, types: columns to ignore, and kinds ("number", "category", "date") to insist on.
    sample_weight: how many times each row counts. Like the next four, it is a column's name or a
        value for each row.
    exposure: an amount, such as time at risk, to which the expected outcome is proportional.
    event: 1 if the outcome was seen, and 0 if it is censored and so only a lower bound.
    group: rows of one group share a partly pooled effect, and are held out together.
    time: when each row was observed. Held-out rows are then later than the training rows.
    steps: None stops when held-out rows stop improving.
    kl_weight: multiplies the KL of the weights. At 1 the objective is the ELBO.
    members: how many guides are trained independently and mixed.
    validation: the share of rows that each member holds out, to be stopped, tuned and
        recalibrated on. At 0 none of that is done. Or such rows: a table, a dataset, or (data, y).
    compile: whether the step is compiled to machine code. "auto" does so for long fits.
    checkpoint: a file that is kept up to date in training, from which the same call resumes.
    init: values for some latent sites of your own model, where the search for modes also starts.

    Ctrl-C returns the best fit so far. Large Parquet files and memory-mapped arrays are streamed.
    Under `torchrun`, the ranks train one fit together.

    Every "auto" is settled from the training rows, and `fit.settings` says how. A value that you
    give is never tuned, but a batch holds at most every row, and `lr` falls if training diverges.
    """
    recipe = recipe_of(model)
    method = method_of(guide, own_model=not isinstance(recipe, Recipe))
    require_flag("standardize", standardize)
    if init is not None and isinstance(recipe, Recipe):
        raise DataError("`init` applies to a Pyro model of your own. Leave it out.")
    roles = check_known(
        dict(zip(ROLES, (sample_weight, exposure, event, group, time), strict=True))
    )
    held, share = (None, validation) if is_share(validation) else (validation, 0.5)
    source = Source(data, y, target, drop, types, standardize, roles, held)
    training = steps, batch_size, lr, kl_weight, members, share, seed, device, compile
    options = Options(*training, progress, checkpoint, init, Ranks.join())
    with source.closing:
        return run(recipe.prepare(source, method, options), method, options)


def recipe_of(model: Any) -> Fittable:
    if isinstance(model, Recipe):
        return model
    if isinstance(model, type) or not callable(model):
        raise DataError(
            f"model must be a recipe such as zoo.BNN(), or a Pyro model of your own, not {model!r}."
        )
    return CustomModel(model)


def method_of(guide: Guide, own_model: bool = False) -> Method:
    if isinstance(guide, Inference):
        return guide
    if isinstance(guide, str) and guide in ("auto", "nuts"):
        return NUTS() if guide == "nuts" else None
    family = guide.func if isinstance(guide, partial) else guide
    if own_model and callable(guide) and not isinstance(family, type):
        return GuideFunction(guide)
    with as_bad_input():
        return Choice.of(cast(GuideLike, guide))
