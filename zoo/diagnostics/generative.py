"""Checks on a model with latents. Rows come as finite points (rows, features), on one scale."""

import numpy as np
from scipy.stats import mannwhitneyu

from zoo.diagnostics.diagnosis import FEWEST_ROWS, Check, skipped

ACTIVE_SHARE = 0.05
LEAST_IMAGE_NATS = 1.0
COPY_RATIO = 0.5
MOST_EXTRA_COPIES = 0.1
MOST_NEARER = 0.6
HIGHEST_AUC = 0.8
_NEIGHBOURS = 10


def latents(z: np.ndarray, decisive: bool = True, images: bool = False) -> Check:
    """The number of dimensions whose mean varies over the rows (Burda et al., 2016).

    `z` is (rows, draws, dimensions). The variance of the means is taken as a share of that of all
    the draws, since a learned prior has no fixed scale.
    Spare dimensions are meant to switch off, so only the collapse of all of them is a fault.
    Pixels are never nearly independent, so for `images` it is one too if the latent holds almost
    nothing: −½ Σ log(1 − share) nats, were it Normal.
    """
    shares = z.mean(axis=1).var(axis=0) / np.maximum(z.var(axis=(0, 1)), 1e-30)
    active = int((shares > ACTIVE_SHARE).sum())
    nats = -np.log1p(-shares.clip(0, 0.999)).sum() / 2
    passed = active > 0 and (nats > LEAST_IMAGE_NATS or not images)
    message = f"{active} of {z.shape[2]} latent dimensions are in use."
    if not active:
        message += (
            " All have collapsed to the prior, so the fit takes columns to be independent. "
            "Unless they are, lower `beta`, `noise` or `kl_weight`, or train longer."
        )
    elif not passed:
        message += f" They hold only {nats:.1f} nats of an image: train longer, or lower `beta`."
    return Check("latents", passed, message, active, decisive)


def _distances(points: np.ndarray, to: np.ndarray) -> np.ndarray:
    """Squared. Equal points are all at one tiny distance, whatever the rounding."""
    points, to = (each - to.mean(axis=0, dtype=float) for each in (points, to))
    squares = np.square(points).sum(axis=1)[:, None] + np.square(to).sum(axis=1)
    return np.maximum(squares - 2 * points @ to.T, 1e-9)


def _share_of_copies(distances: np.ndarray) -> float:
    first, second = np.partition(distances, 1, axis=1)[:, :2].T
    return float(np.mean(first < COPY_RATIO**2 * second))


def _auc(higher: np.ndarray, lower: np.ndarray) -> float:
    """How often one of the first exceeds one of the second, with ties as halves."""
    return float(mannwhitneyu(higher, lower, method="asymptotic")[0] / (len(higher) * len(lower)))


def copying(samples: np.ndarray, train: np.ndarray, noisy: bool = False) -> Check:
    """The share of samples under half as far from one training row as from any other.

    That happens by chance in few dimensions, or where rows repeat. So the yardstick is the same
    share among training rows, each left out in turn. They must come in random order.

    Looser copies show in being nearer to the training rows than those are to each other (Meehan
    et al., 2020). So is any blur, so that is asked only of samples drawn with their noise.
    """
    name = "copying"
    if len(train) < FEWEST_ROWS:
        return skipped(name, f"Needs at least {FEWEST_ROWS} training rows.")
    among = _distances(train[: len(samples)], train)
    np.fill_diagonal(among, np.inf)
    apart = _distances(samples, train)
    share, usual = _share_of_copies(apart), _share_of_copies(among)
    error = np.sqrt(share * (1 - share) / len(samples) + usual * (1 - usual) / len(among))
    passed = share - usual <= MOST_EXTRA_COPIES + 2 * error
    message = (
        f"{share:.0%} of samples lie right beside one of {len(train):,} training rows, "
        f"as {usual:.0%} of real rows do."
    )
    # Rounded, or rounding error would decide between equal distances.
    nearer = _auc(*(each.min(axis=1).round(8) for each in (among, apart)))
    # For true samples it is 0.5, with a standard error of 0.39/√n by simulation.
    if noisy and passed and nearer > max(MOST_NEARER, 0.5 + 2 * 0.39 / np.sqrt(len(among))):
        passed = False
        message += f" But a sample is nearer to one than a real row is {nearer:.0%} of the time."
    if not passed:
        message += " They are copies: try fewer `steps`, a smaller model or learned `noise`."
    return Check(name, passed, message, share)


def realism(samples: np.ndarray, real: np.ndarray, decisive: bool = True) -> Check:
    """The AUC with which a point's ten nearest neighbours tell a sample from a real row."""
    name, count = "realism", min(len(samples), len(real))
    if count < 2 * FEWEST_ROWS:
        return skipped(name, f"Needs at least {2 * FEWEST_ROWS} rows.")
    order = np.random.default_rng(0).permutation(2 * count)  # or ties would favour one side
    points, is_real = np.concatenate([samples[:count], real[:count]])[order], order >= count
    distances = _distances(points, points)
    np.fill_diagonal(distances, np.inf)
    votes = is_real[np.argpartition(distances, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]].sum(axis=1)
    auc = _auc(votes[is_real], votes[~is_real])
    passed = auc <= HIGHEST_AUC + 2 * np.sqrt(1 / (6 * count))
    message = f"Nearest neighbours tell samples from real rows with AUC {auc:.2f}; 0.5 is chance."
    if not passed:
        message += " That is easy: train longer, or try a larger `latent` or a lower `beta`."
    return Check(name, passed, message, auc, decisive)
