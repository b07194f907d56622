"""The user's guide function: training it on minibatches, drawing from it and judging it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from torch import Tensor, nn
from torch.distributions import biject_to
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from guides.base import Site
from zoo.compile import tracing
from zoo.compile.batched import assign, holding
from zoo.compile.modes import ConstantTracker, TensorsOnly
from zoo.compile.noise import Noise
from zoo.core.handlers import elementwise, sites_of
from zoo.core.member import Member
from zoo.core.schedule import Schedule
from zoo.data.batch import ROWS, Batch
from zoo.data.rows import RowSource
from zoo.data.spelling import listing
from zoo.diagnostics import Check
from zoo.errors import DataError, notify, require
from zoo.inference import importance
from zoo.inference.checkpoint import Checkpoint, identity
from zoo.inference.loop import TrainingLoop
from zoo.inference.pipeline import Inference, Options, Posterior
from zoo.inference.training import train
from zoo.models.custom.arguments import Arguments, Model, fingerprint, name_of
from zoo.models.custom.density import Drawn, ProgramDensity
from zoo.models.custom.joint import Bound, Joint, Setting, Sites, role, scorable
from zoo.models.custom.variational import Objective, converged
from zoo.runtime.isolation import isolated

_BATCH = 128
"""Rows in a step of a model with networks and no global site. More are steadier, and slower."""
_RATE, _NETWORK_RATE = 0.05, 0.003
"""Adam's. A location may have far to go, where a network's many weights each move a little."""
_CYCLES, _NETWORK_CYCLES = (2000, 2000, 4000, 8000), (500, 500, 1000, 2000, 4000)
"""Steps. With one particle, a guide is only as exact as its last cycle is long."""
_CHECKED_ROWS, _ROW_DRAWS = 64, 1000
"""On which an amortised guide is judged. More of either make the verdict steadier, and slower."""


class Pair(Bound):
    """A user's model and guide function with their arguments. `sites` are the model's."""

    def __init__(self, model: Model, guide: Model, arguments: Arguments) -> None:
        super().__init__(model, arguments, torch.float32)
        self.guide = guide
        with self.explaining(", with the guide"), Noise() as noise:
            self.drawn, self.sites = self.both()
        # One more keeps it from being empty.
        self.inputs = [torch.zeros(noise.sizes[0] + 1)]
        if lacking := [name for name in self.named("latent") if name not in self.drawn]:
            raise DataError(f"The guide does not sample the model's {listing(lacking)}.")
        for name in self.drawn.keys() & self.named("latent", "discrete"):
            ours, theirs = (tuple(each[name]["fn"].shape()) for each in (self.drawn, self.sites))
            if math.prod(ours) != math.prod(theirs):
                raise DataError(f"The guide gives {name!r} the shape {ours}, not {theirs}.")

    def both(self) -> tuple[Sites, Sites]:
        """The sites of one run of the guide, and of the model at its draws. Under `running`."""
        self._setting = Setting(_once)
        with poutine.trace() as tracer, self._setting:
            self.guide(**self.arguments)
        replay = partial(poutine.replay, trace=tracer.trace)
        return sites_of(tracer.trace), sites_of(self.trace(_once, replay))

    @contextmanager
    def at(self, params: dict[str, Tensor]) -> Iterator[None]:
        """With these values of the parameters, and afterwards the user's own again."""
        shapes = [{(k, v.shape) for k, v in each.items()} for each in (self.params, params)]
        if changed := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise DataError(f"Here the guide differs from the fitted one in {listing(changed)}.")
        flat = torch.cat([params[name].flatten() for name in self.params])
        with holding(list(self.params.values()), flat):
            yield

    @contextmanager
    def on(self, cut: "_Cut | None", rows: Tensor) -> Iterator[None]:
        """Runs see these rows alone, and count them as all."""
        whole = self.arguments
        if cut and cut.slices:
            self.arguments = tree_map_only(
                Tensor, lambda x: x[rows] if x.shape[:1] == (cut.size,) else x, whole
            )
            rows = torch.arange(len(rows))
        self._batch = {cut.plate: (cut.size, rows)} if cut else {}
        try:
            yield
        finally:
            self.arguments, self._batch = whole, {}

    def draws(self, reader: Any, count: int, widened: bool = False) -> tuple[Any, Tensor]:
        """What `reader(guide's sites, model's sites)` finds in each run, and the widening."""
        source = importance.Widened(count, len(self.inputs[0]))
        with source if widened else ExitStack():
            noise = torch.randn(count, len(self.inputs[0]))

        def run() -> Any:
            with Noise(self.inputs[0]):
                return reader(*self.both())

        return self.read(noise, run), source.log_ratio

    def encoded(self, names: list[str], count: int | None) -> dict[str, Tensor]:
        """The guide's draws of these sites, or with no count their means."""
        if count is None:
            try:
                with self.running(), torch.no_grad():
                    sites = self.both()[0]
                # Only a lone site's mean is sure not to depend on another's draw.
                if len(sites) == 1:
                    return {name: sites[name]["fn"].mean.clone() for name in names}
            except NotImplementedError:
                pass
            return {k: v.float().mean(0) for k, v in self.encoded(names, _ROW_DRAWS).items()}
        with self.running(), torch.no_grad():
            runs = [self.guide_alone(names) for _ in range(count)]
        return {name: torch.stack([run[name] for run in runs]) for name in names}

    def guide_alone(self, names: list[str]) -> dict[str, Tensor]:
        nodes = poutine.trace(self.guide).get_trace(**self.arguments).nodes
        return {name: nodes[name]["value"] for name in names}

    def by_row(self, plate: str, count: int) -> tuple[dict[str, Tensor], Tensor]:
        """Latents (count, rows, ...), and each row's log p(latents, outcomes) − log q(latents)."""

        def rows_first(site: Site, values: Tensor, events: int = 0) -> Tensor:
            (frame,) = (frame for frame in site["cond_indep_stack"] if frame.name == plate)
            return values.movedim(frame.dim - events, 0).reshape(frame.size, -1)

        def reader(q: Sites, p: Sites) -> dict[str, Tensor]:
            ratio: Any = 0.0
            for sign, site in (*((-1, s) for s in q.values()), *((1, s) for s in p.values())):
                if plate in (frame.name for frame in site["cond_indep_stack"]):
                    scores = site["fn"].log_prob(site["value"])
                    scores = scores if site["mask"] is None else scores * site["mask"]
                    ratio = ratio + sign * rows_first(site, scores).sum(1)
            found = {
                k: rows_first(s, s["value"], s["fn"].event_dim) for k, s in q.items() if k in p
            }
            return found | {"": ratio}

        found = self.draws(reader, count)[0]
        return found, found.pop("")


