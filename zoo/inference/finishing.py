"""What is fitted after the weights: the groups' effects, and a table's margins."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.core.member import Member
from zoo.data.batch import Batch, Weights
from zoo.data.frames import at_most
from zoo.likelihoods.likelihood import Likelihood
from zoo.likelihoods.warped import Warped
from zoo.predictive.posterior import PosteriorPredictive, as_predicted
from zoo.runtime.isolation import isolated

_DRAWS = 32
"""Of the weights, to average the outputs over. More are smoother, and slower."""
_ROWS_PER_DRAW, _MOST_ROWS = 1024, 20_000
"""Generated and real rows that margins are matched on. More resolve the tails, and are slower."""
_PASSES = 8
"""Between the groups' effects and their spread. More come closer to the fixed point."""


@torch.no_grad()
def match_margins(member: Member, rows: Batch) -> None:
    """Refit the warps of a model of a whole table, so that its samples follow each column."""
    model, rows = member.model, at_most(_MOST_ROWS, rows)
    blocks: list[Any] = model.likelihood.families
    at = next((at for at, family in enumerate(blocks) if isinstance(family, Warped)), None)
    if at is None or model.layout.inputs is not None or model.layout.image:
        return
    decode = as_predicted(member, lambda *given: model.decode(*given).f)

    def outputs(weights: Weights, rows: Batch, z: Tensor | None, noise: Tensor | None) -> Tensor:
        f = decode(weights, rows.unobserved(), z, noise)
        return [*model.likelihood.parts(f)][at][2].clone()

    with isolated(0):
        ((_, draws),) = PosteriorPredictive([member], _DRAWS).functions()
        noise = torch.randn(_DRAWS, _ROWS_PER_DRAW, model.noise_size)
        new = rows[torch.zeros(_ROWS_PER_DRAW, dtype=torch.long)]
        fresh = [
            outputs(weights, new, None, each) for weights, each in zip(draws, noise, strict=True)
        ]
        z = model.propose(rows, torch.randn(len(rows), 1, model.noise_size))[0]
        guessed = outputs(draws[0], rows, z[:, 0], None)
        blocks[at].match_margins(torch.cat(fresh), rows.y[:, model.likelihood.groups[at]], guessed)


def fitted_effects(
    likelihood: Likelihood, f: Tensor, rows: Batch, passes: int, learn_tau: bool = False
) -> tuple[Tensor, Tensor]:
    """See `GroupEffects.conditioned`. f holds no effect yet."""
    assert likelihood.effects is not None and rows.group is not None

    def score(change: Tensor) -> Tensor:
        return likelihood.cell_log_prob(f + change, rows.y, rows.event).sum(-1) * rows.counts()

    return likelihood.effects.conditioned(score, rows.group, passes, learn_tau)


@torch.no_grad()
def mean_outputs(member: Member, rows: Batch) -> Tensor:
    """f (rows, width), averaged over draws. A sampled network's mean weights would mean nothing."""
    posterior = PosteriorPredictive([member], _DRAWS)
    return posterior.over_rows(lambda mixture, _: mixture.parts[0][1].mean((0, 2)), rows)


@torch.no_grad()
def pool(
    members: Sequence[Member], rows: Batch, reduced: Callable[..., Batch] | None = None
) -> None:
    """Give every member an effect for every group, and the spread that they show.

    If the rows are a sample, `reduced` is the `Loader`'s, since an effect needs all of its rows.
    """

    def with_outputs(member: Member, some: Batch) -> Batch:
        return replace(some, x=mean_outputs(member, replace(some, group=None)))

    for member in members if rows.group is not None else ():
        every = reduced(partial(with_outputs, member)) if reduced else with_outputs(member, rows)
        likelihood, f = member.model.likelihood, every.x
        loc, scale = fitted_effects(likelihood, f, every.to(f.device), _PASSES, learn_tau=True)
        likelihood.effects.hold(loc, scale)
