"""The rows that pass through a fit, and all that the engine asks of a model, guide and likelihood.

`Program`, `guides.base.GlobalGuide` and `Family` are base classes with a default for nearly all.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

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

    The engine cuts, moves, streams and saves the fields without knowing which there are.
    """

    x: Tensor
    """(rows, *inputs), or (rows, 0) if there are none."""
    y: Tensor
    """(rows, columns), with NaN for gaps. It has no columns if the outcomes are to be predicted."""
    sample_weight: Tensor | None = None
    exposure: Tensor | None = None
    """It multiplies the mean of a count. Other numbers are in `y` as rates."""
    event: Tensor | None = None
    """False where the outcome is only known to be larger than `y`."""
    group: Tensor | None = None
    """Codes. One from `Layout.groups` up stands for a group that training did not see."""
    time: Tensor | None = None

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
    """What a model needs to know about its data, without the data."""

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
    gaps: bool = False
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
    roles: tuple[str, ...] = ()
    """The fields of its batches beyond x and y."""
    groups: int = 0
    standardized: bool = False
    clock: tuple[int, ...] = ()
    """The inputs made from a `time` of dates or numbers, of which the first is that time."""
    seasons: tuple[tuple[float, ...], ...] = ()
    """Each begins with a period in that input's units: the calendar's, or a model's own."""
    unlabelled: int = 0
    """The rows without an outcome that shaped a graph of the inputs, with so many `anchors`."""
    anchors: int = 0
    parts: Parts = ()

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


@dataclass(frozen=True)
class TrainingDefaults:
    """How a model is best trained where the user does not say. None leaves it to the usual rule."""

    lr: float = 0.02
    init_scale: float = 0.01
    """The standard deviation that a Normal guide starts with."""
    batch_size: int = 128
    members: int | None = 1
    stage: int | None = None
    """Steps in the first stage."""
    doublings: int = 3
    """The most further stages, each twice as long as the last."""
    kl_weights: tuple[float, ...] | None = (1.0,)
    """To be tried under a guide with a density, weakest first. A single one is not tuned."""
    holds_out: bool = True
    warms_up: bool = True
    """Whether the KL weights rise from zero over the first steps."""
    weights_per_label: float = 1.0
    stops_early: bool = False
    """Whether it takes one short run of at most `stage` steps, in place of tuning in stages."""
    one_cycle: bool = False
    """Whether it takes `stage` steps with fixed regularisers, and never trains on held-out rows."""
    augmentations: Mapping[str, float] = field(default_factory=dict)
    """Hyperparameters of `augment` that are zero, each with the value to take if that helps."""
    rate_factors: Mapping[str | None, float] = field(default_factory=dict)
    """On `lr`, for a site's location, and under None for every other parameter."""
    muon: tuple[str, ...] = ()
    """The sites whose locations take orthogonalised steps, and such parameters of the model's."""
    head_start: Tensor | float = 0.0
    """The nats a row that its start has gained before the first step."""


class Sites(NamedTuple):
    """What a model's `forward` samples."""

    shapes: dict[str, torch.Size]
    """Of the global sites."""
    size: int
    """How many numbers those hold."""
    spans: dict[str, slice]
    """Where each of a row's latents lies in their flat vector z. The first sampled comes last."""
    latent: int
    """The size of z."""
    top: int
    """The size of its last part, which is the latent that users see."""


class Decoded(NamedTuple):
    """What `forward` does for some rows, given the global sites."""

    f: Tensor
    """The likelihood's arguments: (rows, width)."""
    z: Tensor
    log_prior: Tensor
    """Of z: (rows,)."""
    scale: Tensor | float
    """What each row's outcome counts for, with its mask."""


