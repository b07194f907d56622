"""Predicting with whole draws of the weights, the same ones for every row."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from zoo.models.gp.stack import Stack
from zoo.models.likelihood import Likelihood
from zoo.models.priors import Weights
from zoo.predictive.marginal import MarginalMixture, marginals
from zoo.predictive.mixture import Mixture
from zoo.predictive.passes import as_predicted, outputs
from zoo.runtime.isolation import isolated, seed_of
from zoo.training.member import Member

_OUTPUTS = 1 << 21
"""Network outputs held at once."""
_WEIGHTS = 1 << 24
"""Drawn weights held at once. Beyond that, they are drawn again from their seeds."""


class PosteriorPredictive:
    """`draws` weight draws shared evenly among the members, or each member's mean weights.

    Every row gets the same draws, and the same `samples` of noise for its latent, so its answer
    does not depend on the other rows.
    """

    def __init__(
        self,
        members: Sequence[Member],
        draws: int | None = None,
        seed: int | None = 0,
        *,
        samples: int = 64,
        mean_weights: bool = False,
    ) -> None:
        model = members[0].model
        if mean_weights or (draws is None and members[0].is_certain):
            draws = len(members)
        elif draws is None:
            # Each draw of a latent model is run on many latents for each row.
            each = 8 if model.latent else 200 if model.network.vectorised else 32
            draws = -(-each // len(members)) * len(members)
        generator = torch.Generator().manual_seed(seed_of(seed))
        self.layout, self.device = model.layout, model.priors.scale.device
        self.members, self.draws = members[:draws], draws
        self.noise = torch.zeros(1, 1, 0)
        if model.latent:
            self.noise = even_normals(samples, model.noise_size, generator)[None]
        self._mean_weights = mean_weights
        self._plan = []
        for index in range(len(self.members)):
            share = torch.arange(index, draws, len(members))
            blocks = share.split(max(1, _WEIGHTS // model.priors.size))
            seeds = torch.randint(2**62, (len(blocks),), generator=generator).tolist()
            self._plan.append([(len(block), own) for block, own in zip(blocks, seeds, strict=True)])
        self._kept: dict[int, Weights] | None = (
            {} if draws * model.priors.size <= _WEIGHTS else None
        )

    def _weights(self, index: int) -> Iterator[Weights]:
        member = self.members[index]
        for count, seed in self._plan[index]:
            weights = None if self._kept is None else self._kept.get(seed)
            if weights is None:
                with isolated(seed), torch.no_grad():
                    weights = member.mean_weights() if self._mean_weights else member.draw(count)
            if self._kept is not None:
                self._kept[seed] = weights
            yield weights

    def _whole(self, index: int) -> Iterator[Weights]:
        """The weights, with whatever else makes each draw one whole function."""
        network = self.members[index].model.network
        for (count, seed), weights in zip(self._plan[index], self._weights(index), strict=True):
            if isinstance(network, Stack) and not self._mean_weights:
                with isolated(seed + 1), torch.no_grad():
                    weights = weights | network.draw_paths(count)
            yield weights

    def functions(self) -> Iterator[tuple[Member, Callable[[Tensor], Tensor]]]:
        """Each draw's member, and its network as a fixed, differentiable function of the inputs."""
        for index, member in enumerate(self.members):
            network = as_predicted(member, member.model.network)
            for block in self._whole(index):
                for values in zip(*block.values(), strict=True):
                    yield member, partial(network, dict(zip(block, values, strict=True)))

    def weights(self) -> Weights:
        """All the draws, by site."""
        blocks = [block for i in range(len(self.members)) for block in self._weights(i)]
        return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}

    def chunks(self, rows: int, per_row: int = 0) -> Iterator[slice]:
        """Slices of the rows that fit in memory, with `per_row` further values for each."""
        width = self.members[0].model.likelihood.width
        size = max(1, _OUTPUTS // (self.draws * self.noise.shape[1] * width + per_row))
        return (slice(start, start + size) for start in range(0, rows, size))

    def mixture(self, x: Tensor, y: Tensor | None = None, noise: Tensor | None = None) -> Mixture:
        """The predictive distribution. Given y, latents are reweighted encoder draws."""
        model = self.members[0].model
        x = model.given(x.to(self.device))
        if isinstance(model.network, Stack) and not (model.latent or self._mean_weights):
            members = [self._marginals(index, x) for index in range(len(self.members))]
            return MarginalMixture.of(members, partial(self._drawn, x, y, noise))
        return self._drawn(x, y, noise)

    def _marginals(self, index: int, x: Tensor) -> tuple[Likelihood, Tensor, Tensor]:
        member, moments, nodes = self.members[index], [], []
        sites = member.model.priors.sites
        widths = [site.shape[0] for site in sites]
        for (count, seed), weights in zip(self._plan[index], self._weights(index), strict=True):
            normals = even_normals(count, sum(widths), torch.Generator().manual_seed(seed))
            *inner, last = normals.to(self.device).split(widths, 1)
            noise = {f"{site.name}.noise": own for site, own in zip(sites, inner, strict=False)}
            nodes.append(last)
            with isolated(0), torch.no_grad():
                moments.append(outputs(member, marginals(member), weights | noise, x))
        joined = torch.cat(nodes)
        if len(joined) > 1:
            joined = (joined - joined.mean(0)) / joined.std(0, correction=0)
        return member.model.likelihood, torch.cat(moments), joined

    def _drawn(self, x: Tensor, y: Tensor | None, noise: Tensor | None) -> Mixture:
        parts, log_ratios = [], []
        noise = (self.noise if noise is None else noise).to(self.device, torch.float32)
        y = None if y is None else y.to(self.device)
        for index, member in enumerate(self.members):
            with isolated(0), torch.no_grad():
                inputs, log_ratio = member.model.network_inputs(x, y, noise)
                network, blocks = member.model.network, self._whole(index)
                f = torch.cat([outputs(member, network, block, inputs) for block in blocks])
            parts.append((member.model.likelihood, f.unflatten(1, log_ratio.shape)))
            log_ratios.append(log_ratio)
        return Mixture(parts, log_ratios)

    @torch.no_grad()
    def over_rows(
        self,
        compute: Callable[[Mixture, slice], Tensor],
        x: Tensor,
        y: Tensor | None = None,
        *,
        axis: int = 0,
        per_row: int = 0,
    ) -> Tensor:
        """`compute(mixture, rows)` for each chunk of rows, joined along `axis`."""
        result = torch.empty(0)
        for rows in self.chunks(len(x), per_row):
            part = compute(self.mixture(x[rows], None if y is None else y[rows]), rows)
            if rows.start == 0:
                result = part.new_empty(*part.shape[:axis], len(x), *part.shape[axis + 1 :])
            result.narrow(axis, rows.start, part.shape[axis]).copy_(part)
        return result

    def log_prob(self, x: Tensor, y: Tensor) -> Tensor:
        """log p(y | x) for each row, importance-sampled over any latent."""
        y = y.to(self.device)
        return self.over_rows(lambda mixture, rows: mixture.log_prob(y[rows]), x, y)

    @torch.no_grad()
    def simulate(self, x: Tensor, draw: Tensor, noisy: bool = True) -> Tensor:
        """Outcomes (n, rows, columns) from these weight draws, with a fresh latent for each row.

        Without noise they are typical rows, averaged over all draws. Call it under `isolated`.
        """
        parts = []
        for rows in self.chunks(len(x)):
            mixture = self.mixture(x[rows], noise=torch.randn(len(x[rows]), *self.noise.shape[1:]))
            parts.append(mixture.sample(draw) if noisy else mixture.typical()[None])
        return torch.cat(parts, 1)


def even_normals(count: int, size: int, generator: torch.Generator) -> Tensor:
    """(count, size) standard Normal draws, spread more evenly than independent ones would be."""
    seed = int(torch.randint(2**31, (), generator=generator))
    uniform = SobolEngine(size, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    return torch.special.ndtri(uniform + 2**-31).float()


def generate(members: Sequence[Member], x: Tensor, seed: int | None, noisy: bool = True) -> Tensor:
    """One outcome for each row of x, with the rows spread over many draws of the weights."""
    with isolated(seed):
        result = torch.empty(len(x), members[0].model.likelihood.columns)
        first = int(torch.randint(len(members), ()))
        groups = torch.randperm(len(x)).tensor_split(min(len(x), 32 * len(members)))
        for index, rows in enumerate(groups, first):
            member, own_seed = members[index % len(members)], int(torch.randint(2**62, ()))
            posterior = PosteriorPredictive([member], 1, own_seed, samples=1)
            result[rows] = posterior.simulate(x[rows], torch.tensor([0]), noisy)[0].cpu()
    return result
