"""`zoo.fit`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tqdm.auto import tqdm

from guides.catalogue import Choice, GuideLike
from guides.laplace import GaussNewtonLaplace
from zoo import columns
from zoo.data.messages import notify
from zoo.errors import DataError
from zoo.inference.curvature import add_curvature
from zoo.inference.defaults import Options, wants_few_weights
from zoo.inference.isolation import isolated
from zoo.inference.pair import Blueprint
from zoo.inference.run import Run
from zoo.inference.tuning import Plan, Result, train
from zoo.models.recipe import Recipe
from zoo.results.loading import fit_of
from zoo.results.record import Record
from zoo.results.verdicts import convergence, judge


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
) -> Any:
    """Train a model with a guide by minibatch SVI, and return the fit.

    model: a recipe, such as `zoo.BNN()` or `zoo.VAE(latent=8)`.
    guide: one of `guides.names()`, a guide class, a `functools.partial` of one, or "auto".
    data: an array, a tensor, a pandas or Polars frame, or a path.
    y, target: the outcome, as values or as columns of `data`. A VAE needs none.
    drop, types: columns to ignore, and kinds ("number", "category", "date") to insist on.
    steps: None stops when held-out rows stop improving.
    kl_weight: multiplies the KL of the weights. At 1 the objective is the ELBO.
    members: how many guides are trained independently and mixed.
    validation: the share of rows that each member holds out while it is tuned and recalibrated.
        The last stage trains on them too. At 0 nothing is tuned or recalibrated.
    compile: whether the step is compiled to machine code. "auto" does so for long fits.

    Every "auto" is settled from the training rows, and `fit.settings` says how. A value that you
    give is never changed.
    """
    if not isinstance(model, Recipe):
        raise DataError(
            f"model must be a recipe such as zoo.BNN() or zoo.VAE(), not {model!r}. Give a module "
            "as zoo.BNN(network=module), and train a Pyro model of your own with zoo.SVI."
        )
    choice = Choice.of(model.guide if guide == "auto" else guide)
    options = Options(steps, batch_size, lr, kl_weight, members, validation, seed, device, compile)
    where, seed = options.where(), int(seed)
    with isolated(seed):
        schema, layout, x, values = columns.describe(
            model, data, y, target=target, drop=drop, types=types, standardize=standardize
        )
        recipe = model.settle(layout, wants_few_weights(choice))
        learn_prior = choice.entry.has_density and recipe.open_prior
        blueprint = Blueprint(recipe, layout, choice, learn_prior)
        pairs = blueprint.build(range(1), where)
        pairs += blueprint.build(range(1, options.member_count(blueprint, pairs[0])), where)
    rows = x.to(where), values.to(where)
    for pair in pairs:
        pair.model.start_from(*rows)
    if "p" in pairs[0].dials() and not pairs[0].shared.masked_axes:
        notify(
            "The network has no hidden units to drop, so the fit has no weight uncertainty. "
            "Use mean-field, or functools.partial(guides.BernoulliDropout, drop_inputs=True)."
        )
    plan = options.plan(blueprint, pairs)
    with tqdm(
        total=steps, desc="starting", unit=" steps", disable=not progress, leave=False
    ) as bar:
        path = options.path(plan, len(pairs))
        batch = options.rows_per_step(pairs[0].model)
        run = Run(pairs, *rows, batch_size=batch, path=path, seed=seed, bar=bar)
        result = train(run, plan)
    for pair in pairs:
        if isinstance(pair.shared, GaussNewtonLaplace):
            with isolated(run.next_seed()):
                add_curvature(pair, *rows, run.dials["kl_weight"])
    result.correction.apply(pairs)
    settings = _settings(blueprint, run, plan, result)
    settings |= {"standardize": bool(standardize) and not settings.get("pretrained"), "seed": seed}
    history = dict(run.history)
    verdicts = (
        convergence(history["loss"], result.last_gain, values.shape[1]),
        judge(result.evidence),
    )
    return fit_of(Record(schema, blueprint, pairs, settings, history, *verdicts, (x, values)))


def _settings(blueprint: Blueprint, run: Run, plan: Plan, result: Result) -> dict[str, Any]:
    families, rows = blueprint.layout.families, blueprint.layout.rows
    own = {"network", "encoder", "decoder", *blueprint.recipe.modules()}
    settings = {k: v for k, v in blueprint.recipe.options().items() if k not in own}
    settings |= {name: float(f"{value:.7g}") for name, value in run.dials.items()}
    if not blueprint.recipe.is_latent:
        del settings["beta"]
    return settings | {
        "guide": blueprint.choice.name,
        "likelihood": families[0] if len(set(families)) == 1 else families,
        "members": len(run.pairs),
        "steps": run.steps,
        "batch_size": run.batch_size,
        "lr": plan.lr,
        "validation": plan.held_out / rows,
        "recalibrated": bool(
            ((result.correction.widen != 1) | (result.correction.extra != 0)).any()
        ),
        "device": str(run.x.device),
        "compile": run.path == "compiled",
    }
