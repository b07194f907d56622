"""One or many series, each a structural GP after a transform that keeps it within its support."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pyro.poutine.runtime import effectful
from scipy.ndimage import median_filter
from scipy.special import log_ndtr
from torch import Tensor
from torch.special import ndtr, ndtri

from zoo.core.encoding import TrainingData
from zoo.data.batch import Batch, Layout, Weights
from zoo.data.calendar import MONTH, month_days, notable_days, usual_step
from zoo.data.column import Column
from zoo.data.dates import DAY, YEAR, rezoned
from zoo.data.spelling import listing
from zoo.errors import DataError
from zoo.likelihoods.amounts import UNBOUNDED, Amount, Bounded, Count, Power
from zoo.models.gp.exact import ExactModel, GivenNormal
from zoo.models.gp.structural import Structural, seasons_of
from zoo.results.explaining import table_of

KNEE = 2.0
"""A transform bends this factor beyond the values seen. Further would let growth compound for
longer, and an erratic series' mean run away."""
_ON_GRID = 0.2
"""In steps. Times this near to whole steps are taken as those, so that months are all one step."""
_NUDGE = 0.05
"""In steps. Float32 could put a time just before its midnight, or a change of the clocks."""
_NEVER = 1e-6
"""The chance of what has no chance. Zero would give a single surprise an infinite loss."""
_SURELY_CLOSED = -7.0
"""The log chance that a time of a season was always zero by luck, below which it always will be."""
_SURELY_CAPPED, _LEVEL_ROWS = -3.0, 9
"""The log chance that series stayed under 1 or 100 by luck, below which that is their ceiling. It
is that of Normal noise around a running median of so many rows. Fewer would overstate the level."""
_BORROWED_ROWS, _RIDGE = 2.0, 0.1
"""The rows that the other series' usual change counts for, and the ridge on their usual course.
More of either steadies a short series, and fits an unusual one worse."""
_STRETCHES = 4
"""Errors within one such part of the past count together when a course is tested. With more parts,
noise that cancels from one change to the next would hide a real drift."""
_CHANCE = 2.0
"""The standard errors within which a course's coefficient is put down to chance. With one, a third
of the shocks that series share would be carried on as seasons or drift."""
_FULLER = 1.5
"""A table holds several series if it has this many rows for each time, and a column has at most
this many values for each row of the fullest time. Looser limits take covariates for names."""
_MOST_DRAWS, _FEWEST_DRAWS, _WORK = 128, 2, 1.2e7
"""Of the hyperparameters. Each runs the filter, so their rows times its width are kept near this.
A long series needs few, since it leaves them in little doubt."""


class Piece(NamedTuple):
    """What one GP is given: a series' amounts, or whether it had any, in time order."""

    at: Tensor
    """The rows' positions among those of all series."""
    x: Tensor
    """As `placed` gives them."""
    y: Tensor


class Latent(NamedTuple):
    """A GP at some rows, in the transformed outcome's units: each (draws, rows, paths or 1)."""

    mean: Tensor
    path: Tensor
    """A draw's departure from the mean."""
    variance: Tensor
    noise: Tensor


@effectful(type="likelihood")
def _groups(rows: Batch | None = None) -> Tensor | None:
    """A program's arguments leave the groups out, and `Batch.run` hands them in."""
    return None if rows is None else rows.group


def _local(layout: Layout, t: np.ndarray, step: float) -> np.ndarray:
    """The model's times, on the clock of their zone."""
    shift, scale, zone = layout.calendar or (0, 1, None)
    later = (t + _NUDGE * step) * scale + shift
    return t + (rezoned(later, "UTC", zone) - later) / scale if zone else t


def _step(layout: Layout, rows: Batch) -> float:
    """The usual one within a series, in the model's units. Months count as equally long."""
    group = None if rows.group is None else rows.group.numpy()
    step = usual_step(rows.x[:, layout.clock[0]].double().numpy(), group)
    month = MONTH / layout.calendar[1] if layout.calendar else np.inf
    return round(step / month) * month if 0.97 * month < step else step


def _days(layout: Layout, local: np.ndarray, step: float) -> np.ndarray:
    shift, scale, _ = layout.calendar
    return ((local + _NUDGE * step) * scale + shift) // DAY


