"""The linear system that a recurrent GP starts from, fitted by least squares.

Its order is chosen by its free runs. Under controls the GP layers add no more than its largest
training error, so they cannot drift off. A system that explains little only sets how errors grow.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn
from torch.nn.functional import pad

from zoo.data.batch import Batch
from zoo.data.frames import at_most
from zoo.models.series.windows import filled, lagged

MODES = 16
"""Principal axes of the starts that are kept, to start a run that has no history."""
_RATES = (0.0, 0.01, 0.03)
"""Candidates for α. A higher one follows a moving level sooner, and carries more noise on."""
_ORIGINS, _LONGEST = 64, 256
"""Candidates are judged by this many runs, of up to this many steps."""
_WORTH_WANDERING = 0.05
"""The share of the squared error that a wandering level must save, since it never fades."""
_POOR, _FORGOTTEN = 0.1, 0.9
"""Shares of the outcomes' variance that its errors have, and of its errors' that a window holds."""
_RIDGE = 1e-6
"""Enough to solve for collinear lags, and too little to shrink the weights."""
_REFILLS = 4
"""Refits with the missing values forecast anew. Each is nearer EM's answer, and a whole pass."""
_Level = Callable[[Tensor, Tensor], Tensor]


def principal_modes(rows: Tensor) -> Tensor:
    """M (MODES, columns), with MᵀM the second moment of the rows along their leading axes."""
    _, sizes, modes = torch.linalg.svd(rows, full_matrices=False)
    modes = (modes * sizes[:, None] / math.sqrt(len(rows)))[:MODES]
    return pad(modes, (0, 0, 0, MODES - len(modes)))


def _recur(taps: Tensor, past: Tensor, pushes: Tensor) -> Tensor:
    """yₜ = past·taps + pushₜ, for pasts (..., runs, lags·k) and pushes (..., runs, steps, k)."""
    steps = []
    for push in pushes.unbind(-2):
        steps.append(past @ taps + push)
        past = torch.cat([past[..., push.shape[-1] :], steps[-1]], -1)
    return torch.stack(steps, -2)


def _sums(values: Tensor, rate: float) -> Tensor:
    """The sum of the rows before each row, and last of them all, with each fading at this rate."""
    padded = pad(values, (0, 0, 0, 1)).cpu().numpy()
    return torch.as_tensor(lfilter([0, 1], [1, rate - 1], padded, axis=0)).to(values)


