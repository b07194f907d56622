"""Completing a Laplace approximation, which trains as a point and predicts as a Normal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from zoo.core.handlers import traced
from zoo.core.member import Member
from zoo.core.program import Program
from zoo.data.batch import Batch, Weights
from zoo.inference.holdout import EVIDENCE_NEEDED, Holdout
from zoo.predictive.posterior import past_backbone
from zoo.runtime.isolation import isolated

_SCORES = 16_384
"""Outcomes drawn to estimate the curvature. Its error falls with the root of this."""
_BLOCK = 512
"""Rows whose gradients are held at once. More are quicker, and take more memory."""
_HALVINGS = 6
"""Of the spread, that are tried. After so many it is as good as a point."""


def add_curvature(member: Member, data: Batch, kl_weight: float, spread: float) -> None:
    """Give its guide the Gauss-Newton curvature of the likelihood, and scale the result."""
    rows = past_backbone(member.model, data)
    with torch.no_grad():
        priors = traced(member.model, rows[:2])
    member.shared.set_curvature(partial(_fisher, member.model, rows, kl_weight), priors)
    member.shared.rescale(spread)


@contextmanager
def as_normals(holdout: Holdout, widen: Tensor) -> Iterator[tuple[float, Tensor]]:
    """Within, each member has the curvature of its training rows, to be judged as it will predict.

    It yields their spread, and the factor that their noise then needs.
    """
    loop, spread = holdout.loop, holdout.schedule.laplace_spread
    try:
        for member, kept, count in zip(
            loop.members, loop.loader.rows, loop.loader.counts, strict=True
        ):
            with isolated(0):  # A sample of the rows stands for all of them.
                weight = loop.hyperparameters["kl_weight"] * len(kept) / count
                add_curvature(member, loop.data[kept], weight, spread)
        factor, widen = loop.ranks.first(partial(_widest_that_fits, holdout, widen))
        for member in loop.members:
            member.shared.rescale(factor)
        yield spread * factor, widen
    finally:
        for member in loop.members:
            member.shared.forget_curvature()


def _widest_that_fits(holdout: Holdout, widen: Tensor) -> tuple[float, Tensor]:
    """The largest factor on the spread that held-out rows do not rule out, and its noise factor.

    A tuned prior is as wide as suits the mode. A classifier that separates its rows then has almost
    no curvature, and draws from so wide a Normal are hardly better than guesses.
    """
    tries, scores = 1 + _HALVINGS * ("prior_scale" in holdout.schedule.tuned), []
    for _ in range(tries):
        scores.append(holdout.score(widen))
        for member in holdout.loop.members:
            member.shared.rescale(0.5)
    for member in holdout.loop.members:
        member.shared.rescale(2.0**tries)
    slack = EVIDENCE_NEEDED / sum(len(fold.rows) for fold in holdout.folds)
    least = max(score.log_density for score in scores) - slack
    at = next((at for at, score in enumerate(scores) if score.log_density >= least), 0)
    return 0.5**at, scores[at].widen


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