def series_column(data: TrainingData) -> str | None:
    """The input that tells several series apart, if times repeat and there is no `group`."""
    rows, table = data.rows, table_of(data.schema)
    time: Any = rows.time
    if rows.group is not None or _FULLER * len(time.unique()) > len(rows):
        return None
    clock, fullest = table.owners[data.layout.clock[0]], time.unique(return_counts=True)[1].max()
    for key in (column for column in table.columns if column.kind == "key"):
        if fullest <= len(key.terms) <= _FULLER * fullest and max(key.counts) <= len(time.unique()):
            return key.name
    cells = table.cells(rows.x.numpy())
    codes = {
        column.name: cells[:, at]
        for at, column in enumerate(table.columns)
        if (column.classes or column.whole) and not column.gaps and at != clock
    }

    def tell_apart(*names: str) -> bool:
        keys = pd.DataFrame({at: codes[name] for at, name in enumerate(names)})
        lasting = len(keys.drop_duplicates()) <= _FULLER * fullest
        return bool(lasting) and not keys.assign(time=time.numpy()).duplicated().any()

    if single := next(filter(tell_apart, codes), None):
        return single
    numbered = {column.name for column in table.columns if not column.classes}
    for pair in (p for p in combinations(codes, 2) if numbered & {*p} and tell_apart(*p)):
        raise DataError(
            f"Times repeat, and {listing(pair)} together tell the series apart. Join them in one "
            "column, and name it as `group`."
        )
    return None


def _ceiling(column: Column, rows: Batch) -> float:
    """Of a column named as a percentage, or one that kept close to 1 or 100 and never passed it."""
    if column.high <= 100 and re.search("%|percent|pct", column.name, re.IGNORECASE):
        return 100.0
    top, time = 1.0 if column.high <= 1 and not column.whole else 100.0, rows.time
    assert time is not None
    order = np.lexsort([time] if rows.group is None else [time, rows.group])
    y = rows.y[order, 0].double().numpy() * column.scale + column.shift
    level = median_filter(y, _LEVEL_ROWS)
    luck = log_ndtr((top - level) / (np.std(y - level) + 1e-9 * top)).sum()
    return top if column.high <= top and luck < _SURELY_CAPPED else UNBOUNDED


def as_series(data: TrainingData, bounded: bool) -> Layout:
    """With the seasons, the days of the month and the bounds that these series have in common."""
    layout, rows, table = data.layout, data.rows, table_of(data.schema)
    if (time := table.columns[table.owners[layout.clock[0]]]).kind == "date":
        layout = replace(layout, calendar=(time.shift, time.scale, time.instants and time.zone))
    t, y = rows.x[:, layout.clock[0]].double().numpy(), rows.y[:, 0].double().numpy()
    group = np.zeros(len(y), int) if rows.group is None else rows.group.numpy()
    amounts, step = layout.families[0] != "normal", _step(layout, rows)
    local = _local(layout, t, step)

    def means(values: np.ndarray) -> np.ndarray:
        return (np.bincount(group, values) / np.bincount(group).clip(1))[group]

    z = np.log(y + 0.1 * means(y) + 1e-30) if amounts else y
    z, days = z - means(z), tuple[int, ...]()
    if layout.calendar and step * layout.calendar[1] < 2 * DAY:
        days, z = notable_days(_days(layout, local, step), z)
    seasons = seasons_of(local, z, [period / time.scale for period in time.cycles], step)
    count, zeros = int(group.max()) + 1, amounts and not y.all()
    layout = replace(layout, seasons=seasons, days=days, groups=0, series=count, zeros=zeros)
    return replace(layout, bounds=_bounds(data, group) if bounded else ())


def _bounds(data: TrainingData, group: np.ndarray) -> tuple[float, ...]:
    """They are rounded inwards, so that float32 cannot take an answer past them."""
    (column,), y = data.schema.outcomes.columns, data.rows.y[:, 0].numpy()  # type: ignore[union-attr]
    top = _ceiling(column, data.rows) if column.low >= 0 else UNBOUNDED
    if data.layout.families[0] != "normal":
        return 0.0, top / column.scale
    zero, high = ((bound - column.shift) / column.scale for bound in (0, top))
    mixed = column.low < 0 and len({*group[y < np.float32(zero)]}) < len({*group})
    inwards = zero + 1e-6 * abs(zero), min(high - 1e-6 * abs(high), UNBOUNDED)
    return inwards if mixed or top < UNBOUNDED else ()


