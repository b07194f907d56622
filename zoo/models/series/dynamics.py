"""Recurrent GP layers from controls to outcomes, as a network, with what sets their state."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from zoo.core.networks import Network
from zoo.core.priors import Weight
from zoo.data.batch import Weights
from zoo.models.gp.layer import Conditional, SparseLayer
from zoo.models.series.linear import MODES, LinearSystem, principal_modes
from zoo.models.series.windows import lagged
from zoo.predictive.posterior import even_normals


class Steering(nn.Module):
    """q(xₜ | past) = N(mₜ + k(zₜ − mₜ), s²σ²), where the layer's own is N(mₜ, σ²).

    Like a Kalman filter, it pulls each state towards what the step's outcomes say, z, and the KL
    pays for the pull. Shocks that were inferred without the states would pile up along the window,
    and explain nothing. Only the first `shown` states have outcomes to be pulled towards.
    """

    shown: Tensor

    def __init__(self, width: int, shown: int) -> None:
        super().__init__()
        self.log_odds = nn.Parameter(torch.zeros(width))
        self.log_scale = nn.Parameter(torch.zeros(width))
        self.register_buffer("shown", torch.arange(width) < shown, persistent=False)

    def forward(
        self,
        run: Callable[[Tensor, Tensor], Tensor],
        z: Tensor,
        seen: Tensor,
        shocks: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The states (rows, steps, width) and each row's KL, given `shocks` of that `scale`."""
        odds, log_s = self.log_odds.exp() * (seen & self.shown), self.log_scale * seen
        kept, shocks = 1 / (1 + odds), shocks * log_s.exp()
        states = run(kept, (1 - kept) * z + shocks)
        pull = odds * (z - states + shocks) / scale
        return states, ((pull.square() + (2 * log_s).exp() - 1) / 2 - log_s).sum((1, 2))


def sparse_layer(
    name: str, inputs: int, outputs: int, inducing: int, variance: float
) -> SparseLayer:
    """Neighbouring steps are alike, so length scales start shorter than for unrelated inputs."""
    layer = SparseLayer(name, inputs, outputs, inducing, variance=variance)
    layer.kernels[0].log_lengthscale.data += math.log(0.6)
    return layer


def _random(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape) / math.sqrt(shape[1])


