"""Fitting the `Process` beside a trained network, and weighing the two on held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zoo.core.member import Member
from zoo.core.schedule import Schedule
from zoo.data.batch import Batch
from zoo.inference.finishing import mean_outputs
from zoo.inference.holdout import EVIDENCE_NEEDED, Correction, Fold, Holdout, QuickHoldout, hold_out
from zoo.inference.loop import TrainingLoop
from zoo.likelihoods.likelihood import Likelihood
from zoo.models.bnn.process import Marginals, Process, minimise
from zoo.predictive.held_out import HeldOutPredictions, quick_posterior
from zoo.runtime.isolation import isolated

_MOST_ROWS, _JUDGING_ROWS = 5000, 800
"""That the GP is conditioned on, and held out from it. More are slower, and gain little."""
_USUAL = 0.8
"""The quantile of held-out variances where novelty may begin. Lower widens more ordinary rows."""
_MOST_COST, _LATER = 0.005, 1.5
"""The nats a row that novelty may cost on held-out rows, and the factor by which its start moves
until it does not. A higher cost widens intervals sooner, and blurs the means of a clean table."""
_NODES = 6
"""Values of g that a held-out density is averaged over. More are exacter, and slower."""
_LOGITS = 5.0
"""The first guess at logits for a deviation of the classes' indicators. Held-out rows refit it."""


