"""Scores of classes and ranks: `probs` is (rows, classes), `codes` the true column per row."""

from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

Weights = np.ndarray | None


def reliability(
    probs: np.ndarray, codes: np.ndarray, bins: int = 15, weights: Weights = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, mean confidence and accuracy in equal-width bins (low, high] of confidence.

    A row's confidence is that of its likeliest class. Empty bins are left out.
    """
    confidence = np.max(probs, axis=1).astype(float)
    correct = np.argmax(probs, axis=1) == codes
    group = np.unique(np.ceil(confidence * bins).clip(1, bins), return_inverse=True)[1]
    rows, each = np.bincount(group, weights), 1 if weights is None else weights
    stated, right = np.bincount(group, each * confidence), np.bincount(group, each * correct)
    return rows, stated / rows, right / rows


def expected_calibration_error(
    probs: np.ndarray, codes: np.ndarray, bins: int = 15, weights: Weights = None
) -> float:
    """ECE = Σ_b (n_b / n) |accuracy_b − confidence_b| (Guo et al., 2017)."""
    rows, confidence, accuracy = reliability(probs, codes, bins, weights)
    return float(np.average(np.abs(accuracy - confidence), weights=rows))


def of_classes(probs: np.ndarray, codes: np.ndarray, weights: Weights = None) -> dict[str, float]:
    """`accuracy`, `brier`, `ece`, `auc` and `average_precision`, as scikit-learn has them.

    The last two rank the last of two classes. Of more, they are the mean over those that occur,
    each against the rest. They are NaN if only one class occurs.
    """
    from sklearn import metrics  # Importing it takes half a second.

    probs, count = probs / np.sum(probs, 1, float, keepdims=True), probs.shape[1]
    found = {
        "accuracy": np.average(probs.argmax(1) == codes, weights=weights),
        "brier": metrics.brier_score_loss(codes, probs, sample_weight=weights, labels=range(count)),
        "ece": expected_calibration_error(probs, codes, weights=weights),
    }
    seen = np.unique(codes)
    ranks = {"auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    for name, rank in ranks.items():
        ranked = seen[int(count == 2) :] if len(seen) > 1 else ()
        each = [rank(codes == code, probs[:, code], sample_weight=weights) for code in ranked]
        found[name] = np.mean(each or np.nan)
    return found


def exceeds(higher: np.ndarray, lower: np.ndarray) -> float:
    """How often one of the first exceeds one of the second, with ties as halves: the AUC."""
    return float(mannwhitneyu(higher, lower, method="asymptotic")[0] / (len(higher) * len(lower)))


def concordance(risk: np.ndarray, y: np.ndarray, event: np.ndarray, weights: np.ndarray) -> float:
    """Of pairs whose order is known, the share in which the smaller outcome had the higher risk.

    This is Harrell's C. Beyond 5,000 events, a random sample of them is paired with every row.
    """
    first, right, pairs = np.flatnonzero(event), 0.0, 0.0
    for at in first[np.random.default_rng(0).permutation(len(first)) < 5000]:
        later = weights[at] * weights * ((y > y[at]) | ((y == y[at]) & ~event))
        right, pairs = right + later @ (np.sign(risk[at] - risk) + 1) / 2, pairs + later.sum()
    return float(right / pairs) if pairs else np.nan


def weighted_mean(values: np.ndarray, weights: np.ndarray, groups: Any) -> tuple[float, float, int]:
    """With its standard error and that error's degrees of freedom. A group's rows err together."""
    mean = np.average(values, weights=weights)
    parts = weights * (values - mean) / weights.sum()
    if groups is not None and len(np.unique(groups)) > 1:
        parts = np.bincount(np.unique(groups, return_inverse=True)[1], parts)
    return mean, np.sqrt(parts @ parts * len(parts) / (len(parts) - 1)), len(parts) - 1
