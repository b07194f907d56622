"""How the default VAE for images is trained: first its encoder and decoder, and then its prior."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyro
import torch
import torch.nn.functional as F
from torch import Tensor

from guides.catalogue import Choice
from zoo.core.adopted import BayesianModule
from zoo.core.encoding import TrainingData
from zoo.core.member import MemberSpec
from zoo.core.network_program import NetworkProgram
from zoo.core.priors import Priors
from zoo.core.schedule import Schedule
from zoo.data.batch import OUTCOME, Batch, Layout, Weights
from zoo.inference.minibatch import MinibatchSVI
from zoo.inference.pipeline import Inference, Options, Posterior, RowProblem
from zoo.likelihoods.likelihood import Likelihood
from zoo.models.recipe import Recipe
from zoo.models.vae.flow_prior import LATENT_NOISE, FlowPrior, Grid, Velocity
from zoo.models.vae.image_program import ImageModel, grid_of, mixed_precision, with_muon
from zoo.predictive.held_out import shuffled

_BATCH = 32
"""Images in a step of the prior. More give steadier steps, and fewer of them in the same time."""
_SAFE_PASSES = 100
"""A flow learns what images share long before it learns them by heart, which takes steps in
proportion to their number (Bonnaire et al. 2025). With no image held out it stops here, and
otherwise its first cycle is under half of this. More sharpen samples, and risk copies."""
_STEPS_PER_LATENT, _FEWEST_STEPS, _MOST_STEPS = 36, 3000, 12_000
"""Of the prior, while held-out images gain. More keep improving the samples, ever more slowly."""
_MOST_HELD_OUT = 128
"""Images, and at most a tenth. More judge a cycle more surely, and leave fewer to learn from."""
_CODER_SHARE = 0.2
"""Of a given number of steps. More reconstruct better, and leave the prior fewer."""
_LOCAL_WEIGHT = 0.25
"""Of the local estimate's error in the loss. More would take the first block from the whole."""
_MIRROR_ACCURACY = 0.6
"""Mirror images count as new ones if they cannot be told from the originals this often."""
_CHUNK = 256
"""Images encoded at once."""


def is_symmetric(images: Tensor) -> bool:
    """Whether mirrored images (N, C, H, W) are as likely as these: photographs, but not writing.

    Half of the images show how brightness and edges differ from those of their mirror images, and
    that must fail to pick out the originals among the other half. Too few images show nothing.
    """

    def outline(grey: Tensor) -> Tensor:
        down, across = torch.gradient(F.pad(grey, (1, 1, 1, 1), "replicate"), dim=(2, 3))
        maps = torch.cat([down.abs(), across.abs(), down * across], 1)
        return torch.cat([F.adaptive_avg_pool2d(each, 6).flatten(1) for each in (grey, maps)], 1)

    grey = images.mean(1, keepdim=True)
    shown, tried = (outline(grey) - outline(grey.flip(3))).tensor_split(2)
    votes = tried @ (shown.mean(0) / (shown.square().mean(0) + 1e-12))
    return bool((votes > 0).float().mean() + 1 / math.sqrt(len(votes) + 1) < _MIRROR_ACCURACY)


def _safe_steps(images: int) -> int:
    return _SAFE_PASSES * max(images, _BATCH) // _BATCH


def _most_steps(latents: int) -> int:
    return min(max(_STEPS_PER_LATENT * latents, _FEWEST_STEPS), _MOST_STEPS)


