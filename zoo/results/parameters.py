"""`fit.summary`: the parameters that have a meaning, in the user's names and units."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.autograd.functional import hessian, jacobian
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from zoo.compile.batched import unflatten
from zoo.core.member import chain_draws, log_joint
from zoo.data import Table
from zoo.data.batch import Batch, Weights
from zoo.data.dates import DAY
from zoo.data.frames import at_most
from zoo.inference.finishing import mean_outputs
from zoo.likelihoods.likelihood import Likelihood
from zoo.predictive.held_out import spread_out
from zoo.predictive.posterior import PosteriorPredictive, even_normals
from zoo.results.record import Record
from zoo.runtime.isolation import isolated

DRAWS = 4000
"""Behind each interval. With fewer, its ends would be visibly noisy."""
_STEP = 0.01
"""Of the finite differences in θ. Smaller is lost to single precision, and larger to curvature."""
_MOST_TERMS, _MOST_ROWS = 500, 20_000
"""Of the Fisher information, whose cost grows with the rows and with the square of the terms."""


def summary(names: Any, parts: Iterable[np.ndarray], level: float) -> pd.DataFrame:
    """A row for each name, from draws (draws, k), or from points (k,), which have only a mean."""
    blocks = []
    for part in parts:
        if part.ndim == 1:
            blocks.append(np.column_stack([part, np.full((len(part), 3), np.nan)]))
        else:
            ends = np.quantile(part, [(1 - level) / 2, (1 + level) / 2], 0)
            blocks.append(np.column_stack([part.mean(0), part.std(0), *ends]))
    return pd.DataFrame(np.concatenate(blocks), names, ["mean", "sd", "low", "high"])


def _noise_parameters(likelihood: Likelihood) -> list[Tensor]:
    """θ: those that are fitted as points."""
    return list(likelihood.blocks.parameters())


def unseen_covariance(record: Record, rows: Batch) -> dict[str, np.ndarray]:
    """The covariance of a linear model's coefficients β, and of θ, that draws of β leave out.

    A guide is fitted with θ and the groups' effects held still. Freeing them in the Fisher
    information gives their uncertainty, and what it adds to that of β.
    """
    member, model = record.members[0], record.members[0].model
    likelihood, theta = model.likelihood, _noise_parameters(model.likelihood)
    linear = model.is_linear and (rows.x[0].numel() + 1) * likelihood.width <= _MOST_TERMS
    if not (theta or (linear and rows.group is not None)):
        return {}
    if rows.group is None:
        rows = at_most(_MOST_ROWS if linear else 500, rows)
    f = mean_outputs(member, rows).requires_grad_()
    rows = rows.to(f.device)

    def scores() -> Tensor:
        return likelihood.cell_log_prob(f, rows.y, rows.event).sum(1)

    with torch.enable_grad():
        (by_output,) = torch.autograd.grad(scores().sum(), f)
    x = torch.cat([rows.y.new_ones(len(rows), 1), rows.x.flatten(1)], 1) if linear else f[:, :0]
    columns = [(x[:, :, None] * by_output[:, None]).flatten(1)]
    with torch.no_grad():
        for value in (p.view(-1)[at] for p in theta for at in range(p.numel())):
            centre = value.clone()
            low, high, _ = (value.copy_(centre + h) * 0 + scores() for h in (-_STEP, _STEP, 0))
            columns.append((high - low)[:, None] / (2 * _STEP))
        each, counts = torch.cat(columns, 1).double(), rows.counts().double()[:, None]
        held = each.T @ (each * counts) * (model.layout.rows / len(rows))
        free = held = held + 0.04 * torch.eye(len(held)).to(held)  # a weak prior
        if rows.group is not None and linear:
            effects = likelihood.effects
            for along in (by_output @ effects.moved(torch.eye(len(effects.directions))).T).T:
                both = torch.cat([each, along[:, None]], 1) * along[:, None] * counts
                sums = both.new_zeros(model.layout.groups, len(held) + 1).index_add_(
                    0, rows.group, both
                )
                free = free - sums[:, :-1].T @ (sums[:, :-1] / (1 + sums[:, -1:]))
        size, total = columns[0].shape[1], free.inverse()
        total[:size, :size] -= (
            held.inverse()[:size, :size] if member.shared.chain else held[:size, :size].inverse()
        )
    return {"unseen_covariance": total.cpu().float().numpy()}


def _probes(table: Table | None, example: Tensor, linear: bool) -> dict[str, tuple[Tensor, float]]:
    """By name, a row of inputs and the change that it stands for. The first is the reference."""
    base = torch.zeros_like(example)
    if table is None:
        return {"baseline": (base, 1.0)}
    owned = [np.flatnonzero(table.owners == at) for at in range(len(table.columns))]
    for features, column in zip(owned, table.columns, strict=True):
        if column.classes:
            base[features[0]] = 1
    found = {"baseline": (base, 1.0)}
    for features, column in zip(owned, table.columns, strict=True) if linear else ():
        terms = {
            f"{column.name}[{label}]": features[k] for k, label in enumerate(column.classes) if k
        }
        terms = terms if column.classes else {column.name: features[0]}
        if column.is_pooled:
            effects = enumerate(features[1 : 1 + len(column.effect_table.T)])
            terms = {f"{column.name}[effect {k}]": at for k, at in effects}
        terms |= {f"{column.name}[missing]": features[-1]} if column.gaps else {}
        unit = column.scale / (DAY if column.kind == "date" else 1)
        for name, at in terms.items():
            row = base.clone()
            row[features[0]], row[at] = 0, 1
            found[name] = row, unit if name == column.name else 1.0
    return found


def _predictor(likelihood: Likelihood, outcomes: Table, f: Tensor) -> Tensor:
    """(..., terms), with the columns in the likelihood's own order."""
    found = []
    for family, group, outputs in likelihood.parts(f.double()):
        shift, unit = outputs.new_tensor([(c.shift, c.scale) for c in outcomes.columns])[group].T
        found.append(family.predictor(outputs, shift, unit).flatten(-2))
    return torch.cat(found, -1)