def _once(site: Site) -> None:
    site["infer"] = site["infer"] | {"enumerate": None}


@dataclass(frozen=True)
class _Cut:
    """How a step takes some of the rows."""

    plate: str
    size: int
    batch: int
    slices: bool
    """Whether the arguments are cut. If not, the model indexes them by its plate."""


def _cut(pair: Pair, joint: Joint, asked: int | None) -> _Cut | None:
    """By a plate's `subsample_size`, or the user's `batch_size`, or as a VAE is usually trained."""
    for plate, (size, batch) in sorted(pair.subsampled.items(), key=lambda each: -each[1][0])[:1]:
        return _Cut(plate, size, min(asked or batch, size), False)
    frames = (f for name in joint.outcomes for f in joint.sites[name]["cond_indep_stack"])
    outer = min((frame for frame in frames if frame.vectorized), key=lambda f: f.dim, default=None)
    require("batch_size", asked, outer or not asked, "None for a model with no plate over its rows")
    networks = all(isinstance(value, nn.Parameter) for value in pair.params.values())
    if outer is None or not (asked or (networks and _is_local(joint, outer.name))):
        return None
    return _Cut(outer.name, outer.size, min(asked or _BATCH, outer.size), True)


def _is_local(joint: Joint, plate: str) -> bool:
    """Whether every latent site is in this plate, so that its rows are independent."""
    stacks = (joint.sites[name]["cond_indep_stack"] for name in joint.named("latent", "discrete"))
    return all(plate in (frame.name for frame in stack) for stack in stacks)


