"""The Bayesian neural network."""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import pyro
from torch import Tensor, nn

from zoo.core.adopted import BayesianModule, gives_probabilities, outputs_of
from zoo.core.encoding import TrainingData
from zoo.core.network_program import NetworkProgram
from zoo.core.networks import Dense, Network
from zoo.core.program import Program, shortcut
from zoo.core.schedule import Schedule, growing
from zoo.data import Column, Schema
from zoo.data.batch import Batch, Layout, Parts, Weights
from zoo.data.schema import NamedArrays, are_named
from zoo.data.source import Prepared, Source
from zoo.errors import COUNT, DataError, require
from zoo.inference.minibatch import MinibatchSVI
from zoo.inference.pipeline import Inference, Options, Posterior, RowProblem
from zoo.likelihoods.flexible import sees_the_tail
from zoo.models.bnn import convnet
from zoo.models.bnn.convnet import AMOUNTS, Augmentation
from zoo.models.bnn.gated import Binned, Features, Gated
from zoo.models.bnn.graph import OnGraph, read_with_graph
from zoo.models.bnn.inputs import named_arrays, token_count, whole_array
from zoo.models.bnn.process import Process
from zoo.models.bnn.stacking import directions_of, has_process, join_process, stacked_holdout
from zoo.models.recipe import SIZES, ModuleOrNone, NetworkRecipe
from zoo.results.record import Record

_ROWS_PER_INPUT, _MOST_COEFFICIENTS = 5, 200
"""A linear model within these gets a wide prior: less bias, but more variance if rows are few."""
_FEWEST_CENSORED_ROWS = 1000
"""For the outcome's shape to vary by row, which is more flexible but overfits censored tails."""
_WIDE_PRIOR = 5.0
"""The deviation of a regression's standardised coefficients. Narrower shrinks real effects."""
_MOST_HEAD_WEIGHTS = 6000
"""For a head to get a full covariance, which predicts better and costs the cube of this."""
_KERNEL_RATE = 10.0
"""The factor on Muon's steps for kernels. Batch normalisation undoes a kernel's size."""


class BNNModel(NetworkProgram):
    """w ~ p(w);  yₙ ~ p(y | network(w, xₙ)), with a GP beside the network if it has a `Process`."""

    process: Process | None

    def __init__(self, *parts: Any, process: bool = False) -> None:
        super().__init__(*parts)
        self.process, self.has_paths = None, process
        if process:
            (inputs,), directions = self.layout.inputs or (), directions_of(self.likelihood)[0]
            self.process = Process(inputs, self.layout.rows, *directions.shape)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        weights, x = self.global_model(), self.given(x)
        if self.process and not self.training and "process.path" not in weights:
            weights = weights | {name: path[0] for name, path in self.draw_paths(1).items()}
        with self.plate(x):
            return pyro.sample(
                "y", self.likelihood(self._function(weights, x)), obs=self.observed(y)
            )

    def _function(self, weights: Weights, x: Tensor) -> Tensor:
        f = self.network(weights, x)
        return self.process(weights, x, f) if self.process and "process.path" in weights else f

    @shortcut
    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        return self._function(weights, self.given(x))

    def draw_paths(self, count: int, mean: bool = False) -> Weights:
        return self.process.draw_paths(count, mean) if self.process else {}

    def unconditioned(self) -> Self:
        prior_model = copy.copy(self)
        # Assigning would change the modules that the two share.
        prior_model.__dict__["process"] = None
        return prior_model

    def extend_to(self, rows: Batch) -> None:
        super().extend_to(rows)
        if self.process:
            self.process.usual.zero_()
            self.process.active.fill_(False)

    @shortcut
    def frozen_features(self, x: Tensor, shared: Weights | None = None) -> Tensor:
        # A new label is replaced by a known one in each draw.
        return x if self.layout.labels else self.network.frozen_features(x, shared)

    def schedule(self) -> Schedule:
        usual = super().schedule()
        if self.network.is_normalised:
            kernels = tuple(site.name for site in self.network.sites if len(site.shape) == 4)
            usual = replace(usual, muon=kernels, rate_factors=dict.fromkeys(kernels, _KERNEL_RATE))
        if self.vectorised and self.has_hidden_layers:
            return replace(usual, cheap_members=4)
        # A lone layer has one mode, and its steps are cheap enough to reach it.
        return replace(usual, lr=5e-3, cycles=growing(1000)) if self.network.is_head else usual

    def given(self, x: Tensor) -> Tensor:
        return x if x.dim() > len(self.layout.inputs or ()) + 2 else super().given(x)