def narrowest_coefficient(record: Record, rows: Batch) -> tuple[str, float] | None:
    """Of a linear model, the one with the least sd under the guide, over its sd in the posterior.

    Under a Normal prior that posterior is nearly Normal, so its curvature gives its covariance.
    Weights are not compared one by one, since the data fixes only the contrasts between labels.
    """
    model, inputs, outcomes = record.members[0].model, record.schema.inputs, record.schema.outcomes
    small = model.is_linear and model.sites.size <= _MOST_TERMS and model.outputs
    normal = record.settings.get("prior") == "normal" and record.spec.choice.entry.has_density
    if not (small and normal and isinstance(inputs, Table)) or chain_draws(record.members):
        return None
    assert isinstance(outcomes, Table)
    probes, shapes = _probes(inputs, model.layout.example().x[0], linear=True), model.sites.shapes
    if len(probes) == 1:
        return None
    x, rows = torch.stack([row for row, _ in probes.values()]), spread_out(rows, _MOST_ROWS)
    scale = model.layout.rows / len(rows) / record.settings["kl_weight"]

    def by_site(flat: Tensor) -> Weights:
        return dict(zip(shapes, unflatten(flat, [*map(torch.empty, shapes.values())]), strict=True))

    def potential(flat: Tensor) -> Tensor:
        fit, prior = log_joint(model, by_site(flat), rows)
        return -scale * fit - prior

    def coefficients(flat: Tensor) -> Tensor:
        terms = _predictor(model.likelihood, outcomes, model.outputs(by_site(flat), x))
        return terms[1:] - terms[:1]

    points = PosteriorPredictive(record.members, DRAWS).points()
    with isolated(0):
        precision = hessian(potential, points.mean(0).float()).double()
        slopes = jacobian(coefficients, points.mean(0).float()).double()
    guide, posterior = (
        ((slopes @ c) * slopes).sum(-1) for c in (points.T.cov(), precision.inverse())
    )
    ratio, at = (guide / posterior).abs().nan_to_num(1.0).sqrt().amin(1).min(0)
    return list(probes)[1 + at], float(ratio)


def _prefixes(likelihood: Likelihood, outcomes: Table) -> list[str]:
    """For each of `_predictor`'s terms, what tells it from the others."""
    found = []
    for family, group in zip(likelihood.families, likelihood.groups, strict=True):
        for column in (outcomes.columns[at] for at in group):
            labels = column.classes[1:] if column.classes and family.width > 2 else ()
            found += [f"{column.name}={label}: " for label in labels] or [f"{column.name}: "]
    return found if len(found) > 1 else [""]


