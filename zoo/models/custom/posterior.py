"""The draws that a fit of a user's model holds, and the model run at them on old or new rows.

Its saved file is laid out as a recipe's is (`zoo.results.record`), with these tensors:

    draws/SITE          The draws of each latent and deterministic site, on its own scale.
    params/NAME         Each `pyro.param`, unconstrained. estimates/NAME has it on its own scale.
    guide_params/NAME   What a guide function learned. An amortised one stores no draws.
    history/…           `fit.history`.
    data/NAME           The arrays among the arguments, with `include_data=True` only.

The description's keys are:

    program             The model's name, where a recipe's file has `model`.
    settings, checks    `fit.settings` and the verdicts.
    has_data            Whether the arrays among the arguments are there.
    codec               The arguments' names, their plain values, and the labels behind codes.
    structure           Each site's plates, which sites belong to a row or observe the target, what
                        a row reads of other rows, and a hash of the inputs.
    order               The order of the sites and parameters.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from guides.base import Site
from zoo.compile.batched import holding
from zoo.compile.tracing import is_users
from zoo.core.handlers import elementwise, sites_of
from zoo.data.spelling import listing
from zoo.diagnostics import Check
from zoo.errors import DataError
from zoo.models.custom.arguments import Arguments, Codec, Model, fingerprint, name_of
from zoo.models.custom.joint import Bound, Joint, by_cell, counted, joined, plates_of, role
from zoo.results.record import Contents, Missing, arrays_under
from zoo.runtime.files import under
from zoo.runtime.isolation import Watcher, isolated, tensors_in


@dataclass(frozen=True)
class Structure:
    """What the model did with its training data. It is JSON."""

    plates: dict[str, list[str | None]]
    """The plate of each axis of each site."""
    latent: list[str]
    local: list[str]
    """The latent sites in the plate of the outcome's first axis, which new rows draw afresh."""
    grouped: list[str]
    """Those of them that a further plate of outcomes shares. As many new rows keep them."""
    outcomes: list[str]
    plain: bool
    """Whether they observe the target as it is given, and not a function of it."""
    rows: int
    hashes: list[str]
    """Of the arguments without the target, and with it."""
    double: bool
    coupled: Sequence[str] = ()
    """The arguments and latent sites through which one row's answer depends on other rows."""
    jointly: bool = False
    """Whether its discrete sites are read together, so that a cell has none of its own."""
    shape: Sequence[int] = ()
    """Of the target."""
    coupled_at: str = ""
    """As " (file, line)": where the model first reads them together."""

    @classmethod
    def of(cls, joint: Joint, codec: Codec, arguments: Arguments) -> "Structure":
        plates = {name: plates_of(site) for name, site in joint.sites.items()}
        latent, outcomes = joint.named("latent", "discrete"), joint.outcomes
        frames = {name: site["cond_indep_stack"] for name, site in joint.sites.items()}
        by_row = {plate for name in outcomes for plate in plates[name][:1] if plate}
        by_row |= {f.name for name in outcomes for f in frames[name] if not f.vectorized}
        local = [name for name in latent if by_row & {f.name for f in frames[name]}]
        shape = joint.sites[outcomes[0]]["value"].shape if len(outcomes) == 1 else ()
        rows = shape[0] if shape else len(outcomes)
        seen = (joint.sites[name]["value"] for name in outcomes if codec.target)
        target: Any = joint.arguments.get(codec.target or "", torch.zeros(()))
        plain = all(
            value.flatten().equal(target.to(value).flatten())
            or torch.isin(value, target.to(value)).all()
            for value in seen
        )
        hashes = [fingerprint(arguments | {codec.target or "": None}), fingerprint(arguments)]
        depth = min((len(frames[name]) for name in outcomes), default=0)
        grouped = [name for name in local if len(frames[name]) < depth]
        double = joint.dtype == torch.float64
        known = cls(plates, latent, local, grouped, outcomes, plain, rows, hashes, double)
        return replace(known, jointly=bool(joint.choices), shape=list(target.shape))


