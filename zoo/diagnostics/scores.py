"""Scores for class probabilities: `probs` is (rows, classes), `codes` the true column per row."""

from typing import NamedTuple

import numpy as np


class Reliability(NamedTuple):
    """Rows grouped by the confidence of their likeliest class; empty groups are left out."""

    rows: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray


def reliability(probs: np.ndarray, codes: np.ndarray, bins: int = 15) -> Reliability:
    """Mean confidence and accuracy in equal-width bins (low, high] of confidence."""
    confidence = np.max(probs, axis=1).astype(float)
    correct = np.argmax(probs, axis=1) == codes
    _, group, rows = np.unique(
        np.ceil(confidence * bins).clip(1, bins), return_inverse=True, return_counts=True
    )
    return Reliability(
        rows, np.bincount(group, confidence) / rows, np.bincount(group, correct) / rows
    )


def expected_calibration_error(probs: np.ndarray, codes: np.ndarray, bins: int = 15) -> float:
    """ECE = Σ_b (n_b / n) |accuracy_b − confidence_b| (Guo et al., 2017)."""
    rows, confidence, accuracy = reliability(probs, codes, bins)
    return float(np.average(np.abs(accuracy - confidence), weights=rows))


def brier(probs: np.ndarray, codes: np.ndarray) -> float:
    """Mean over rows of Σ_c (p_c − [c is true])², between 0 and 2 (Brier, 1950)."""
    truth = np.arange(np.shape(probs)[1]) == np.asarray(codes)[:, None]
    return float(np.square(np.asarray(probs, float) - truth).sum(axis=1).mean())
