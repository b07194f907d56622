"""The latents of rows that an encoder cannot be trusted with, such as rows with gaps.

For each draw of the weights, chains start from importance-resampled draws of the prior and move
by Hamiltonian Monte Carlo on p(z | observed cells).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from zoo.mcmc.hamiltonian import KEPT, Chains, run_chains
from zoo.predictive.mixture import Mixture
from zoo.predictive.posterior import PosteriorPredictive, even_normals
from zoo.runtime.isolation import isolated

_CELLS = 1 << 23
"""Likelihood terms held at once."""


@dataclass(frozen=True)
class _Problem:
    """Some rows under one member's draws of the weights. z is (rows, draws, samples, latent)."""

    model: Any
    networks: Sequence[Callable[[Tensor], Tensor]]
    y: Tensor

    def outputs(self, z: Tensor) -> Tensor:
        inputs = self.model.feed(z, z[..., :0]).unbind(1)
        each = (
            network(own.flatten(0, 1)) for network, own in zip(self.networks, inputs, strict=False)
        )
        return torch.stack([f.unflatten(0, (len(z), -1)) for f in each], 1)

    def log_likelihood(self, z: Tensor) -> Tensor:
        return self.model.likelihood(self.outputs(z)).log_prob(self.y[:, None, None])

    def log_joint(self, z: Tensor) -> Tensor:
        return self.log_likelihood(z) + self.model.log_prior(z)

    def normals(self, count: int, size: int) -> Tensor:
        draws = even_normals(len(self.networks) * count, size, torch.default_generator)
        return draws.to(self.y).view(1, -1, count, size)

    def solve(self, chains: int, pool: int, streams: int) -> Chains:
        candidates = self.model.from_prior(self.normals(pool, self.model.noise_size))
        weights = self.log_likelihood(candidates).nan_to_num(-1e30, neginf=-1e30).softmax(2)
        offsets = torch.rand(streams, len(self.networks), 1)
        levels = ((offsets + torch.randperm(chains)) / chains).to(weights)
        picks = torch.searchsorted(weights.cumsum(2), levels.repeat(len(weights) // streams, 1, 1))
        start = candidates.take_along_dim(picks.clamp(max=pool - 1)[..., None], 2)
        # A sharp posterior lies far from every draw of the prior.
        guess = self._encoded(start[:, :1, :1]).expand(-1, len(self.networks), -1, -1)
        lead = self.log_joint(guess) - self.log_joint(start).amax(2, keepdim=True)
        start = torch.where((lead > self.model.latent)[..., None], guess, start)
        return run_chains(self.log_joint, start, streams)

    def _encoded(self, z: Tensor) -> Tensor:
        """The encoder's answer, with the gaps filled from its own last answer."""
        centre = z.new_zeros(1, 1, self.model.noise_size)
        if self.model.encodes_gaps:
            return self.model.propose(self.y[:, :0], self.y, centre)[0][:, None]
        for _ in range(3):
            expected = self.model.likelihood(self.outputs(z)[:, 0, 0]).mean
            filled = torch.where(self.y.isnan(), expected, self.y)
            z = self.model.propose(filled[:, :0], filled, centre)[0][:, None]
        return z

    def log_evidence(self, found: Chains, samples: int) -> Tensor:
        """(rows, draws), importance-sampled from the prior and from Normals near the chains."""
        centres, shape = found.path[:, :, -16:], 1.1 * found.shape
        count, size = centres.shape[2:]
        each, wide = -(-samples // count), -(-samples // 4)
        near = centres.repeat(1, 1, each, 1) + self.normals(each * count, size) @ shape
        far = self.model.from_prior(self.normals(wide, self.model.noise_size))
        z = torch.cat([near, far.expand(len(near), -1, -1, -1)], 2)
        whiten = torch.linalg.inv(shape.double())
        distances = torch.cdist(z.double() @ whiten, centres.double() @ whiten)
        height = whiten.logdet()[..., None] - size / 2 * math.log(2 * math.pi) + math.log(each)
        prior = self.model.log_prior(z)
        local = ((-distances.square() / 2).logsumexp(3) + height).to(z)
        proposal = torch.logaddexp(local, prior + math.log(wide))
        return (self.log_likelihood(z) + prior - proposal).logsumexp(2)


Solved = list[tuple[_Problem, Chains]]


def _problems(posterior: PosteriorPredictive, y: Tensor) -> Iterator[_Problem]:
    for member, draws in groupby(posterior.functions(), key=lambda draw: draw[0]):
        yield _Problem(member.model, [network for _, network in draws], y)


def _typical(parts: Sequence[tuple[_Problem, Tensor]]) -> Tensor:
    """From each member's outputs (rows, draws, samples, width)."""
    outputs = [(problem.model.likelihood, f.transpose(0, 1)) for problem, f in parts]
    return Mixture(outputs, [f.new_zeros(f.shape[1:3]) for _, f in outputs]).typical()


class RowPosterior:
    """p(z | a row's observed cells), with `chains` chains shared among the weight draws.

    If `independent`, every row has its own random numbers, as draws need. Otherwise all rows
    share theirs, so that a row's estimate does not depend on the other rows.
    """

    def __init__(
        self,
        posterior: PosteriorPredictive,
        seed: int | None,
        chains: int = 32,
        independent: bool = False,
    ) -> None:
        self._posterior, self._independent = posterior, independent
        self._chains = max(1 if independent else 4, -(-chains // posterior.draws))
        self._width = posterior.members[0].model.likelihood.width
        budget = min(2048, 2**17 // self._width) // posterior.draws
        self._pool = max(budget, 32, 4 * self._chains)
        with isolated(seed):
            self._seed = int(torch.randint(2**40, ()))

    def _over_rows(self, y: Tensor, compute: Callable[[Solved], Tensor], each: int = 0) -> Tensor:
        most = self._posterior.draws * max(self._pool, each, KEPT * self._chains)
        size, parts = max(1, _CELLS // (most * self._width)), []
        for start in range(0, len(y), size):
            seed = self._seed + start * self._independent
            with isolated(seed), torch.inference_mode(False), torch.no_grad():
                rows = y[start : start + size].to(self._posterior.device, copy=True)
                options = self._chains, self._pool, len(rows) if self._independent else 1
                problems = list(_problems(self._posterior, rows))
                parts.append(compute([(own, own.solve(*options)) for own in problems]).cpu())
        return torch.cat(parts)

    def mean(self, y: Tensor) -> Tensor:
        """The mean of the first member's z: (rows, latent)."""
        return self._over_rows(y, lambda solved: solved[0][1].path.mean((1, 2)))

    def typical(self, y: Tensor) -> Tensor:
        """The mean of each number and the likeliest code of each category: (rows, columns)."""
        return self._over_rows(
            y, lambda solved: _typical([(p, p.outputs(c.path)) for p, c in solved])
        )

    def sample(self, y: Tensor, count: int, noisy: bool) -> Tensor:
        """(rows, count, columns), each from a chain of its own. Without noise, they are means."""

        def compute(solved: Solved) -> Tensor:
            drawn = []
            for problem, chains in solved:
                f = problem.outputs(chains.path[:, :, -self._chains :]).flatten(1, 2)
                if noisy:
                    drawn.append(problem.model.likelihood(f).sample())
                else:
                    means = _typical([(problem, f.flatten(0, 1)[:, None, None])])
                    drawn.append(means.unflatten(0, f.shape[:2]))
            values = torch.cat(drawn, 1)
            order = torch.rand(values.shape[:2], device=values.device).argsort(1)[:, :count]
            return values.take_along_dim(order[..., None], 1)

        return self._over_rows(y, compute)

    def log_prob(self, y: Tensor, samples: int) -> Tensor:
        """The log density of each row's observed cells, from `samples` latents per weight draw."""

        def compute(solved: Solved) -> Tensor:
            scores = torch.cat([p.log_evidence(chains, samples) for p, chains in solved], 1)
            return scores.logsumexp(1) - math.log(scores.shape[1])

        return self._over_rows(y, compute, 2 * samples)


def latent_means(model: Any, y: Tensor) -> Tensor:
    """The mean of the top latent under the model's encoder: (rows, top)."""
    half = even_normals(32, model.noise_size, torch.Generator().manual_seed(0))
    noise = torch.cat([half, -half])[None].to(model.priors.scale)  # exact for a Normal
    with isolated(0), torch.no_grad():
        chunks = (rows.to(noise.device) for rows in y.split(512))
        draws = (model.propose(rows[:, :0], rows, noise)[0] for rows in chunks)
        return torch.cat([z[..., -model.top :].mean(1).cpu() for z in draws])


def decoded(posterior: PosteriorPredictive, top: Tensor) -> Tensor:
    """The typical row for each top latent (rows, top), over one member's weight draws."""
    parts = []
    with isolated(0), torch.no_grad():
        for rows in top.to(posterior.device).split(1024):
            (problem,) = _problems(posterior, rows)
            z = problem.model.from_top(rows[:, None, None]).expand(-1, posterior.draws, -1, -1)
            parts.append(_typical([(problem, problem.outputs(z))]).cpu())
    return torch.cat(parts)