class Recurrence(nn.Module):
    """xₜ = a₁xₜ₋₁ + a₂xₜ₋₂ + g·(A bₜ + f(xₜ₋ₗ … xₜ₋₁, bₜ) + q εₜ), for a GP f and inputs b.

    Each state's (a₁, a₂) comes from reflection coefficients in (−1, 1), so the filter is stable,
    and g gives it unit power. Since f is bounded, no run blows up. A `past` is the last `lags`
    states, (..., lags·width), oldest first.
    """

    def __init__(self, name: str, lags: int, width: int, inputs: int, inducing: int) -> None:
        super().__init__()
        self.lags, self.width = lags, width
        self.gp = sparse_layer(name, lags * width + inputs, width, inducing, 0.1)
        self.sites, shape = [self.gp.site], (width, inputs)
        if inputs:
            self.sites.append(Weight(f"{name}.drive", shape, partial(_random, shape), inputs))
        start = torch.stack([torch.linspace(2, 1, width), -torch.ones(width)])
        self.reflection = nn.Parameter(start[:lags])
        self.log_noise = nn.Parameter(torch.full((width,), math.log(0.1)))

    def linear_part(self) -> tuple[Tensor, Tensor]:
        """The matrix (lags·width, width) that takes a past to a₁xₜ₋₁ + a₂xₜ₋₂, and g."""
        first, *second = self.reflection.tanh()
        taps = [second[0], first * (1 - second[0])] if second else [first]
        eye = torch.eye(self.width, dtype=first.dtype, device=first.device)
        older = (self.lags - len(taps)) * self.width
        matrix = pad(torch.cat([eye * tap for tap in taps]), (0, 0, older, 0))
        return matrix, (-self.reflection.cosh().log().sum(0)).exp()

    def drive(self, weights: Weights, below: Tensor) -> Tensor:
        """A bₜ."""
        if not below.shape[-1]:
            return below.new_zeros(*below.shape[:-1], self.width)
        return below @ weights[self.sites[1].name].mT

    @property
    def shock_scale(self) -> Tensor:
        """g·q."""
        return self.linear_part()[1] * self.log_noise.exp()

    def forward(
        self,
        weights: Weights,
        past: Tensor,
        below: Tensor,
        residual: Tensor,
        kept: Tensor,
        added: Tensor,
    ) -> Tensor:
        """States (rows, steps, width), each `kept` × its value without a shock, plus `added`.

        `below` is (rows, steps, inputs). The standard Normal `residual` draws what the inducing
        values leave open of f.

        Training does not differentiate the loop, which would be a long graph of tiny operations.
        It repeats all the steps at once on the loop's states, and `_Adjoint` chains them.
        """
        gp, (taps, gain) = self.gp(weights), self.linear_part()
        added = added + kept * gain * self.drive(weights, below)
        if not (self.training and torch.is_grad_enabled()):
            return self._loop(gp, past, below, residual, kept, added)
        with torch.no_grad():
            states = self._loop(gp, past, below, residual, kept, added)
        history = torch.cat([past.unflatten(1, (self.lags, -1)), states[:, :-1]], 1)
        pasts = lagged(history, self.lags)
        pasts = pasts + torch.zeros_like(pasts, requires_grad=True)
        mean, variance = gp.moments(torch.cat([pasts, below], -1))
        states = added + kept * (pasts @ taps + gain * (mean + variance.sqrt() * residual))
        jacobians = [
            torch.autograd.grad(state.sum(), pasts, retain_graph=True)[0]
            for state in states.unbind(-1)
        ]
        return _Adjoint.apply(states, torch.stack(jacobians, -2))

    def _loop(
        self, gp: Conditional, past: Tensor, below: Tensor, residual: Tensor, *steps: Tensor
    ) -> Tensor:
        """The RBF layer's `moments` at each step, with all that the states do not touch hoisted."""
        kernel, size = self.gp.kernels[0], past.shape[-1]
        taps, gain = (part.double() for part in self.linear_part())
        scale, points = (-kernel.log_lengthscale.double()).exp(), kernel.embed(self.gp.locations)
        outer, log_variance = below.transpose(0, 1) * scale[size:], kernel.log_variance.double()
        # log k(x, z) is linear in (x, x²).
        offsets = outer @ points[:, size:].T - outer.square().sum(-1, keepdim=True) / 2
        offsets = offsets + (log_variance - points.square().sum(1) / 2)
        squares = (-scale[:size, None].square() / 2).expand(-1, len(points))
        form = torch.cat([(points * scale)[:, :size].T, squares])
        whiten, values, variance = gp.whiten.double(), gain * gp.values.T, log_variance.exp()
        drawn = gain * residual[:, 0]
        past, states = past.double(), []
        by_step = (values.double().unbind(1) for values in steps)
        for offset, kept, added in zip(offsets, *by_step, strict=True):
            features = (offset + torch.cat([past, past * past], 1) @ form).exp() @ whiten
            left = (variance - (features * features).sum(1, keepdim=True)).clamp(min=1e-12)
            states.append(added + kept * (past @ taps + features @ values + left.sqrt() * drawn))
            past = torch.cat([past[:, self.width :], states[-1]], 1)
        return torch.stack(states, 1).to(below.dtype)

    def follow(self, weights: Weights, past: Tensor, below: Tensor, shocks: Tensor) -> Tensor:
        """States (draws, rows, steps, width) along whole functions: see `draw_paths`."""
        gp, (taps, gain), states = self.gp(weights), self.linear_part(), []
        driven = self.drive(weights, below.flatten(1, 2)).view_as(shocks)
        pushes = driven + self.log_noise.exp() * shocks
        for given, push in zip(below.unbind(2), pushes.unbind(2), strict=True):
            push = push + gp.path(torch.cat([past, given], -1))
            states.append(past @ taps + gain * push)
            past = torch.cat([past[..., self.width :], states[-1]], -1)
        return torch.stack(states, 2)


