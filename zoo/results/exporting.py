"""A fit's draws as ArviZ groups."""

from typing import Any

import torch
from torch import Tensor

from zoo.data import Codec, Table
from zoo.diagnostics.arviz import container
from zoo.inference.isolation import isolated
from zoo.inference.posterior import Posterior
from zoo.results.units import in_user_units, log_jacobian


def export(posterior: Posterior, outcomes: Codec, x: Tensor, y: Tensor, seed: int | None) -> Any:
    """The modelled values are `y`, in the user's units, with classes as their codes.

    The log likelihood is joint over a row's columns and unscaled, with any latent integrated out.
    """
    y, every = y.to(posterior.device), torch.arange(posterior.draws)
    scores = posterior.over_rows(lambda m, rows: m.log_likelihood(y[rows]), x, y, axis=1)
    with isolated(seed):
        drawn = posterior.simulate(x, every)
    values = [in_user_units(outcomes, v.cpu().numpy()) for v in (drawn, y)]
    dims, coords = {"y": ["row"]}, {"row": range(len(y))}
    if y.shape[1] == 1:
        values = [v[..., 0] for v in values]
    weights = {name: w.cpu().numpy() for name, w in posterior.weights().items()}
    for name, draws in weights.items():
        axes = ["out", "in", "height", "width"] + [f"axis{i}" for i in range(4, draws.ndim)]
        dims[name] = [f"{name}_{axis}" for axis in axes[: draws.ndim - 1]]
    groups = {
        "posterior": weights,
        "posterior_predictive": {"y": values[0]},
        "observed_data": {"y": values[1]},
        "log_likelihood": {"y": scores.cpu().numpy() + log_jacobian(posterior.layout, y)},
    }
    if y.shape[1] > 1:
        # One name cannot have two sets of dimensions, so the joint score gets its own.
        axis = "column" if isinstance(outcomes, Table) else "pixel"
        dims |= {"y": ["row", axis], "y_row": ["row"]}
        coords[axis] = outcomes.names if isinstance(outcomes, Table) else range(y.shape[1])  # type: ignore[assignment]
        groups["log_likelihood"] = {"y_row": groups["log_likelihood"]["y"]}
    return container(groups, dims, coords)