class LinearSystem(nn.Module):
    """yₜ = Σᵢ Aᵢ yₜ₋ᵢ + Σᵢ Bᵢ uₜ₋ᵢ + b + cₜ + eₜ and cₜ₊₁ = cₜ + α eₜ, with eₜ ~ N(0, SᵀS).

    That is an ARX model of some order up to `lags`, whose level c may wander. Every run fades
    towards what the controls and the level set. It computes in standard units and float64.
    """

    centre: Tensor
    spread: Tensor
    weights: Tensor
    """On the last `lags` + 1 rows of controls and outcomes, oldest first, and then on a one."""
    order: Tensor
    rate: Tensor
    shocks: Tensor
    starts: Tensor
    leads: Tensor
    """One, or zero if it forecasts only the mean and is kept for the way that its errors grow."""

    def __init__(self, controls: int, outcomes: int, lags: int) -> None:
        super().__init__()
        self.controls, self.outcomes, self.lags = controls, outcomes, lags
        width = controls + outcomes
        shapes = {"centre": (width,), "weights": ((lags + 1) * width + 1, outcomes), "order": ()}
        shapes |= {"rate": (), "shocks": (outcomes, outcomes), "starts": (MODES, lags, width)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("spread", torch.ones_like(self.centre))
        self.register_buffer("leads", torch.ones_like(self.rate))

    def _standard(self, rows: Tensor) -> Tensor:
        return ((rows - self.centre) / self.spread).nan_to_num(0.0)

    def _steps(self, sequence: Batch) -> Tensor:
        """A missing value is the system's forecast. The last value would lag behind a trend."""
        steps = self._standard(torch.cat([sequence.x, filled(sequence.y)], 1))
        missing = sequence.y.isnan().cpu().numpy()
        if not (missing[self.lags :].any() and self.weights.any()):
            return steps
        rows, weights, rate = steps.cpu().numpy(), self.weights.cpu().numpy(), float(self.rate)
        level, outcomes = weights[-1], rows[:, self.controls :]
        for at in range(self.lags, len(rows)):
            expected = rows[at - self.lags : at + 1].ravel() @ weights[:-1] + level
            outcomes[at] = np.where(missing[at], expected, outcomes[at])
            level = level + rate * (outcomes[at] - expected)
        return torch.as_tensor(rows).to(steps)

    def filled(self, sequence: Batch) -> Tensor:
        """Its outcomes, with a forecast for each missing one that comes after a value."""
        y, guesses = sequence.y, (self.centre + self.spread * self._steps(sequence))
        inside = y.isnan() & ((~y.isnan()).cumsum(0) > 0)
        return guesses[:, self.controls :].to(y).where(inside, filled(y))

    def _regression(self, sequence: Batch) -> tuple[Tensor, Tensor]:
        """Each step's regressors, which include its outcomes, and which of those were seen."""
        steps = pad(self._steps(sequence), (0, 0, 0, 1))  # a history may have only `lags` rows
        rows = pad(lagged(steps, self.lags + 1)[:-1], (0, 1), value=1.0)
        return rows, ~sequence.y[self.lags :].isnan()

    def _errors(self, weights: Tensor, rows: Tensor, seen: Tensor) -> Tensor:
        return (rows[:, -1 - self.outcomes : -1] - rows @ weights) * seen

    def _taps(self, weights: Tensor) -> Tensor:
        by_step = weights[..., :-1, :].unflatten(-2, (self.lags + 1, -1))
        return by_step[..., :-1, self.controls :, :].flatten(-3, -2)

    def _run(self, weights: Tensor, windows: Tensor, constants: Tensor) -> Tensor:
        """Standard windows (runs, lags + steps, ·) under weights (..., ·, outcomes)."""
        by_step = weights[..., :-1, :].unflatten(-2, (self.lags + 1, -1))
        drive = by_step[..., : self.controls, :].flatten(-3, -2)
        controls = lagged(windows[..., : self.controls], self.lags + 1)
        pushes = (controls.flatten(0, 1) @ drive).unflatten(-2, controls.shape[:2])
        past = windows[:, : self.lags, self.controls :].flatten(1)
        past = past.expand(*weights.shape[:-2], -1, -1)
        return _recur(self._taps(weights), past, pushes + constants[..., None, :])

    def _products(self, sequences: Sequence[Batch], rate: float) -> Tensor:
        """For each outcome, the regressors' cross products once the level is taken out of them."""
        total: Tensor = self.rate * 0
        for rows, seen in map(self._regression, sequences):
            patterns, which = seen.unique(dim=1, return_inverse=True)
            kept = (rows * part[:, None] for part in patterns.T)
            passed = (part - rate * _sums(part, rate)[:-1] * part[:, -1:] for part in kept)
            total = total + torch.stack([part.T @ part for part in passed])[which]
        return total

    def _solved(self, products: Tensor, order: int) -> Tensor:
        """The least-squares weights, made stable."""
        size, width, place = len(self.weights), len(self.centre), products.device
        used = torch.arange((self.lags - order) * width, size, device=place)
        targets = used[-1 - self.outcomes : -1]
        used = torch.cat([used[: -1 - self.outcomes], used[-1:]])
        gram, every = products[:, used][:, :, used], torch.arange(self.outcomes, device=place)
        gram.diagonal(0, 1, 2).add_(_RIDGE * (1 + products[:, -1, -1:]))
        weights = torch.zeros_like(self.weights)
        weights[used] = torch.linalg.solve(gram, products[every, targets][:, used]).T
        return self._stable(weights)

    def _stable(self, weights: Tensor) -> Tensor:
        """With any pole outside the unit circle drawn inside it."""
        taps = self._taps(weights)
        shift = torch.eye(len(taps)).to(taps)[:, self.outcomes :]
        radius = torch.linalg.eigvals(torch.cat([shift, taps], 1)).abs().max()
        ages = torch.arange(self.lags, -1, -1).to(taps)[:, None, None]
        by_step = weights[:-1].view(self.lags + 1, len(self.centre), -1)
        by_step[:, self.controls :] *= ((1 - 0.1 / _LONGEST) / radius).clamp(max=1) ** ages
        return weights

    def _free_errors(self, sequences: Sequence[Batch], weights: Tensor, level: _Level) -> Tensor:
        """Each candidate's log squared error in free runs from many origins.

        Step h counts for 1/h. One step alone would favour systems that drift off in a long run.
        """
        errors, count = weights.new_zeros(len(weights), self.outcomes), sum(map(len, sequences))
        for series in sequences[:: 1 + len(sequences) // _ORIGINS]:
            (rows, seen), length = self._regression(series), len(series) - self.lags
            ahead = torch.arange(min(length, _LONGEST), device=rows.device)
            first = torch.arange(0, length, 1 + count // _ORIGINS, device=rows.device)
            steps = pad(self._steps(series), (0, 0, 0, len(ahead)))
            windows = steps.unfold(0, self.lags + len(ahead), 1)[first].mT
            levels = level(self._errors(weights, rows, seen), seen)[:, first]
            runs = self._run(weights, windows, weights[:, -1:] + levels)
            squares = (runs - windows[:, self.lags :, self.controls :]).square()
            scored = pad(seen, (0, 0, 0, len(ahead)))[first[:, None] + ahead]
            errors += (squares * scored / (1 + ahead[:, None])).sum((1, 2))
        return (errors + 1e-12).log().mean(1)

    def choose(self, sequences: Sequence[Batch]) -> None:
        """Fit the order, and then the rate α, whose free runs err least."""
        rows = torch.cat([torch.cat([series.x, series.y], 1) for series in sequences]).double()
        self.centre[:] = rows.nanmean(0).nan_to_num()
        spread = (rows - self.centre).square().nanmean(0).sqrt()
        self.spread[:] = torch.where(spread > 1e-6 * self.centre.abs(), spread, 1.0)
        self.weights.zero_()
        for _ in range(1 + bool(rows.isnan().any())):  # The first choice fills in for the second.
            self._choose(sequences)

    def _choose(self, sequences: Sequence[Batch]) -> None:
        count, width = sum(len(series) - self.lags for series in sequences), len(self.centre)
        orders = torch.arange(1 + min(self.lags, count // (3 * width)))
        products = self._products(sequences, 0.0)
        weights = torch.stack([self._solved(products, order) for order in orders.tolist()])
        errors = self._free_errors(sequences, weights, lambda errors, _: 0 * errors).cpu()
        order = int((errors + 2 * orders * width / count).argmin())  # Akaike's penalty

        def from_the_past(errors: Tensor, seen: Tensor) -> Tensor:
            """The fitted b knows the future, and would always beat a level that wanders."""
            pairs, seen = zip(errors, _RATES, strict=True), seen.to(errors)
            return torch.stack([_sums(e, r) / (_sums(seen, r) + self.lags) for e, r in pairs])

        alike = weights[[order] * len(_RATES)]
        errors = self._free_errors(sequences, alike, from_the_past)
        errors[0] -= _WORTH_WANDERING
        self.order[()], self.rate[()] = order, _RATES[int(errors.argmin())]
        starts = torch.cat([lagged(self._steps(series), self.lags) for series in sequences])
        self.starts[:] = principal_modes(at_most(1000, starts)).view_as(self.starts)
        self.refit(sequences)

    def stand_back(self, horizon: int) -> None:
        """If it explains the controls' effect poorly, and holds nothing longer than a window does.

        The layers can learn all of such a system, and do better with none of it to undo.
        """
        variance = self.variance(max(_LONGEST, horizon)) / self.spread[self.controls :].square()
        within = variance[horizon - 1]
        poor = (within > _POOR) & (within > _FORGOTTEN * variance[-1])
        self.leads[()] = not (self.controls and poor.all())

    def refit(self, sequences: Sequence[Batch]) -> None:
        """The weights and shocks, at the chosen order and rate."""
        rate, innovations = float(self.rate), []
        share = torch.cat([~series.y.isnan() for series in sequences]).double().mean(0)
        for turn in range(1 + _REFILLS * bool(share.min() < 1)):
            # The missing values' forecasts hold the weights where they were, as in EM.
            found = self._solved(self._products(sequences, rate), int(self.order))
            self.weights[:] = self._stable(self.weights.lerp(found, share)) if turn else found
        for rows, seen in map(self._regression, sequences):
            errors = self._errors(self.weights, rows, seen)
            errors = errors - rate * _sums(errors, rate)[:-1]
            innovations.append(errors.masked_fill(~seen, torch.nan))
        found = torch.cat(innovations)
        found = found.nan_to_num(0.0) / (~found.isnan()).sum(0).clamp(min=1).sqrt()
        values, axes = torch.linalg.eigh(found.T @ found)
        self.shocks[:] = (axes * values.clamp(min=0).sqrt()).T

    def levels(self, sequence: Batch) -> Tensor:
        """(steps − lags + 1, outcomes): what the steps before each one say of its level."""
        errors = self._errors(self.weights, *self._regression(sequence))
        return self.rate * _sums(errors, float(self.rate))

    def forecast(self, windows: Tensor, levels: Tensor) -> Tensor:
        """The expected outcomes (windows, lags + steps, outcomes) given the first `lags` rows."""
        standard = self._standard(windows)
        blind = windows[:, : self.lags, self.controls :].isnan().flatten(1).all(1)
        standard[:, : self.lags] *= ~blind[:, None, None]
        runs = self._run(self.weights, standard, self.weights[-1] + levels)
        runs = torch.cat([standard[:, : self.lags, self.controls :], runs], 1) * self.leads
        return (self.centre[self.controls :] + self.spread[self.controls :] * runs).to(windows)

    def response(self, noise: Tensor) -> Tensor:
        """What standard Normal innovations (runs, steps, outcomes) add to a forecast."""
        pushes = noise.to(self.shocks) @ self.shocks
        pushes = pushes + self.rate * (pushes.cumsum(1) - pushes)
        past = pushes.new_zeros(len(noise), self.lags * self.outcomes)
        runs = _recur(self._taps(self.weights), past, pushes)
        return (runs * self.spread[self.controls :]).to(noise)

    def variance(self, steps: int) -> Tensor:
        """Of that response at each step: (steps, outcomes)."""
        impulses = pad(torch.eye(self.outcomes).to(self.rate)[:, None], (0, 0, 0, steps - 1))
        return self.response(impulses).square().sum(0).cumsum(0)

    def start_responses(self, steps: int) -> Tensor:
        """(MODES, steps, outcomes): what each principal axis of the starts adds to a forecast."""
        windows = pad(self.starts, (0, 0, 0, steps))
        runs = self._run(self.weights, windows, torch.zeros_like(self.weights[-1]))
        return runs * self.spread[self.controls :] * self.leads
