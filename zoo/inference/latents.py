"""The latents of rows that an encoder cannot be trusted with, such as rows with gaps.

For each draw of the weights, chains start from importance-resampled draws of the prior and move
by Hamiltonian Monte Carlo on p(z | observed cells).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.inference.hamiltonian import KEPT, Chains, run_chains
from zoo.inference.isolation import isolated
from zoo.inference.mixture import Mixture
from zoo.inference.posterior import Posterior, even_normals

_CELLS = 1 << 20
"""Likelihood terms held at once."""


@dataclass(frozen=True)
class _Problem:
    """Some rows, under one draw of the weights."""

    model: Any
    network: Callable[[Tensor], Tensor]
    y: Tensor

    def outputs(self, z: Tensor) -> Tensor:
        inputs = self.model.feed(z, z[:, :0])
        return self.network(inputs.flatten(0, -2)).unflatten(0, z.shape[:-1])

    def log_likelihood(self, z: Tensor) -> Tensor:
        return self.model.likelihood(self.outputs(z)).log_prob(self.y[:, None])

    def log_joint(self, z: Tensor) -> Tensor:
        return self.log_likelihood(z) + self.model.log_prior(z)

    def normals(self, count: int, size: int) -> Tensor:
        return even_normals(count, size, torch.default_generator).to(self.y)[None]

    def solve(self, chains: int, pool: int, streams: int) -> Chains:
        candidates = self.model.from_prior(self.normals(pool, self.model.noise_size))
        scores = self.log_likelihood(candidates).nan_to_num(-1e30, neginf=-1e30)
        weights = scores.softmax(1)
        levels = (torch.rand(streams, 1) + torch.randperm(chains)).to(weights) / chains
        picks = torch.searchsorted(weights.cumsum(1), levels.expand(len(weights), -1).contiguous())
        start = candidates[0, picks.clamp(max=pool - 1)]
        if self.model.encodes:
            # Where one candidate takes all the weight, the posterior is too sharp for the prior.
            guess = self._encoded(start[:, :1])
            lead = self.log_joint(guess) - self.log_joint(start).amax(1, keepdim=True)
            start = torch.where((lead > self.model.latent)[..., None], guess, start)
        return run_chains(self.log_joint, start, streams)

    def _encoded(self, z: Tensor) -> Tensor:
        """The encoder's answer, with the gaps filled from its own last answer."""
        centre = z.new_zeros(1, 1, self.model.noise_size)
        for _ in range(3):
            expected = self.model.likelihood(self.outputs(z)[:, 0]).mean
            filled = torch.where(self.y.isnan(), expected, self.y)
            z = self.model.propose(filled[:, :0], filled, centre)[0]
        return z

    def log_evidence(self, found: Chains, samples: int) -> Tensor:
        """By importance sampling from the prior and from Normals around the chains, in one mix."""
        centres, shape = found.path.flatten(1, 2)[:, -16:], 1.1 * found.shape
        count, size = centres.shape[1:]
        each, wide = -(-samples // count), -(-samples // 4)
        near = centres.repeat(1, each, 1) + self.normals(each * count, size) @ shape
        far = self.model.from_prior(self.normals(wide, self.model.noise_size))
        z = torch.cat([near, far.expand(len(near), -1, -1)], 1)
        whiten = torch.linalg.inv(shape.double())
        distances = torch.cdist(z.double() @ whiten, centres.double() @ whiten)
        height = whiten.logdet()[:, None] - size / 2 * math.log(2 * math.pi) + math.log(each)
        prior = self.model.log_prior(z)
        local = ((-distances.square() / 2).logsumexp(2) + height).to(z)
        proposal = torch.logaddexp(local, prior + math.log(wide))
        return (self.log_likelihood(z) + prior - proposal).logsumexp(1)


class RowPosterior:
    """p(z | a row's observed cells), with `chains` chains shared among the weight draws.

    If `independent`, every row has its own random numbers, as draws need. Otherwise all rows
    share theirs, so that a row's estimate does not depend on the other rows.
    """

    def __init__(
        self, posterior: Posterior, seed: int | None, chains: int = 32, independent: bool = False
    ) -> None:
        self._posterior, self._independent = posterior, independent
        self._chains = max(1 if independent else 4, -(-chains // posterior.draws))
        self._width = posterior.members[0].model.likelihood.width
        budget = min(4096, 2**17 // self._width) // posterior.draws
        self._pool = max(budget, 32, 4 * self._chains)
        with isolated(seed):
            self._seed = int(torch.randint(2**40, ()))

    def _solved(self, y: Tensor, offset: int) -> Iterator[tuple[_Problem, Chains]]:
        for draw, (pair, network) in enumerate(self._posterior.functions()):
            problem = _Problem(pair.model, network, y)
            torch.default_generator.manual_seed(
                self._seed + draw + (offset << 20) * self._independent
            )
            yield (
                problem,
                problem.solve(self._chains, self._pool, len(y) if self._independent else 1),
            )

    def _over_rows(
        self, y: Tensor, compute: Callable[[list[tuple[_Problem, Chains]]], Tensor], each: int = 0
    ) -> Tensor:
        most = max(self._pool, each, KEPT * self._chains * self._posterior.draws)
        size, parts = max(1, 4 * _CELLS // (most * self._width)), []
        for start in range(0, len(y), size):
            with isolated(0), torch.inference_mode(False), torch.no_grad():
                rows = y[start : start + size].to(self._posterior.device, copy=True)
                parts.append(compute(list(self._solved(rows, start))).cpu())
        return torch.cat(parts)

    def mean(self, y: Tensor) -> Tensor:
        """The mean of z: (rows, latent)."""
        return self._over_rows(y, lambda all_: torch.cat([c.path for _, c in all_], 1).mean((1, 2)))

    def typical(self, y: Tensor) -> Tensor:
        """The mean of each number and the likeliest code of each category: (rows, columns)."""

        def compute(solved: list[tuple[_Problem, Chains]]) -> Tensor:
            parts = [(p.model, p.outputs(chains.path.flatten(1, 2))) for p, chains in solved]
            return _mixture(parts).typical()

        return self._over_rows(y, compute)

    def sample(self, y: Tensor, count: int, noisy: bool) -> Tensor:
        """(rows, count, columns), each from a chain of its own. Without noise, they are means."""

        def compute(solved: list[tuple[_Problem, Chains]]) -> Tensor:
            drawn = []
            for problem, chains in solved:
                f = problem.outputs(chains.path[:, -1])
                if noisy:
                    drawn.append(problem.model.likelihood(f).sample())
                else:
                    means = _mixture([(problem.model, f.flatten(0, 1)[:, None])]).typical()
                    drawn.append(means.unflatten(0, f.shape[:2]))
            values = torch.cat(drawn, 1)
            order = torch.rand(values.shape[:2], device=values.device).argsort(1)[:, :count]
            return values.take_along_dim(order[..., None], 1)

        return self._over_rows(y, compute)

    def log_prob(self, y: Tensor, samples: int) -> Tensor:
        """The log density of each row's observed cells, from `samples` latents per weight draw."""

        def compute(solved: list[tuple[_Problem, Chains]]) -> Tensor:
            scores = torch.stack([p.log_evidence(chains, samples) for p, chains in solved])
            return scores.logsumexp(0) - math.log(len(solved))

        return self._over_rows(y, compute, 2 * samples)


def _mixture(parts: Sequence[tuple[Any, Tensor]]) -> Mixture:
    """From each draw's model and outputs (rows, samples, width)."""
    ratios = [f.new_zeros(f.shape[:2]) for _, f in parts]
    return Mixture([(model.likelihood, f[None]) for model, f in parts], ratios)


def latent_means(model: Any, y: Tensor) -> Tensor:
    """The mean of the top latent under the model's encoder: (rows, top)."""
    half = even_normals(32, model.noise_size, torch.Generator().manual_seed(0))
    noise = torch.cat([half, -half])[None].to(model.priors.scale)  # exact for a Normal
    with isolated(0), torch.no_grad():
        chunks = (rows.to(noise.device) for rows in y.split(512))
        draws = (model.propose(rows[:, :0], rows, noise)[0] for rows in chunks)
        return torch.cat([z[..., -model.top :].mean(1).cpu() for z in draws])


def decoded(posterior: Posterior, top: Tensor) -> Tensor:
    """The typical row for each top latent (rows, top), over the draws of the weights."""
    parts = []
    with isolated(0), torch.no_grad():
        for rows in top.to(posterior.device).split(1024):
            z = posterior.members[0].model.from_top(rows[:, None])
            draws = (_Problem(pair.model, network, z) for pair, network in posterior.functions())
            parts.append(_mixture([(p.model, p.outputs(z)) for p in draws]).typical().cpu())
    return torch.cat(parts)