@torch.no_grad()
def draws_of(record: Record) -> dict[str, Tensor]:
    """By name, the draws of each parameter, or its one value if its error is not known."""
    model, outcomes, inputs = record.members[0].model, record.schema.outcomes, record.schema.inputs
    assert isinstance(outcomes, Table)
    table = inputs if isinstance(inputs, Table) else None
    probes = _probes(table, model.layout.example().x[0], model.is_linear)
    x, changes = torch.stack([row for row, _ in probes.values()]), [by for _, by in probes.values()]
    rows = Batch.of_inputs(x)
    rows = replace(rows, exposure=torch.ones(len(x))) if "exposure" in model.layout.roles else rows
    count = chain_draws(record.members) or (DRAWS if model.is_linear else None)
    mixture = PosteriorPredictive(record.members, count, samples=16).mixture(rows)
    f = torch.cat([outputs.mean(2) for _, outputs in mixture.as_functions().parts]).cpu()
    f = f.repeat(-(-DRAWS // len(f)), 1, 1)
    likelihood, generator = deepcopy(model.likelihood).cpu(), torch.Generator().manual_seed(0)
    theta = parameters_to_vector([f.new_zeros(0), *_noise_parameters(likelihood)])
    errors = f.new_full((len(f), len(theta)), torch.nan)
    if "unseen_covariance" in record.summary:
        drawn = _normal_draws(record.summary["unseen_covariance"], len(f), generator)
        beta, errors = drawn.tensor_split([drawn.shape[1] - len(theta)], 1)
        if beta.shape[1]:
            with_one = torch.cat([x.new_ones(len(x), 1), x.flatten(1)], 1)
            f = f + with_one @ beta.view(len(f), -1, f.shape[-1])
    terms, prefixes = _predictor(likelihood, outcomes, f), _prefixes(likelihood, outcomes)
    slopes = (terms[:, 1:] - terms[:, :1]) / torch.tensor(changes[1:]).view(-1, 1)
    found = {"baseline": terms[:, 0]}
    if model.is_linear and table is not None:
        shifts = {c.name: c.shift / (DAY if c.kind == "date" else 1) for c in table.columns}
        zero = slopes.new_tensor([shifts.get(name, 0.0) for name in list(probes)[1:]])
        found = dict(zip(list(probes)[1:], slopes.unbind(1), strict=True))
        found = {"intercept" + "_" * ("intercept" in found): terms[:, 0] - zero @ slopes} | found
    found |= _groups(record, likelihood, outcomes, generator)
    named = {
        prefix + name: draws[:, k]
        for k, prefix in enumerate(prefixes)
        for name, draws in found.items()
    }
    described = _described(likelihood, outcomes, theta, errors)
    return named | {name + "_" * (name in named): draws for name, draws in described.items()}


def _normal_draws(covariance: np.ndarray, count: int, generator: torch.Generator) -> Tensor:
    sizes, axes = torch.linalg.eigh(torch.as_tensor(covariance).double())
    noise = even_normals(count, len(sizes), generator)[torch.randperm(count, generator=generator)]
    return (noise * sizes.clamp(min=0).sqrt() @ axes.T).float()


def _groups(
    record: Record, likelihood: Likelihood, outcomes: Table, generator: torch.Generator
) -> dict[str, Tensor]:
    """The spread of the effects, and each group's as a difference from the mean of them all."""
    if (effects := likelihood.effects) is None:
        return {}
    column, count = dict(record.schema.roles)["group"], len(effects.directions)
    origin = _predictor(likelihood, outcomes, torch.zeros(likelihood.width))
    per_z = _predictor(likelihood, outcomes, 0.1 * effects.directions) - origin
    each = [m.model.likelihood.effects for m in record.members]
    noise = even_normals(256, count, generator)
    tau = torch.cat([(m.log_tau + m.tau_error * (noise - m.tau_error)).exp() for m in each])
    found = {f"sd({column.name})": 10 * (tau.double().square() @ per_z.square()).sqrt()}
    loc = torch.stack([(m.loc - m.level) * m.log_tau.exp() for m in each], 1)
    scale = torch.stack([(m.log_scale + m.log_tau).exp() for m in each], 1)
    for label, centre, spread in zip(column.classes, loc, scale, strict=True):
        drawn = (centre + spread * noise[:, None]).flatten(0, 1)
        found[f"{column.name}[{label}]"] = 10 * drawn.double() @ per_z
    return found


def _described(
    likelihood: Likelihood, outcomes: Table, theta: Tensor, errors: Tensor
) -> dict[str, Tensor]:
    found: dict[str, list[Tensor]] = {}
    units = torch.tensor([column.scale for column in outcomes.columns], dtype=torch.float64)
    for point in theta[None] if errors.isnan().any() or not len(theta) else theta + errors[:512]:
        vector_to_parameters(point, _noise_parameters(likelihood))
        for family, group in zip(likelihood.families, likelihood.groups, strict=True):
            for name, values in family.described(units[group]).items():
                for at, value in zip(group, values, strict=True):
                    prefix = f"{outcomes.names[at]}: " * (len(units) > 1)
                    found.setdefault(prefix + name, []).append(value)
    return {name: torch.stack(values) for name, values in found.items()}
