"""`fit.suggest`: the candidates with the greatest expected improvement (Jones et al. 1998)."""

import numpy as np
from scipy import stats
from scipy.special import erfcx

from zoo.results.prediction import Prediction

_FAR = 1e4


def log_improvement(gap: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """log E max(gap + sd·ε, 0), which still ranks candidates where the expectation underflows."""
    z = gap / sd
    low, high = z.clip(-_FAR, -1), z.clip(-1)
    below = np.log1p(low * np.sqrt(np.pi / 2) * erfcx(-low / np.sqrt(2)))
    above = np.log(stats.norm.pdf(high) + high * stats.norm.cdf(high))
    return np.log(sd) + np.where(z > -1, above, stats.norm.logpdf(z) + below)


def suggested(prediction: Prediction, best: float, sign: float, count: int) -> np.ndarray:
    """Positions, for a goal of lowering sign·outcome below sign·`best`.

    Each pick is then taken to turn out as expected (Ginsbourger et al. 2010). That leaves less
    doubt about its like, by their correlation over the draws, so a batch spreads out.
    """
    mean, best = sign * prediction.mean, sign * best
    sd = np.maximum(prediction.epistemic_std, 1e-9 * (np.ptp(mean) or 1))
    chosen = [int(log_improvement(best - mean, sd).argmax())]
    if count > 1:
        draws, noise = prediction.functions, (prediction.aleatoric_std / sd) ** 2
        draws = draws - draws.mean(0)
        draws /= np.maximum(np.linalg.norm(draws, axis=0), 1e-300)
    while len(chosen) < count:
        own = draws[:, chosen[-1]]
        total = own @ own + noise[chosen[-1]] + 1e-12
        draws -= np.outer(own, own @ draws) / (total + np.sqrt(total * (total - own @ own)))
        best, left = min(best, mean[chosen[-1]]), np.linalg.norm(draws, axis=0).clip(1e-6)
        scores = log_improvement(best - mean, sd * left)
        scores[chosen] = -np.inf
        chosen.append(int(scores.argmax()))
    return np.array(chosen)
