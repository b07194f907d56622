"""Verdicts on a fit. A check fails only beyond both a practical tolerance and sampling error."""

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import bdtr, bdtrc

from zoo.diagnostics.arviz import psis_loo
from zoo.diagnostics.diagnosis import (
    FALSE_ALARM,
    FEWEST_ROWS,
    Check,
    inapplicable,
    skipped,
    tolerance,
)
from zoo.diagnostics.scores import exceeds, expected_calibration_error, reliability

FEWEST_STEPS = 100
"""A shorter run cannot show that its loss has levelled off, so it fails."""
SOUND_COVERAGE = {0.9: (0.87, 0.93), 0.5: (0.43, 0.65)}
"""For each level, the coverage that counts as right. A sound fit's errors are often more peaked
than a Normal's, which fills its middle interval."""
ECE_TOLERANCE = 0.03
"""Allowed beyond sampling error, so that many rows do not fail a fit for a trifle."""
MOST_LATE_FALL = 0.25
"""Of the loss, as a share of its early fall. Lower would fail runs that only polish their fit."""
MOST_LAST_GAIN = 0.25
"""Nats that the end of a run may still gain. Lower would ask for steps that change little."""
HIGHEST_AUC = 0.65
"""How often a training row may outscore a held-out one. Any fit is a little above a half."""
FEWEST_CALIBRATION_ROWS = 20
"""On fewer, 90% intervals that cover only 60% would mostly pass, so passing would mean nothing."""
LEAST_SPREAD = 0.5
"""Of a guide's sd over the posterior's. Higher would fail a mean field on mildly related inputs."""
_LONGER = "Raise `steps`, or leave it unset."
_TOO_FEW = (
    f"Needs at least {FEWEST_CALIBRATION_ROWS} rows that the fit has not seen. Pass them to "
    "diagnose()."
)


def highest_pareto_k(draws: int) -> float:
    """Above it, importance sampling from this many draws is unreliable (Vehtari et al. 2024)."""
    return min(1 - 1 / float(np.log10(draws)), 0.7)