def directions_of(likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    """How each of g's outputs moves the likelihood's arguments, and the column of each argument."""
    blocks = zip(likelihood.families, likelihood.groups, strict=True)
    each = [(family, column) for family, group in blocks for column in group]
    columns = [column for family, column in each for _ in range(family.width)]
    return torch.block_diag(*(family.shifts() for family, _ in each)), torch.tensor(columns)


def _targets(likelihood: Likelihood, y: Tensor) -> Tensor:
    """Outcomes on the scale of their directions: scores, logarithms, or classes' indicators."""
    parts = []
    for family, group in zip(likelihood.families, likelihood.groups, strict=True):
        features = family.features(y[:, group]).unflatten(1, (len(group), -1))
        if features.shape[2] > len(family.shifts()):  # Two classes, or ordered ones: the code.
            features = y[:, group, None]
        parts.append(features.flatten(1))
    return torch.cat(parts, 1)


class Stacking:
    """The GP of one fit. It is fitted in the first member, and copied to the others.

    The GP reads plain outcomes. Where one is missing, or depends on an exposure, a group or
    censoring, it reads a draw from the network in its place.
    """

    @torch.no_grad()
    def __init__(self, member: Member, rows: Batch) -> None:
        self.process: Process = member.model.process
        self.likelihood = likelihood = member.model.likelihood
        self._features: Tensor | None = None
        self.numbers = torch.randperm(len(rows))[:_MOST_ROWS]
        rows = Batch(rows.x, rows.y, rows.counts())[self.numbers]
        simulated = rows.y.isnan() | likelihood.reads_rows
        f = mean_outputs(member, rows if simulated.any() else rows[:200])
        if simulated.any():
            rows = replace(rows, y=likelihood(f).sample().to(rows.y).where(simulated, rows.y))
        directions, self.columns = directions_of(likelihood)
        targets, of_target = _targets(likelihood, rows.y), self.columns[directions.argmax(1)]
        same = (of_target[:, None] == of_target).float()  # A column's classes share one unit.
        units = (same @ targets.var(0, correction=0) / same.sum(1)).sqrt().clamp(min=1e-12)
        self.rows, self.targets = rows, (targets - targets.mean(0)) / units
        labelled = torch.tensor(member.model.layout.classes)[of_target] > 0
        self.start = f.mean(0), directions * (units * _LOGITS**labelled)[:, None]

    def condition(self, kept: Tensor | slice = slice(None)) -> None:
        """With few rows, inducing points made of held-out ones would flatter the GP."""
        process, rows = self.process, self.rows
        if self._features is None or len(rows) < _JUDGING_ROWS:
            process.place(rows.x[kept])
            self._features = process.features(rows.x)[0]
        process.condition(self._features[kept], self.targets[kept], rows.counts()[kept])

    def log_density(self, offset: Tensor, gain: Tensor, g: Marginals, y: Tensor) -> Tensor:
        """Of each cell under the GP alone: (rows, columns)."""
        nodes = torch.special.ndtri((torch.arange(_NODES) + 0.5) / _NODES)
        normals = (nodes / nodes.square().mean().sqrt())[torch.rand(_NODES, len(gain)).argsort(0)]
        f = offset + (g.mean + g.variance.sqrt()[:, None] * normals[:, None]) @ gain
        return self.likelihood.cell_log_prob(f, y).logsumexp(0) - math.log(_NODES)

    @torch.no_grad()
    def learn(self) -> None:
        """Fit the kernel. Then, on folds, the map to the likelihood and the usual variance."""
        process, rows, (offset, gain) = self.process, self.rows, self.start
        process.fit_kernel(rows.x, self.targets, rows.counts())
        size, found = math.ceil(len(rows) / 8), []
        cuts = hold_out(rows, size, min(8, math.ceil(_JUDGING_ROWS / size)), seed=0)
        for kept, held in cuts:
            self.condition(kept)
            found.append(process.marginals(rows.x[held]))
        g = Marginals(*map(torch.cat, zip(*found, strict=True)))
        held_out = rows[torch.cat([held for _, held in cuts])]

        def mapping(change: Tensor) -> tuple[Tensor, Tensor]:
            return offset + change[: len(offset)], gain * change[len(offset) :][self.columns].exp()

        def loss(change: Tensor) -> Tensor:
            cells = self.log_density(*mapping(change), g, held_out.y)
            return 2 * change.square().sum() - cells.sum(1) @ held_out.counts()

        best = minimise(loss, len(offset) + rows.y.shape[1], 20)
        process.offset[:], process.gain[:] = mapping(best)
        process.usual.fill_(g.variance.quantile(_USUAL))

    def copy_to(self, members: Sequence[Member], active: bool) -> None:
        for member in members:
            member.model.process.load_state_dict(self.process.state_dict())
            member.model.process.active.fill_(active)


def _share(network: Tensor, process: Tensor, counts: Tensor) -> Tensor:
    """Each column's π, from both parts' held-out log densities (rows, columns).

    Stacking (Yao et al. 2018) gives the weight of the GP beside one member, here as a posterior
    mean. Beside the mixture of members, which is better than one, its square is nearer the best.
    """
    grid = torch.linspace(0, 1, 21)[:, None, None]
    mixed = torch.logaddexp(network + (1 - grid).log(), process + grid.log()).nan_to_num(-1e6)
    return ((mixed.mT @ counts).softmax(0) * grid[:, 0]).sum(0).square()


def _delay_novelty(members: Sequence[Member], novel: Sequence[Fold], rows: float) -> None:
    """Raise the variance at which novelty begins, until it does the held-out rows little harm.

    On a table with almost no noise the network may err a hundredth as much as the GP. Leaning on
    the GP at all then spoils the `novel` ones among these `rows`, which are ordinary rows too.
    """

    def score(usual: float) -> Tensor:
        for member in members:
            member.model.process.usual.fill_(usual)
        with isolated(0):
            each = [quick_posterior(some[:1], 8).log_prob(held) for some, held in novel]
        return torch.cat(each).nan_to_num(-1e6) @ torch.cat([held.counts() for _, held in novel])

    usual = float(members[0].model.process.usual)
    least = score(math.inf) - EVIDENCE_NEEDED - _MOST_COST * rows
    while score(usual) < least:
        usual *= _LATER


class StackedHoldout(Holdout):
    """Each fold is judged with a GP that, like the fold's networks, has not seen its rows."""

    @torch.no_grad()
    def assess(self, widen: Tensor) -> tuple[HeldOutPredictions, Tensor]:
        members, scores, novel = self.loop.members, [], []
        Correction.by(widen).apply(members)
        with isolated(0):
            stacking = Stacking(members[0], self.loop.data)
            stacking.learn()
            process = stacking.process
            # The first member holds the GP that is being worked on, so its fold comes last.
            for (some, rows), kept in reversed([*zip(self.folds, self.kept, strict=True)]):
                stacking.condition(torch.isin(stacking.numbers, kept))
                stacking.copy_to(some, active=False)
                alone = quick_posterior(some[:1], 8).mixture(rows).cell_log_prob(rows.y)
                g = process.marginals(rows.x)
                beside = stacking.log_density(process.offset, process.gain, g, rows.y)
                scores.append((alone, beside, rows.counts()))
                if (unusual := g.variance > process.usual).any():
                    novel.append(Fold(some, rows[unusual]))
            alone, beside, counts = map(torch.cat, zip(*scores, strict=True))
            share = _share(alone, beside, counts)[stacking.columns]
        # An update holds out too few rows to tell, and a GP of draws has nothing of its own to add.
        if self.schedule.seen_rows or stacking.likelihood.reads_rows:
            share = process.share.clone()
        for member in members:
            member.model.process.share[:] = share
            member.model.process.active.fill_(True)
        try:
            if novel:
                _delay_novelty(members, novel, float(counts.sum()))
            return super().assess(widen)
        finally:
            for member in members:
                member.model.process.active.fill_(False)


class _QuickStackedHoldout(StackedHoldout, QuickHoldout):
    pass


def has_process(member: Member) -> bool:
    """The model is asked, not the recipe, since a subclass of that may build any program."""
    return any(isinstance(part, Process) for part in member.model.children())


def stacked_holdout(loop: TrainingLoop, schedule: Schedule, given: Batch | None) -> Holdout:
    if not has_process(loop.members[0]):
        return (Holdout if schedule.cycles else QuickHoldout)(loop, schedule, given)
    return (StackedHoldout if schedule.cycles else _QuickStackedHoldout)(loop, schedule, given)


@torch.no_grad()
def join_process(members: Sequence[Member], rows: Batch) -> None:
    """Give the trained members a GP of all the rows. If none was held out, its share is zero."""
    members[0].model.process.active.fill_(False)
    with isolated(0):
        stacking = Stacking(members[0], rows)
        if not stacking.process.usual:
            stacking.learn()
        stacking.condition()
    stacking.copy_to(members, active=True)