class Exact(Protocol):
    """A GP with its function integrated out, at `points` (draws, size): its flat global sites.

    Outputs are (draws, rows, width), and come in pairs: with the function's doubt, and without.
    """

    prior: Tensor
    """The mean and deviation of each site's independent Normal prior: (2, size)."""
    rows: Batch
    """The training rows, which it keeps."""

    def evidence(self, points: Tensor, rows: Batch, grad: bool = True) -> list[Tensor]:
        """log p(rows | point), and its gradient if wanted."""

    def starts(self, rows: Batch, score: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Points from which to seek the highest score."""

    def outputs_at(self, points: Tensor, x: Tensor, given: Batch | None = None) -> list[Tensor]: ...
    def left_out(self, points: Tensor) -> list[Tensor]:
        """Of each training row, given the others."""

    def one_by_one(self, points: Tensor, rows: Batch) -> Tensor:
        """The outputs, with the doubt, of each row given those before it."""

    def paths(self, points: Tensor, x: Tensor, count: int, prior: bool = False) -> Tensor:
        """The outputs (draws, rows, count, width) along whole functions."""

    def described(self, points: Tensor, per: Tensor | float = 1.0) -> Weights:
        """The values that have a meaning, in the user's units, each input's over `per`."""


class Model(Protocol):
    """A Pyro program `model(x, y)`. Its meaning is that of this call, and of nothing else.

    It samples `y` from `likelihood(f)` in the plate over rows, and runs without y too.
    """

    layout: Layout
    likelihood: Any
    sites: Sites
    device: torch.device
    vectorised: bool
    """Whether it is cheap enough to run over hundreds of weight draws at once."""
    usual_draws: int
    is_linear: bool
    """Whether its outputs are an affine function of its inputs, given the global sites."""
    has_paths: bool
    """Whether it is still a random function given its global sites, as a sparse GP is."""
    noise_size: int
    """How many standard Normal numbers make one draw of z."""
    beta: float
    """The scale that it puts on each row's latents, which the history reports apart."""
    importance_samples: int
    """Above one, training maximises the importance-weighted bound."""
    encodes_gaps: bool
    """Whether `propose` is close to the posterior of a row with gaps, as it is of a whole one."""

    augments: bool
    """Whether `augment` may change the inputs."""

    exact: Exact | None
    """Set if rows are not independent given the global sites. Predictions then go through it."""

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Any: ...
    def state_dict(self) -> dict[str, Tensor]: ...
    def decode(self, weights: Weights, rows: Batch, z: Any = None, noise: Any = None) -> Decoded:
        """Run at these weights, with latents from z, or made from `noise` where z has none."""

    def propose(self, rows: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """z (rows, samples, latent) from its encoder, and log q(z), for noise (·, samples, ·)."""

    def draw_paths(self, count: int, mean: bool = False) -> Weights:
        """Joined to draws of the sites, these make each one whole function, or the mean one."""

    def defaults(self) -> TrainingDefaults: ...
    def hyperparameters(self) -> dict[str, Tensor]:
        """Buffers that may be tuned, by the name of their option."""

    def learned(self) -> dict[str, Any]:
        """The options that training settled, in the user's units."""

    def relevance(self) -> Tensor | None:
        """How much each dimension of z matters, if the model says."""

    def as_rows(self, data: Batch) -> Batch:
        """The training data as the rows that batches are drawn from."""

    def augment(self, rows: Batch) -> Batch: ...
    def prepare(self, member: int) -> None:
        """Get ready to be this member, with a start of its own and a step that changes no state."""

    def start_from(self, rows: Batch) -> None:
        """Set the constants and starting values that come from the training rows."""

    def extend_to(self, rows: Batch) -> None:
        """Get ready to train on these rows, having been trained on only some of them."""

    def refresh(self, mean_weights: Callable[[], Weights], rows: Batch) -> None:
        """Recompute the statistics that depend on the trained weights."""

    # Shortcuts. Each gives what the call gives, sooner, and is None unless the model declares it.
    outputs: Callable[[Weights, Tensor], Tensor] | None
    """f, for a model without latents."""
    advanced: Callable[..., Tensor] | None
    """x after the frozen layers that it meets first, in a form that the model takes in its place.

    Given also the weights that all draws share, it goes on to this member's first random layer.
    """
    moments: Callable[["Guide"], tuple[Callable[[Weights, Tensor], Tensor], int]] | None
    """A function for f's means, then variances, and how many Normals it takes as `noise`."""
    importance_bound: Callable[..., Tensor] | None
    """A program whose factor is each row's importance-weighted bound. It returns their KLs."""
    simulate: Callable[..., Tensor] | None
    """Free runs (draws, steps, 1 + 2·pairs, columns) through windows, the first without noise."""


class Guide(Protocol):
    """The part of a guide that covers the global sites. Any Pyro guide is adapted to it."""

    chain: Any
    """A sampler's own draws, or None."""

    @property
    def is_point(self) -> bool: ...
    @property
    def has_density(self) -> bool: ...
    def sample_globals(self, *args: Any) -> Any: ...
    def mean_weights(self, *args: Any) -> Weights | None:
        """None if there is no formula."""

    def hyperparameters(self) -> dict[str, Tensor]: ...
    def caveat(self) -> str | None:
        """What the user should be told about this guide on this model."""

    def location(self, site: str) -> Tensor | None:
        """The parameter that is the site's location, if it has one of its own."""

    def gaussian_noise(self, site: str) -> Any:
        """The site's `GaussianNoise`, if it can be integrated out."""

    def linearised_at(self) -> Weights | None:
        """The weights at which predictions must linearise the model, if any."""

    def set_curvature(self, fisher: Callable[..., Tensor], priors: Mapping[str, Any]) -> None:
        """Called after training. `fisher(point, unflatten)` is the likelihood's curvature."""


class Family(Protocol):
    """The likelihood of some columns, made as `Family(columns, classes, noise)`."""

    width: int
    """The model's outputs for each column."""
    discrete: bool
    expects: str
    """Its support, in words."""
    filler: float
    """A value in the support, which stands in for a gap before it is masked."""
    adjustable: bool
    """Whether it applies recalibration's `widen` and `extra`."""

    def __call__(self, f: Tensor) -> Any:
        """The distribution (..., columns), with a mean and variance, for (..., columns, width)."""

    def log_prob(self, cells: Any, y: Tensor) -> Tensor: ...
    def cdf(self, cells: Any, y: Tensor) -> Tensor:
        """P(Y ≤ y) under a distribution that this family made. NaN for classes."""

    def below(self, cells: Any, y: Tensor) -> Tensor | None:
        """P(Y < y), or None if that is always the CDF."""

    log_survival: Callable[[Any, Tensor], Tensor] | None
    """log P(Y > y) with a gradient, if the family can be censored."""
    quantiles: Callable[[Sequence[Any], Tensor], Tensor] | None
    """A quicker search for the quantiles of an equal mixture of such distributions."""

    @property
    def heaps(self) -> Tensor:
        """Which columns score some values by a mass and others by a density."""

    @property
    def whole(self) -> Tensor | bool:
        """Which columns take only whole numbers."""

    def shifts(self) -> Tensor:
        """(directions, width): the changes of a column's outputs that move its location."""

    def predictor(self, f: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
        """The linear predictor (..., columns, terms) of an outcome shift + unit·y."""

    def described(self, unit: Tensor) -> dict[str, Tensor]:
        """Its parameters that have a meaning, by name, with a value for each column."""

    def baseline(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs (columns, width) that suit all rows alike, and a unit for each."""

    def rules_out(self, y: Tensor) -> Tensor:
        """Which values lie outside the support. A gap does not."""

    def unit(self, values: Any) -> float | None:
        """What to divide a column by, with no shift, if standardising it would break the family."""

    def start_from(self, y: Tensor) -> None: ...
    def features(self, y: Tensor) -> Tensor:
        """The values as an encoder should see them: (..., features)."""
