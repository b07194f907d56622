"""Which rows are held out of training, and how the members are calibrated and scored on them.

Noise that is fitted to training residuals is too small, so each column gets the factor that
maximises the held-out density. It multiplies a number's noise, and tempers a class's logits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.core.member import Member
from zoo.core.schedule import Schedule
from zoo.data.batch import Batch
from zoo.data.frames import at_most
from zoo.inference.finishing import fitted_effects
from zoo.inference.loop import TrainingLoop
from zoo.likelihoods.likelihood import divergence
from zoo.predictive.held_out import (
    HeldOutPredictions,
    gather,
    joined,
    predicts,
    quick_posterior,
    shuffled,
)
from zoo.predictive.posterior import PosteriorPredictive
from zoo.runtime.isolation import isolated

EVIDENCE_NEEDED = 2.0
"""Nats over all held-out rows that a factor must gain. With less, chance would often set one."""
_SEARCH = (4.0, 4.0, 2.0, 1.4, 1.2, 1.1, 1.05)
"""The steps of a search from scratch. Each adds reach or precision, for three more scorings."""
_PRIOR_PRECISION = 4.0
"""Of the factor's logarithm. It keeps a few well classified rows from sharpening without end."""


class Fold(NamedTuple):
    """Some members, and rows that none of them has trained on."""

    members: Sequence[Member]
    rows: Batch


class Correction(NamedTuple):
    """Each column's noise σ becomes widen·σ + extra. See `Family.adjustable`."""

    widen: Tensor
    extra: Tensor
    """Zero, except in some stored fits."""

    @classmethod
    def by(cls, widen: Tensor) -> "Correction":
        return cls(widen, torch.zeros_like(widen))

    @classmethod
    def none(cls, like: Tensor) -> "Correction":
        return cls.by(torch.ones_like(like))

    @classmethod
    def of(cls, member: Member) -> "Correction":
        """The one that it holds."""
        likelihood = member.model.likelihood
        found = zip(*((each.widen, each.extra) for each in likelihood.families), strict=True)
        return cls(*(likelihood.in_order(list(parts)) for parts in found))

    def apply(self, members: Sequence[Member]) -> None:
        for member in members:
            member.model.likelihood.recalibrate(*self)


def search_step(
    score: Callable[[Tensor], Tensor], widen: Tensor, step: float, adjustable: Tensor
) -> tuple[Tensor, Tensor]:
    """Each column's best of widen / step, widen and widen · step, and its score.

    `score` maps the candidates (3, columns) to their scores, in the same shape.
    """
    tried = torch.where(adjustable, widen * torch.tensor([[1 / step], [1], [step]]), 1.0)
    scores, best = score(tried).max(0)
    return tried.gather(0, best[None])[0], scores


