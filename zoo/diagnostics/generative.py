"""Checks on a model with latents. Rows come as finite points (rows, features), on one scale."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from zoo.diagnostics.diagnosis import FEWEST_ROWS, Check, skipped
from zoo.diagnostics.scores import exceeds

ACTIVE_SHARE = 0.05
"""A latent dimension is in use if its means hold this share of its variance. Lower counts noise."""
LEAST_IMAGE_NATS = 1.0
"""A latent that holds less of an image has collapsed. Higher would fail very simple images."""
COPY_RATIO = 0.5
"""A copy lies within this share of its distance to the next row. Higher flags mere neighbours."""
MOST_EXTRA_COPIES = 0.1
"""The share of copies allowed beyond that of real rows. Lower would fail on chance clusters."""
MOST_NEARER = 0.6
"""How often a sample may be nearer to the training rows than a real row is. Chance is a half."""
HIGHEST_AUC = 0.8
"""Samples that are easier to tell from real rows fail. Lower would fail useful generators."""
_TELLING_AUC, _MOST_FEATURES, _MOST_PAIRS = 0.65, 200, 20
"""Above this AUC the telling columns are named. The limits on features and on differences of
columns trade the trees' sharpness against their time."""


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


def copying(
    samples: np.ndarray, train: np.ndarray, noisy: bool = False, views: Sequence[np.ndarray] = ()
) -> Check:
    """The share of samples under half as far from one training row as from any other.

    That happens by chance in few dimensions, or where rows repeat. So the yardstick is the same
    share among training rows, each left out in turn. They must come in random order.

    Looser copies show in being nearer to the training rows than those are to each other (Meehan
    et al., 2020). So is any blur, so that is asked only of samples drawn with their noise.

    Each of `views` shows the training rows in another way, and the nearest way counts.
    """
    name = "copying"
    if len(train) < FEWEST_ROWS:
        return skipped(name, f"Needs at least {FEWEST_ROWS} training rows.")
    among, apart = (
        reduce(np.minimum, (_distances(points, view) for view in (train, *views)))
        for points in (train[: len(samples)], samples)
    )
    np.fill_diagonal(among, np.inf)
    share, usual = _share_of_copies(apart), _share_of_copies(among)
    error = np.sqrt(share * (1 - share) / len(samples) + usual * (1 - usual) / len(among))
    passed = share - usual <= MOST_EXTRA_COPIES + 2 * error
    message = (
        f"{share:.0%} of samples lie right beside one of {len(train):,} training rows, "
        f"as {usual:.0%} of real rows do."
    )
    # Rounded, or rounding error would decide between equal distances.
    nearer = exceeds(*(each.min(axis=1).round(8) for each in (among, apart)))
    # For true samples it is 0.5, with a standard error of 0.39/√n by simulation.
    if noisy and passed and nearer > max(MOST_NEARER, 0.5 + 2 * 0.39 / np.sqrt(len(among))):
        passed = False
        message += f" But a sample is nearer to one than a real row is {nearer:.0%} of the time."
    if not passed:
        message += " They are copies: try fewer `steps`, a smaller model or learned `noise`."
    return Check(name, passed, message, share)


def realism(samples: np.ndarray, real: np.ndarray, names: Sequence[str] = ()) -> Check:
    """The AUC with which boosted trees tell a sample from a real row. Rows may have missing values.

    Differences of closely correlated columns are features too, so give numbers in their own units.
    Wide rows are first cut down to their principal components.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    name, count = "realism", min(len(samples), len(real))
    if count < 2 * FEWEST_ROWS:
        return skipped(name, f"Needs at least {2 * FEWEST_ROWS} rows.")
    rng, is_real = np.random.default_rng(0), np.arange(2 * count) >= count
    x, names = _features(np.concatenate([samples[:count], real[:count]]).astype(float), names)
    kinds = np.unique(np.nan_to_num(x), axis=0, return_inverse=True)[1].ravel()
    half = (rng.random(kinds.max() + 1) < 0.5)[kinds]  # Equal rows stay together.
    if len({*zip(half.tolist(), is_real.tolist(), strict=True)}) < 4:
        half = np.arange(2 * count) % 2 == 0
    scores = np.empty(len(x))
    with threadpool_limits(1, "openmp"):  # OpenMP's threads do not survive a fork.
        for held in (half, ~half):
            trees = HistGradientBoostingClassifier(learning_rate=0.25, max_iter=30, max_depth=4)
            known = ~np.isnan(x[~held]).all(0)
            trees.fit(np.where(known, x, 0)[~held], is_real[~held])
            scores[held] = trees.decision_function(x[held])

        def lost(at: int) -> float:
            moved = x[held].copy()
            moved[:, at] = rng.permutation(moved[:, at])
            errors = np.abs(trees.predict_proba(moved)[:, 1] - is_real[held])
            return float(errors.mean() - np.abs(expit(scores[held]) - is_real[held]).mean())

        auc = exceeds(scores[is_real], scores[~is_real])
        passed = auc <= HIGHEST_AUC + 2 * np.sqrt(1 / (6 * count))
        losses = np.array([lost(at) for at in range(len(names))] if auc > _TELLING_AUC else [])
    message = f"Boosted trees tell samples from real rows with AUC {auc:.2f}; 0.5 is chance."
    if len(losses) and losses.max() > 0:
        worst = [names[at] for at in np.argsort(-losses)[:3] if losses[at] >= losses.max() / 4]
        message += f" They go by {', '.join(worst)}."
    if not passed:
        message += " That is easy: train longer, or try a larger `latent` or a lower `beta`."
    return Check(name, passed, message, auc)


def _features(x: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    if x.shape[1] > _MOST_FEATURES:
        centred = np.nan_to_num(x) - np.nan_to_num(x).mean(0)
        sizes, axes = np.linalg.eigh(centred @ centred.T)
        return (axes * sizes.clip(0) ** 0.5)[:, -32:], []
    related = np.triu(pd.DataFrame(x[len(x) // 2 :]).corr().fillna(0).to_numpy(), 1)
    closest = np.argsort(-related, axis=None)[: min(_MOST_PAIRS, (related > 0.7).sum())]
    first, second = np.unravel_index(closest, related.shape)
    names = [repr(name) for name in names]
    names += [f"{names[a]} - {names[b]}" for a, b in zip(first, second, strict=True) if names]
    return np.hstack([x, x[:, first] - x[:, second]]), names