class _FlowMatching(NetworkProgram):
    """Flow matching as a regression. A row's y is an image's latent, then its mirror image's."""

    def __init__(self, layout: Layout, grid: Grid) -> None:
        velocity = Velocity(grid, math.prod(layout.inputs or (0,)))
        example = torch.zeros(2, velocity.size + 1 + velocity.given)
        # It is fitted as a point, and sites are slow, so only its last layer is one.
        network = BayesianModule(velocity, example, ["whole"], False, per_row=False)
        likelihood = Likelihood(layout.families, layout.classes, layout.units)
        super().__init__(layout, Priors(network.sites, "normal", 1.0, False), network, likelihood)
        self._blank = partial(Velocity, grid, velocity.given)

    def velocity(self, weights: Weights) -> Velocity:
        """The plain network, with these weights in its last layer."""
        plain = self._blank().to(self.device)
        plain.load_state_dict(self.get_submodule("network.module").state_dict() | weights)
        return plain

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        weights, pairs = self.global_model(), x.new_zeros(len(x), self.likelihood.columns)
        pairs = pairs if y is None else y
        first, second = pairs.chunk(2, 1)
        z = torch.where(torch.rand_like(pairs[:, :1]) < 0.5, first, second)
        noise = torch.randn_like(z)
        # Most is to be learned a little before the middle of the path (Esser et al. 2024).
        t = torch.sigmoid(torch.randn_like(z[:, :1]) - 0.3)
        with mixed_precision(self, z):
            whole, local = self.network(weights, torch.cat([noise.lerp(z, t), t, x], 1)).chunk(2, 1)
        errors = torch.cat([whole - (z - noise), _LOCAL_WEIGHT**0.5 * (local - (z - noise))], 1)
        with self.plate(x):  # The noise is fixed at one, so this scores minus half their squares.
            return pyro.sample(OUTCOME, self.likelihood(pairs + errors), obs=y)

    def schedule(self) -> Schedule:
        """Each cycle doubles the steps, until held-out images score no better.

        The best then goes on for half as long again, on every image.
        """
        rows, cycles = self.layout.rows, [_most_steps(self.likelihood.columns // 2) // 3] * 2
        while 2 * cycles[0] > _safe_steps(rows):
            cycles[:1] = [cycles[0] // 2] * 2
        schedule = Schedule(
            lr=4e-3,
            batch_size=min(rows, _BATCH),
            cycles=tuple(cycles),
            patience=1,
            held_out=min(math.ceil(rows / 10), _MOST_HELD_OUT, rows - 1),
            warm_up=0.0,
            calibrates=False,
            tuned=(),
        )
        return with_muon(schedule, {name: p.shape for name, p in self.named_parameters()}, 2.5)

    def log_density(self, draws: list[Weights], rows: Batch) -> Tensor:
        """Of the latents, by which held-out images are judged."""
        velocity, z = self.velocity(draws[0]), rows.y.chunk(2, 1)[0]
        return FlowPrior(velocity, rows.x).log_prob(z + LATENT_NOISE * torch.randn_like(z[0]))[None]


@dataclass(frozen=True, kw_only=True)
class _PriorRecipe(Recipe):
    grid: Grid

    def program(self, layout: Layout, learn_prior: bool = False) -> _FlowMatching:
        return _FlowMatching(layout, self.grid)


class TwoStages(Inference[RowProblem]):
    """Minibatch SVI on the images, and then on their latents (Dai and Wipf 2019)."""

    name, ignores, minibatches = "SVI", (), True

    def run(
        self, problem: RowProblem, options: Options, start: Posterior | None = None
    ) -> Posterior:
        layout, image = problem.spec.layout, problem.spec.layout.image
        assert image is not None
        first = options.steps and math.ceil(_CODER_SHARE * options.steps)
        rest = options.steps and first and options.steps - first
        if rest is None and options.validation == 0 and problem.validation is None:
            rest = min(_safe_steps(layout.rows), _most_steps(math.prod(grid_of(image))))
        coding = replace(options, steps=first, validation=0.0)
        coded = last = MinibatchSVI().run(replace(problem, validation=None), coding, start)
        sample = shuffled(problem.data.rows, 2000).y.unflatten(1, image)
        # A mirror image might deserve another label, such as "left" for "right".
        mirrored = layout.inputs is None and is_symmetric(sample)
        for number, member in enumerate(coded.members if rest != 0 else ()):
            if last.settings["interrupted"]:
                break
            assert isinstance(member.model, ImageModel)
            checkpoint = options.checkpoint and f"{options.checkpoint}.prior{number}"
            fitting = replace(options, steps=rest, members=1, kl_weight=0.01, checkpoint=checkpoint)
            last = MinibatchSVI().run(_of_latents(problem, member.model, mirrored), fitting)
            (fitted,) = last.members
            assert isinstance(fitted.model, _FlowMatching)
            weights = {name: value[0] for name, value in fitted.mean_weights().items()}
            member.model.flow.load_state_dict(fitted.model.velocity(weights).state_dict())
        stages = [coded] if last is coded else [coded, last]
        history = {k: np.concatenate([each.history[k] for each in stages]) for k in coded.history}
        settings = coded.settings | {k: last.settings[k] for k in ("interrupted", "validation")}
        settings |= {"steps": len(history["loss"]), "mirrored": mirrored, "likelihood": "logistic"}
        return Posterior(coded.members, settings, history, last.convergence, last.held_out)


def _of_latents(problem: RowProblem, model: ImageModel, mirrored: bool) -> RowProblem:
    """The problem of fitting this model's prior to its encoded images."""
    image, source = model.layout.image, problem.data.source
    assert image is not None

    @torch.no_grad()
    def encoded(rows: Batch) -> Batch:
        y = rows.y.to(model.device)
        z = model.encoder(y)
        mirror = model.encoder(y.unflatten(1, image).flip(3).flatten(1)) if mirrored else z
        return Batch(model.given(rows.x).flatten(1).cpu(), torch.cat([z, mirror], 1).cpu())

    chunks = np.array_split(np.arange(len(source)), math.ceil(len(source) / _CHUNK))
    rows = Batch.cat([*map(encoded, source.read(chunks))])
    columns = rows.y.shape[1]
    families = ("normal",) * columns, (0,) * columns, (1.0,) * columns
    layout = Layout(len(rows), (rows.x.shape[1],), *families, image=(1, 1, columns))
    spec = MemberSpec(_PriorRecipe(grid=model.flow.grid), layout, Choice.of("map"), False)
    data = TrainingData(problem.data.schema, layout, rows)
    return RowProblem(spec, data, problem.validation and encoded(problem.validation))
