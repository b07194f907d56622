"""What rows that a fit has not seen show about it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.contracts import Layout
from zoo.predictive.mixture import Mixture
from zoo.predictive.posterior import PosteriorPredictive
from zoo.runtime.isolation import isolated
from zoo.training.member import Member
from zoo.tuning.recalibration import Correction, Fold, narrowed, quick_posterior, recalibrate

HeldOutPredictions = dict[str, np.ndarray]
"""What the checks need to know, in the model's units, with an entry for each row.

Always `log_density`, and perhaps `train_log_density`, of some training rows. If the fit `predicts`,
also `y` and `log_ratio`; for numbers `pit`, `mean` and `std`; and for classes `probs{column}`.
"""

_STRANGERS = 16


def predicts(layout: Layout) -> bool:
    """Whether a fit is judged by its predictions. Others are judged by their samples."""
    return layout.inputs is not None and layout.image is None


def spread_out(x: Tensor, y: Tensor, most: int = 2000) -> tuple[Tensor, Tensor]:
    """At most this many rows, the same ones every time."""
    return (x, y) if len(x) <= most else shuffled(x, y, most)


def shuffled(x: Tensor, y: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """At most this many rows, in an order that is random but the same every time."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:most]
    return x[rows], y[rows]


def class_probs(posterior: PosteriorPredictive, x: Tensor, column: int) -> Tensor:
    return posterior.over_rows(lambda mixture, _: mixture.class_probs(column).mean(0), x)


def _log_ratio(mixture: Mixture, y: Tensor) -> Tensor:
    """log p(yₙ | xₙ) / meanₘ p(yₙ | xₘ), where m runs over n and the rows that follow it."""
    shifts = range(min(_STRANGERS, len(y)))
    scores = torch.stack([mixture.log_prob(y.roll(k, 0)).roll(-k) for k in shifts])
    return scores[0] - scores.logsumexp(0) + math.log(len(scores))


def gather(
    members: Sequence[Member], x: Tensor, y: Tensor, trained_on: tuple[Tensor, Tensor] | None = None
) -> HeldOutPredictions:
    """What the rows (x, y) show about these members."""
    model, posterior = members[0].model, quick_posterior(members)
    x, y = shuffled(x, y, 10_000 if predicts(model.layout) else 500)
    y, classes = y.to(posterior.device), model.layout.classes
    parts = []
    if trained_on is not None:
        parts.append({"train_log_density": posterior.log_prob(*spread_out(*trained_on, 500))})
    if model.latent:
        parts.append({"log_density": posterior.log_prob(x, y)})
    for rows in posterior.chunks(len(x)) if predicts(model.layout) else ():
        with isolated(rows.start), torch.no_grad():
            mixture, own = posterior.mixture(x[rows]), y[rows]
            part = {"y": own, "log_ratio": _log_ratio(mixture, own)}
            if not model.latent:
                part["log_density"] = mixture.log_prob(own)
            if not all(classes):
                mean, epistemic_var, noise = mixture.moments()
                part |= {
                    "pit": mixture.pit(own),
                    "mean": mean,
                    "std": (epistemic_var + noise).sqrt(),
                }
            labelled = np.flatnonzero(classes).tolist()
            parts.append(part | {f"probs{i}": mixture.class_probs(i).mean(0) for i in labelled})
    return _joined([{name: v.cpu().numpy() for name, v in part.items()} for part in parts])


def _joined(parts: Sequence[HeldOutPredictions]) -> HeldOutPredictions:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: np.concatenate([part[name] for part in parts if name in part]) for name in names}


def cross_fitted(folds: Sequence[Fold], trained_on: tuple[Tensor, Tensor]) -> HeldOutPredictions:
    """HeldOutPredictions on which no row is judged under a correction that it helped to choose.

    `trained_on` holds training rows of the first fold's members.
    """
    if not predicts(folds[0].members[0].model.layout):
        return gather(*folds[0], trained_on)
    halves = [[Fold(m, x[i::2], y[i::2]) for m, x, y in folds if len(x) > i] for i in (0, 1)]
    parts, none = [], Correction.none(folds[0].y[0])
    for half, (judged, other) in enumerate((halves, halves[::-1])):
        correction = narrowed(other, recalibrate(other)[0]) if other else none
        seen = trained_on[0][half:500:2], trained_on[1][half:500:2]
        for fold in judged:
            correction.apply(fold.members)
            parts.append(gather(*fold, seen if fold is judged[0] else None))
            none.apply(fold.members)
    return _joined(parts)