class SeriesModel(ExactModel):
    """For each series:  θ ~ N(m, s²);  g(y) = β·c(x) + σ·z, with z the `Structural` GP given θ.

    g is a `Power`, or the identity if the outcome may be negative. c is the course that the other
    series take: their drift, seasons and covariates' slopes. The power, β and σ are part of θ.

    Where amounts may be zero, each series has a second GP for whether it is, as in Croston's (1972)
    method. So there are one or two `pieces` for each series, and a site holds their values in turn.
    """

    process: Structural
    group: Tensor
    grid: Tensor
    """The first time, and how near to a whole step from there a time is taken as that."""
    shapes: Tensor
    """For each piece its usual change, then the centre and the knees of its `Power`."""
    courses: Tensor
    """For each piece, the coefficients of c."""

    def __init__(self, layout: Layout, noise: float | None, power: float | None) -> None:
        real = Bounded if layout.bounds else GivenNormal
        family = {"normal": real, "poisson": Count}.get(layout.families[0], Amount)
        count, process = layout.series * (1 + layout.zeros), Structural(layout, noise)
        super().__init__(layout, process, family, count)
        self._whole = family is Count
        self.positive, self.power, self.scaled = family is not real, power, noise is None
        terms = process.steady_basis(torch.zeros(1, self.x.shape[1] + len(layout.days) + 1)).numel()
        self.register_buffer("group", torch.zeros(layout.rows, dtype=torch.long))
        self.register_buffer("grid", torch.zeros(2).double())
        self.register_buffer("shapes", torch.ones(count, 4).double())
        self.register_buffer("courses", torch.zeros(count, terms).double())

    @property
    def usual_draws(self) -> int:  # type: ignore[override]
        work = self.layout.rows / self.layout.series * self.process.width(0)
        return int(np.clip(_WORK / work, _FEWEST_DRAWS, _MOST_DRAWS))

    @property
    def rows(self) -> Batch:
        return Batch(self.x, self.y[:, None], group=self.group)

    def start_from(self, rows: Batch) -> None:
        layout, process = self.layout, self.process
        self.x[:], self.y[:], self.group[:] = rows.x, rows.y[:, 0], self._group_of(rows)
        t, step = rows.x[:, layout.clock[0]].double(), _step(layout, rows)
        steps = (t - t.min()) / step
        regular = (steps - steps.round()).abs().max() < _ON_GRID
        self.grid[0], self.grid[1], process.clock[1] = t.min(), _ON_GRID * regular, step
        span = np.median([1 + np.ptp(steps[at].numpy()) for at in self.each(self.rows) if len(at)])
        # With no dates, a series is taken to be quarterly, the middle of the priors' range.
        yearly = YEAR / (step * layout.calendar[1]) if layout.calendar else 4.0
        process.settle(self.placed(rows.x), step, span, yearly)
        if layout.zeros:  # Intermittent demand moves less than the series that taught the priors.
            process.prior[0, process.positions("switch")] += (
                2 * (self.y == 0).double().mean() ** 0.5
            )
        pieces = self.pieces(self.rows)
        for first in range(0, len(pieces), layout.series):
            self._compare(pieces[first : first + layout.series], first)
        if not self.scaled:  # The noise is given, so every series must have the same units.
            self.shapes[:, 0] = self.shapes[:, 0].median()
            process.unit[()] = self.shapes[0, 0] * (1 if self.positive else layout.units[0])
        self.start[:] = self.prior[0]

    def _compare(self, pieces: list[Piece], first: int) -> None:
        """Set the `shapes` and `courses` of pieces of one kind. A course leaves its own out."""
        changes = []
        for number, (_, x, y) in enumerate(pieces, first):
            if self.is_amount(number):
                shape = y.log().mean().exp(), y.min() / KNEE, y.max() * KNEE
                self.shapes[number, 1:], y = torch.stack(shape), y.log()
            changes.append((self.process.steady_basis(x).diff(dim=0), y.diff()))
        squares, counts = torch.tensor([(z @ z, len(z)) for _, z in changes]).double().T
        usual = (squares / counts)[squares > 0].median().nan_to_num(0.01)
        unit = ((squares + _BORROWED_ROWS * usual) / (counts + _BORROWED_ROWS)).sqrt()
        self.shapes[first : first + len(pieces), 0] = unit
        gram = sum(x.T @ x for x, _ in changes) + _RIDGE * torch.eye(self.courses.shape[1])
        total = sum(x.T @ z for x, z in changes)
        times = torch.cat([piece.x[1:, self.layout.clock[0]] for piece in pieces])
        terms, steps = (torch.cat(part) for part in zip(*changes, strict=True))
        kept = _beyond_chance(terms, steps, times, gram)
        for number, (x, z) in enumerate(changes, first):
            self.courses[number] = kept * torch.linalg.solve(gram - x.T @ x, total - x.T @ z)

    def is_amount(self, piece: int) -> bool:
        return self.positive and piece < self.layout.series

    def placed(self, x: Tensor) -> Tensor:
        """The inputs as the process takes them, with time counted from the first."""
        layout, x, step = self.layout, x.double().clone(), float(self.process.clock[1])
        t = x[:, layout.clock[0]].detach().numpy().copy()
        local = _local(layout, t, step)
        steps = (torch.as_tensor(np.stack([t, local])) - self.grid[0]) / step
        steps[1] -= (_local(layout, first := self.grid[:1].numpy(), step) - first).item() / step
        times = step * steps.round().where((steps - steps.round()).abs() < self.grid[1], steps)
        x[:, layout.clock], x[:, layout.clock[0]] = 0.0, times[0]
        days = [month_days(_days(layout, local, step))[:, layout.days]] if layout.days else []
        return torch.cat([x, *map(torch.as_tensor, days), times[1, :, None]], 1)

    def since(self, piece: Piece, x: Tensor) -> Tensor:
        """Placed inputs with time counted from the piece's start, so that like pieces are equal."""
        clocks, moved = [self.layout.clock[0], -1], x.clone()
        steps = (x[:, clocks] - piece.x[0, clocks]) / self.process.clock[1]
        moved[:, clocks] = steps.round(decimals=8) * self.process.clock[1]
        return moved

    def _group_of(self, rows: Batch) -> Tensor:
        return torch.zeros(len(rows), dtype=torch.long) if rows.group is None else rows.group

    def each(self, rows: Batch) -> tuple[Tensor, ...]:
        """The positions of each series' rows, in time order."""
        order, group = rows.x[:, self.layout.clock[0]].argsort(stable=True), self._group_of(rows)
        sizes = group.bincount(minlength=self.layout.series).tolist()
        return order[group[order].argsort(stable=True)].split(sizes)

    def pieces(self, rows: Batch) -> list[Piece]:
        """Each series' amounts, and then whether it had any. One with none gets a stand-in row."""
        x, y = self.placed(rows.x), rows.y[:, 0].double()
        least = self.y[self.y > 0].min().double() if self.layout.zeros and self.y.any() else 1.0
        amounts, occurrences = [], []
        for at in self.each(rows):
            at = at if len(at) else at.new_zeros(1)
            some = at[y[at] > 0] if self.positive else at
            values = y[some] if len(some) else y.new_ones(1) * least
            some, values = some if len(some) else at[:1], values - 0.5 * self._whole
            amounts.append(Piece(some, x[some], values.clamp(min=0.1) if self._whole else values))
            if self.layout.zeros:
                at = at[~self._closed(x[at], y[at] > 0, x[at])]
                occurrences.append(Piece(at, x[at], (y[at] > 0).double()))
        return amounts + occurrences

    def _closed(self, x: Tensor, occurred: Tensor, new: Tensor) -> Tensor:
        """Which new rows fall at a time of some season when the series has always been zero."""
        closed, step = torch.zeros(len(new), dtype=torch.bool), float(self.process.clock[1])
        for period, error, *_ in self.layout.seasons:
            if not error and (count := round(period / step)) <= len(x):
                slots, asked = ((rows[:, -1] / step).round().long() % count for rows in (x, new))
                seen, hits = (s.bincount(minlength=count) for s in (slots, slots[occurred]))
                rate = hits.sum() / (seen[hits > 0].sum() + 2)
                closed |= ((hits == 0) & (seen * (-rate).log1p() < _SURELY_CLOSED))[asked]
        return closed

    def transform(self, number: int, power: Tensor) -> Power:
        power = power.clamp(0, 1) if self.power is None else torch.full_like(power, self.power)
        return Power(power, *self.shapes[number, 1:])

    def course(self, number: int, x: Tensor, borrowed: Tensor) -> Tensor:
        return borrowed.clamp(0, 1) * (self.process.steady_basis(x) @ self.courses[number])

    def unexplained(self, number: int, piece: Piece, power: Tensor, borrowed: Tensor) -> Tensor:
        """g(y) − β·c(x): (draws, rows), for values of θ (draws, 1)."""
        y = self.transform(number, power)(piece.y) if self.is_amount(number) else piece.y
        return y - self.course(number, piece.x, borrowed)

    def _latent(
        self, points: Tensor, number: int, piece: Piece, new: Tensor, solve: Any, paths: int
    ) -> Latent:
        """`solve(theta, x, z, new)` gives the first three fields, in the process's own units."""
        old, asked = self.since(piece, piece.x), self.since(piece, new)

        def at(theta: Weights) -> list[Tensor]:
            values = self.unexplained(number, piece, theta["power"], theta["borrowed"])
            unit = self.shapes[number, 0] * (self.scaled * theta["log_scale"]).exp()
            mean, *rest = solve(theta, old, (values - values[:, :1]) / unit, asked)
            mean = values[:, :1] + self.course(number, new, theta["borrowed"]) + unit * mean
            unit, noise = unit[..., None], self.process.noise(theta)[..., None]
            return [mean[..., None], unit * rest[0], unit**2 * rest[1][..., None], unit**2 * noise]

        return Latent(*self._in_groups(at, points, len(old) + len(new), paths))

    def _marginal(self, theta: Weights, x: Tensor, z: Tensor, new: Tensor) -> list[Tensor]:
        mean, variance = self.process.marginals(theta, x, z[..., None], new)
        return [mean[..., 0], 0 * mean, variance]

    def _drawn(self, count: int, prior: bool, theta: Weights, x: Any, z: Any, new: Any) -> Any:
        """A draw from the prior, less what its own outcomes would say of it (Matheron's rule)."""
        seen, path = self.process.prior_paths(theta, torch.cat([x, new]), count).split(
            [len(x), len(new)], 1
        )
        if prior:  # It starts where the series did.
            return 0 * path[..., 0], path - seen[:, :1], path.square().mean(2)
        seen = seen + self.process.noise(theta).sqrt()[..., None] * torch.randn_like(seen)
        means, variance = self.process.marginals(theta, x, torch.cat([z[..., None], seen], 2), new)
        return means[..., 0], path - means[..., 1:], variance

    def _stepwise(self, theta: Weights, x: Tensor, z: Tensor, new: Tensor) -> list[Tensor]:
        mean, sd = self.process.innovations(theta, x, z)
        return [mean, 0 * mean[..., None], (sd.square() - self.process.noise(theta)).clamp(min=0)]

    def _asked(self, rows: Batch, draws: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """(series, draws, rows). A series that training never saw is another one in each draw."""
        group, numbers, count = self._group_of(rows), torch.arange(draws), self.layout.series
        codes, sizes = group.unique(return_counts=True)
        each = group.argsort(stable=True).split(sizes.tolist())
        for code, at in zip(codes.tolist(), each, strict=True):
            series = (code + (code >= count) * (numbers * max(count // draws, 1))) % count
            for one in series.unique().tolist():
                yield one, numbers[series == one], at

    def _outputs(
        self, points: Tensor, rows: Batch, given: Batch, solve: Callable[..., Any], paths: int = 0
    ) -> Tensor:
        """(draws, rows, ·, width): along each path, or else with and without the GP's variance."""
        theta, pieces, x = self.by_piece(points), self.pieces(given), self.placed(rows.x)
        each, past, y = self.each(given), self.placed(given.x), given.y[:, 0]
        size = len(points), len(rows), paths or 2, self.likelihood.width
        f = torch.ones(size, dtype=torch.float32 if paths else torch.float64)
        for series, draws, asked in self._asked(rows, len(points)):
            for number in range(series, len(pieces), self.layout.series):
                piece, own = pieces[number], theta[draws, number]
                at = piece.at if solve == self._stepwise else asked
                where = draws[:, None], at
                if number > series and piece.y.min() == piece.y.max():
                    f[draws[:, None], asked, :, 2] = max(float(piece.y[0]), 0.25 / len(piece.y))
                    continue
                found = self._latent(own, number, piece, x[at], solve, paths)
                if number > series:
                    f[*where, :, 2] = _chance(found, paths, 0.25 / len(piece.y)).to(f)
                else:
                    f[where] = self._amounts(found, number, own, paths, piece.y.min()).to(f)
            if self.layout.zeros:
                closed = self._closed(past[each[series]], y[each[series]] > 0, x[asked])
                f[draws[:, None], asked[closed], :, 2] = 0.0
        bounds = torch.full((2, size[3]), torch.inf).to(f) * f.new_tensor([[-1], [1]])
        bounds[:, 2:3] = f.new_tensor([[_NEVER], [1 - _NEVER * self.layout.zeros]])
        return f.clamp(*bounds)

    def _amounts(
        self, found: Latent, number: int, points: Tensor, paths: int, least: Tensor
    ) -> Tensor:
        """A series that was never negative stays so, whatever the others of its table do."""
        whole = found.variance + found.noise
        variance = found.noise if paths else torch.cat([whole, found.noise.expand_as(whole)], 2)
        fields = [found.mean + found.path, variance.sqrt()]
        if self.positive or self.layout.bounds:
            zero, ceiling = self.layout.bounds or (0.0, UNBOUNDED)
            floor = zero if least >= zero - 2e-6 * abs(zero) else -UNBOUNDED
            fields += whole.new_tensor([1.0, floor, ceiling])
        if self.positive:
            fields += self.transform(number, self.process.named(points)["power"][..., None])
        return torch.stack(torch.broadcast_tensors(*fields), -1)

    def batch_of(self, x: Tensor, y: Tensor | None) -> Batch:
        return replace(super().batch_of(x, y), group=_groups())

    def outputs_at(self, points: Tensor, rows: Batch, given: Batch | None = None) -> list[Tensor]:
        return list(self._outputs(points, rows, given or self.rows, self._marginal).unbind(2))

    def one_by_one(self, points: Tensor, rows: Batch) -> Tensor:
        return self._outputs(points, rows, rows, self._stepwise)[:, :, 0]

    def paths(self, points: Tensor, rows: Batch, count: int, prior: bool = False) -> Tensor:
        return self._outputs(points, rows, self.rows, partial(self._drawn, count, prior), count)

    def described(self, points: Tensor, per: Tensor | float = 1.0) -> Weights:
        """Of the amounts, with a value for each series. Sizes are relative if they are positive."""
        count, units = self.layout.series, points.new_tensor(self.layout.input_units) / per
        theta = self.process.named(self.by_piece(points)[:, :count].flatten(0, 1))
        unit = self.shapes[:count, :1].repeat(len(points), 1)
        unit = unit * (self.scaled * theta["log_scale"]).exp()
        unit = unit * (1 if self.positive else self.layout.units[0])
        found = self.process.described(theta, unit, units)
        found["noise"] = unit * self.process.noise(theta).sqrt()
        found |= {"power": self.transform(0, theta["power"]).power} if self.positive else {}
        found |= {"borrowed": theta["borrowed"].clamp(0, 1)} if count > 1 else {}
        return {name: values.view(len(points), count) for name, values in found.items()}

    def learned(self) -> dict[str, Any]:
        """With the `support` that forecasts keep to, and the `power` averaged over the series."""
        power = self.described(self.start.double()[None]).get("power", torch.ones(1)).mean()
        support = "counts" if self._whole else "amounts" if self.positive else "real"
        return super().learned() | {"support": support, "power": float(power)}


def _beyond_chance(x: Tensor, z: Tensor, times: Tensor, gram: Tensor) -> Tensor:
    """The share to keep of each coefficient of z on x, by the garrote of Breiman (1995).

    A shock that all series share would pass for a drift or a season that each of them confirms.
    So the variance sums the errors over series and nearby times (Driscoll and Kraay 1998).
    """
    fitted, (each, at) = torch.linalg.solve(gram, x.T @ z), times.unique(return_inverse=True)
    near = 1 + len(each) // _STRETCHES
    scores = x.new_zeros(len(each) + 2 * near, x.shape[1])
    totals = scores.index_add(0, at + near, x * (z - x @ fitted)[:, None]).cumsum(0)
    variance = torch.linalg.solve(gram, (totals[near:] - totals[:-near]).T).square().sum(1) / near
    return (1 - _CHANCE**2 * variance / fitted.square()).nan_to_num(0).clamp(min=0)


def _chance(found: Latent, paths: int, least: float) -> Tensor:
    """The GP's mean is the chance of an amount. Along paths it varies as the GP does."""
    chance = found.mean.clamp(least, 1 - _NEVER)
    if not paths:
        return chance
    spread = (found.variance + found.noise).sqrt()
    return ndtr((ndtri(chance) * spread + found.path) / found.noise.sqrt())