class _Elbo(Objective):
    """Pyro's ELBO for a row, as the factor of a model whose inputs are the rows' positions."""

    def __init__(self, pair: Pair, cut: _Cut | None, kl_weight: float) -> None:
        super().__init__()
        self._pair, self._cut, self._scale, self.watched = pair, cut, 1 / kl_weight, True
        self._parameters.update({str(at): v for at, v in enumerate(pair.params.values())})
        self._summed = [name for name in pair.named("discrete") if name not in pair.drawn]
        loss = TraceEnum_ELBO if pair.named("discrete") else Trace_ELBO
        self._loss = loss(max_plate_nesting=pair.nesting, strict_enumeration_warning=False)

    def _set(self, site: Site) -> None:
        if site["name"] in self._summed:
            site["infer"] = site["infer"] | {"enumerate": "parallel"}
        elif site["is_observed"]:
            site["scale"] = site["scale"] * self._scale
            if not isinstance(elementwise(site["fn"]), torch.distributions.Categorical):
                site["value"] = scorable(site, torch.float32)

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        pair, cut = self._pair, self._cut
        with ExitStack() as stack:
            if self.watched:
                tracker = stack.enter_context(ConstantTracker([x, *self.parameters()]))
                stack.enter_context(TensorsOnly((), tracker, frozen=True))
                # It hooks the gradient, to look for a NaN. The loop does that itself.
                stack.enter_context(patch(f"{self._loss.__module__}.warn_if_nan", lambda *_: None))
            with poutine.block(), pair.running(), pair.on(cut, x):
                model = Setting(self._set)(pair.model)
                loss = self._loss.differentiable_loss(model, pair.guide, **pair.arguments)
        with pyro.plate(ROWS, len(x)):
            pyro.factor("elbo", -loss.float() / (cut.size if cut else 1))


