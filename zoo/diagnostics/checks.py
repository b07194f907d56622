"""Verdicts on a fit. A check fails only beyond both a practical tolerance and sampling error."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, bdtrc

from zoo.diagnostics.arviz import psis_loo
from zoo.diagnostics.scores import expected_calibration_error, reliability

FEWEST_ROWS = 10
FEWEST_STEPS = 100
FALSE_ALARM = 0.01
COVERAGE_TOLERANCE = {0.9: 0.03, 0.5: 0.07}
ECE_TOLERANCE = 0.03
STEEPEST_PACE = 0.5
HIGHEST_AUC = 0.65
HIGHEST_PARETO_K = 0.7


@dataclass(frozen=True)
class Check:
    """One verdict. `passed` is None if it does not apply; one not `decisive` only informs."""

    name: str
    passed: bool | None
    message: str
    value: float | None = None
    decisive: bool = True

    def __post_init__(self) -> None:
        if self.passed is not None:  # a NumPy boolean would fail `passed is False`
            object.__setattr__(self, "passed", bool(self.passed))

    @property
    def verdict(self) -> str:
        if self.passed is None:
            return "n/a"
        return "pass" if self.passed else "FAIL" if self.decisive else "note"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The checks on one fit. Print it, test `ok`, or look one up: `diagnosis["calibration"]`."""

    checks: Sequence[Check]

    def __post_init__(self) -> None:
        object.__setattr__(self, "checks", tuple(self.checks))

    @property
    def ok(self) -> bool:
        """Whether every decisive check that applies passed, and there is at least one."""
        return {check.passed for check in self.checks if check.decisive} - {None} == {True}

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"No check named {name!r}; there are {[check.name for check in self]}.")

    def __contains__(self, name: object) -> bool:
        return any(name in (check.name, check) for check in self.checks)

    def __iter__(self) -> Iterator[Check]:
        return iter(self.checks)

    def __repr__(self) -> str:
        failed = ", ".join(check.name for check in self if check.verdict == "FAIL")
        summary = "ok" if self.ok else f"not ok ({failed or 'nothing could be checked'})"
        width = max((len(check.name) for check in self), default=0)
        lines = [f"Diagnosis: {summary}"]
        for check in self:
            head = f"  {check.verdict:4}  {check.name:{width}}  "
            lines += textwrap.wrap(
                check.message, 100, initial_indent=head, subsequent_indent=" " * len(head)
            ) or [head]
        return "\n".join(lines)


def skipped(name: str, why: str) -> Check:
    """A check that does not apply."""
    return Check(name, None, why)


def convergence(loss: np.ndarray) -> Check:
    """Whether the per-step loss, in nats per row, had levelled off. The value is its pace.

    The pace is the slope between 30% and 80% of the run over the whole run's mean slope: 1 for a
    straight descent, 0 for a plateau. The end is left out because a decaying learning rate
    flattens any curve, and the slope is a median so that a change of KL weight does not count.
    """
    name, loss = "convergence", np.asarray(loss, float)
    if not loss.size:
        return skipped(name, "No loss was recorded.")
    if loss.size < FEWEST_STEPS:
        return Check(
            name, False, f"Only {loss.size} steps were taken. Raise `steps`, or leave it unset."
        )
    blocks = np.array_split(np.where(np.isfinite(loss), loss, np.inf), 20)
    levels = np.array([np.median(block) for block in blocks])
    if not np.isfinite(levels).all():
        return Check(name, False, "The loss was not finite for much of the run. Lower `lr`.")
    fall = max(np.median(loss[np.isfinite(loss)][:5]), levels.max()) - levels[-1]
    slope = np.median(-np.diff(levels[6:17]))
    pace = float(slope * len(levels) / fall) if fall > 0 else 0.0
    # For Gaussian noise, 1.3 × the median step-to-step change is the error of a one-step median.
    error = 1.3 * np.median(np.abs(np.diff(loss[np.isfinite(loss)]))) / np.sqrt(len(blocks[0]))
    late_fall = levels[4:8].mean() - levels[-4:].mean()
    state = f"{levels[-1]:.3g} nats per row after {loss.size:,} steps"
    if pace > STEEPEST_PACE and late_fall > 0.02 + 2.5 * error:
        message = (
            f"The loss was still falling at {pace:.0%} of its average pace ({state}). "
            "Raise `steps`, or leave it unset."
        )
        return Check(name, False, message, pace)
    return Check(name, True, f"The loss levelled off at {state}.", pace)


