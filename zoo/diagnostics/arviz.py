"""The only module that touches ArviZ. It hides the differences between 0.23 and 1.x."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy.special import logsumexp

WITHOUT_DRAWS = ("observed_data", "constant_data")


@cache
def _arviz() -> Any:
    """Import on first use: it takes seconds, and 0.23 announces its successor with a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz
    return arviz


def _legacy() -> bool:
    return _arviz().__version__.startswith("0.")


def container(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, list[str]],
    coords: Mapping[str, Sequence[Any]],
    chains: int = 1,
) -> Any:
    """An `InferenceData` (0.23) or a `DataTree` (1.x). Empty groups are left out.

    Outside `observed_data` and `constant_data`, arrays have a leading axis of draws, one chain
    after another. The prior has one chain. `dims` names a variable's other axes, and `coords`
    labels them.
    """

    def shaped(group: str, values: np.ndarray) -> np.ndarray:
        count = 1 if group.startswith("prior") else chains
        return values if group in WITHOUT_DRAWS else values.reshape(count, -1, *values.shape[1:])

    chained = {
        group: {name: shaped(group, np.asarray(values)) for name, values in variables.items()}
        for group, variables in groups.items()
        if variables
    }
    labels = {"dims": dict(dims), "coords": {dim: list(each) for dim, each in coords.items()}}
    if _legacy():
        return _arviz().from_dict(**chained, **labels)
    return _arviz().from_dict(chained, **labels)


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


def pareto_k(log_ratios: np.ndarray) -> float:
    """The shape of the importance ratios' upper tail. Ratios that all but agree have none: 0."""
    log_ratios = np.asarray(log_ratios, float)
    return _smoothed_log_weights(-log_ratios)[1] if np.ptp(log_ratios) > 1e-3 else 0.0


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS of each quantity in (chains, draws, quantities).

    ArviZ wants two chains, so a single one is halved.
    """
    if len(draws) == 1:
        draws = np.stack(np.split(draws[0, draws.shape[1] % 2 :], 2))
    data = container({"posterior": {"q": np.concatenate(list(draws))}}, {}, {}, len(draws))
    with np.errstate(all="ignore"):
        return _arviz().rhat(data)["q"].values, _arviz().ess(data)["q"].values


def _smoothed_log_weights(log_likelihood: np.ndarray) -> tuple[np.ndarray, float]:
    legacy = _legacy()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # k carries the same news
        if legacy:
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
