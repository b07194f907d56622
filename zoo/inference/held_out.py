"""What rows that a fit has not seen show about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from zoo.inference.isolation import isolated
from zoo.inference.pair import Pair
from zoo.inference.posterior import Posterior
from zoo.inference.recalibration import Correction, Fold, narrowed, quick_posterior, recalibrate


@dataclass(frozen=True)
class Evidence:
    """What the checks need to know about unseen rows."""

    y: np.ndarray
    pit: np.ndarray | None = None
    probs: dict[int, np.ndarray] = field(default_factory=dict)
    """By column, for classes."""
    densities: tuple[np.ndarray, np.ndarray] | None = None
    """Of training rows and of these, for a model of all the data."""


def spread_out(x: Tensor, y: Tensor, most: int = 2000) -> tuple[Tensor, Tensor]:
    """At most this many rows, the same ones every time."""
    if len(x) <= most:
        return x, y
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:most]
    return x[rows], y[rows]


def class_probs(posterior: Posterior, x: Tensor, column: int) -> Tensor:
    return posterior.over_rows(lambda mixture, _: mixture.class_probs(column).mean(0), x)


def gather(
    members: Sequence[Pair], x: Tensor, y: Tensor, trained_on: tuple[Tensor, Tensor] | None
) -> Evidence:
    """What unseen rows (x, y) show about these members."""
    layout, posterior = members[0].model.layout, quick_posterior(members)
    values, y = y.cpu().numpy(), y.to(posterior.device)
    if layout.inputs is None:
        seen, unseen = (
            posterior.log_prob(*spread_out(*rows, 500)).cpu().numpy() if rows else np.empty(0)
            for rows in (trained_on, (x, y))
        )
        return Evidence(values, densities=(seen, unseen))
    pit = None
    if not all(layout.classes):
        with isolated(0):
            pit = posterior.over_rows(lambda mixture, rows: mixture.pit(y[rows]), x).cpu().numpy()
    labelled = np.flatnonzero(layout.classes).tolist()
    return Evidence(values, pit, {i: class_probs(posterior, x, i).cpu().numpy() for i in labelled})


def cross_fitted(folds: Sequence[Fold], trained_on: tuple[Tensor, Tensor]) -> Evidence:
    """Evidence on which no row is judged under a correction that it helped to choose."""
    if folds[0].members[0].model.layout.inputs is None:
        return gather(*folds[0], trained_on)
    halves = [[Fold(m, x[i::2], y[i::2]) for m, x, y in folds if len(x) > i] for i in (0, 1)]
    parts, none = [], Correction.none(folds[0].y[0])
    for judged, other in (halves, halves[::-1]):
        correction = narrowed(other, recalibrate(other)[0]) if other else none
        for fold in judged:
            correction.apply(fold.members)
            parts.append(gather(*fold, None))
            none.apply(fold.members)
    pits = [part.pit for part in parts if part.pit is not None]
    return Evidence(
        np.concatenate([part.y for part in parts]),
        np.concatenate(pits) if pits else None,
        {i: np.concatenate([part.probs[i] for part in parts]) for i in parts[0].probs},
    )
