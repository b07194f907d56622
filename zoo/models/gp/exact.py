"""A GP with Normal noise, whose function is integrated out."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from zoo.core.program import Program, Sites
from zoo.core.schedule import Schedule
from zoo.data.batch import Batch, Layout, Weights
from zoo.likelihoods import LogNormal, Normal
from zoo.likelihoods.families import Noise, bent
from zoo.likelihoods.likelihood import Likelihood
from zoo.models.gp.predictive import exact_mixture
from zoo.models.gp.process import Process
from zoo.predictive.mixture import Mixture
from zoo.predictive.posterior import PosteriorPredictive
from zoo.runtime.isolation import cached_property

_AT_ONCE, _MOST_AT_ONCE, _FEW = 1 << 19, 1 << 23, 4
"""Numbers in one of a process's arrays, over the draws that it takes together. Small arrays stay
in the cache, but a long series needs a few draws to share its steps of Python."""


class GivenNormal(Normal):
    """Its outputs are its mean and deviation."""

    def __init__(self, columns: int, classes: int, noise: Noise) -> None:
        super().__init__(columns, classes, [1.0])
        self.width = 2

    def scale(self, f: Tensor) -> Tensor:
        return f[..., 1]

    def with_beta_nll(self, f: Tensor, beta: Tensor) -> Tensor:
        return f


class _LogNormal(GivenNormal, LogNormal):
    def of_logarithm(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return bent(f[..., 0], 25), f[..., 1]


class ExactModel(Program):
    """θ ~ N(m, s²);  y ~ N(0, K_θ + σ²I), as the product of each row given the rows before it.

    With a log-normal likelihood that holds for log y. The model keeps its training rows, and
    without y it gives each row's distribution given those.

    Methods take `points` (draws, size), the flat global sites. Outputs are (draws, rows, width),
    and come in pairs: with the function's epistemic variance, and without.
    """

    has_paths, usual_draws = True, 64
    x: Tensor
    y: Tensor
    units: Tensor
    """The centre and the spread of y, or of its logarithm."""
    start: Tensor
    """Where a guide starts."""

    def __init__(
        self, layout: Layout, process: Process, family: Any = None, copies: int = 1
    ) -> None:
        """With several `copies` of the process, each site holds the values of them all in turn."""
        self._logs = layout.families[0] == "log-normal" and family is None
        family = family or (_LogNormal if self._logs else GivenNormal)
        super().__init__(layout, Likelihood([family], [0], [1.0]))
        self.process, self._copies = process, copies
        self.register_buffer("x", torch.zeros(layout.rows, *layout.inputs or ()))
        self.register_buffer("y", torch.ones(layout.rows))
        self.register_buffer("units", torch.tensor([0.0, 1.0]).double())
        self.register_buffer("start", torch.zeros(copies * process.prior.shape[1]))

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        x, y, theta = self.given(x), self.observed(y), {}
        starts, rows = self.named(self.start), self.batch_of(x, y)
        for name, (mean, sd) in self.named(self.prior.to(x)).items():
            prior = dist.Normal(mean, sd).to_event(1)
            theta[name] = pyro.sample(name, prior, infer={"init": starts[name].clone})
        flat = torch.cat([site.reshape(-1, site.shape[-1]) for site in theta.values()], 1).double()
        f = self.outputs_at(flat, rows)[0] if y is None else self.one_by_one(flat, rows)
        with self.plate(x):
            return pyro.sample("y", self.likelihood(f.squeeze(0).to(x)), obs=y)

    def batch_of(self, x: Tensor, y: Tensor | None) -> Batch:
        return Batch.of_inputs(x) if y is None else Batch(x, y)

    def named(self, flat: Tensor) -> Weights:
        sizes = {name: self._copies * size for name, size in self.process.sizes.items()}
        return dict(zip(sizes, flat.split([*sizes.values()], -1), strict=True))

    def by_piece(self, points: Tensor) -> Tensor:
        """(draws, copies, the process's size)."""
        return torch.cat(
            [v.unflatten(1, (self._copies, -1)) for v in self.named(points).values()], 2
        )

    def flat(self, pieces: Tensor) -> Tensor:
        """Undoes `by_piece`."""
        return torch.cat([site.flatten(1) for site in self.process.named(pieces).values()], 1)

    def predictive(self, posterior: PosteriorPredictive, rows: Batch) -> Mixture:
        return exact_mixture(posterior, rows)

    def rows_at_once(self, fitting: int, rows: int) -> int:
        """A path through time is drawn in one piece."""
        return max(rows, 1) if self.layout.clock else fitting

    @cached_property
    def sites(self) -> Sites:
        shapes = {name: site.shape for name, site in self.named(self.start).items()}
        return Sites(shapes, len(self.start), {}, 0, 0)

    @property
    def prior(self) -> Tensor:
        return self.flat(self.process.prior[:, None].expand(-1, self._copies, -1))

    @property
    def rows(self) -> Batch:
        return Batch(self.x, self.y[:, None])

    def schedule(self) -> Schedule:
        return Schedule(lr=0.05, init_scale=0.1, cycles=(300,), warm_up=0.0, refit=False)

    def start_from(self, rows: Batch) -> None:
        self.x[:], self.y[:] = rows.x, rows.y[:, 0]
        values = self.y.double().log() if self._logs else self.y.double()
        self.units[0] = values.mean() * self.process.is_centred
        self.units[1] = (values - self.units[0]).square().mean().sqrt().clamp(min=1e-30)
        self.process.start_from(self.x.double(), self._z(self.y), self._unit)
        self.start[:] = self.prior[0]

    @property
    def _unit(self) -> float:
        return float(self.units[1]) * (1 if self._logs else self.layout.units[0])

    def _z(self, y: Tensor) -> Tensor:
        values = y.double().reshape(-1)
        return ((values.log() if self._logs else values) - self.units[0]) / self.units[1]

    def _f(self, mean: Tensor, sd: Tensor) -> Tensor:
        centre, spread = self.units
        return torch.stack(torch.broadcast_tensors(centre + spread * mean, spread * sd), -1)

    def _groups(self, points: Tensor, rows: int, columns: int = 0) -> tuple[Tensor, ...]:
        size = rows * (self.process.width(len(self.x)) + columns)
        return points.split(max(1, _AT_ONCE // size, min(_FEW, _MOST_AT_ONCE // size)))

    def _in_groups(
        self, function: Callable[[Weights], Any], points: Tensor, rows: int, columns: int = 0
    ) -> list[Tensor]:
        found = (function(self.process.named(g)) for g in self._groups(points, rows, columns))
        return [torch.cat(column) for column in zip(*found, strict=True)]

    def starts(self, rows: Batch, score: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Points from which to seek the highest score."""
        return self.process.starts(rows.x.double(), self._z(rows.y), score)

    def one_by_one(self, points: Tensor, rows: Batch) -> Tensor:
        """The outputs of each row given those before it, with the epistemic variance."""
        x, z = rows.x.double(), self._z(rows.y)
        return self._f(
            *self._in_groups(lambda at: self.process.innovations(at, x, z), points, len(x))
        )

    def evidence(self, points: Tensor, rows: Batch, grad: bool = True) -> list[Tensor]:
        """log p(rows | point), and its gradient if wanted. A wild point may score NaN."""
        found = []
        for group in self._groups(points, len(rows)):
            with torch.set_grad_enabled(grad), pyro.validation_enabled(False):
                flat = group.clone().requires_grad_()
                values = self.likelihood(self.one_by_one(flat, rows)).log_prob(rows.y.double())
                values = values.sum(1) + 0 * flat[:, 0]
                grads = torch.autograd.grad(values.sum(), flat) if grad else ()
            found.append([values.detach(), *grads])
        return [torch.cat(column) for column in zip(*found, strict=True)]

    def _both(self, theta: Weights, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        noise = self.process.noise(theta)
        # A log-normal's mean rises with its variance, and the two must have the same mean.
        level = mean + self._logs * self.units[1] * variance / 2
        return self._f(mean, (variance + noise).sqrt()), self._f(level, noise.sqrt())

    def outputs_at(self, points: Tensor, rows: Batch) -> list[Tensor]:
        x, old, z = rows.x, self.x.double(), self._z(self.y)[None, :, None]

        def at(theta: Weights) -> tuple[Tensor, Tensor]:
            mean, variance = self.process.marginals(theta, old, z, x.double())
            return self._both(theta, mean[..., 0], variance)

        return self._in_groups(at, points, len(x) + len(old))

    def left_out(self, points: Tensor) -> list[Tensor]:
        """The outputs of each training row, given the others."""
        process: Any = self.process
        x, z = self.x.double(), self._z(self.y)
        return self._in_groups(
            lambda at: self._both(at, *process.left_out(at, x, z)), points, len(x)
        )

    def paths(self, points: Tensor, rows: Batch, count: int, prior: bool = False) -> Tensor:
        """A draw from the prior, moved by what it fails to explain of y (Matheron's rule)."""
        x, old, z, process = rows.x, self.x.double(), self._z(self.y)[:, None], self.process

        def at(theta: Weights) -> list[Tensor]:
            sd = process.noise(theta).sqrt()[..., None]
            noise = sd * torch.randn(len(sd), len(old), count).to(sd)
            seen, new = process.prior_paths(theta, torch.cat([old, x]), count).split(
                [len(old), len(x)], 1
            )
            if not prior:
                new = new + process.marginals(theta, old, z - seen - noise, x.double())[0]
            return [self._f(new, sd)]

        # The groups must not depend on x, or the same seed would give other functions elsewhere.
        return self._in_groups(at, points, len(old) + 1000, count)[0]

    def described(self, points: Tensor, per: Tensor | float = 1.0) -> Weights:
        """The values that have a meaning, in the user's units, each input's over `per`."""
        theta = self.process.named(points)
        units = self.layout.input_units or (1.0,) * self.x.shape[1]
        found = self.process.described(theta, self._unit, points.new_tensor(units) / per)
        return found | {"noise": self._unit * self.process.noise(theta).sqrt()}

    def learned(self) -> dict[str, Any]:
        """With the `lengthscale` of each input and the `variance`, for one kernel."""
        found = {
            name: values[0].tolist()
            for name, values in self.described(self.start.double()[None]).items()
        }
        settled = {"exact": True, "inducing": self.layout.rows}
        if len(found.get("variance", ())) == 1:
            return settled | {
                "lengthscale": tuple(found["lengthscale"]),
                "variance": found["variance"][0],
            }
        periods = (
            values[0]
            for name, values in found.items()
            if name.startswith("season") and "period" in name
        )
        return settled | ({} if "variance" in found else {"seasons": tuple(periods)})
