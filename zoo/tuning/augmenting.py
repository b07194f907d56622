"""Which augmentations the held-out rows favour."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.contracts import Batch
from zoo.predictive.posterior import PosteriorPredictive
from zoo.runtime.isolation import isolated
from zoo.tuning.recalibration import Correction, Fold

_VIEWS = 4


@torch.no_grad()
def helpful(folds: Sequence[Fold], correction: Correction) -> dict[str, float]:
    """Those under which an average over views of a row predicts it better than the row alone.

    The members have seen no such views. A change that keeps the label averages some of their error
    away, and one that spoils it, as a flip does a digit's, costs dearly.
    """
    members = [member for fold in folds for member in fold.members]
    model, found = members[0].model, {}
    counts = torch.cat([rows.counts() for _, rows in folds])

    def scores(views: Sequence[Batch]) -> Tensor:
        posteriors = (PosteriorPredictive(fold.members, mean_weights=True) for fold in folds)
        return torch.cat([own.log_prob(rows) for own, rows in zip(posteriors, views, strict=True)])

    correction.apply(members)
    plain = scores([rows for _, rows in folds])
    for name, amount in (offered := model.defaults().augmentations).items():
        for other in offered:
            model.hyperparameters()[other].fill_(amount * (other == name))
        with isolated(0):
            views = [scores([model.augment(rows) for _, rows in folds]) for _ in range(_VIEWS)]
        gains = counts * (torch.stack([plain, *views]).logsumexp(0) - math.log1p(_VIEWS) - plain)
        if gains.mean() > gains.std() / math.sqrt(len(gains)):
            found[name] = amount
    Correction.none(correction.widen).apply(members)
    return found
