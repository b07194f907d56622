"""Checks on a sampler. They mean nothing for a guide, whose draws are independent."""

from collections.abc import Sequence

import numpy as np
from scipy import fft, special, stats

from zoo.diagnostics.diagnosis import Check

HIGHEST_R_HAT, LEAST_ESS, MOST_DIVERGENT = 1.05, 100, 0.01
"""For a recipe, whose draws are only averaged into predictions. Tighter needs longer chains."""
PROGRAM_R_HAT, PROGRAM_ESS, PROGRAM_DIVERGENT = 1.02, 400, 0.002
"""For a user's model, where the quantiles of each entry are answers in themselves."""
LOCAL_R_HAT, LOCAL_ESS = 1.05, 200
"""For the entries of a large plate, of which the worst would miss the limits above by chance."""
_FEWEST_DRAWS = 20
"""In a chain. From fewer, R-hat and ESS are too noisy to pass it on."""


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS of each quantity in (chains, draws, quantities).

    They follow Vehtari et al. (2021). ArviZ has them too, but takes longer to import than a small
    model takes to sample, and loops over the quantities.
    """
    if len(draws) == 1:  # Two halves are too few to compare, so a lone chain is quartered.
        draws = draws[0, draws.shape[1] % 2 :].reshape(2, -1, draws.shape[2])
    length = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :length], draws[:, -length:]]).transpose(2, 0, 1)
    flat = halves.reshape(len(halves), -1)
    ranks = stats.rankdata([flat, np.abs(flat - np.median(flat, 1, keepdims=True))], axis=2)
    scores = special.ndtri((ranks - 3 / 8) / (flat.shape[1] + 1 / 4)).reshape(2, *halves.shape)
    within = scores.var(3, ddof=1).mean(2)
    total = within * (length - 1) / length + scores.mean(3).var(2, ddof=1)
    power = np.abs(fft.rfft(scores[0] - scores[0].mean(2, keepdims=True), 2 * length)) ** 2
    covariances = fft.irfft(power.mean(1))[:, : length // 2 * 2] / length
    with np.errstate(all="ignore"):  # A chain that never moved has neither.
        correlations = 1 - (within[0, :, None] - covariances) / total[0, :, None]
        correlations[:, 0] = 1
        pairs = np.minimum.accumulate(correlations.reshape(len(flat), -1, 2).sum(2).clip(0), 1)
        time = np.maximum(2 * pairs.sum(1) - 1, 1 / np.log10(flat.shape[1]))
        return np.sqrt(total / within).max(0), flat.shape[1] / time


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


def divergences(
    diverging: np.ndarray,
    most: float = MOST_DIVERGENT,
    cure: str = "Try a smooth `activation`, a smaller `prior_scale` or a fixed `noise`.",
) -> Check:
    """The number of draws whose trajectory blew up, so that the sampler may miss a region."""
    count = int(diverging.sum())
    passed = count <= most * diverging.size
    message = f"{count:,} of {diverging.size:,} draws diverged."
    return Check("divergences", passed, message if passed else f"{message} {cure}", count)


def of_entries(points: np.ndarray, names: Sequence[str], local: bool) -> tuple[Check, float]:
    """For a user's model, whose entries (chains, draws, names) are each an answer in themselves.

    It also gives how many times as long the chains would have to be.
    """
    chains, draws, _ = points.shape
    highest, least = (LOCAL_R_HAT, LOCAL_ESS) if local else (PROGRAM_R_HAT, PROGRAM_ESS)
    r_hat, ess = mixing(points) if draws >= _FEWEST_DRAWS else np.full((2, len(names)), np.nan)
    r_hat, ess = np.nan_to_num(r_hat, nan=np.inf), np.nan_to_num(ess)
    longer = max((r_hat.max() - 1) / (highest - 1), least / max(ess.min(), 1))
    message = f"Over {len(names):,} local entries, " * local + (
        f"R-hat is up to {r_hat.max():.3f} ({names[r_hat.argmax()]}) and ESS down to "
        f"{ess.min():,.0f} ({names[ess.argmin()]}), in {chains} chain(s) of {draws:,} draws."
    )
    if longer > 1:
        message += f" Give more `steps`, such as {max(4 * draws, 200)}, or reparameterise."
    name = "locals" if local else "convergence"
    return Check(name, longer <= 1, message, float(r_hat.max())), float(longer)