class _Adjoint(torch.autograd.Function):
    """The identity on states that were each computed from a detached past.

    Its gradient adds what a state does to the later ones: λₜ = ∂L/∂xₜ + Σₛ λₛ ∂xₛ/∂xₜ, where
    `jacobians` (rows, steps, width, lags·width) holds each state's Jacobian in its past.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, jacobians: Tensor) -> Tensor:
        ctx.save_for_backward(jacobians)
        return states.clone()

    @staticmethod
    def backward(ctx: Any, direct: Tensor) -> tuple[Tensor, None]:
        (jacobians,), width = ctx.saved_tensors, direct.shape[-1]
        owed, totals = torch.zeros_like(jacobians[:, 0, :1]), []
        steps = zip(direct[:, :, None].unbind(1), jacobians.unbind(1), strict=True)
        for grad, jacobian in reversed(list(steps)):
            totals.append(grad + owed[..., -width:])
            owed = pad(owed, (width, -width)) + torch.bmm(totals[-1], jacobian)
        return torch.cat(totals[::-1], 1), None


_JOLT = 0.4
"""The deviation of the factor on a second run's start. More ties the swing harder to controls."""
_UNLIMITED, _LEAST_LIMIT = 1e30, 3.0
"""Bounds on `Dynamics.limit`. A lower floor stops drift sooner, and real departures too."""
_FAR_GAIN = 0.6
"""The deviation of the factor on what a control does beyond its training range. Its 90% interval
then runs from none, as when a motor saturates, to twice the linear system's response."""
_CHUNK = 128
"""Steps simulated before their outputs are worked out. More are quicker and need more memory."""


def _swing(runs: Tensor) -> Tensor:
    """The standard deviation over time of runs (rows, steps, outcomes), late steps favoured."""
    late = torch.linspace(0, 2, runs.shape[1] + 2).to(runs)[1:-1] / runs.shape[1]
    return (late @ (runs - (late @ runs)[:, None]).square() + 1e-4).sqrt()