@dataclass(frozen=True, eq=False)
class Posterior:
    model: Model
    codec: Codec
    arguments: Arguments | None
    structure: Structure
    draws: dict[str, Tensor]
    """Of each latent and deterministic site: (draws, *shape), one chain after another."""
    params: dict[str, Tensor]
    """On the unconstrained scale."""
    estimates: dict[str, Tensor]
    """The same on their own scales."""
    settings: dict[str, Any]
    history: dict[str, np.ndarray]
    checks: list[Check]
    guide: Model | None = None
    """The user's guide function. If it is amortised, no draws are kept: it makes them anew."""
    guide_params: dict[str, Tensor] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.settings["draws"]

    @property
    def chains(self) -> int:
        return self.settings["members"] if "diverging" in self.history else 1

    @property
    def coords(self) -> dict[str, list[Any]]:
        """A plate that is named after an argument of labels, and is as long, takes its labels."""
        return {
            plate: labels
            for name, drawn in self.draws.items()
            for plate, size in zip(self.structure.plates[name], drawn.shape[1:], strict=True)
            for argument, labels in self.codec.labels.items()
            if plate and plate.startswith(argument) and len(labels) == size
        }

    def chosen(self, count: int, seed: int) -> Tensor:
        """Positions of `count` draws, in order. None repeats before all have been taken."""
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(seed))
        return order.repeat(-(-count // self.count))[:count].sort().values


def parameters_at(joint: Joint, point: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's parameters there: unconstrained, and on their own scales."""
    with holding(joint.inputs, point):
        return {k: v.detach().clone() for k, v in joint.params.items()}, joint.constrained_params()


_GROUPS = ("draws", "params", "estimates", "guide_params")


def contents(posterior: Posterior, include_data: bool) -> Contents:
    groups = {name: getattr(posterior, name) for name in _GROUPS}
    groups["history"] = {
        name: torch.as_tensor(number) for name, number in posterior.history.items()
    }
    if include_data and posterior.arguments is not None:
        arrays = posterior.arguments.keys() - posterior.codec.constants.keys()
        groups["data"] = {name: posterior.arguments[name] for name in arrays}
        for name in (name for name, value in groups["data"].items() if not torch.is_tensor(value)):
            raise DataError(f"Cannot include {name!r}: it is not an array, a number or a word.")
    description = {
        "program": name_of(posterior.model),
        "order": {name: list(groups[name]) for name in _GROUPS},
        "has_data": include_data,
        "codec": asdict(posterior.codec),
        "structure": asdict(posterior.structure),
        "settings": posterior.settings,
        "checks": [asdict(check) for check in posterior.checks],
    }
    tensors = {f"{group}/{k}": v for group, named in groups.items() for k, v in named.items()}
    return Contents(description, tensors, {"model": posterior.model, "guide": posterior.guide})


def site_of_rows(posterior: Posterior) -> str | None:
    """A deterministic site with an entry for each row, which changes if the rows change places."""
    known, arguments = posterior.structure, posterior.arguments or {}
    sizes = {name: draws[0].numel() for name, draws in posterior.draws.items()}
    lengths = [len(x) for x in tree_leaves(arguments) if torch.is_tensor(x) and x.dim()]
    rows = known.rows or max(lengths, default=0)
    names = [name for name in sizes if name not in known.latent and sizes[name] >= rows]
    if not (names and lengths):
        return None

    def rolled(by: int) -> dict[str, Tensor]:
        moved = tree_map_only(Tensor, lambda x: x.roll(by, 0) if x.dim() else x, arguments)
        with isolated(0):
            return Replay(posterior, moved).prior(1)[0]

    try:
        first, second = rolled(1), rolled(2)
    except DataError:  # The model needs its rows in their order, so its sites may well hold them.
        return names[0]
    return next((name for name in names if not first[name].allclose(second[name])), None)


def posterior_from(
    stored: dict[str, Any], tensors: dict[str, Tensor], given: Mapping[str, Any]
) -> Posterior:
    if (model := given.get("model")) is None:
        raise Missing(
            f"This is a fit of your own model, {stored['program']}. "
            "Pass it: zoo.load(path, model=...)."
        )
    draws, params, estimates, learned = (
        {k: tensors[f"{group}/{k}"] for k in stored["order"].get(group, ())} for group in _GROUPS
    )
    if learned and given.get("guide") is None:
        raise Missing(
            f"This fit has a guide of your own, {stored['settings']['guide']}. "
            "Pass it: zoo.load(path, model=..., guide=...)."
        )
    codec = Codec(**stored["codec"])
    try:
        codec.check_takes(model)
    except DataError as error:
        raise Missing(str(error)) from error
    arguments = codec.constants | under("data/", tensors) if stored["has_data"] else None
    history, checks = arrays_under("history/", tensors), [Check(**c) for c in stored["checks"]]
    structure, settings = Structure(**stored["structure"]), stored["settings"]
    if any(len(values) != settings["draws"] for values in draws.values()):
        raise ValueError("its sites differ in their number of draws")
    found = draws, params, estimates, settings, history, checks, given.get("guide"), learned
    return Posterior(model, codec, arguments, structure, *found)


def _stem(name: str) -> str:
    """What the sites of one loop have in common."""
    return re.sub(r"\d+", "", name)


def _shaped(site: Site) -> Any:
    """The site's distribution, with a cell for each of its values."""
    fn = by_cell(site["fn"])
    cells = site["value"].shape[: site["value"].dim() - fn.event_dim]
    return fn.expand(torch.broadcast_shapes(fn.batch_shape, cells))


def _redrawn(site: Site) -> Tensor:
    return _shaped(site).sample() if site["is_observed"] else site["value"]


def _moved_by_both(before: Tensor, *after: Tensor) -> bool:
    if any(each.shape != before.shape for each in after):
        return True
    one, rest = (~each.isclose(before, 1e-9, equal_nan=True) for each in after)
    return bool((one & rest).any())


class _Results(Watcher):
    """Keeps what each operation gave, and the user's line that asked for it."""

    def __init__(self) -> None:
        super().__init__()
        self.values, self.lines = list[Tensor](), list[str]()

    def dispatch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        users = (each for each in walk_stack(None) if is_users(each[0].f_globals.get("__name__")))
        result = func(*args, **kwargs)
        if "empty" not in func.__name__ and (found := next(users, None)):
            for value in tensors_in(result)[:1]:
                self.values.append(value.clone())
                self.lines.append(f" ({Path(found[0].f_code.co_filename).name}, line {found[1]})")
        return result


class Replay(Bound):
    """The training inputs keep every latent. Others are new rows, with latents of their own."""

    def __init__(self, posterior: Posterior, arguments: Arguments) -> None:
        known = posterior.structure
        super().__init__(
            posterior.model, arguments, torch.float64 if known.double else torch.float32
        )
        self._posterior, self._known = posterior, known
        same, unset = fingerprint(arguments) in known.hashes, {posterior.codec.target or "": None}
        if known.coupled and fingerprint(arguments | unset) != known.hashes[0]:
            raise DataError(
                f"A row's answer depends on the other rows' {listing(known.coupled)}"
                f"{known.coupled_at}, as when a model standardises, sums or correlates them. So "
                "new rows would not be treated as the training rows were. Compute such inputs "
                "outside the model, or fit with the new rows added and their outcomes masked, and "
                "call `predict()`."
            )
        kept = (n for n in known.latent if same or n not in known.local or n in known.grouped)
        self._held = {k: posterior.draws[k][0].clone() for k in kept if k in posterior.draws}
        self._level = torch.tensor(0.5, dtype=self.dtype)
        with self.explaining():  # which also makes the parameters
            self.check(self._set)
        found = {name: value.shape for name, value in self.params.items()}
        wanted = {name: value.shape for name, value in posterior.params.items()}
        changed = {name for name, _ in found.items() ^ wanted.items()}
        # With no data, `obs_mask` makes one site where it made two.
        lost = {n for n in self._held if n not in self.sites and not n.endswith("_unobserved")}
        if changed := changed | lost:
            raise DataError(
                f"This model differs from the fitted one in {listing(sorted(changed))}."
            )
        self.outcomes = [name for name in self.sites if self._is_outcome(name)]
        if not self.outcomes:
            raise DataError(f"On this data the model has no site {listing(known.outcomes)}.")
        self.by_position = None if same else self._kept_by_position()
        self.inputs = [self._level, *self._held.values(), *(self.params[name] for name in wanted)]

    def _is_outcome(self, name: str) -> bool:
        known = self._known
        if role(self.sites[name]) in ("deterministic", "factor"):
            return False
        # A loop over more rows makes more sites, and `obs_mask` with no data makes one of two.
        stems = {_stem(outcome.removesuffix("_observed")) for outcome in known.outcomes}
        new = name not in known.plates or f"{name}_observed" in known.outcomes
        return name in known.outcomes or (new and _stem(name) in stems)

    def _kept_by_position(self) -> str | None:
        """A site that looks as if it belonged to the rows, though no plate says so."""
        rows, now = self._known.rows, self.sites
        reused = [n for n, v in self._held.items() if n in now and v.shape == now[n]["value"].shape]
        looped = Counter(map(_stem, reused))
        per_row = (n for n in reused if rows in (*self._held[n].shape, looped[_stem(n)]))
        return next(per_row, None) if rows > 1 else None

    def _set(self, site: Site) -> None:
        name, shape = site["name"], site["fn"].shape()
        if site["is_observed"]:
            return
        site["infer"] = site["infer"] | {"enumerate": None}
        if name not in self._held:
            if name not in self._known.plates and _stem(name) not in map(_stem, self._known.plates):
                raise DataError(f"The model has a site, {name!r}, that the fit knows nothing of.")
            return
        value = self._held[name]
        if value.shape == shape:
            site["value"] = value
        elif name not in self._known.grouped:
            site["value"] = self._resized(site, value)

    def _resized(self, site: Site, value: Tensor) -> Tensor:
        """Groups are known by their positions. One that training lacked is drawn from its prior."""
        shape, rows = site["fn"].shape(), self._known.rows
        axes = range(len(shape) - elementwise(site["fn"]).event_dim)
        pairs = enumerate(zip(value.shape, shape, strict=False))
        stuck = (at not in axes or old == rows for at, (old, new) in pairs if old != new)
        if len(shape) != value.dim() or any(stuck):
            raise DataError(
                f"The site {site['name']!r} had the shape {tuple(value.shape)} in training, and "
                f"has {tuple(shape)} now. If each row has its own, put it in the plate of the "
                "outcome. If the rows share it, predict inside the model with `pyro.deterministic`."
            )
        shared = tuple(slice(min(sizes)) for sizes in zip(value.shape, shape, strict=True))
        if all(old >= new for old, new in zip(value.shape, shape, strict=True)):
            return value[shared]
        drawn = site["fn"].sample().to(value)
        drawn[shared] = value[shared]
        return drawn

    def _points(self, which: Tensor) -> Tensor:
        """The values of `inputs` at these draws."""
        count, posterior = len(which), self._posterior
        generator = torch.Generator().manual_seed(0)
        levels = (torch.randperm(count, generator=generator).double() + 0.5) / count
        parts = [levels, *(posterior.draws[name][which] for name in self._held)]
        parts += [value.expand(count, *value.shape) for value in posterior.params.values()]
        return torch.cat([part.double().reshape(count, -1) for part in parts], 1)

    def coupled(self) -> dict[str, str]:
        """The inputs and latent sites that a row reads in other rows, each with the model's line.

        Earlier outcomes are not counted: a model that reads them predicts one step ahead.
        """
        target = str(self._posterior.codec.target)
        rows = len(torch.atleast_1d(self.arguments[target]))
        values = {name: value for name, value in self.arguments.items() if name != target}
        local = {name: value for name, value in self._held.items() if name in self._known.local}
        with (
            holding(self.inputs, self._points(torch.arange(1))[0]),
            self.running(),
            torch.no_grad(),
        ):
            found = {
                name: self._mixes(store, name, rows)
                for store, named in ((self.arguments, values), (self._held, local))
                for name, value in named.items()
                if torch.is_tensor(value) and rows in value.shape
            }
        return {name: line for name, line in found.items() if line is not None}

    def _mixes(self, store: dict[str, Tensor], name: str, rows: int) -> str | None:
        """Where, if some cell's score moves both with one row of this input and with the rest."""
        whole = store[name]
        axis = whole.shape.index(rows)

        def scores(order: Tensor, watcher: Any = None) -> Tensor:
            with patch.dict(store, {name: whole.index_select(axis, order)}), watcher or ExitStack():
                sites = sites_of(self.trace(self._set))
            scored = (sites[each] for each in (*self.outcomes, *self._known.local))
            return torch.cat([by_cell(s["fn"]).log_prob(s["value"]).flatten() for s in scored])

        table, every = whole.movedim(axis, 0).reshape(rows, -1).double(), torch.arange(rows)
        furthest = int((table - table[rows // 2]).abs().nansum(1).argmax())
        # The model is the user's, and may raise anything on rows that are all alike.
        with suppress(Exception):
            for row, other in ((rows // 2, furthest), (furthest, rows // 2)):
                orders = every, every.where(every != row, other), torch.full((rows,), row)
                if _moved_by_both(*map(scores, orders)):
                    runs = [_Results() for _ in orders]
                    for order, run in zip(orders, runs, strict=True):
                        scores(order, run)
                    steps = zip(runs[0].lines, *(run.values for run in runs), strict=False)
                    return next((line for line, *values in steps if _moved_by_both(*values)), "")
        return None

    def prior(self, count: int) -> tuple[dict[str, Tensor], Tensor]:
        """Draws of the sites and the outcomes, with each latent that is not held from its prior."""

        def reader() -> dict[str, Tensor]:
            sites = sites_of(self.trace(self._set))
            found = {n: site["value"] for n, site in sites.items() if n in self._posterior.draws}
            return found | {"": joined([_redrawn(sites[name]) for name in self.outcomes])}

        found = self.read(self._points(torch.arange(count)), reader)
        return found, found.pop("")

    def log_prior(self, which: Tensor) -> dict[str, Tensor]:
        """Of each latent site at these draws, given its parents."""

        def reader() -> dict[str, Tensor]:
            sites = sites_of(self.trace(self._set))
            return {k: s["fn"].log_prob(s["value"]) for k, s in sites.items() if k in self._held}

        return self.read(self._points(which), reader) if self._held else {}

    def _outcomes(self) -> list[Site]:
        nodes = self.trace(self._set).nodes
        return [nodes[name] for name in self.outcomes]

    @property
    def observed(self) -> Tensor:
        """With NaN under a mask."""
        values, kept = joined([self.sites[name]["value"] for name in self.outcomes]), self.counted
        return values.double().where(kept[(..., *[None] * (values.dim() - kept.dim()))], torch.nan)

    @property
    def counted(self) -> Tensor:
        """Which cells of the log likelihood are data, and not under a mask."""
        return joined([counted(self.sites[name]) for name in self.outcomes])

    @property
    def dims(self) -> list[str | None]:
        first, *others = self.outcomes
        return [] if others else plates_of(self.sites[first])

    def sample(self, which: Tensor) -> Tensor:
        """Each outcome drawn afresh, given whatever the model observed before it."""
        found = self.read(
            self._points(which), lambda: {"": joined([*map(_redrawn, self._outcomes())])}
        )
        return found[""]

    def summaries(self, which: Tensor) -> dict[str, Tensor]:
        """At each draw: the outcomes' `mean`, `variance`, a `value`, and any classes' `probs`."""

        def reader() -> dict[str, Tensor]:
            found = [_summaries(_shaped(site), self._level) for site in self._outcomes()]
            shared = [key for key in found[0] if all(key in site for site in found)]
            return {key: joined([site[key] for site in found]) for key in shared}

        return self.read(self._points(which), reader)

    def log_likelihood(self, which: Tensor) -> Tensor:
        """Of each cell, unscaled, with the cell's own discrete sites summed out. NaN if masked."""
        summed = [
            n for n in self._known.local if n in self.sites and role(self.sites[n]) == "discrete"
        ]

        def set_site(site: Site) -> None:
            if site["name"] in summed:
                site["infer"] = site["infer"] | {"enumerate": "parallel", "expand": False}
            else:
                self._set(site)

        def reader() -> dict[str, Tensor]:
            sites = sites_of(self.trace(set_site, self.enumerated))
            scores = {
                n: by_cell(sites[n]["fn"]).log_prob(sites[n]["value"])
                for n in (*summed, *self.outcomes)
            }
            if not summed:
                return {"": joined(list(scores.values()))}
            total: Any = sum(scores.values())
            return {"": total.flatten(0, -1 - self.nesting).logsumexp(0)}

        stacks = {self.sites[name]["cond_indep_stack"] for name in (*summed, *self.outcomes)}
        if summed and (len(self.outcomes) > 1 or len(stacks) > 1 or self._known.jointly):
            summed = []
        return self.read(self._points(which), reader)[""].where(self.counted, torch.nan)


def _moments(fn: Any) -> tuple[Tensor, Tensor]:
    if isinstance(t := elementwise(fn), torch.distributions.StudentT):  # torch's cannot be traced
        variance = t.scale.square() * t.df / (t.df - 2).clamp(min=0)
        return t.loc.expand(fn.shape()), variance.expand(fn.shape())
    return fn.mean, fn.variance


def _summaries(fn: Any, level: Tensor) -> dict[str, Tensor]:
    """Cells share the quantile of their values where they can, so that none depends on another."""
    plain, found = elementwise(fn), {}
    try:
        value = plain.icdf(level).expand(fn.shape())
    except NotImplementedError:
        value = fn.sample().to(level)
    try:
        mean, variance = _moments(fn)
    except NotImplementedError:
        mean, variance = value, torch.zeros_like(value)
    if isinstance(plain, torch.distributions.Bernoulli):
        found["probs"] = torch.stack([1 - mean, mean], -1)
    elif isinstance(plain, torch.distributions.Categorical):
        found["probs"] = probs = plain.probs.expand(*fn.shape(), -1)
        codes = torch.arange(probs.shape[-1]).to(probs)
        variance = probs @ codes.square() - (mean := probs @ codes).square()
    return found | {"value": value, "mean": mean, "variance": variance}
