"""The rows that pass through a fit, and what a model needs to know of their shapes."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

ROWS, OUTCOME = "rows", "y"
"""The plate over rows, outside which sites are global, and the site of the modelled columns."""
Weights = dict[str, Tensor]
Parts = tuple[tuple[str, tuple[int, ...], str], ...]
"""The name, shape and type of each of a dict's inputs, which lie side by side in a flat row."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Whatever belongs to some rows, with the rows on the first axis of each field.

    The engine cuts, moves, streams and saves the fields without knowing which there are. So
    something new that belongs to a row is one more field, and an effect handler in `run` that takes
    it to the sites.
    """

    x: Tensor
    """(rows, *inputs), or (rows, 0) if there are none."""
    y: Tensor
    """(rows, columns), with NaN if missing. It has no columns if they are to be predicted."""
    sample_weight: Tensor | None = None
    exposure: Tensor | None = None
    """It multiplies the mean of a count. Other numbers are in `y` as rates."""
    event: Tensor | None = None
    """False where the outcome is only known to be larger than `y`."""
    group: Tensor | None = None
    """Codes. One from `Layout.groups` up stands for a group that training did not see."""
    time: Tensor | None = None
    unknown: Tensor | None = None
    """In rows to predict: where x holds a mean for a number that training always had."""

    def run(self, program: Callable[..., Any]) -> Any:
        """The one place where rows meet a model or a guide."""
        with _Roles(self) if len(self.fields()) > 2 else nullcontext():
            return program(self.x, self.y if self.y.shape[-1] else None)

    def counts(self) -> Tensor:
        """How many times each row counts."""
        return self.y.new_ones(len(self)) if self.sample_weight is None else self.sample_weight

    @classmethod
    def of_inputs(cls, x: Tensor) -> Self:
        return cls(x, x.new_zeros(len(x), 0, dtype=torch.float32))

    def only_inputs(self) -> "Batch":
        return replace(Batch.of_inputs(self.x), unknown=self.unknown)

    def unobserved(self) -> Self:
        return replace(self, y=self.y[..., :0])

    def fields(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def holding(self, values: Iterable[Tensor]) -> Self:
        """A batch with the same fields, and these values for them."""
        return replace(self, **dict(zip(self.fields(), values, strict=True)))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.holding(map(change, self.fields().values()))

    def to(self, device: Any) -> Self:
        return self.map(lambda value: value.to(device))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda value: value[rows])

    @staticmethod
    def cat(parts: Sequence["Batch"]) -> "Batch":
        fields = zip(*(part.fields().values() for part in parts), strict=True)
        return parts[0].holding(map(torch.cat, fields))


class _Roles(Messenger):
    """What a program's arguments leave out. Weights scale sites, and the likelihood sees all."""

    def __init__(self, rows: Batch) -> None:
        super().__init__()
        self._rows = rows

    def _pyro_sample(self, msg: Any) -> None:
        weight = self._rows.sample_weight
        if weight is not None and any(frame.name == ROWS for frame in msg["cond_indep_stack"]):
            msg["scale"] = msg["scale"] * weight

    def _pyro_likelihood(self, msg: Any) -> None:
        msg["kwargs"]["rows"] = self._rows


@dataclass(frozen=True)
class Layout:
    """What a model needs to know about its data, without the data.

    A recipe chooses its architecture and builds its program from this alone, so a saved fit can be
    built again with no rows at hand. The modelled columns are the outcomes, or all of the data.
    """

    rows: int
    inputs: tuple[int, ...] | None
    """The shape of a row's inputs. None for a latent model of all the data."""
    families: tuple[Any, ...]
    """The likelihood of each modelled column: a name, or a `Family` class."""
    classes: tuple[int, ...]
    """Each modelled column's number of classes, or zero."""
    units: tuple[float, ...]
    """How many of the user's units make one of the model's, in each modelled column."""
    image: tuple[int, ...] | None = None
    """(C, H, W) if the modelled columns are pixels."""
    missing: bool = False
    """Whether any modelled value is missing."""
    continuous: tuple[int, ...] = ()
    """The inputs that take more than two values."""
    integer_inputs: bool = False
    input_units: tuple[float, ...] = ()
    """As `units`, for each input. Empty if they are all one."""
    locations: tuple[float, ...] = ()
    """The recipe's `locations` as the model takes them, row after row."""
    labels: tuple[tuple[int, ...], ...] = ()
    """For each column of labels, the inputs of which one is 1, unless its label is new."""
    lengths: tuple[int, ...] = ()
    """The steps in each sequence, if the rows are sequences laid end to end."""
    control_range: tuple[tuple[float, ...], ...] = ()
    """The least value of each of their controls, and the largest."""
    roles: tuple[str, ...] = ()
    """The fields of its batches beyond x and y."""
    rates: bool = False
    """Whether some outcome is modelled per unit of exposure, with noise that may vary with it."""
    groups: int = 0
    standardized: bool = False
    clock: tuple[int, ...] = ()
    """The inputs made from a `time` of dates or numbers, of which the first is that time."""
    seasons: tuple[tuple[float, ...], ...] = ()
    """Each begins with a period in that input's units: the calendar's, or a model's own."""
    calendar: tuple[Any, ...] = ()
    """If that time is a date: its shift and scale in seconds, and the zone of its instants."""
    series: int = 0
    """How many series a structural model has. The next three describe them."""
    days: tuple[int, ...] = ()
    """The days of the month that have an effect, as `zoo.data.calendar.month_days` numbers them."""
    zeros: bool = False
    """Whether the outcome is an amount that is sometimes zero."""
    bounds: tuple[float, ...] = ()
    """In the model's units, if they may bind: zero, and the top of a share or a percentage."""
    unlabelled: int = 0
    """The rows without an outcome that shaped a graph of the inputs, with so many `anchors`."""
    anchors: int = 0
    parts: Parts = ()
    input_factors: tuple[tuple[float, ...], ...] = ()
    """How a table's inputs vary together: see `zoo.core.missing_inputs`."""

    def is_noisy(self, noise: bool | None = None) -> bool:
        """Whether samples get the likelihood's noise. On grey or colour it is only speckle."""
        return self.image is None or self.families[0] == "bernoulli" if noise is None else noise

    def example(self) -> Batch:
        """Two rows of the right shape and type."""
        dtype = torch.long if self.integer_inputs else torch.float32
        x = torch.zeros(2, *self.inputs or (0,), dtype=dtype)
        start = 0
        for _, shape, _ in self.parts:  # A mask that hid everything would give NaN.
            x[:, start], start = 1, start + math.prod(shape)
        return Batch(x, torch.ones(2, len(self.families)))
