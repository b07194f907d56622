"""The only module that touches ArviZ. It hides the differences between 0.23 and 1.x."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy.special import logsumexp

from zoo.errors import notify

WITHOUT_DRAWS = ("observed_data", "constant_data")
_FEWEST_LOO_DRAWS = 25  # A fifth of them make the tail, which needs five.


@cache
def _arviz() -> Any:
    """Import on first use: it takes seconds, and 0.23 announces its successor with a warning."""
    with warnings.catch_warnings(action="ignore"):
        import arviz
    return arviz


def _legacy() -> bool:
    return _arviz().__version__.startswith("0.")


def container(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, list[str]],
    coords: Mapping[str, Sequence[Any]],
    chains: int = 1,
    no_loo: str | None = None,
) -> Any:
    """An `InferenceData` (0.23) or a `DataTree` (1.x). Empty groups are left out.

    Outside `observed_data` and `constant_data`, arrays have a leading axis of draws, one chain
    after another. The prior has one chain. `dims` names a variable's other axes, and `coords`
    labels them. `no_loo` is the reason, if there is one, why LOO would mislead on these draws.
    """

    def shaped(group: str, values: np.ndarray) -> np.ndarray:
        values = _untied(values) if group == "log_likelihood" else values
        count = 1 if group.startswith("prior") else chains
        return values if group in WITHOUT_DRAWS else values.reshape(count, -1, *values.shape[1:])

    chained = {
        group: {name: shaped(group, np.asarray(values)) for name, values in variables.items()}
        for group, variables in groups.items()
        if variables
    }
    labels = {"dims": dict(dims), "coords": {dim: list(each) for dim, each in coords.items()}}
    az = _arviz()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*chains.*draws")  # It suspects swapped axes.
        data = az.from_dict(**chained, **labels) if _legacy() else az.from_dict(chained, **labels)
    if _legacy() and "log_prior" in chained:  # Its from_dict drops this group without a word.
        data.add_groups(log_prior=az.dict_to_dataset(chained["log_prior"], **labels))
    for scores in list(groups.get("log_likelihood", {}).values())[:1]:
        few = f"it needs at least {_FEWEST_LOO_DRAWS} draws" * (len(scores) < _FEWEST_LOO_DRAWS)
        if why := no_loo or few:
            data["log_likelihood"].attrs["loo"] = said = (
                f"LOO does not apply to this export: {why}."
            )
            notify(f"{said} Compare fits on held-out rows, with evaluate or zoo.compare.")
    return data


def _untied(scores: np.ndarray) -> np.ndarray:
    """1.x raises where a row's lowest scores are equal, as under a point or a chain that stuck.

    Draws move apart by under a hundredth of single precision's rounding error.
    """
    ramp = np.linspace(0, 1e-10, len(scores)).reshape(-1, *[1] * (scores.ndim - 1))
    return scores + ramp * np.maximum(np.abs(np.nan_to_num(scores, neginf=0)), 1)


def psis_loo(log_likelihood: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The total elpd, its standard error and each row's Pareto k (Vehtari et al., 2017).

    `log_likelihood` is (draws, rows), from independent draws. A row on which all draws agree has
    an exact answer and k = 0; one whose tail cannot be fitted keeps raw weights and has k = inf.
    """
    by_row = np.asarray(log_likelihood, float).T
    pointwise, k = by_row[:, 0].copy(), np.zeros(len(by_row))
    for row in np.flatnonzero(np.ptp(by_row, axis=1) > 1e-6):
        log_weights, k[row] = _smoothed_log_weights(by_row[row])
        pointwise[row] = logsumexp(log_weights + by_row[row]) - logsumexp(log_weights)
    return float(pointwise.sum()), float(np.sqrt(len(pointwise) * pointwise.var())), k


def elpd(scores: np.ndarray) -> Any:
    """ArviZ's `ELPDData`: by PSIS-LOO from (draws, rows), or from held-out log densities (rows,).

    Those go in as draws that all agree, whose LOO is themselves. They have no Pareto k, and no
    effective number of parameters.
    """
    jitter = np.random.default_rng(0).normal(0, 1e-7, (50, 1))  # PSIS fails on evenly spaced draws.
    draws = scores + jitter if scores.ndim == 1 else scores
    groups = {"posterior": {"draw_number": np.arange(len(draws))}, "log_likelihood": {"y": draws}}
    with warnings.catch_warnings(action="ignore"):  # The result's `warning` carries the same news.
        found = _arviz().loo(container(groups, {"y": ["row"]}, {}), pointwise=True, reff=1.0)
    if scores.ndim == 1 and _legacy():
        found["p_loo"], found["warning"] = np.nan, False
        del found["pareto_k"]
    elif scores.ndim == 1:
        found.p, found.warning, found.pareto_k = np.nan, False, None
    return found


def _smoothed_log_weights(log_likelihood: np.ndarray) -> tuple[np.ndarray, float]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # k has the news.
        if _legacy():
            log_weights, k = _arviz().psislw(-log_likelihood)
        else:
            from arviz_stats.base import array_stats

            try:
                log_weights, k = array_stats.psislw(log_likelihood)
            except ValueError:  # tied or too few draws in the tail
                log_weights, k = -log_likelihood, np.inf
    if np.isfinite(k) and np.isfinite(log_weights).all():
        return log_weights, float(k)
    return -log_likelihood, np.inf
