"""Rows that members have not seen: scoring on them, recalibrating, and what they show."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.inference.isolation import isolated
from zoo.inference.pair import Pair
from zoo.inference.posterior import Posterior

_DRAWS = 48
_EVIDENCE_NEEDED = 2.0
"""Nats over all held-out rows that a correction must gain, or the column is left alone."""


class Fold(NamedTuple):
    """Some members, and rows that none of them has trained on."""

    members: Sequence[Pair]
    x: Tensor
    y: Tensor


class Correction(NamedTuple):
    """See `Family.adjustable`. Each has an entry per column."""

    widen: Tensor
    extra: Tensor

    @classmethod
    def none(cls, like: Tensor) -> "Correction":
        return cls(torch.ones_like(like), torch.zeros_like(like))

    def scaled(self, factors: Tensor) -> "Correction":
        return Correction(factors * self.widen, factors * self.extra)

    def apply(self, members: Sequence[Pair]) -> None:
        for pair in members:
            pair.model.likelihood.recalibrate(*self)


def _posterior(members: Sequence[Pair]) -> Posterior:
    model = members[0].model
    draws = _DRAWS if model.network.vectorised and not model.latent else 4 if model.latent else 8
    return Posterior(members, None if members[0].is_point else max(draws, len(members)), samples=16)


def recalibrate(folds: Sequence[Fold]) -> tuple[Correction, Tensor]:
    """The correction that maximises held-out density, and each row's score under it.

    The score is the log density, averaged for numbers with that of a Normal of constant variance
    around the mean. Density alone rewards explaining hard rows away as noise.

    The members are left uncorrected. A model with latents is scored as it is.
    """
    none = Correction.none(folds[0].y[0])
    model = folds[0].members[0].model
    if model.latent or not model.likelihood.adjustable.any():
        return none, torch.cat([_posterior(members).log_prob(x, y) for members, x, y in folds])
    members = [pair for fold in folds for pair in fold.members]
    mixtures = [(_posterior(members).mixture(x), y) for members, x, y in folds]

    def cells(correction: Correction) -> Tensor:
        correction.apply(members)
        return torch.cat([mixture.cell_log_prob(y) for mixture, y in mixtures])

    with torch.no_grad():
        before = cells(none).sum(0)
        errors = torch.cat([mixture.moments()[0] - y for mixture, y in mixtures])
        # The added noise is sought in units of the typical error, which is at most the spread.
        unit = errors.abs().nanmedian(0).values.nan_to_num(0.0).clamp(max=1.0)
    free = torch.stack([none.extra, none.extra + 0.5]).requires_grad_()
    optimiser = torch.optim.LBFGS([free], max_iter=12, line_search_fn="strong_wolfe")

    def proposal() -> Correction:
        return Correction(free[0].clamp(-3, 4).exp(), unit * free[1].square())

    def objective() -> Tensor:
        # A weak prior keeps a few perfectly classified rows from sharpening without end.
        value = (2 * free[0].square().sum() - cells(proposal()).sum()) / len(errors)
        (free.grad,) = torch.autograd.grad(value, free)
        return value.detach()

    with torch.enable_grad():
        optimiser.step(objective)
    with torch.no_grad():
        helps = cells(proposal()).sum(0) - before > _EVIDENCE_NEEDED
        helps &= model.likelihood.adjustable.to(helps.device)
        found = Correction(
            *(torch.where(helps, *both) for both in zip(proposal(), none, strict=True))
        )
        found.apply(members)
        scores = torch.cat([mixture.log_prob(y) for mixture, y in mixtures])
    none.apply(members)
    squares = errors[:, torch.tensor(model.layout.classes) == 0].square()
    variance = squares.nanmean(0) + 1e-12
    constant = -(variance.log() + squares / variance).nansum(1) / 2
    return found, (scores + constant) / 2 if squares.numel() else scores


@torch.no_grad()
def narrowed(folds: Sequence[Fold], correction: Correction, strength: float = 1.0) -> Correction:
    """The correction, with the noise narrowed where it would be too wide in use.

    The best Normal density for heavy-tailed errors has a 90% interval that covers too much. And
    if these members have only the share `strength` of the finished fit's rows and members, its
    errors will be smaller by a power of that: 0.1 where they are noise, and up to 0.7 where they
    are doubt about the weights.
    """
    members = [pair for fold in folds for pair in fold.members]
    model, y = members[0].model, torch.cat([fold.y for fold in folds])
    if model.latent or all(model.layout.classes):
        return correction
    outputs = [(_posterior(members).mixture(x), y) for members, x, y in folds]
    rows = (~y.isnan()).sum(0).clamp(min=1)
    excess = torch.zeros_like(rows, dtype=torch.bool)
    for _ in range(10):
        correction.apply(members)
        # Fresh copies, since a mixture keeps the distributions that it has made.
        covered = torch.cat([replace(mixture).covers(y, 0.9) for mixture, y in outputs]).sum(0)
        # Narrowing starts beyond sampling error, and then goes on to the nominal level.
        excess = covered / rows > 0.905 + 0.3 / rows.sqrt() * ~excess
        excess &= model.likelihood.adjustable.to(excess.device)
        if not excess.any():
            break
        correction = correction.scaled(torch.where(excess, 0.95, 1.0))
    Correction.none(y[0]).apply(members)
    mean, doubt, _ = torch.cat([mixture.moments() for mixture, _ in outputs], 1)
    # The median of a squared Normal error is 0.455 of its variance.
    share = (0.455 * (doubt / (mean - y).square()).nanmedian(0).values).nan_to_num().clamp(max=1)
    numbers = (correction.widen != 1) & (share.new_tensor(model.layout.classes) == 0)
    return correction.scaled(torch.where(numbers, strength ** (0.1 + 0.6 * share), 1.0))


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
    layout, posterior = members[0].model.layout, _posterior(members)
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
