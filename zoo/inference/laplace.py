"""Completing a Laplace approximation, which trains as a point and predicts as a Normal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from zoo.core.handlers import traced
from zoo.core.member import Member
from zoo.core.program import Program
from zoo.data.batch import Batch, Weights
from zoo.inference.holdout import EVIDENCE_NEEDED, Holdout
from zoo.inference.loop import TrainingLoop
from zoo.predictive.held_out import HeldOutPredictions
from zoo.predictive.posterior import past_backbone
from zoo.runtime.isolation import isolated

_SCORES = 16_384
"""Outcomes drawn to estimate the curvature. Its error falls with the root of this."""
_BLOCK = 512
"""Rows whose gradients are held at once. More are quicker, and take more memory."""
_HALVINGS = 6
"""Of the spread, that are tried. After so many it is as good as a point."""


def add_curvature(
    loop: TrainingLoop, member: Member, sample: Batch, count: float, spread: float
) -> None:
    """Give its guide the Gauss-Newton curvature of the likelihood, and scale the result.

    The sample stands for all of the `count` rows that the member trained on.
    """
    rows = past_backbone(member.model, sample)
    kl_weight = loop.hyperparameters["kl_weight"] * (len(sample) / count)
    with torch.no_grad():
        priors = traced(member.model, rows[:2])
    member.shared.set_curvature(partial(_fisher, member.model, rows, kl_weight), priors)
    member.shared.rescale(spread)


def assess_as_normals(holdout: Holdout, widen: Tensor) -> tuple[HeldOutPredictions, Tensor, float]:
    """`Holdout.assess` for members that are judged as they will predict, and their spread."""
    loop, spread = holdout.loop, holdout.schedule.laplace_spread
    try:
        for member, kept, count in zip(
            loop.members, loop.loader.rows, loop.loader.counts, strict=True
        ):
            with isolated(0):
                add_curvature(loop, member, loop.data[kept], count, spread)
        factor, widen = loop.ranks.first(partial(_widest_that_fits, holdout, widen))
        with _rescaled(loop.members, factor):
            return *holdout.assess(widen), spread * factor
    finally:
        for member in loop.members:
            member.shared.forget_curvature()


@contextmanager
def _rescaled(members: Sequence[Member], factor: float) -> Iterator[None]:
    for member in members:
        member.shared.rescale(factor)
    yield
    for member in members:
        member.shared.rescale(1 / factor)


def _widest_that_fits(holdout: Holdout, widen: Tensor) -> tuple[float, Tensor]:
    """The largest factor on the spread that held-out rows do not rule out, and its noise factor.

    A tuned prior is as wide as suits the mode. A classifier that separates its rows then has almost
    no curvature, and draws from so wide a Normal are hardly better than guesses.
    """
    scores = {}
    for halvings in range(1 + _HALVINGS * ("prior_scale" in holdout.schedule.tuned)):
        with _rescaled(holdout.loop.members, factor := 0.5**halvings):
            scores[factor] = holdout.score(widen)
    slack = EVIDENCE_NEEDED / sum(len(fold.rows) for fold in holdout.folds)
    least = max(score.log_density for score in scores.values()) - slack
    factor = max((each for each in scores if scores[each].log_density >= least), default=1.0)
    return factor, scores[factor].widen


def _fisher(
    model: Program,
    data: Batch,
    kl_weight: float,
    mode: Tensor,
    by_site: Callable[[Tensor], Weights],
) -> Tensor:
    """Σₙ Jₙᵀ Fₙ Jₙ / kl_weight, with J the model's Jacobian and F the likelihood's information.

    That is the expected outer product of the score for outcomes drawn from the model. It is
    estimated that way, which serves every likelihood.
    """
    paths = {name: value[0] for name, value in model.draw_paths(1, mean=True).items()}

    def pull_back(score: Tensor, z: Tensor, *fields: Tensor) -> Tensor:
        row = data.holding(field[None] for field in fields)

        def along(flat: Tensor) -> Tensor:
            return (model.decode(by_site(flat) | paths, row, z[None]).f * score).sum()

        return torch.func.grad(along)(mode)

    passes = torch.randperm(len(data)).repeat(max(1, _SCORES // len(data)))[: 4 * _SCORES]
    fisher = mode.new_zeros(len(mode), len(mode), dtype=torch.float64)
    for rows in (data[numbers] for numbers in passes.split(_BLOCK)):
        with torch.no_grad():
            z = model.propose(rows, torch.randn(len(rows), 1, model.noise_size).to(mode))[0][:, 0]
            f, _, _, scale = model.decode(by_site(mode) | paths, rows, z)
            # When a row would have been censored is not known, so its own outcome stands.
            kept = rows.y.isnan() | (rows.event is not None)
            drawn = torch.where(kept, rows.y, model.likelihood(f).sample())
        with torch.enable_grad():
            cells = model.likelihood.cell_log_prob(f.requires_grad_(), drawn, rows.event)
            log_prob = cells.view(len(f), -1).sum(1)
            (score,) = torch.autograd.grad((log_prob * scale**0.5).sum(), f)
        with torch.no_grad():
            each = torch.vmap(pull_back, randomness="different")
            scores = each(score, z, *rows.unobserved().fields().values()).double()
        fisher.addmm_(scores.T, scores)
    return fisher * (len(data) / len(passes) / kl_weight)
