"""The recipe of a variational autoencoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from zoo.core import coders
from zoo.core.adopted import BayesianModule, gives_probabilities, outputs_of
from zoo.core.coders import PatchDecoder, PatchEncoder
from zoo.core.networks import Dense, Network, Residual
from zoo.core.program import Program
from zoo.data import Column, Table
from zoo.data.batch import Batch, Layout
from zoo.data.protection import blur, is_common
from zoo.data.ruled import MOST_COLUMNS, RuledTable
from zoo.data.source import Source
from zoo.errors import COUNT, NUMBER, Allowed, DataError, one_of
from zoo.inference.pipeline import Inference, Method, Options, Posterior, RowProblem
from zoo.likelihoods import CLASSES
from zoo.likelihoods.warped import looks_normal
from zoo.models.recipe import SIZES, LatentRecipe, ModuleOrNone, NetworkRecipe
from zoo.models.vae.image_fit import ImageFit
from zoo.models.vae.image_program import ImageModel, grid_of
from zoo.models.vae.image_training import TwoStages
from zoo.models.vae.latent_space import LatentSpace
from zoo.models.vae.program import MANY_IMAGES, MANY_ROWS, VAEModel, is_wide
from zoo.predictive.critic import fit_critic
from zoo.results.fit import Fit
from zoo.results.record import Record

_NOT_ON_A_GRID = (
    *("latent", "latent_prior", "flow", "hidden", "residual", "convolutional", "activation"),
    *("encoder", "decoder", "likelihood", "noise", "beta", "importance_samples", "free_bits"),
)
"""The options that describe a VAE with one vector of latents. Giving any of them asks for one."""


_STACK = replace(SIZES, holds=lambda given: SIZES.holds(given) and len(given))
_STEPS = Allowed("a number of steps", lambda given: given in (0, 1) or COUNT.holds(given), int)


def _counts(data: Any) -> bool:
    """Whether it is a sparse matrix of counts. One of zeros and ones holds classes."""
    values = data.tocoo().data if sparse.issparse(data) and data.shape[-1] > 1 else np.zeros(1)
    return bool(values.max(initial=0) > 1 and values.min() >= 0 and not (values % 1).any())


@dataclass(frozen=True, kw_only=True)
class VAE(LatentRecipe, NetworkRecipe):
    """A variational autoencoder for tables and images, with a prior on its decoder.

    `zoo.fit` gives a `LatentFit`. With an outcome it gives an `OutcomeFit`, or for images a
    `ConditionalImageFit`.

    latent: the size of each row's latent, or the sizes of a stack from the data upwards.
    latent_prior: "normal", "mixture" for a learned mixture of Normals, or "flow" for a grid of
        latents under a learned flow, which is the default for grey and colour images.
    flow: how many inverse autoregressive steps follow the encoder's Normal.
    hidden: the encoder's dense layers, which the decoder mirrors; `()` is probabilistic PCA.
    residual: whether layers add to their inputs, with a linear path beside dense ones.
    convolutional: whether images pass through convolutions as well.
    encoder, decoder: your own modules, which are copied and never changed. The encoder gives a
        mean and a log variance.
    prior: "normal" or "laplace", on the decoder's weights.
    noise: a fixed standard deviation in the data's units, or "shared", "per-column" or
        "input-dependent".
    beta: the weight of each row's KL.
    importance_samples: 1 trains on the ELBO, and more on the importance-weighted bound.
    free_bits: the KL, in bits per latent, that each layer may use unpunished.
    rules: whether generated and imputed rows obey what holds in every row of a table.
    critic: whether boosted trees pick the samples of a large table that look most real.
    protect: whether identifiers, and labels and numbers that few people hold, are kept out of a
        table that is learned whole. Samples then get made-up identifiers.
    """

    latent: Annotated[int | tuple[int, ...] | str, COUNT, _STACK, "auto"] = "auto"
    latent_prior: Annotated[str, one_of("auto", "normal", "standard", "mixture", "flow")] = "auto"
    flow: Annotated[int | str, _STEPS, "auto"] = "auto"
    encoder: ModuleOrNone = None
    decoder: ModuleOrNone = None
    beta: Annotated[float, NUMBER] = 1.0
    importance_samples: Annotated[int | str, COUNT, "auto"] = "auto"
    free_bits: Annotated[float, NUMBER, 0.0] = 0.0
    rules: Annotated[bool, True, False] = True
    critic: Annotated[bool, True, False] = True
    residual: Annotated[bool | str, True, False, "auto"] = "auto"

    roles = ("exposure",)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.modules() if self.latent == "auto" else ():
            raise DataError(f"Give `latent`, the size of the latent that your {name} uses.")
        if self.free_bits and self.importance_samples not in ("auto", 1):
            raise DataError("free_bits applies to the ELBO. Leave it or importance_samples out.")

    @property
    def _warps(self) -> bool:
        """Whether a table's numbers get a warped likelihood where they do not look Normal."""
        return self.hidden != () and self.noise in ("auto", "input-dependent", "per-column")

    @property
    def _reshapes(self) -> bool:
        """Whether the user left a table's model open, so it may learn a duration for an end."""
        return self._warps and self.likelihood == "auto" and not self.modules()

    def prepare(self, source: Source, method: Method, options: Options) -> RowProblem:
        """A whole table holds counts if it has an exposure, or is a sparse matrix of them."""
        whole, exposed = source.y is None and source.target is None, "exposure" in source.roles
        if whole and self.likelihood == self.noise == "auto" and (exposed or _counts(source.data)):
            counting = replace(self, likelihood="negative-binomial" if exposed else "multinomial")
            return counting.prepare(source, method, options)
        problem = super().prepare(source, method, options)
        layout = problem.data.layout
        if exposed and (layout.image or (whole and layout.rates)):
            raise DataError(
                "With `exposure`, a VAE's numbers must all be counts. Give them the poisson, "
                "negative-binomial or zero-inflated likelihood, or drop the others."
            )
        return problem

    def with_rules(
        self, table: Table, cells: np.ndarray, people: np.ndarray, source: Source
    ) -> tuple[Table, np.ndarray] | None:
        """The rules that every row obeys, which a sample cannot show."""
        if source.is_sample or not self.rules or len(table.columns) > MOST_COLUMNS:
            return None
        common = np.array(
            [is_common(c, people) if self.protect else ~np.isnan(c) for c in cells.T]
        ).T
        table = RuledTable.of(table, cells, common, self._reshapes, source.standardize)
        if not self.protect:
            return table, table.variables_of(cells)
        # Blurred columns break their rules, so a remainder is taken first and blurred after.
        modelled, variables = blur(table.modelled, table.variables_of(cells), people)
        return table.with_modelled(modelled), variables

    def number_family(self, column: Column, values: np.ndarray, rows: Batch) -> str:
        warps = self._warps and not rows.x.shape[1]
        return "warped" if warps and not looks_normal(values) else "normal"

    def record(self, problem: RowProblem, posterior: Posterior, options: Options) -> Record:
        record, codec = super().record(problem, posterior, options), problem.data.schema.outcomes
        rules = codec.listed_rules() if isinstance(codec, Table) else ()
        layout, rows = record.spec.layout, problem.data.rows
        whole = layout.inputs is None and not layout.roles and layout.rows >= MANY_ROWS
        trained = record.settings["guide"] != "prior"
        critic = self.critic and self._reshapes and whole and trained
        if critic and isinstance(codec, Table) and len(codec.columns) <= MOST_COLUMNS:
            record.summary["critic"] = fit_critic(record.members, codec, rows)
        found = {"rules": rules, "critic": "critic" in record.summary}
        return replace(record, settings=record.settings | found)

    def _on_a_grid(self, layout: Layout) -> Self | None:
        """The recipe of `ImageModel`, if that suits the data and no option describes another."""
        if not layout.image or layout.missing or set(layout.families) != {"normal"}:
            return None
        size = math.prod(grid_of(layout.image))
        chosen = self._resolved(latent_prior="flow", latent=size)
        usual = VAE(latent_prior="flow", latent=size)
        plain = all(getattr(chosen, name) == getattr(usual, name) for name in _NOT_ON_A_GRID)
        wanted = self.latent == "auto" or self.latent_prior == "flow"
        return chosen if plain and wanted and len(layout.inputs or ()) < 2 else None

    def build(self, x: Tensor, y: Tensor | None = None) -> Program:
        """Stock Pyro trains in one stage, so there images get one vector of latents."""
        model = super().build(x, y)
        if self.latent_prior == "flow":
            raise DataError("Only zoo.fit can train latent_prior='flow'. Leave it out.")
        on_grid = isinstance(model, ImageModel)
        return replace(self, latent_prior="mixture").build(x, y) if on_grid else model

    def inference(self, problem: RowProblem) -> Inference[RowProblem]:
        return TwoStages() if self.latent_prior == "flow" else super().inference(problem)

    def wrap(self, record: Record) -> Fit:
        unlabelled = self.latent_prior == "flow" and record.schema.inputs is None
        return ImageFit(record) if unlabelled else super().wrap(record)

    def resolve_defaults(self, layout: Layout, compact: bool = False) -> Self:
        if (self.latent_prior == "flow" or not compact) and (grid := self._on_a_grid(layout)):
            return grid
        if self.latent_prior == "flow":
            raise DataError(
                "latent_prior='flow' needs grey or colour images with no missing pixels, and "
                "chooses its own latent, networks and likelihood. Leave it or those options out."
            )
        columns, image, linear = len(layout.families), layout.image, self.hidden == ()
        plenty = bool(image) and layout.inputs is None and layout.rows > MANY_IMAGES
        patches = plenty and not self.modules() and self.residual is not False
        convolutional = self._convolves(bool(image), (patches or columns > 1024) and not compact)
        many = layout.inputs is None and not image and layout.rows >= MANY_ROWS
        wide = is_wide(layout)
        width = 400 if wide else 128 if many else 64
        plain = many or linear or bool(image) or bool(self.free_bits) or bool(self.modules())
        varying = not linear and self.decoder is None and layout.inputs is None
        ours = not (linear or self.modules())
        if self.residual is True and not ours:
            raise DataError("residual=True needs the zoo's own hidden layers. Leave it out.")
        usual = ours and self.hidden == "auto" and not compact and layout.inputs is None
        latent = 32 if wide else min(16, 2 * columns) if many else min(8, columns + 1)
        if image and layout.inputs is not None:
            # A wider latent also carries what the inputs say, and then overrules them.
            latent = 5 * image[0]
        residual = usual and (plenty or not image) if self.residual == "auto" else self.residual
        halved = (128,) if residual else (256,)
        settled = self._resolved(
            residual=residual,
            latent=latent,
            flow=2 if usual and plenty and self.latent == "auto" else 0,
            latent_prior="normal" if linear else "mixture",
            convolutional=convolutional,
            hidden=(16,) if compact else halved if convolutional else (width, width),
            activation="silu",
            importance_samples=1 if plain else 8,
            noise="shared" if image else "input-dependent" if varying else "per-column",
        )
        if settled.flow and settled._stack[-1] == 1:
            raise DataError("A flow needs a top latent of two or more dimensions. Raise `latent`.")
        return settled

    @property
    def _stack(self) -> tuple[int, ...]:
        assert not isinstance(self.latent, str)
        return (self.latent,) if isinstance(self.latent, int) else self.latent

    def program(self, layout: Layout, learn_prior: bool = False) -> VAEModel | ImageModel:
        if self.latent_prior == "flow":
            return ImageModel(layout, partial(self._priors, learn=learn_prior))
        assert not isinstance(self.hidden, str)
        likelihood, given = self.likelihood_for(layout), math.prod(layout.inputs or (0,))
        example = layout.example().y
        features = [
            likelihood.features(example, flags).shape[1] for flags in (False, layout.missing)
        ]
        encoder = self._encoder(layout, features, given, [*self.hidden, 2 * sum(self._stack)])
        decoder = self._decoder(
            layout, likelihood.width, [self._stack[0] + given, *self.hidden[::-1]]
        )
        components = min(max(layout.rows // 30, 4), 64) if self.latent_prior == "mixture" else 0
        seen, activation = given * bool(layout.image), self.activation if self.hidden else None
        space = LatentSpace(self._stack, components, seen, int(self.flow), activation)
        priors = self._priors(decoder, learn_prior)
        model = VAEModel(layout, priors, decoder, likelihood, encoder, space)
        model.beta, model.free_bits = self.beta, self.free_bits
        model.importance_samples = int(self.importance_samples)
        return model

    def _encoder(
        self, layout: Layout, features: Sequence[int], given: int, sizes: Sequence[int]
    ) -> nn.Module:
        """`features` counts a row's without and with the flags of its missing values."""
        if self.encoder is not None:
            return coders.OwnEncoder(self.encoder, features[0], given, layout.image, sizes[-1] // 2)
        if self.convolutional and layout.image:
            planes = 1 + layout.missing
            kind = PatchEncoder if self.residual else coders.ConvolutionalEncoder
            return kind(layout.image, planes, given, sizes, self.activation)
        dense = coders.ResidualEncoder if self.residual else coders.DenseEncoder
        return dense([features[1] + given, *sizes], self.activation)

    def _decoder(self, layout: Layout, width: int, sizes: Sequence[int]) -> Network:
        module, example = self.decoder, torch.zeros(2, sizes[0])
        if module is not None:
            out = outputs_of(module, example, "decoder")
            if out.shape[1] != width:
                raise DataError(
                    f"The decoder gives {out.shape[1]} outputs a row, but the data needs {width}: "
                    "one per pixel, number or class (two per number with input-dependent noise)."
                )
            if set(layout.families) & set(CLASSES) and gives_probabilities(out):
                raise DataError("The decoder returns probabilities. Remove its final sigmoid.")
        elif self.convolutional and layout.image:
            each = width // len(layout.families)
            kind = PatchDecoder if self.residual else coders.ConvolutionalDecoder
            module = kind(layout.image, each, sizes, self.activation)
        else:
            return (Residual if self.residual else Dense)([*sizes, width], self.activation)
        # Noise per row would double the cost of a step, and with many images it buys little.
        return BayesianModule(module, example, None, False, per_row=not self.residual)