@dataclass(frozen=True)
class GuideFunction(Inference[Any]):
    """`zoo.fit(model, guide, ...)` for any Pyro guide with the model's arguments."""

    guide: Model
    name, ignores, minibatches = "A guide function", ("validation",), True

    def run(self, problem: Any, options: Options, start: Posterior | None = None) -> Posterior:
        alone = options.members_or(1) == options.ranks.size == 1
        require("members", options.members, alone, "1, in one process, for a guide function")
        joint: Joint = problem.joint
        if joint.masks:
            raise DataError("Rows cannot be held out from a guide function. Compare fit.elpd().")
        with isolated(options.seed):
            pair = Pair(joint.model, self.guide, problem.arguments)
            if not pair.params:
                raise DataError("Neither the guide nor the model has a parameter to train.")
            if joint.choices and (lacking := [k for k in joint.choices if k not in pair.drawn]):
                raise DataError(
                    f"The guide must sample {listing(lacking)}, which are read jointly."
                )
            with pair.at(pair.params):
                return self._fitted(pair, joint, _cut(pair, joint, options.batch_size), options)

    def _fitted(self, pair: Pair, joint: Joint, cut: _Cut | None, options: Options) -> Drawn:
        settings, loss, convergence = self._train(pair, cut, options)
        learned = {name: value.detach().clone() for name, value in pair.params.items()}
        theirs = {name: learned[name] for name in joint.params}
        rest = torch.cat([torch.zeros(0), *(value.flatten() for value in theirs.values())]).double()
        whole = pair.drawn.keys() >= set(pair.named("discrete"))
        if cut and whole and joint.named("latent", "discrete") and _is_local(joint, cut.plate):
            with pair.on(cut, torch.randperm(cut.size)[:_CHECKED_ROWS]):
                checks = [importance.by_row(*pair.by_row(cut.plate, _ROW_DRAWS))]
            points, settings["amortised"] = joint.point()[None, : -len(rest) or None], cut.plate
        elif joint.free:
            assign(joint.params.values(), theirs.values())
            points, checks = _judged(pair, joint, options)
        else:
            points, checks = torch.zeros(1, 0), []
        points = torch.cat([points, rest.expand(len(points), -1)], 1)
        own = {"guide": self.guide, "guide_params": learned, "estimates": pair.constrained_params()}
        found: dict[str, Any] = {"points": points, "checks": checks, "joint": joint, "own": own}
        return Drawn([], settings, {"loss": loss}, convergence, **found)

    def _train(self, pair: Pair, cut: _Cut | None, options: Options) -> tuple[Any, Any, Check]:
        size, batch = (cut.size, cut.batch) if cut else (1, 1)
        with pair.explaining(", on a minibatch"), pair.on(cut, torch.arange(batch)):
            pair.both()
        network = any(isinstance(v, nn.Parameter) and v.dim() > 1 for v in pair.params.values())
        rate, cycles = (_NETWORK_RATE, _NETWORK_CYCLES) if network else (_RATE, _CYCLES)
        schedule = Schedule(lr=float(options.lr or rate), cycles=cycles, patience=1, warm_up=0.0)
        schedule, checkpoint = schedule.lasting(options.steps), None
        if options.checkpoint is not None:
            parts = {
                "model": name_of(pair.model),
                "guide": name_of(self.guide),
                "seed": options.seed,
            }
            parts |= {"parameters": {name: list(v.shape) for name, v in pair.params.items()}}
            parts |= {"data": fingerprint(pair.arguments), "schedule": str(schedule)}
            parts |= {"batch_size": batch, "kl_weight": options.kl_weight}
            checkpoint = Checkpoint(options.checkpoint, identity(parts), options.ranks)
        member = Member(model := _Elbo(pair, cut, options.kl_weight_or(1.0)), _NoGuide())
        rows = RowSource(Batch.of_inputs(torch.arange(size)))
        path = options.path(schedule.usual_steps, [member])
        model.watched = path != "eager"
        with tqdm(desc="training", disable=not options.progress, leave=False) as bar:
            loop = partial(
                TrainingLoop, [member], rows, batch_size=batch, seed=options.seed, bar=bar
            )
            try:
                run = loop(path=path)
            except tracing.TraceError as error:
                why = tracing.explained(error)
                notify(f"Training runs in plain Pyro, which is slower, because {why}")
                model.watched, run = False, None
            run = run or loop(path="eager")
            result = train(run, schedule, checkpoint=checkpoint)
        settings = {"guide": name_of(self.guide), "members": 1, "steps": run.steps}
        settings |= {"lr": schedule.lr * run.slowdown, "batch_size": cut and batch}
        settings |= {"traced": run.path != "eager", "compile": run.path == "compiled"}
        settings |= {"interrupted": result.interrupted}
        return settings, size * run.history["loss"], converged(run, result)


class _NoGuide(nn.Module):
    def forward(self, *args: Any) -> None:
        pass


def _judged(pair: Pair, joint: Joint, options: Options) -> tuple[Tensor, list[Check]]:
    """The guide's draws as points, and the checks that any other guide gets, on all the rows."""

    def reader(q: Sites, p: Sites) -> dict[str, Tensor]:
        scores = [s["fn"].log_prob(s["value"]).sum() for s in q.values() if role(s) != "discrete"]
        point = []
        for name in joint.free:
            transform, value = biject_to(p[name]["fn"].support), p[name]["value"]
            point.append(free := transform.inv(value))
            scores.append(transform.log_abs_det_jacobian(free, value).sum())
        return {"point": torch.cat([free.flatten() for free in point]), "log_q": sum(scores)}  # type: ignore[dict-item]

    def draws(count: int, widened: bool) -> tuple[Tensor, ...]:
        found, widening = pair.draws(reader, count, widened)
        return found["point"].double(), found["log_q"].double(), widening

    held = joint.changed(inputs=list(joint.free.values()))
    with holding(held.inputs, draws(1, False)[0][0]):  # The search for modes starts there too.
        density = ProgramDensity(held, options)
    points, log_q, _ = draws(density.room(), False)
    spread = bool((points.std(0) > 0).all())
    checks = density.judged(draws, spread)
    elbo = float((density(points[:100])[0] - log_q[:100]).nanmean())
    return points, density.recentred().verdict(checks, held, points if spread else None, elbo)
