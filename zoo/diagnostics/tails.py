"""Whether noise that a fit takes to be Normal has heavy tails.

A network whose noise varies with the inputs imitates them, which hides them from the PIT. So a
Student-t is set against a Normal on the errors themselves. Each gets the scale c·stdᵃ, where std is
the fit's own and the power a says how far that can be believed.
"""

import numpy as np
from scipy.stats import t

from zoo.diagnostics.diagnosis import FEWEST_ROWS, Check

POWERS = np.linspace(0, 1, 5)
LEAST_GAIN, TRAINING_GAIN = 0.04, 0.07
"""Nats a row. Student-t noise of 5, 4 and 3 degrees of freedom gives 0.05, 0.08 and 0.19."""
_EVIDENCE_NEEDED, _TIE = 5.0, 1.0
"""Nats over all the rows judged."""
_DEGREES, _WIDTHS = np.array([1, 1.5, 2, 3, 5, 10]), np.geomspace(0.7, 2, 12)
_MOST_ROWS = 2000


def shape_scores(errors: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The mean log density of the best Normal and the best Student-t at each power: (2, powers).

    It is zero throughout if the errors are too few to have a shape.
    """
    known = np.isfinite(errors) & np.isfinite(std) & (std > 0)
    errors, std = (each[known][:_MOST_ROWS].astype(float) for each in (errors, std))
    if len(errors) < 2 * FEWEST_ROWS or not np.median(np.abs(errors)):
        return np.zeros((2, len(POWERS)))
    z = errors / std ** POWERS[:, None]
    normal = -np.log(2 * np.pi * np.e * np.square(z).mean(axis=1)) / 2
    scales = np.median(np.abs(z), axis=1, keepdims=True) * _WIDTHS[:, None, None, None]
    heavy = t.logpdf(z, _DEGREES[:, None, None], scale=scales).mean(axis=-1).max(axis=(0, 1))
    return np.stack([normal, heavy]) - POWERS * np.log(std).mean()


def heavy_tails(errors: np.ndarray, std: np.ndarray, trained: np.ndarray | None) -> Check | None:
    """The failure, if there is one. Its value is what the Student-t gains, in nats a row.

    A few unseen rows are always far off because the fit knows little there, which is no fault of
    the likelihood. Tails of the noise show in the training rows too, whose `shape_scores` are
    `trained`. Those are read at the least power that suits these rows, since a fit can memorise
    which of its own rows are wild.
    """
    normal, heavy = scores = shape_scores(errors, std)
    gain, rows = float(heavy.max() - normal.max()), int(np.isfinite(errors).sum())
    power = np.argmax(rows * (heavy.max() - heavy) <= _TIE)
    in_training = np.diff(scores if trained is None else trained, axis=0)[0, power]
    if gain < max(LEAST_GAIN, _EVIDENCE_NEEDED / max(rows, 1)) or in_training < TRAINING_GAIN:
        return None
    message = (
        f"A Student-t explains the errors of {rows:,} rows {gain:.2f} nats a row better than a "
        "Normal. The tails are too heavy: try likelihood='student-t'."
    )
    return Check("predictive", False, message, gain)