def convergence(loss: np.ndarray, unit: str = "nats per row", head_start: float = 0.0) -> Check:
    """Whether the per-step loss, in nats per row, had levelled off.

    The value is the fall late in the run over the fall in its first fifth. Late is the second half,
    long enough that a decaying learning rate cannot hide a descent. A jump in the loss marks a
    change of objective, such as a new KL weight, so neither fall is measured across one, and late
    is then the last third, after the tuning. A `head_start` counts as part of the early fall.
    """
    name, loss = "convergence", np.asarray(loss, float)
    steps, finite = loss.size, np.isfinite(loss)
    if not steps:
        return skipped(name, "No loss was recorded.")
    if steps < FEWEST_STEPS:
        return Check(name, False, f"Only {steps} steps were taken. {_LONGER}")
    if finite[-steps // 10 :].mean() < 0.5:
        return Check(name, False, "The loss was not finite at the end of the run. Lower `lr`.")
    loss = loss[finite]
    count, jitter = len(loss), np.abs(np.diff(loss))
    # A running median keeps a jump and drops a spike.
    shifts = np.abs(np.diff(median_filter(loss, 9)))
    jumps = np.flatnonzero(shifts > 0.01 + 4 * median_filter(jitter, 51)) + 1
    jumps = jumps[(jumps > count // 20) & (jumps < count - 10)]
    early = loss[: min([max(count // 5, 1), *jumps])]
    late = loss[max([2 * count // 3 if jumps.size else count // 2, *jumps]) :]
    width = max(len(late) // 5, 1)
    level = np.median(late[-width:])
    late_fall = np.median(late[:width]) - level
    early_fall = head_start + np.median(early[:3]) - np.median(early[4 * len(early) // 5 :])
    noise = 0.05 + 5 * np.median(jitter[-len(late) :]) / np.sqrt(width)
    share = float(late_fall / max(early_fall, noise))
    state = f"{level:.3g} {unit} after {steps:,} steps"
    if share > MOST_LATE_FALL and late_fall > noise:
        message = f"The loss was still falling: by {late_fall:.2g} late in the run, to {state}."
        return Check(name, False, f"{message} {_LONGER}", share)
    return Check(name, True, f"The loss levelled off at {state}.", share)


def stopped_improving(gain: float, error: float, steps: int) -> Check:
    """The convergence of a run that stopped by itself, from what the end of it gained.

    The training loss cannot tell: it goes on falling while a network memorises its rows.
    """
    message = f"Training stopped after {steps:,} steps; the last of them gained {gain:.2f} nats."
    if gain > MOST_LAST_GAIN + 2 * error:
        message += f" It was still improving: give more `steps`, such as {4 * steps}."
        return Check("convergence", False, message, gain)
    return Check("convergence", True, message, gain)


def interval_calibration(pit: np.ndarray, cure: str = "") -> Check:
    """Whether central 90% and 50% intervals cover as promised. The value is the 90% coverage.

    `pit` is the predictive CDF at each held-out outcome, (rows,) or (rows, outcomes), NaN where
    missing. Outcomes are judged one by one, so that errors of opposite sign cannot cancel.
    """
    name, pit = "calibration", np.asarray(pit, float)
    pit = pit[:, None] if pit.ndim == 1 else pit
    rows = np.isfinite(pit).sum(axis=0)
    judged = np.flatnonzero(rows >= FEWEST_CALIBRATION_ROWS)
    if not judged.size:
        return skipped(name, _TOO_FEW)
    hits = {level: (np.abs(pit - 0.5) <= level / 2).sum(axis=0) for level in SOUND_COVERAGE}
    chance, column, fault = min(
        (tail, column, fault)
        for column in judged
        for level, (least, most) in SOUND_COVERAGE.items()
        for tail, fault in [
            (bdtr(hits[level][column], rows[column], least), "narrow"),
            (bdtrc(hits[level][column] - 1, rows[column], most), "wide"),
        ]
    )
    passed = chance >= FALSE_ALARM / judged.size
    shown = judged if passed else [column]
    wide, half = (float(hit[shown].sum() / rows[shown].sum()) for hit in hits.values())
    message = (
        f"90% intervals cover {wide:.0%} of {rows[shown].max():,} held-out rows, "
        f"and 50% intervals {half:.0%}"
    )
    if not passed:
        cures = {
            "narrow": "Let `noise` be learned, raise `kl_weight` or add `members`",
            "wide": "Let `noise` be learned or depend on the input, or train longer",
        }
        where = f" for outcome {column + 1}" if pit.shape[1] > 1 else ""
        message += f": too {fault}{where}. {cure or cures[fault]}"
    return Check(name, passed, message + ".", wide)


def class_calibration(probs: np.ndarray, codes: np.ndarray) -> Check:
    """Whether the ECE, which is the value, exceeds what true probabilities give on as few rows."""
    name = "calibration"
    if len(codes) < FEWEST_CALIBRATION_ROWS:
        return skipped(name, _TOO_FEW)
    rows, confidence, accuracy = reliability(probs, codes)
    ece = expected_calibration_error(probs, codes)
    correct = np.random.default_rng(0).binomial(rows, confidence.clip(0, 1), (2000, len(rows)))
    by_chance = np.abs(correct - rows * confidence).sum(axis=1) / len(codes)
    limit = np.quantile(by_chance, 1 - FALSE_ALARM) + tolerance(ECE_TOLERANCE, probs.mean(0)).max()
    stated, actual = (np.average(each, weights=rows) for each in (confidence, accuracy))
    message = (
        f"ECE is {ece:.3f} (limit {limit:.3f}) on {len(codes):,} held-out rows: "
        f"{stated:.0%} confident, {actual:.0%} right."
    )
    if ece > limit and stated > actual:
        message += " Overconfident: raise `kl_weight` or add `members`."
    elif ece > limit:
        message += " Underconfident: lower `kl_weight` or train longer."
    return Check(name, ece <= limit, message, ece)


def generalisation(train_log_density: np.ndarray, heldout_log_density: np.ndarray) -> Check:
    """Whether training rows score clearly above held-out ones. The value is the gap in medians.

    The verdict rests on how often a training row outscores a held-out one (the Mann-Whitney AUC),
    which means the same for three columns as for a thousand pixels and ignores an outlier.
    """
    name = "overfitting"
    train = train_log_density[~np.isnan(train_log_density)].astype(float)
    heldout = heldout_log_density[~np.isnan(heldout_log_density)].astype(float)
    n, m = len(train), len(heldout)
    if min(n, m) < FEWEST_ROWS:
        return skipped(name, f"Needs at least {FEWEST_ROWS} training and held-out rows.")
    auc = exceeds(train, heldout)
    passed = auc <= HIGHEST_AUC + 2 * np.sqrt((n + m + 1) / (12 * n * m))
    gap = float(np.median(train) - np.median(heldout))
    message = f"The median training row scores {gap:.2f} nats above that of {m:,} held-out rows."
    if not passed:
        message += (
            f" A training row scores higher {auc:.0%} of the time. "
            "Try a smaller network, fewer `steps` or a higher `kl_weight`."
        )
    return Check(name, passed, message, gap)


def loo(log_likelihood: np.ndarray) -> Check:
    """PSIS-LOO from (draws, rows). It only informs, since most sound networks have a high k."""
    name = "loo"
    if not np.isfinite(log_likelihood).all():
        return inapplicable(name, "some log likelihoods are not finite")
    if not np.ptp(log_likelihood, axis=0).any():
        return inapplicable(name, "every draw is the same, so there is nothing to reweight")
    elpd, se, k = psis_loo(log_likelihood)
    high = int((k > (limit := highest_pareto_k(len(log_likelihood)))).sum())
    message = (
        f"PSIS-LOO elpd is {elpd:.1f} +/- {se:.1f}; "
        f"Pareto k is above {limit:.2f} on {high:,} of {len(k):,} rows."
    )
    if high:
        message += " The estimate is unreliable: compare fits on held-out rows instead."
    return Check(name, not high, message, elpd, decisive=False)


def k_hat(k: float, draws: int) -> Check:
    """Whether importance sampling could turn the guide into the posterior (Yao et al., 2018).

    `k` is the Pareto shape of p(w, data) / q(w) at draws from q. It only informs: over hundreds of
    weights no guide is that close.
    """
    name = "k-hat"
    message = f"The guide's Pareto k is {k:.2f}"
    if k <= highest_pareto_k(draws):
        message += ": near enough to the posterior" if k <= 0.5 else ": narrower than the posterior"
        return Check(name, True, f"{message}.", k, decisive=False)
    message += (
        ": it is not the exact posterior, as is usual for a network. "
        "On a small model, see what full-rank or nuts changes."
    )
    return Check(name, False, message, k, decisive=False)


def spread(name: str, ratio: float) -> Check:
    """Whether the guide is wide enough at its narrowest coefficient. The value is their ratio."""
    message = f"The guide's sd of the coefficient of {name!r} is {ratio:.0%} of the posterior's"
    cure = ': far too narrow. Use "laplace-approximation", or "nuts".'
    passed = ratio >= LEAST_SPREAD
    return Check("spread", passed, message + (", and none is less." if passed else cure), ratio)