@torch.no_grad()
def calibrate(
    members: Sequence[Member], log_density: Callable[[], Tensor], least: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Each column's factor, of at least `least`, and its log density under that factor.

    `log_density()` gives each column's sum over held-out rows, as the members stand. They are left
    uncorrected.
    """

    def under(widen: Tensor) -> Tensor:
        Correction.by(widen).apply(members)
        return log_density()

    def score(tried: Tensor) -> Tensor:
        return torch.stack([*map(under, tried)]) - _PRIOR_PRECISION * tried.log().square() / 2

    adjustable = members[0].model.likelihood.adjustable
    widen = plain = torch.ones(len(adjustable))
    for step in _SEARCH if adjustable.any() else ():
        widen = search_step(score, widen, step, adjustable)[0].clamp(min=least)
    after, before = under(widen), under(plain)
    helps = after - before > EVIDENCE_NEEDED
    return widen.where(helps, plain), after.where(helps, before)


def calibrate_on(folds: Sequence[Fold]) -> tuple[Tensor, float]:
    """The factors under which each fold's members best predict its rows, and their nats a row."""
    with torch.no_grad():
        mixtures = [(quick_posterior(members).mixture(rows), rows) for members, rows in folds]
    counts = torch.cat([rows.counts() for _, rows in folds])

    def log_density() -> Tensor:
        cells = torch.cat([mixture.cell_log_prob(rows.y) for mixture, rows in mixtures])
        return (cells.nan_to_num(-1e6).T * counts / counts.mean()).sum(1)

    widen, total = calibrate([member for fold in folds for member in fold.members], log_density)
    return widen, float(total.sum()) / len(counts)


_CHANCE = 0.05
"""Equal rows are copies if independent columns would give at most this share of them."""
_MOST_COLUMNS = 256
"""That the chance of equal rows is worked out from. More are slower, and seldom change it."""
_MOST_PARTS, _MOST_SPLIT_ROWS = 256, 20_000
"""Of one tally, and of all. More parts make the folds more even, and the data larger."""


def row_keys(rows: Batch) -> np.ndarray:
    """A hash of each row's inputs and outcomes."""
    keys, factors = np.zeros(len(rows), np.int64), np.random.default_rng(0)
    for cells in (field.flatten(1).contiguous().numpy() for field in (rows.x, rows.y)):
        odd = 2 * factors.integers(2**62, size=cells.shape[1]) + 1
        for start in range(0, len(rows), 4096):
            keys[start : start + 4096] += (
                cells[start : start + 4096].view(f"i{cells.itemsize}") @ odd
            )
    return keys


def originals(rows: Batch) -> np.ndarray:
    """For each row, the position of the first that it is a copy of, or its own.

    Rows of a few coarse columns are equal by chance, and each is then evidence of its own.
    """
    x, keys = rows.x, row_keys(rows)
    _, first, group, counts = np.unique(keys, True, True, True)
    if len(first) == len(x):
        return np.arange(len(x))
    by_chance = _expected(rows) >= _CHANCE * counts[group]
    return np.where(by_chance, np.arange(len(x)), first[group])


def _expected(rows: Batch) -> np.ndarray:
    """How many rows would equal each one if the columns were independent."""
    counts = rows.counts().double().numpy()
    expected = np.full(len(rows), counts.sum())
    for part in (field.flatten(1).numpy() for field in (rows.x, rows.y)):
        for column in part.T[:: 1 + part.shape[1] // _MOST_COLUMNS]:
            value = np.unique(column, return_inverse=True)[1]
            expected *= np.bincount(value, counts)[value] / counts.sum()
    return expected


def split_tallies(rows: Batch) -> Batch:
    """A row that tallies many equal ones is cut into parts, so that every fold gets its share."""
    if rows.sample_weight is None:
        return rows
    tally = torch.as_tensor(_expected(rows)) >= _CHANCE * rows.sample_weight
    most = max(1, min(_MOST_PARTS, _MOST_SPLIT_ROWS // len(rows)))
    parts = rows.sample_weight.clamp(1, most).long().where(tally, 1)
    rows = replace(rows, sample_weight=rows.sample_weight / parts)
    return rows.map(lambda field: field.repeat_interleave(parts, 0))


def split(
    units: np.ndarray,
    count: int,
    seed: int,
    size: int | None = None,
    outcome: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Masks of the rows in up to `count` folds. Rows of one unit, such as a group, go together.

    Each fold has about `size` rows, and they overlap only once all rows have been used. With no
    size they share all rows. They are spread evenly over the `outcome`, if there is one.
    """
    rng = np.random.default_rng(seed)
    _, starts, unit = np.unique(units, True, True)
    distinct = rng.permutation(np.sort(starts))
    if outcome is not None:
        distinct = distinct[np.argsort(outcome[distinct], kind="stable")]
    # Steps of the golden ratio fall evenly on a circle, however few of them are taken.
    along = (rng.random() + np.arange(len(distinct)) * (math.sqrt(5) - 1) / 2) % 1
    place, total = np.zeros(len(units), int), len(distinct)
    place[distinct[np.argsort(along)]] = np.arange(total)
    place, count = place[starts[unit]], min(count, total)
    if size is None:
        return [place * count // total == fold for fold in range(count)]
    each = min(math.ceil(size * total / len(units)), total - 1)
    return [(place - fold * each) % total < each for fold in range(count)]


def in_time_order(time: np.ndarray, size: int, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Masks (earlier, held out) for up to `count` spans of time, from the later half.

    Rows of one time go together, which scikit-learn's `TimeSeriesSplit` would not ensure.
    """
    ordered = np.sort(time)
    size = min(size, max(1, len(time) // (2 * count))) if count > 1 else size
    starts = ordered[(len(time) - size * np.arange(count, 0, -1)).clip(0)]
    edges = [*np.unique(starts.clip(ordered[ordered > ordered[0]][0])), np.inf]
    return [(time < start, (time >= start) & (time < end)) for start, end in pairwise(edges)]


def hold_out(rows: Batch, size: int, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
    """Up to `count` pairs (rows to train on, rows to score), each with about `size` rows kept back.

    Later rows are held out after earlier ones, and a group's or a row's copies together. Of copies,
    one is scored.
    """
    if rows.time is not None:
        masks = in_time_order(rows.time.numpy(), size, count)
    else:
        units = originals(rows) if rows.group is None else rows.group.numpy()
        scored = (units == np.arange(len(rows))) | (rows.group is not None)
        folds = split(units, count, seed, size, rows.y.flatten(1)[:, 0].numpy())
        masks = [(~held, held & scored) for held in folds]
    numbers = torch.arange(len(rows))
    return [(numbers[kept], numbers[held]) for kept, held in masks]


_DIAGNOSED_ROWS, _MEASURED_ROWS = 2000, 600
"""The most rows for the diagnosis, and for the unexplained error. More are slower, and surer."""
_KEPT_BY_A_MIXTURE = 2 / 3
"""The power of the members' factor that their mixture keeps. Their disagreement adds the rest."""
_FOLLOWING_STEP = 1.1
"""How far the factor may move in a round. A larger step follows sooner, and more coarsely."""
_VIEWS = 4
"""Augmented copies of each held-out row. More judge an augmentation better, and more slowly."""
_MOST_LOST = 0.05
"""What an augmentation may lose, of the nats that the members gain over the classes' shares."""
_MOST_CLASS_LOSS = 0.15
"""The nats that it may lose on any one class. One whose mirror image is another loses about 0.5."""


class Score(NamedTuple):
    log_density: float
    """The mean over held-out rows, with the noise widened."""
    widen: Tensor
    unexplained: float = math.inf
    """The error of the predicted numbers over that of a constant, if it was measured."""


class Holdout:
    """Each member holds out another fold of the loop's rows, or a share of the rows `given`.

    A model whose rows are not independent overrides `split`, `score` and `assess`.
    """

    draws = 48
    """Of the weights, for the predictions that the diagnosis judges."""

    def __init__(self, loop: TrainingLoop, schedule: Schedule, given: Batch | None = None) -> None:
        self.loop, self.schedule, self.given = loop, schedule, given
        self._positions: list[Tensor] = []
        """Of each fold's rows, in the data that they came from."""
        self.folds = self.split()

    def split(self) -> list[Fold]:
        """Tell the loop's loader which rows each member trains on, and return the others."""
        loop, count = self.loop, len(self.loop.members)
        if (given := self.given) is not None:
            count = min(count, len(given))
            cuts = [(torch.arange(len(loop.data)), given[at::count]) for at in range(count)]
            self._positions = [torch.arange(at, len(given), count) for at in range(count)]
        else:
            cuts = self._cuts(count)
        self.kept = [kept for kept, _ in cuts]
        loop.loader.train_on([self.kept[at % len(cuts)] for at in range(len(loop.members))])
        self._trained_on = shuffled(loop.data[at_most(20_000, cuts[0][0])], 2000)
        return [Fold(loop.members[at :: len(cuts)], rows) for at, (_, rows) in enumerate(cuts)]

    def _cuts(self, count: int) -> list[tuple[Tensor, Batch]]:
        """For each fold, the positions of the rows to train on, and the rows to score."""
        data, seen, cuts = self.loop.data, self.schedule.seen_rows, []
        # New rows may all be of one group, or one time.
        pool = Batch(data.x[seen:], data.y[seen:]) if seen else data
        for kept, held in hold_out(pool, self.schedule.held_out, count, self.loop.next_seed()):
            kept, rows = torch.cat([torch.arange(seen), seen + kept]), data[seen + held]
            if rows.group is not None and data.group is not None:
                new = ~torch.isin(rows.group, data.group[kept])
                groups = self.loop.members[0].model.layout.groups
                rows = replace(rows, group=rows.group + new * groups)
            cuts.append((kept, rows))
            self._positions.append(seen + held)
        return cuts

    def score(self, widen: Tensor) -> Score:
        """Score the members, which are up to date. `widen` is the last round's factor."""
        # A few new groups' errors say little of the noise within one.
        if self.schedule.calibrates and self.loop.data.group is None:
            widen, log_density = calibrate_on(self.folds)
            return Score(log_density, widen)
        each = torch.cat([quick_posterior(members).log_prob(rows) for members, rows in self.folds])
        counts = torch.cat([rows.counts() for _, rows in self.folds])
        return Score(float(each.nan_to_num(-1e6) @ counts / counts.sum()), widen)

    def assess(self, widen: Tensor) -> tuple[HeldOutPredictions, Tensor]:
        """The predictions for the diagnosis to judge, and the factor for the finished fit."""
        members, most = self.loop.members, _DIAGNOSED_ROWS // len(self.folds)
        Correction.by(widen).apply(members)
        parts, judged = list[HeldOutPredictions](), torch.zeros(0, dtype=torch.long)
        for (some, rows), positions in zip(self.folds, self._positions, strict=True):
            if (new := ~torch.isin(positions, judged)).any():  # Folds may overlap.
                trained_on = None if parts else self._trained_on
                parts.append(gather(some[:1], rows[new], trained_on, most, self.draws))
            judged = torch.cat([judged, positions])
        if self.given is None and self.schedule.held_out * len(self.folds) >= len(self.loop.data):
            parts += [{"left_out": self._left_out()}] if predicts(members[0].model.layout) else []
        Correction.none(widen).apply(members)
        return joined(parts), widen ** (_KEPT_BY_A_MIXTURE if len(members) > 1 else 1)

    def _left_out(self) -> np.ndarray:
        """Each row's log density under a member that has not seen it, or NaN if all have."""
        data, found = self.loop.data, np.full(len(self.loop.data), np.nan)
        for (members, rows), positions in zip(self.folds, self._positions, strict=True):
            found[positions.numpy()] = (
                quick_posterior(members[:1], self.draws).log_prob(rows).cpu().numpy()
            )
        return found[originals(data)] if data.group is None else found

    @torch.no_grad()
    def helpful_augmentations(self, widen: Tensor) -> dict[str, float]:
        """Those under which an average over views of a row predicts about as well as the row alone.

        The members have seen no such views. A change that keeps the label averages some of their
        error away, and one that spoils it, as a flip does a digit's, costs dearly. Short runs with
        and without it would mislead, since it pays only once a network learns its rows by heart.
        """
        folds, members, found = self.folds, self.loop.members, {}
        outcomes = torch.cat([rows.y for _, rows in folds]).nan_to_num(-1.0)
        _, labels, counts = outcomes.unique(dim=0, return_inverse=True, return_counts=True)
        model, offered = members[0].model, self.schedule.augmentations

        def scores(views: Sequence[Batch]) -> Tensor:
            posteriors = (PosteriorPredictive(fold.members, mean_weights=True) for fold in folds)
            return torch.cat([p.log_prob(rows) for p, rows in zip(posteriors, views, strict=True)])

        Correction.by(widen).apply(members)
        plain = scores([rows for _, rows in folds])
        learned = (plain - (counts[labels] / len(labels)).log()).mean()
        for name, amount in offered.items():
            for other in offered:
                model.hyperparameters()[other].fill_(amount * (other == name))
            with isolated(0):
                views = [scores([model.augment(rows) for _, rows in folds]) for _ in range(_VIEWS)]
            gains = torch.stack([plain, *views]).logsumexp(0) - math.log1p(_VIEWS) - plain
            classes = (gains[labels == at] for at in (counts > 2).nonzero())
            spoils = any(_bound(of_class, 3) < -_MOST_CLASS_LOSS for of_class in classes)
            if _bound(gains, -1) > -_MOST_LOST * learned and not spoils:
                found[name] = amount
        Correction.none(widen).apply(members)
        return found


class QuickHoldout(Holdout):
    """Scores each member's mean weights, which is cheap enough to do every few steps."""

    draws = 8

    @torch.no_grad()
    def score(self, widen: Tensor) -> Score:
        model, none = self.loop.members[0].model, Correction.none(widen)
        every = [(member, rows) for members, rows in self.folds for member in members]
        # Members whose likelihoods learn nothing are scored in one call.
        sets = [[pair] for pair in every] if [*model.likelihood.parameters()] else [every]
        numbers, count = torch.tensor(model.layout.classes) == 0, sum(len(r) for _, r in every)
        measured = []

        def log_density(tried: Tensor) -> Tensor:
            total = torch.zeros_like(tried)
            for pairs in sets:
                decoded, costs = zip(*(_decoded(*pair) for pair in pairs), strict=True)
                rows, likelihood = Batch.cat(decoded), pairs[0][0].model.likelihood
                likelihood.recalibrate(tried[:, None], none.extra)
                cells = likelihood.cell_log_prob(rows.x.expand(3, -1, -1), rows.y, rows.event)
                total += (cells.nan_to_num(-1e6).mT * rows.counts()).sum(-1)
                total -= sum(costs) / len(widen)
                likelihood.recalibrate(*none)
                some = rows[:: 1 + count // _MEASURED_ROWS]
                measured.append(torch.stack([likelihood(some.x).mean, some.y])[..., numbers])
            return total / sum(rows.counts().sum() for _, rows in every)

        with isolated(0):
            adjustable = model.likelihood.adjustable
            widen, scores = search_step(log_density, widen, _FOLLOWING_STEP, adjustable)
        return Score(float(scores.sum()), widen, _unexplained(*torch.cat(measured, 1)))


def _bound(values: Tensor, errors: float) -> Tensor:
    """The mean, plus this many standard errors."""
    return values.mean() + errors * values.std() / math.sqrt(len(values))


def _decoded(member: Member, rows: Batch) -> tuple[Batch, Tensor]:
    """The rows with f at the mean weights for x and their scales for weights, and their groups' KL.

    A new group's effect is fitted to its rows, so that only what the inputs add is scored.
    """
    model, weights = member.model, {k: v[0] for k, v in member.mean_weights().items()}
    quick, likelihood, cost = model.outputs, model.likelihood, rows.y.new_zeros(())
    bare = Batch(rows.x, rows.y)
    f, *_, scale = (quick(weights, rows.x), 1) if quick else model.decode(weights, bare)
    f = likelihood.shifted(f, rows)
    if rows.group is not None and (new := rows.group >= model.layout.groups).any():
        group = rows.group[new].unique(return_inverse=True)[1]
        loc, spread = fitted_effects(likelihood, f[new], replace(rows[new], group=group), passes=3)
        z = loc[group] + spread[group] * torch.randn_like(loc[group])
        f[new] += likelihood.effects.moved(z)
        cost = divergence(loc, spread).sum()
    return replace(rows, x=f, sample_weight=scale * rows.counts()), cost


def _unexplained(mean: Tensor, y: Tensor) -> float:
    """Measured by errors, since a density also moves with a noise that is fixed or starts wrong."""
    error, constant = ((y - guess).abs().nanmean(0) for guess in (mean, y.nanmean(0)))
    return float((error / constant).log().nanmean().exp().nan_to_num(1.0))