def interval_calibration(pit: np.ndarray) -> Check:
    """Whether central 90% and 50% intervals cover as promised. The value is the 90% coverage.

    `pit` is the predictive CDF at each held-out outcome, (rows,) or (rows, outcomes), NaN where
    missing. Outcomes are judged one by one, so that errors of opposite sign cannot cancel.
    """
    name, pit = "calibration", np.asarray(pit, float)
    pit = pit[:, None] if pit.ndim == 1 else pit
    rows = np.isfinite(pit).sum(axis=0)
    judged = np.flatnonzero(rows >= FEWEST_ROWS)
    if not judged.size:
        return skipped(name, f"Needs at least {FEWEST_ROWS} held-out rows.")
    hits = {level: (np.abs(pit - 0.5) <= level / 2).sum(axis=0) for level in COVERAGE_TOLERANCE}
    chance, column, fault = min(
        (tail, column, fault)
        for column in judged
        for level, slack in COVERAGE_TOLERANCE.items()
        for tail, fault in [
            (bdtr(hits[level][column], rows[column], level - slack), "narrow"),
            (bdtrc(hits[level][column] - 1, rows[column], level + slack), "wide"),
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
        cure = {
            "narrow": "Let `noise` be learned, raise `kl_weight` or add `members`",
            "wide": "Let `noise` be learned or depend on the input, or train longer",
        }
        where = f" for outcome {column + 1}" if pit.shape[1] > 1 else ""
        message += f": too {fault}{where}. {cure[fault]}"
    return Check(name, passed, message + ".", wide)


def class_calibration(probs: np.ndarray, codes: np.ndarray) -> Check:
    """Whether the ECE, which is the value, exceeds what true probabilities give on as few rows."""
    name = "calibration"
    if len(codes) < FEWEST_ROWS:
        return skipped(name, f"Needs at least {FEWEST_ROWS} held-out rows.")
    rows, confidence, accuracy = reliability(probs, codes)
    ece = expected_calibration_error(probs, codes)
    correct = np.random.default_rng(0).binomial(rows, confidence.clip(0, 1), (2000, len(rows)))
    by_chance = np.abs(correct - rows * confidence).sum(axis=1) / len(codes)
    limit = np.quantile(by_chance, 1 - FALSE_ALARM) + ECE_TOLERANCE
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
    which means the same for three columns as for a thousand pixels and ignores a wild row.
    """
    name = "overfitting"
    train, heldout = (
        np.sort(np.asarray(each, float)[~np.isnan(each)])
        for each in (train_log_density, heldout_log_density)
    )
    n, m = len(train), len(heldout)
    if min(n, m) < FEWEST_ROWS:
        return skipped(name, f"Needs at least {FEWEST_ROWS} training and held-out rows.")
    below = heldout.searchsorted(train, "left") + heldout.searchsorted(train, "right")
    auc = below.mean() / (2 * m)
    passed = auc <= HIGHEST_AUC + 2 * np.sqrt((n + m + 1) / (12 * n * m))
    seen, unseen = float(np.median(train)), float(np.median(heldout))
    message = f"Median log density is {seen:.2f} on training rows, {unseen:.2f} on {m:,} held out."
    if not passed:
        message += (
            f" A training row scores higher {auc:.0%} of the time. "
            "Try a smaller network, fewer `steps` or a higher `kl_weight`."
        )
    return Check(name, passed, message, seen - unseen)


def loo(log_likelihood: np.ndarray) -> Check:
    """PSIS-LOO from (draws, rows). It only informs, since most sound networks have a high k."""
    name = "loo"
    if not np.isfinite(log_likelihood).all():
        return skipped(name, "Some log likelihoods are not finite.")
    if not np.ptp(log_likelihood, axis=0).any():
        return skipped(name, "Every draw is the same, so there is nothing to reweight.")
    elpd, se, k = psis_loo(log_likelihood)
    high = int((k > HIGHEST_PARETO_K).sum())
    message = (
        f"PSIS-LOO elpd is {elpd:.1f} ± {se:.1f}; "
        f"Pareto k is above {HIGHEST_PARETO_K} on {high:,} of {len(k):,} rows."
    )
    if high:
        message += " The estimate is unreliable: compare fits on held-out rows instead."
    return Check(name, not high, message, elpd, decisive=False)