class Dynamics(Network):
    """Layer 1 reads the controls uₜ₋ₗ … uₜ, each later layer the last `memory` states of the one
    below, and the outputs are b + C xₜ + f(… xₜ₋₁, xₜ) of the top one (Mattos et al. 2016).

    With a `linear` system, its forecasts follow the controls in a row and count among them. They
    are also added to the outputs, so that the layers model only what it leaves unexplained.

    Rows (..., steps, controls + outcomes) are read through `summary`. A `start` is each layer's
    past, (..., layers, memory, width).
    """

    learning_rate, init_scale, has_paths = 0.04, 0.1, True
    control_range: Sequence[Sequence[float]] = ()
    """Beyond it, the draws differ on how far the linear system holds."""
    centre: Tensor
    spread: Tensor
    gain: Tensor
    """The spread of what is left of each outcome, or zero for a constant one."""
    limit: Tensor
    """Under controls, the most gains that the layers add to a linear system: what it ever left."""
    axes: Tensor
    usual_start: Tensor
    start_modes: Tensor

    def __init__(
        self,
        controls: int,
        outcomes: int,
        depth: int,
        lags: int,
        width: int,
        inducing: int,
        linear: bool,
    ) -> None:
        super().__init__()
        self.linear = LinearSystem(controls, outcomes, lags) if linear else None
        controls += outcomes * linear
        # Controls are read over all the lags. A few past states then do better than many.
        self.memory = min(lags, 3) if controls else lags
        self.controls, self.lags, self.shape = controls, lags, (depth, self.memory, width)
        below = [(lags + 1) * controls, *[self.memory * width] * (depth - 1)]
        self.layers = [
            Recurrence(f"layer{i}", self.memory, width, inputs, inducing)
            for i, inputs in enumerate(below)
        ]
        self.steering = None if controls else Steering(width, min(width, outcomes))
        self.blocks = nn.ModuleList(self.layers)
        self.output = sparse_layer("output", self.memory * width, outcomes, inducing, 1.0)
        self.sites = [*(site for layer in self.layers for site in layer.sites), self.output.site]
        if linear:
            self.sites.append(Weight("linear.gain", (outcomes,), partial(torch.zeros, outcomes)))
            self.register_buffer("limit", torch.full((outcomes,), _UNLIMITED))
        self.readout = nn.Parameter(torch.zeros(width, outcomes))
        self.offset = nn.Parameter(torch.zeros(outcomes))
        size = math.prod(self.shape)
        self.recall = nn.Parameter(torch.zeros(lags * (controls + width), size))
        # The deviation of a start around what is recalled. Saved fits hold it under this name.
        self.log_doubt = nn.Parameter(torch.full((depth, 1, width), math.log(0.03)))
        self.register_buffer("centre", torch.zeros(controls + outcomes))
        self.register_buffer("spread", torch.ones(controls + outcomes))
        self.register_buffer("gain", torch.ones(outcomes))
        self.register_buffer("axes", torch.zeros(outcomes, width))
        self.register_buffer("usual_start", torch.zeros(size))
        self.register_buffer("start_modes", torch.zeros(MODES, size))

    @torch.no_grad()
    def start_from(self, x: Tensor) -> None:
        """Start the top layer as the outcomes' principal components, given some windows."""
        rows, lags, width = x.flatten(0, 1), self.lags, self.shape[2]
        self.centre[:] = rows.nanmean(0).nan_to_num()
        spread = (rows - self.centre).square().nanmean(0).sqrt()
        varies = spread > 1e-6 * self.centre.abs()
        self.spread[:] = torch.where(varies, spread, 1.0)
        self.gain[:] = (self.spread * varies)[self.controls :]
        outcomes = self._standard(rows)[:, self.controls :]
        values, vectors = torch.linalg.eigh(outcomes.T @ outcomes / len(outcomes))
        axes, top = vectors.flip(1)[:, :width], values[-1].clamp(min=1e-6).sqrt()
        self.axes[:, : axes.shape[1]], self.readout[: axes.shape[1]] = axes / top, axes.T * top
        if self.linear and self.linear.leads:
            outcomes, forecasts = x[:, lags:, self.controls :], self._forecasts(x)
            errors = (outcomes - forecasts).flatten(0, 1).abs()
            left = errors.square().nanmean(0).sqrt().nan_to_num()
            self.gain[:] = left * varies[self.controls :]
            self.readout.zero_()
            if self.linear.controls:  # Without them, the layers keep up a cycle that it lets fade.
                self.limit[:] = (errors / left).nan_to_num().amax(0).clamp(min=_LEAST_LIMIT)
        controls, states = self.summary(x).split([self.controls, width], -1)
        # States that no outcome stands for yet are given another window's course.
        for spare in range(axes.shape[1], width):
            states[..., spare] = states[torch.randperm(len(x)), :, 0]
        below = lagged(controls, lags + 1)
        pasts = lagged(states[:, lags - self.memory :], self.memory)
        for layer in self.layers:
            layer.gp.start_from(torch.cat([pasts[:, :-1], below], -1).flatten(0, 1))
            below = pasts[:, 1:]
        self.output.start_from(below.flatten(0, 1))
        # Members train on the first one's buffers, so what sets them apart must be a parameter.
        for gp in (*(layer.gp for layer in self.layers), self.output):
            gp.moves.add_(gp.anchors / gp.reach)
            gp.anchors.zero_()

    @torch.no_grad()
    def refresh(self, draw: object, x: Tensor) -> None:
        starts = self.recalled(self.summary(x)).flatten(1)
        self.usual_start[:] = starts.mean(0)
        self.start_modes[:] = principal_modes(starts - self.usual_start)

    def _standard(self, rows: Tensor) -> Tensor:
        size = rows.shape[-1]
        return ((rows - self.centre[:size]) / self.spread[:size]).nan_to_num(0.0)

    def summary(self, rows: Tensor) -> Tensor:
        """The standardised controls, then the outcomes' leading principal components."""
        rows = self._standard(rows)
        return torch.cat([rows[..., : self.controls], rows[..., self.controls :] @ self.axes], -1)

    def recalled(self, summary: Tensor) -> Tensor:
        """The expected start after the first `lags` steps, which is linear in them."""
        first = summary[:, : self.lags]
        learned = first.flatten(1) @ self.recall * 2 / math.sqrt(len(self.recall))
        states = first[:, None, -self.memory :, self.controls :]
        top = pad(states, (0, 0, 0, 0, self.shape[0] - 1, 0))
        return top + learned.unflatten(1, self.shape)

    def _outputs(self, top: Tensor, f: Tensor) -> Tensor:
        added = self.offset + top[..., -self.shape[2] :] @ self.readout + f
        if self.linear:  # No window shows a slow drift, which a long run would add up.
            added = added.minimum(self.limit).maximum(-self.limit)
        return self.centre[self.controls :] + self.gain * added

    def _forecasts(self, x: Tensor) -> Tensor:
        return x[:, self.lags :, self.controls - len(self.gain) : self.controls]

    def _linear_part(self, weights: Weights, x: Tensor) -> Tensor | float:
        """The forecasts, times a gain that is as uncertain as they are poor."""
        if not self.linear:
            return 0.0
        error = self.gain / self.spread[self.controls :]
        gain = 1 + error * weights["linear.gain"][..., None, None, :]
        return gain * (self._forecasts(x) - self.centre[self.controls :])

    def _top(
        self,
        weights: Weights,
        x: Tensor,
        seen: Tensor | None,
        draw: Callable[..., Tensor],
        start: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The output layer's inputs, and each window's KL for steering it to what was `seen`."""
        summary, (depth, memory, width) = self.summary(x), self.shape
        start = self.recalled(summary) if start is None else start
        start = start + self.log_doubt.exp() * draw(len(x), depth, 1, width)
        below, kl = lagged(summary[..., : self.controls], self.lags + 1), x.new_zeros(len(x))
        for i, layer in enumerate(self.layers):
            # Like the function that it belongs to, a residual holds for the whole window.
            run = partial(layer, weights, start[:, i].flatten(1), below, draw(len(x), 1, width))
            shocks = layer.shock_scale * draw(*below.shape[:2], width)
            if self.steering is not None and seen is not None and i == depth - 1:
                states, kl = self.steering(
                    run, summary[:, self.lags :], seen, shocks, layer.shock_scale
                )
            else:
                states = run(torch.ones_like(shocks), shocks)
            below = lagged(torch.cat([start[:, i, 1:], states], 1), memory)
        return below, kl

    def marginals(
        self, weights: Weights, x: Tensor, seen: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One run of each window: its Normal outputs' mean and variance, and its cost.

        With no outcomes to be `seen`, the runs follow one whole function, and cost nothing.

        Without controls the cost is the KL of steering the run. With them, in training, a second
        run has the same controls and another window's start, jolted, and pays for swinging more or
        less. No window shows whether a cycle lasts or a change of control ends it, and this makes
        the controls set the swing. Phase and level, which a start rightly sets, are free.
        """
        draw, zero = partial(torch.randn, dtype=x.dtype, device=x.device), x.new_zeros(len(x))
        if "quiet" in weights:
            top, _ = self._top(weights, x, None, lambda *shape: x.new_zeros(shape))
            mean = self._outputs(top, self.output(weights).moments(top)[0])
            return mean + self._linear_part(weights, x), zero[0], zero
        if seen is None:
            whole = self.draw_paths(1) | {name: value[None] for name, value in weights.items()}
            return self.run_free(whole, x, partial(draw, 1, len(x)))[0], zero[0], zero
        if self.steering is not None or not (self.training and torch.is_grad_enabled()):
            top, kl = self._top(weights, x, seen, draw)
            mean, variance = self._moments(weights, top)
            return mean + self._linear_part(weights, x), variance, kl

        def twice(_: int, *shape: int) -> Tensor:
            return torch.cat([draw(len(x), *shape)] * 2)

        recalled = self.recalled(self.summary(x))
        start = torch.cat([recalled, recalled.roll(1, 0) * (1 + _JOLT * draw(len(x), 1, 1, 1))])
        top, _ = self._top(weights, torch.cat([x, x]), None, twice, start)
        mean, variance = self._moments(weights, top)
        first, second = _swing(mean / self.spread[self.controls :]).chunk(2)
        cost = 2 * mean.shape[1] * (first - second).square().sum(1)
        return mean[: len(x)] + self._linear_part(weights, x), variance[: len(x)], cost

    def _moments(self, weights: Weights, top: Tensor) -> tuple[Tensor, Tensor]:
        moments = self.output(weights).row_moments(top.flatten(0, 1))
        mean, variance = (part.unflatten(0, top.shape[:2]) for part in moments)
        return self._outputs(top, mean), variance * self.gain.square()

    def draw_paths(self, count: int, mean: bool = False) -> Weights:
        if mean:
            return {"quiet": self.offset.new_zeros(count)}
        gps = (*(layer.gp for layer in self.layers), self.output)
        paths = {name: value for gp in gps for name, value in gp.draw_paths(count).items()}
        if self.control_range:
            paths["far gain"] = _FAR_GAIN * even_normals(count, 1, torch.default_generator)
        return paths

    def _beyond_range(self, weights: Weights, x: Tensor) -> Tensor | float:
        """Each draw's share of the linear response to controls outside their training range."""
        if not (self.linear and self.control_range):
            return 0.0
        controls, outcomes = x[..., : self.linear.controls], x[..., self.controls :]
        if controls.equal(inside := controls.clamp(*x.new_tensor(self.control_range))):
            return 0.0
        level = x.new_zeros(len(x), self.linear.outcomes)
        whole, within = (
            self.linear.forecast(torch.cat([each, outcomes], -1), level)
            for each in (controls, inside)
        )
        return weights["far gain"].to(x)[..., None, None] * (whole - within)[:, self.lags :]

    def run_free(self, weights: Weights, x: Tensor, noise: Callable[..., Tensor]) -> Tensor:
        """Outputs (draws, runs, steps, outcomes) on whole functions, for windows (runs or 1, …).

        `noise(*shape)` is (draws, runs, *shape). With no outcomes in the first `lags` rows, the
        start is like those of training.
        """
        added = self._linear_part(weights, x) + self._beyond_range(weights, x)
        if x[:, : self.lags, self.controls :].isnan().all():
            start = (self.usual_start + noise(MODES) @ self.start_modes).unflatten(2, self.shape)
            if self.linear:
                responses = self.linear.start_responses(x.shape[1] - self.lags).to(x)
                added = added + torch.tensordot(noise(MODES), responses, 1)
        else:
            start = self.recalled(self.summary(x))
        start = start + self.log_doubt.exp() * noise(*self.log_doubt.shape)
        drive = lagged(self._standard(x[..., : self.controls]), self.lags + 1)
        # Drawn step by step, so that a longer run begins as a shorter one does.
        chunks = (
            (chunk, torch.stack([noise(*self.shape[::2]) for _ in chunk[0]], 2))
            for chunk in drive.split(_CHUNK, 1)
        )
        return torch.cat(list(self._follow(weights, start, chunks)), 2) + added

    def _follow(
        self, weights: Weights, start: Tensor, chunks: Iterator[tuple[Tensor, Tensor]]
    ) -> Iterator[Tensor]:
        pasts, output = list(start.unbind(2)), self.output(weights)
        for drive, shocks in chunks:
            below = drive.expand(*start.shape[:2], -1, -1)
            for i, layer in enumerate(self.layers):
                states = layer.follow(weights, pasts[i].flatten(2), below, shocks[..., i, :])
                states = torch.cat([pasts[i][:, :, 1:], states], 2)
                below, pasts[i] = lagged(states, self.memory), states[:, :, -self.memory :]
            f = output.path(below.flatten(1, 2)).unflatten(1, below.shape[1:3])
            yield self._outputs(below, f)
