"""Checks on a sampler. They mean nothing for a guide, whose draws are independent."""

import numpy as np

from zoo.diagnostics.arviz import mixing
from zoo.diagnostics.diagnosis import Check

HIGHEST_R_HAT, LEAST_ESS, MOST_DIVERGENT = 1.05, 100, 0.01
_FEWEST_DRAWS = 20


def convergence(fitted: np.ndarray, weights: np.ndarray) -> Check:
    """The worst R-hat, which is the value, and ESS. Both arrays are (chains, draws, quantities).

    The verdict rests on `fitted` values. Hidden units can swap places and signs, so chains that
    agree on every prediction may never agree on a weight.
    """
    name, (chains, draws, _) = "convergence", fitted.shape
    more = f"Give more `steps`, such as {max(4 * draws, 200)}, or try a smaller model."
    if draws < _FEWEST_DRAWS:
        return Check(name, False, f"Only {draws} draws were taken. {more}")
    (r_hat, ess), of_weights = mixing(fitted), mixing(weights)[0]
    # A chain that never moved has no R-hat.
    worst, of_weights = (np.where(np.isnan(r), np.inf, r).max() for r in (r_hat, of_weights))
    least = np.nan_to_num(ess).min()
    passed = worst <= HIGHEST_R_HAT and least >= LEAST_ESS
    message = (
        f"Fitted values have R-hat up to {worst:.3f} and ESS down to {least:,.0f} in {chains} "
        f"chain{'s' * (chains > 1)} of {draws:,} draws; weights have R-hat up to {of_weights:.2f}."
    )
    return Check(name, passed, message if passed else f"{message} {more}", float(worst))


def divergences(diverging: np.ndarray) -> Check:
    """The number of draws whose trajectory blew up, so that the sampler may miss a region."""
    count = int(diverging.sum())
    passed = count <= MOST_DIVERGENT * diverging.size
    message = f"{count:,} of {diverging.size:,} draws diverged."
    if not passed:
        message += " Try a smooth `activation`, a smaller `prior_scale` or a fixed `noise`."
    return Check("divergences", passed, message, count)