class ImageModel(BNNModel):
    """The same program, trained on flipped and shifted images: as `chosen`, or as is safe."""

    def __init__(self, *parts: Any, chosen: Collection[str] | None) -> None:
        super().__init__(*parts)
        self.augmentation, self._open = Augmentation(chosen or ()), chosen is None
        self.augments = self._open or bool(chosen)

    def augment(self, rows: Batch) -> Batch:
        return replace(rows, x=self.augmentation(self.given(rows.x))) if self.augments else rows

    def schedule(self) -> Schedule:
        return replace(super().schedule(), augmentations=AMOUNTS if self._open else {})

    def hyperparameters(self) -> dict[str, Tensor]:
        amounts = dict(self.augmentation.named_buffers()) if self.augments else {}
        return super().hyperparameters() | amounts

    def learned(self) -> dict[str, Any]:
        used = tuple(name for name, amount in self.augmentation.named_buffers() if amount)
        return super().learned() | {"augment": used}


class ConvolutionalModel(ImageModel):
    """On the network for images, which trains in one cycle of the learning rate."""

    def schedule(self) -> Schedule:
        rows, batch = self.layout.rows, min(self.layout.rows, 64)
        steps = min(max(20 * rows // batch, 300), 6000)
        return replace(
            super().schedule(),
            batch_size=batch,
            cycles=(steps // 8, steps - steps // 8),  # The short one settles the augmentations.
            patience=None,
            refit=False,
            regularisers={"kl_weight": 0.01, "p": 0.05, "prior_scale": 20.0, "beta_nll": 0.5},
            tuned=(),
            untuned={},
        )


class LinearModel(BNNModel):
    """With no hidden layer the posterior is nearly Normal, so the plain ELBO needs no tempering."""

    is_linear = True

    def schedule(self) -> Schedule:
        usual = super().schedule().fixing(kl_weight=1.0)
        if self.sites.size > _MOST_COEFFICIENTS:
            return usual
        # A few coefficients settle soonest in few, large and bold steps.
        rows = min(self.layout.rows, 2048)
        steps = max(500, 20 * self.layout.rows // rows)
        # Such steps would throw small ones back and forth across the horseshoe's pole.
        rate = 0.005 if "horseshoe" in self.priors.kinds.values() else 0.05
        return replace(usual, batch_size=rows, lr=rate, cycles=growing(steps))


class GraphModel(BNNModel):
    """A line in the coordinates of a graph of all the inputs, which suits very few outcomes."""

    network: OnGraph

    def schedule(self) -> Schedule:
        usual = replace(super().schedule().fixing(kl_weight=1.0), cheap_members=1)
        return replace(usual, batch_size=min(self.layout.rows, 128), lr=0.05, cycles=(400, 400))


class GatedModel(BNNModel):
    """The same program on the network for tables, which trains in one short run."""

    network: Gated

    @property
    def usual_draws(self) -> int:
        return 40

    def start_from(self, rows: Batch) -> None:
        super().start_from(rows)
        self.network.baseline[:] = self.likelihood.baseline(rows.y)

    def extend_to(self, rows: Batch) -> None:
        super().extend_to(rows)
        self.network.features.extend_to(self.given(rows.x))

    def schedule(self) -> Schedule:
        rows, hidden = self.layout.rows, [f"layer{i}.weight" for i in range(self.network.depth - 1)]
        quick = 20 * min(1, rows / 2000) ** 0.5
        return replace(
            super().schedule(),
            batch_size=min(rows, 128 if rows < 20_000 else 512),
            cheap_members=8,
            cycles=(),
            steps=3000,
            patience=100,  # With 60, a run can end before it finds a pure interaction of inputs.
            least_gain=1e-5,
            averaging=0.1,
            # With a time, no member has seen the latest rows, which say most about coming ones.
            refit="time" in self.layout.roles,
            held_out=min(math.ceil(rows / 8), 2000) if rows >= 4 else 0,
            # Stopping early is what regularises this run. Without it, the prior must.
            regularisers={"kl_weight": 0.01, "p": 0.2, "prior_scale": 20.0},
            tuned=("kl_weight", "p"),
            factor=1.0,
            untuned={"kl_weight": 0.2, "prior_scale": 1.0},
            rate_factors={None: quick, "gates": quick} | dict.fromkeys(hidden, 4.0),
            muon=tuple(hidden),
        )


@dataclass(frozen=True, kw_only=True)
class BNN(NetworkRecipe):
    """A neural network with a prior on its weights, for regression and classification.

    `zoo.fit` gives an `OutcomeFit`.

    hidden: the sizes of the dense layers; `()` is a linear model.
    convolutional: whether images first pass through convolutions, as they do unless `hidden` is
        given.
    gated: whether a table gets gates on its inputs, a linear path and one short run, as it does
        unless `hidden` is given.
    process: whether a table's network has a Gaussian process beside it, which makes it unsure away
        from the data. The default network has one.
    filters: how many each block of batch-normalised convolutions has. If `hidden` is given and
        this is not, the convolutions are few and plain.
    augment: "flip", "shift", both (True) or neither (False), for training images. "auto" takes
        those that keep the label on held-out rows.
    bins: how many ramps each continuous input is expanded into; none in a plain perceptron.
    prior: "normal", "laplace", "student-t" or "horseshoe", whose size is set by `prior_scale`.
        Or a scalar `torch.distributions.Distribution`, which every weight and bias then has as it
        is. Or a dict from layers' names, such as "layer0" and "linear", to any of these.
    noise: a fixed standard deviation in the outcome's units, or "shared", "per-column" or
        "input-dependent".
    network: your own module, in place of the dense layers. It is copied and never changed.
    layers: the names of its layers that get a prior, if not all.
    pretrained: centre the priors on its present weights and freeze the other layers.
    """

    bins: Annotated[int | str, COUNT, 0, "auto"] = "auto"
    network: ModuleOrNone = None
    layers: tuple[str, ...] | None = None
    pretrained: Annotated[bool, True, False] = False
    gated: Annotated[bool | str, True, False, "auto"] = "auto"
    filters: Annotated[tuple[int, ...] | str, SIZES, "auto"] = "auto"
    augment: bool | tuple[str, ...] | str = "auto"
    process: Annotated[bool | str, True, False, "auto"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_augment()
        if self.network is None and (self.layers is not None or self.pretrained):
            raise DataError("layers and pretrained describe your own module. Pass it as network.")
        sizes = {self.hidden, self.filters, self.bins}
        kinds = {self.activation, self.convolutional, self.gated or "auto"}
        if self.network is not None and sizes | kinds != {"auto"}:
            raise DataError(
                "hidden, activation, convolutional, filters, bins and gated do not apply to your "
                "network."
            )
        if self.layers is not None:
            several = isinstance(self.layers, Collection) and not isinstance(self.layers, str)
            names = tuple(self.layers) if several else (self.layers,)
            valid = bool(names) and all(isinstance(name, str) for name in names)
            require("layers", self.layers, valid, "at least one name of a layer")
            self._set(layers=names)

    def _check_augment(self) -> None:
        given: Any = self.augment
        if isinstance(given, bool):
            self._set(augment=tuple(AMOUNTS) if given else ())
        elif not (isinstance(given, str) and given == "auto"):
            names = tuple(given) if isinstance(given, list | tuple | set) else (given,)
            valid = all(isinstance(name, str) and name in AMOUNTS for name in names)
            require("augment", given, valid, "'flip', 'shift', both, True, False or 'auto'")
            self._set(augment=tuple(name for name in AMOUNTS if name in names))

    def for_sampler(self, layout: Layout) -> Self:
        """Few weights, and smooth."""
        choices: dict[str, Any] = {"prior_scale": 2.0}
        if self.network is None and not self.is_convolutional(layout):
            choices |= {
                "hidden": (10,),
                "activation": "tanh",
                "noise": "per-column",
                "gated": False,
            }
        if self.process is True:
            raise DataError("A sampler draws the network alone. Leave out process, or use a guide.")
        return (
            replace(self, process=False)._resolved(**choices).resolve_defaults(layout, compact=True)
        )

    def _gates(self, layout: Layout, compact: bool = False) -> bool:
        table = len(layout.inputs or ()) == 1 and self.network is None
        if self.gated is True and not table:
            raise DataError("gated=True needs a table. Leave it out for images.")
        usual = table and self.hidden == "auto" and not compact
        return usual if self.gated == "auto" else bool(self.gated)

    def _is_regression(self, layout: Layout) -> bool:
        """Whether it is linear with rows to spare, so that no coefficient needs shrinking."""
        plain = self.hidden == () and self.bins in ("auto", 0) and self.gated is not True
        plain &= self.prior in ("normal", "laplace")
        width = math.prod(layout.inputs or ())
        few = (
            width * max(1, *layout.classes) <= _MOST_COEFFICIENTS and len(layout.inputs or ()) == 1
        )
        return plain and few and layout.standardized and layout.rows >= _ROWS_PER_INPUT * width

    def _is_small_head(self, layout: Layout) -> bool:
        """Features are so correlated that a guide which ignores it predicts worse than a point."""
        if self.network is None:
            return False
        model = self.resolve_defaults(layout).program(layout)
        return model.network.is_head and model.sites.size <= _MOST_HEAD_WEIGHTS

    def usual_guide(self, layout: Layout) -> str:
        if self._is_regression(layout) or self._is_small_head(layout):
            return "laplace-approximation"
        gated = self._gates(layout) and self.hidden != () and not layout.anchors
        blocks = self._filters(layout) and not layout.anchors
        return "dropout" if gated or blocks else self.guide

    def read(self, source: Source, options: Options, whole: bool) -> TrainingData:
        """The default network also learns from rows that have no outcome."""
        read = partial(super().read, options=options, whole=whole)
        architecture = {self.hidden, self.activation, self.convolutional, self.bins, self.gated}
        if whole or source.roles or self.modules() or architecture | {self.filters} != {"auto"}:
            return read(source)
        return read_with_graph(read, source)

    def describe(self, source: Source) -> TrainingData:
        """A pretrained network's weights already expect the user's units."""
        data = super().describe(replace(source, standardize=False) if self.pretrained else source)
        return data._replace(layout=replace(data.layout, parts=_parts(data.schema)))

    def prepared(self, source: Source) -> Prepared:
        if self.network is not None and are_named(source.data):
            return named_arrays(self.network, source, self.says_classes)
        columns = self.columns(source)
        if self.network is not None and columns.forms[0] == "array" and not columns.targets:
            return whole_array(self.network, self.pretrained, columns)
        return columns.prepared()

    def class_family(self, column: Column, schema: Schema, rows: Batch) -> Any:
        if self.network is None or self.likelihood == "ordinal":
            return super().class_family(column, schema, rows)
        single = outputs_of(self.network, rows.x[:2], parts=_parts(schema)).shape[1] == 1
        count = len(column.classes)
        return "bernoulli" if single and count == 2 else self.family(count)

    def number_family(self, column: Column, values: np.ndarray, rows: Batch) -> str:
        """The network for tables learns the shape of the outcome's distribution too."""
        if self.network is not None:
            return "normal"
        gated = self.gated is True or self.gated == self.hidden == "auto"
        # A learned shape cannot change its spread and keep its mean, nor extend past the follow-up.
        gated &= rows.exposure is None
        gated &= rows.event is None or sees_the_tail(values, rows.event.numpy())
        if gated and self.noise == "auto" and column.kind == "number" and rows.x.dim() == 2:
            return "flexible"
        return super().number_family(column, values, rows)

    def layout_of(self, x: Tensor | None, y: Tensor) -> Layout:
        tokens = x is not None and not x.is_floating_point() and token_count(self.network) > 0
        return replace(super().layout_of(x, y), integer_inputs=tokens)

    def build(self, x: Tensor, y: Tensor | None = None) -> Program:
        """The network alone, since only `zoo.fit` conditions a process."""
        return NetworkRecipe.build(replace(self, process=False), x, y)

    def inference(self, problem: RowProblem) -> Inference[RowProblem]:
        return MinibatchSVI(stacked_holdout)

    def record(self, problem: RowProblem, posterior: Posterior, options: Options) -> Record:
        if has_process(posterior.members[0]) and not posterior.members[0].shared.is_prior:
            join_process(posterior.members, problem.data.rows)
        record, count = super().record(problem, posterior, options), problem.data.layout.unlabelled
        return replace(record, settings=record.settings | ({"unlabelled": count} if count else {}))

    def is_convolutional(self, layout: Layout) -> bool:
        images = len(layout.inputs or ()) == 3
        if self.filters not in ("auto", ()):
            if not images or self.convolutional is False:
                raise DataError("filters applies to convolutions of images. Leave it out.")
            return True
        return self.network is None and self._convolves(images, usually=True)

    def _filters(self, layout: Layout, compact: bool = False) -> tuple[int, ...]:
        if not isinstance(self.filters, str):
            return self.filters
        usual = self.is_convolutional(layout) and self.hidden == "auto" and not compact
        return convnet.usual_filters(layout.inputs or ()) if usual else ()

    def _has_process(self, layout: Layout) -> bool:
        table = len(layout.inputs or ()) == 1 and self.network is None and not layout.anchors
        if self.process is True and not table:
            raise DataError("process=True needs a table, and the zoo's own network. Leave it out.")
        usual = self.gated is True or self.gated == self.hidden == "auto"
        return table and usual if self.process == "auto" else bool(self.process)

    def resolve_defaults(self, layout: Layout, compact: bool = False) -> Self:
        return replace(self._architecture(layout, compact), process=self._has_process(layout))

    def _architecture(self, layout: Layout, compact: bool) -> Self:
        if self.augment not in ("auto", ()) and len(layout.inputs or ()) != 3:
            raise DataError("augment applies to images of shape (C, H, W). Leave it out.")
        if self.network is not None:
            return replace(self._settle_on(self.network, layout), gated=False)
        if layout.anchors:
            line = replace(self, hidden=(), convolutional=False, bins=0, gated=False)
            return line._resolved(activation="relu", noise="per-column")
        images, gated = self.is_convolutional(layout), self._gates(layout, compact)
        bins = self.bins
        if isinstance(bins, str):
            most = min(16, layout.rows // 20, 512 // max(1, len(layout.continuous)))
            bins = most if gated and most > 1 else 0
        scarce = "event" in layout.roles and layout.rows < _FEWEST_CENSORED_ROWS
        wide = _WIDE_PRIOR * math.prod(layout.inputs or ()) ** 0.5
        filters = self._filters(layout, compact)
        dense = (16, 16) if compact else (64, 64) if gated else (50, 50)
        return replace(self, bins=int(bins) if layout.continuous else 0, gated=gated)._resolved(
            prior_scale=round(wide, 1) if self._is_regression(layout) else "auto",
            hidden=() if filters else (128,) if images else dense,
            filters=filters if images else "auto",
            convolutional=images,
            activation="silu" if gated else "relu",
            noise="per-column" if self.hidden == () or scarce else "input-dependent",
        )

    def _settle_on(self, module: nn.Module, layout: Layout) -> Self:
        """Choose the noise that matches the module's number of outputs."""
        out = outputs_of(module, layout.example().x, parts=layout.parts)
        if any(layout.classes) and gives_probabilities(out):
            raise DataError(
                "The network returns probabilities. Remove its final softmax or sigmoid."
            )
        noises = ("per-column", "input-dependent") if self.noise == "auto" else (self.noise,)
        candidates = [replace(self, noise=noise) for noise in noises]
        widths = [candidate.likelihood_for(layout).width for candidate in candidates]
        if out.shape[1] not in widths:
            raise DataError(
                f"The network gives {out.shape[1]} outputs per row, but the outcome needs "
                f"{widths[0]}: one per class, or one per number (two with input-dependent noise). "
                "If the outcome's numbers are class codes, give likelihood='categorical'."
            )
        return candidates[widths.index(out.shape[1])]

    def program(self, layout: Layout, learn_prior: bool = False) -> BNNModel:
        likelihood, example = self.likelihood_for(layout), layout.example().x
        hidden: Any = self.hidden
        filters = () if isinstance(self.filters, str) else self.filters
        network: Network
        process = self.process is True
        if layout.anchors:
            network = OnGraph(example.shape[1:], layout.anchors, likelihood.width)
            return GraphModel(layout, self._priors(network, learn_prior), network, likelihood)
        if self.network is not None:
            network = BayesianModule(
                self.network, example, self.layers, self.pretrained, layout.parts
            )
        elif self.is_convolutional(layout):
            shape, rest = example.shape[1:], (hidden, likelihood.width, self.activation)
            if filters:
                module = convnet.normalised(shape, filters, *rest)
            else:
                module = convnet.plain(shape, *rest)
            network = BayesianModule(module, example, None, False)
        else:
            sizes = [example[0].numel(), *hidden, likelihood.width]
            if self.gated:
                features = Features(sizes[0], layout.continuous, int(self.bins))
                network = Gated(features, sizes[0], sizes[1:], self.activation, not process)
                priors = self._priors(network, False)
                return GatedModel(layout, priors, network, likelihood, process=process)
            if self.bins:
                network = Binned(sizes, self.activation, layout.continuous, int(self.bins))
            else:
                network = Dense(sizes, self.activation, example.dim() - 1)
        parts = layout, self._priors(network, learn_prior), network, likelihood
        if type(network) is Dense and not hidden and self.augment in ("auto", ()):
            return LinearModel(*parts, process=process)
        if example.dim() != 4 or layout.integer_inputs:
            return BNNModel(*parts, process=process)
        chosen = self.augment if isinstance(self.augment, tuple) else None
        # Augmenting would run a frozen backbone again in every pass.
        if chosen is None and (network.has_backbone or not all(layout.classes)):
            chosen = ()
        return (ConvolutionalModel if filters else ImageModel)(*parts, chosen=chosen)


def _parts(schema: Schema) -> Parts:
    return schema.inputs.parts if isinstance(schema.inputs, NamedArrays) else ()
