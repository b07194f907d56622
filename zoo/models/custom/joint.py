"""Running a user's model: with its arguments, as a density, and with its mistakes named.

A point of the density holds each continuous latent site on its unconstrained scale, then each
`pyro.param`. Discrete latent sites are summed out.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import infer_discrete
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import biject_to
from torch.utils._pytree import tree_map_only

from guides.base import Site, is_real
from zoo.compile.batched import Batched, unflatten
from zoo.compile.modes import ConstantTracker
from zoo.compile.tracing import place
from zoo.core.handlers import elementwise, sites_of
from zoo.data.spelling import listing
from zoo.errors import DataError, require
from zoo.models.custom.arguments import Arguments, Model, parameters
from zoo.models.custom.centring import Evidence, bijection
from zoo.runtime.isolation import precision


def failure(error: Exception, site: str, arguments: dict[str, Any]) -> DataError:
    """`site` says where the run was, such as "in the site 'y'"."""
    cause = " ".join(str(error).split("Trace Shapes")[0].split()).split(" tensor(")[0][:300]
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    hint = "The data has " + ", ".join(f"{k} {tuple(v.shape)}" for k, v in tensors.items()) + "."
    if missing := [name for name, value in tensors.items() if value.isnan().any()]:
        hint = (
            f"Values are missing (NaN) in {listing(missing)}: fill them, or leave those rows out."
        )
    elif "NoneType" in cause and (unset := [k for k, v in arguments.items() if v is None]):
        hint = f"It was run without {listing(unset)}: let it take None, or pass that too."
    elif "Long" in cause or "long" in cause:
        hint = "Whole numbers arrive as torch.long, for use as indices, and others as floats."
    return DataError(
        f"The model failed {site}{place(error)}. {type(error).__name__}: {cause.rstrip('.:')}. "
        + hint * bool(arguments)
    )


def check_observed(site: Site) -> None:
    name, fn, value = site["name"], site["fn"], site["value"]
    shapes = f"has data of shape {tuple(value.shape)}, but a distribution of {tuple(fn.shape())}"
    try:
        stretched = math.prod(np.broadcast_shapes(value.shape, fn.shape())) > value.numel() > 1
    except ValueError:
        raise DataError(f"The site {name!r} {shapes}. Check its plates.") from None
    if stretched:
        raise DataError(
            f"The site {name!r} {shapes}, so each value would be counted many times. Give them "
            "one shape, such as with `.squeeze(-1)`."
        )
    unknown = fn.support is None or torch.distributions.constraints.is_dependent(fn.support)
    if unknown or vars(elementwise(fn)).get("_validate_args") is False:  # The user allows anything.
        return
    outside: Tensor = ~elementwise(fn).support.check(value)
    if outside.any():
        at = tuple(outside.nonzero()[0].tolist())
        shown = value.expand(*outside.shape, *elementwise(fn).event_shape)[at].tolist()
        raise DataError(
            f"The site {name!r} observes {shown} at position {list(at)}, which is outside the "
            f"support of its {type(elementwise(fn)).__name__}: {elementwise(fn).support}."
        )


Sites = dict[str, Site]

_PLATE = pyro.plate.__init__
_FEWEST_LOCAL = 100
"""Entries of a plate. In a smaller one, each is judged as strictly as a global site."""


def role(site: Site) -> str:
    """One of "latent", "discrete", "deterministic", "observed" and "factor"."""
    fn = elementwise(site["fn"])
    if isinstance(fn, dist.Delta | dist.Unit):
        return "factor" if isinstance(fn, dist.Unit) else "deterministic"
    return "observed" if site["is_observed"] else "discrete" if fn.support.is_discrete else "latent"


def by_cell(fn: Any) -> Any:
    """The distribution with a batch axis, if `to_event` has made one event of all the data."""
    whole = isinstance(fn, torch.distributions.Independent) and not fn.batch_shape
    return fn.base_dist.to_event(fn.reinterpreted_batch_ndims - 1) if whole else fn


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Several sites as one outcome: a row for each if they are alike, and else all their cells."""
    if len(parts) == 1:
        return torch.atleast_1d(parts[0])
    if len({part.shape for part in parts}) == 1:
        return torch.stack(list(parts))
    return torch.cat([part.flatten() for part in parts])


def plates_of(site: Site) -> list[str | None]:
    """For each axis of the site's value, the name of its plate."""
    shape = site["value"].shape
    # `pyro.deterministic` makes an event of its whole value, even in a plate.
    whole = role(site) == "deterministic" and site["fn"].event_dim == len(shape)
    events = 0 if whole else site["fn"].event_dim
    frames = {f.dim - events: f for f in site["cond_indep_stack"] if f.vectorized}
    found = ((frames.get(axis), shape[axis]) for axis in range(-len(shape), 0))
    return [frame.name if frame and frame.size == size else None for frame, size in found]


def counted(site: Site) -> Tensor:
    """Which cells of an observed site no mask leaves out."""
    fn, masks = by_cell(site["fn"]), [site["mask"]]
    masks += [fn._mask] if isinstance(fn, dist.MaskedDistribution) else []
    found = torch.ones(site["value"].shape[: site["value"].dim() - fn.event_dim], dtype=torch.bool)
    return reduce(
        torch.logical_and, (torch.as_tensor(mask) for mask in masks if mask is not None), found
    )


def scorable(site: Site, dtype: torch.dtype) -> Tensor:
    """As floats, which torch needs. A masked NaN is filled, or it would spoil the gradient."""
    value = site["value"] if site["value"].is_floating_point() else site["value"].to(dtype)
    support = elementwise(site["fn"]).support
    masked = site["mask"] is not None or isinstance(site["fn"], dist.MaskedDistribution)
    if not masked or site["fn"].event_dim or any(map(torch.is_tensor, vars(support).values())):
        return value
    inside = support.check(value) & value.isfinite()
    filler = value.flatten()[inside.flatten().long().argmax()]
    scored = counted(site)
    return value.where(inside | scored, filler) if inside.shape == scored.shape else value


class Setting(Messenger):
    """Hands each random site to `set_site`, and knows how far the run has come."""

    def __init__(self, set_site: Callable[[Site], Any]) -> None:
        super().__init__()
        self._set_site, self.where = set_site, "before its first site"

    def _pyro_sample(self, msg: Site) -> None:
        if not site_is_subsample(msg):
            self.where = f"in the site {msg['name']!r}"
            if msg["is_observed"]:
                msg["value"] = torch.as_tensor(msg["value"])
            if role(msg) != "deterministic":
                self._set_site(msg)

    def _pyro_post_sample(self, msg: Site) -> None:
        if not site_is_subsample(msg):
            self.where = f"after the site {msg['name']!r}"


class Bound:
    """A user's model together with the arguments that it is called with.

    `Joint` runs it to score a point, and `Replay` to predict at a fit's draws. Either runs it with
    a private parameter store and precision, so that the user's stay as they were, and takes every
    plate whole. Use `isolated`.
    """

    inputs: list[Tensor]
    """What a run reads, and a point holds end to end."""

    def __init__(self, model: Model, arguments: Arguments, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.arguments: Arguments = tree_map_only(
            Tensor, lambda given: given.to(dtype) if given.is_floating_point() else given, arguments
        )
        self._store: Any = None
        self.sites: Sites = {}
        """Of its last checked run."""
        self.subsampled: dict[str, tuple[int, int]] = {}
        """The size and the `subsample_size` of each plate that has asked for one."""
        self._batch: dict[str, tuple[int, Tensor]] = {}

    @property
    def params(self) -> dict[str, Tensor]:
        """Each `pyro.param` and parameter of a module, on the unconstrained scale."""
        return self._store["params"]

    @property
    def nesting(self) -> int:
        frames = (f for site in self.sites.values() for f in site["cond_indep_stack"])
        return max((-frame.dim for frame in frames if frame.vectorized), default=0)

    def constrained_params(self) -> dict[str, Tensor]:
        with self.running():
            return {name: pyro.get_param_store()[name].detach().clone() for name in self.params}

    def named(self, *roles: str) -> list[str]:
        return [name for name, site in self.sites.items() if role(site) in roles]

    def is_local(self, name: str) -> bool:
        """Whether the site is one of very many alike, of which none is an answer in itself."""
        site = self.sites[name]
        sizes = [frame.size for frame in site["cond_indep_stack"]]
        sizes += [site["value"].numel()] * (role(site) == "deterministic")
        return max(sizes, default=0) >= _FEWEST_LOCAL

    @contextmanager
    def running(self, validate: bool = False) -> Iterator[None]:
        def whole(
            plate: Any,
            name: str,
            size: Any = None,
            subsample_size: Any = None,
            *rest: Any,
            **named: Any,
        ) -> None:
            if subsample_size and subsample_size < size:
                self.subsampled[name] = int(size), int(subsample_size)
            if name in self._batch:
                size, named["subsample"] = self._batch[name]
            _PLATE(plate, name, size, None, *rest, **named)

        with (
            # A plate fixes the length of its subsample before any handler hears of it.
            patch.object(pyro.plate, "__init__", whole),
            pyro.get_param_store().scope(self._store) as self._store,
            precision(self.dtype),
            pyro.validation_enabled(validate),
        ):
            yield

    def trace(self, set_site: Callable[[Site], Any], around: Any = None) -> poutine.Trace:
        """One run under `running`. `around` wraps the model, as `infer_discrete` does."""
        self._setting = Setting(set_site)

        def call() -> None:
            with self._setting:
                self.model(**self.arguments)

        with poutine.trace() as tracer:
            (call if around is None else around(call))()
        trace = prune_subsample_sites(tracer.trace)
        for site in sites_of(trace).values():
            if role(site) == "observed":
                site["value"] = scorable(site, self.dtype)
        return trace

    def enumerated(self, call: Callable[[], None]) -> Any:
        return poutine.enum(call, -1 - self.nesting)

    @contextmanager
    def explaining(self, doing: str = "", validate: bool = True) -> Iterator[None]:
        """With Pyro's validation on, and any failure as a `DataError` that says where it was."""
        try:
            with self.running(validate), torch.no_grad():
                yield
        except DataError:
            raise
        except Exception as error:  # the model is the user's, and may raise anything
            raise failure(error, self._setting.where + doing, self.arguments) from error

    def check(self, set_site: Callable[[Site], Any]) -> None:
        """Run it, and keep its sites. Under `explaining`."""
        self.sites = sites_of(self.trace(set_site))
        for name in self.named("observed"):
            self._setting.where = f"in the site {name!r}"
            check_observed(self.sites[name])
            self.sites[name]["fn"].log_prob(self.sites[name]["value"])

    def read(self, points: Tensor, reader: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """What `reader` finds in a run at each point, with a first axis for the points."""
        names: list[str] = []

        def at() -> list[Tensor]:
            with self.running(), torch.no_grad():
                found = reader()
            names[:] = found
            return [result.detach() for result in found.values()]

        results = Batched(at, self.inputs, points[0], self.dtype)(points)
        return dict(zip(names, results, strict=True))


_TRIES = 20
"""Random starts before a model is refused. Bounds that move with the point need several."""
_CHOICES = 6
"""Random values of the discrete sites that test their sum. Fewer may all miss a coupling."""
_MOST_JOINT = 1024
"""Joint values of coupled discrete sites. The model runs at every one of them for each gradient."""


def _free_shape(site: Site) -> torch.Size:
    try:
        return torch.Size(biject_to(site["fn"].support).inverse_shape(site["fn"].shape()))
    except NotImplementedError:
        raise DataError(
            f"The site {site['name']!r} has a support, {site['fn'].support}, that torch cannot "
            "map onto the real numbers. Sample something simpler, and build it from that."
        ) from None


def _prior_draws(site: Site, count: int) -> Tensor:
    """On the unconstrained scale. An improper prior has none, and gives numbers from −2 to 2."""
    try:
        draws = bijection(site).inv(site["fn"].sample((count,)))
    except NotImplementedError:
        draws = 4 * torch.rand(count, *_free_shape(site)) - 2
    return draws.nan_to_num(0.0, 30.0, -30.0).to(torch.get_default_dtype())


def _near_the_prior(from_zero: bool, site: Site) -> Tensor:
    """At random: about zero as far as the prior allows, or else in the prior's middle half."""
    shape = _free_shape(site)
    draws = _prior_draws(site, max(8, min(100, 10**6 // (1 + shape.numel())))).sort(0).values
    low, high = draws[len(draws) // 4], draws[-len(draws) // 4]
    if not from_zero:
        return low + (high - low) * torch.rand(shape)
    spread = (high - low).clamp(max=2) / math.prod(shape[1:]) ** 0.5
    return torch.zeros(shape).clamp(draws[0], draws[-1]) + spread * (2 * torch.rand(shape) - 1)


class _Placing:
    """Sets each continuous site from its unconstrained value, and sums the log Jacobians."""

    def __init__(
        self,
        choose: Callable[[Site], Tensor],
        masks: Mapping[str, Tensor] | None = None,
        evidence: Mapping[str, Evidence] | None = None,
        choice: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Given `masks`, of the observed cells that count, it enumerates the discrete sites.

        Those in `choice` take that value instead.
        """
        self._choose, self._masks = choose, masks
        self._evidence, self._choice = evidence or {}, choice or {}
        self.free: dict[str, Tensor] = {}
        self.jacobian: Any = 0.0

    def __call__(self, site: Site) -> None:
        if site["is_observed"]:
            if (mask := (self._masks or {}).get(site["name"])) is not None:
                site["fn"] = by_cell(site["fn"])
                site["mask"] = mask & (site["mask"] is None or site["mask"])
            return
        if role(site) == "discrete":
            if site["name"] in self._choice:
                site["value"] = self._choice[site["name"]]
                site["infer"] = site["infer"] | {"enumerate": None}
            elif self._masks is not None:
                site["infer"] = site["infer"] | {"enumerate": "parallel", "expand": False}
            return
        site["infer"] = site["infer"] | {"evidence": self._evidence.get(site["name"])}
        free, transform = self._choose(site), bijection(site)
        self.free[site["name"]], site["value"] = free, transform(free)
        if site["infer"]["evidence"] or not is_real(site):
            self.jacobian = (
                self.jacobian + transform.log_abs_det_jacobian(free, site["value"]).sum()
            )
        if torch.is_tensor(site["mask"]):  # or a masked entry would have a flat density
            site["mask"] = None


class _Lineage(ConstantTracker):
    """Only follows where values come from."""

    def pin(self, *args: Any) -> None:
        pass


class Joint(Bound):
    """log p(latent sites, data) of a user's model, at the point that its `inputs` hold.

    Making it runs the model with Pyro's validation, to find its sites and any mistake. `free` then
    has each continuous latent site on its unconstrained scale.
    """

    def __init__(
        self, model: Model, arguments: Arguments, target: str | None, dtype: torch.dtype
    ) -> None:
        super().__init__(model, arguments, dtype)
        self.masks: dict[str, Tensor] = {}
        """Which cells of an observed site count, if some are held out."""
        self.evidence: dict[str, Evidence] = {}
        """For the sites that are recentred."""
        self.choices: dict[str, Tensor] = {}
        """Every joint value of the discrete sites, if they cannot be summed one entry at a time."""
        with _Lineage(()) as lineage:
            found = self._sound_start()
        self.free = {name: value.clone().requires_grad_() for name, value in found.items()}
        self.inputs = [*self.free.values(), *self.params.values()]
        self.outcomes = [
            name
            for name in self.named("observed")
            if not target
            or id(self.arguments[target]) in (lineage.behind(self.sites[name]["value"]) or ())
        ]
        """The sites that observe the target, or with no target all that observe anything."""
        self._check_fittable()

    @classmethod
    def of(cls, model: Model, arguments: Arguments, target: str | None, single: bool) -> "Joint":
        """In double precision, unless the model holds single-precision matrices of its own."""
        try:
            return cls(model, arguments, target, torch.float32 if single else torch.float64)
        except DataError as error:
            if not _mixes_precision(error):
                raise
        return cls(model, arguments, target, torch.float32)

    def hold_out(self, rows: Any) -> None:
        """Leave these positions along the outcome's first axis out of the density."""
        sites = (self.sites[name] for name in self.outcomes)
        like = [by_cell(site["fn"]).log_prob(site["value"]).long() for site in sites]
        kept = torch.ones(sum(map(torch.numel, like)), dtype=torch.bool)
        cells = unflatten(torch.arange(len(kept)), like)
        kept[joined(cells)[rows]] = False
        self.masks = {
            name: kept[numbers] for name, numbers in zip(self.outcomes, cells, strict=True)
        }

    def changed(self, **attributes: Any) -> "Joint":
        vars(twin := copy.copy(self)).update(attributes)
        return twin

    def hierarchical(self) -> Sites:
        """The continuous sites at the present `inputs`, less those with a discrete parent."""
        if self.choices:
            return {}
        with self.running(), torch.enable_grad():
            sites = sites_of(self.trace(self._placing(), self.enumerated))
        return {
            k: sites[k] for k in self.free if sites[k]["fn"].shape() == self.sites[k]["fn"].shape()
        }

    def point(self) -> Tensor:
        return torch.cat([part.detach().double().flatten() for part in self.inputs])

    def scattered(self, count: int, init: Mapping[str, Any]) -> Tensor:
        """Draws (count, size) from each site's prior, given its parents' values in `free`.

        In a quarter of them, the sites that `init` names have its values instead.
        """
        if unknown := sorted(init.keys() - self.free.keys()):
            raise DataError(
                f"init has {listing(unknown)}, but the continuous latent sites are "
                f"{listing(self.free)}."
            )

        def given(site: Site) -> Tensor:
            name, fn = site["name"], site["fn"]
            if name not in init:
                return self.free[name]
            value = torch.as_tensor(init[name], dtype=self.dtype).expand(fn.shape())
            require(
                f"init[{name!r}]", init[name], fn.support.check(value).all(), f"in {fn.support}"
            )
            return bijection(site).inv(value)

        with self.explaining(", at `init`" * bool(init)):
            sites = self.trace(placing := _Placing(given, evidence=self.evidence)).nodes
            draws = {name: _prior_draws(sites[name], count) for name in self.free}
        for name in init:
            draws[name][::4] = placing.free[name]
        columns = (drawn.reshape(count, -1) for drawn in draws.values())
        return torch.cat([torch.zeros(count, 0), *columns], 1).double()

    def drawn(self) -> Tensor:
        """A point from the prior, with each site drawn given the draws of its parents."""
        placing = _Placing(lambda site: biject_to(site["fn"].support).inv(site["fn"].sample()))
        with self.explaining(", while drawing from the prior"):
            self.trace(placing)
        parts = [*(placing.free[name] for name in self.free), *self.params.values()]
        return torch.cat([part.detach().double().flatten() for part in parts])

    def _sound_start(self) -> dict[str, Tensor]:
        errors = []
        for attempt in range(_TRIES):
            placing = _Placing(partial(_near_the_prior, attempt % 4 != 3))
            try:
                with self.explaining():
                    self.check(placing)
                    self._check_finite()
                return placing.free
            except DataError as error:
                errors.append(error)
                if not isinstance(error.__cause__, ValueError | torch.linalg.LinAlgError | None):
                    break  # no other start would help
        raise errors[0]

    def _check_finite(self) -> None:
        for name in self.named("latent", "observed", "factor"):
            site = self.sites[name]
            total = scale_and_mask(site["fn"].log_prob(site["value"]), 1.0, site["mask"]).sum()
            if not total.isfinite():
                raise DataError(
                    f"The site {name!r} has a log density of {total.item()} wherever the fit "
                    "tried to start. Check its data and its distribution."
                )

    def _check_fittable(self) -> None:
        unset = [name for name in parameters(self.model)[0] if self.arguments.get(name) is None]
        lacking = f" The data lacks {listing(unset)}." * bool(unset)
        if unset and self.sites and not self.named("observed", "factor"):
            raise DataError(f"No site is observed, not even {list(self.sites)[-1]!r}.{lacking}")
        if not self.inputs:
            raise DataError("The model has no continuous latent site and no parameter to fit.")
        for name in (discrete := self.named("discrete")):
            if not self.sites[name]["fn"].has_enumerate_support:
                raise DataError(
                    f"The site {name!r} is discrete and unobserved, with too many values to sum "
                    f"over.{lacking} Observe it, or give it a finite or continuous distribution."
                )
        if not discrete:
            return
        doing = f", while summing over {listing(discrete)}"
        try:
            with self.explaining(doing):
                self._check_independent(discrete)
                self._total(1.0)
        except DataError as error:
            self.choices = _joint_values({name: self.sites[name]["fn"] for name in discrete})
            if not self.choices or _mixes_precision(error):
                raise
            with self.explaining(doing, validate=False):
                self._totals(1.0)

    def _check_independent(self, discrete: list[str]) -> None:
        """Refuse discrete sites whose entries cannot be summed over one at a time.

        Enumeration gives all the entries of a plate the same value at once. That is right only if
        each cell of a later site reads its own entry alone. If so, the score of any mixed choice
        of values can be looked up in the enumerated run, and a plain run must agree with it.
        """
        summed = sites_of(self.trace(self._placing(), self.enumerated))
        for _ in range(_CHOICES):
            picks, chosen = {}, {}
            for name in discrete:
                fn, support = self.sites[name]["fn"], summed[name]["value"]
                picks[name] = torch.randint(len(support), fn.batch_shape)
                chosen[name] = support.reshape(-1, *fn.event_shape)[picks[name]]
            plain = self.trace(self._placing(), partial(poutine.condition, data=chosen)).nodes
            by_axis: dict[int, Site] = {}  # A Markov chain uses an axis again.
            for name, site in summed.items():
                by_axis |= {site["infer"]["_enumerate_dim"]: site} if name in picks else {}
                if role(site) != "deterministic" and not _agrees(site, plain[name], by_axis, picks):
                    raise DataError(
                        f"The site {name!r} reads several entries of the discrete "
                        f"{listing(each['name'] for each in by_axis.values())} together, or reads "
                        "them outside their plate, so they cannot be summed out one at a time, and "
                        f"they have over {_MOST_JOINT:,} joint values. Use a continuous prior, "
                        "such as the horseshoe."
                    )

    def _placing(self, choice: Mapping[str, Tensor] | None = None) -> _Placing:
        def held(site: Site) -> Tensor:
            free, shape = self.free.get(site["name"]), _free_shape(site)
            # Enumerating a site's parents adds axes on the left.
            if free is None or free.shape != shape[summed * (len(shape) - free.dim()) :]:
                raise _changing(site["name"])
            return free

        summed = bool(self.named("discrete"))
        return _Placing(held, self.masks, self.evidence, choice)

    def _totals(self, likelihood_scale: float, jacobian: bool = True) -> Tensor:
        """At each of the `choices`."""
        return torch.vmap(partial(self._total, likelihood_scale, jacobian))(self.choices)

    def _total(self, likelihood_scale: float, jacobian: bool = True, choice: Any = None) -> Tensor:
        trace = self.trace(placing := self._placing(choice), None if choice else self.enumerated)
        inside = []
        for name, site in sites_of(trace).items():
            if role(site) == "deterministic":
                trace.remove_node(name)
            elif site["is_observed"]:
                site["scale"] = site["scale"] * likelihood_scale
                inside += _inside(site)
        for name in self.free.keys() - placing.free.keys():
            raise _changing(name)
        sums = TraceEinsumEvaluator(
            trace, bool(self.named("discrete")) and not choice, self.nesting
        )
        total = sums.log_prob(trace) + jacobian * placing.jacobian
        return total.where(torch.stack(inside).all(), -torch.inf) if inside else total

    def log_density(self, likelihood_scale: float, jacobian: bool) -> tuple[Tensor, Tensor]:
        """And its gradient, at the values that `inputs` hold."""
        with self.running(), torch.enable_grad():
            how = likelihood_scale, jacobian
            total = self._totals(*how).logsumexp(0) if self.choices else self._total(*how)
            if not total.requires_grad:
                total = total + 0 * self.inputs[0].sum()
            grads = torch.autograd.grad(total, self.inputs, materialize_grads=True)
        return total.detach().double(), torch.cat([grad.flatten() for grad in grads]).double()

    def values(self, points: Tensor, discrete: bool = True) -> dict[str, Tensor]:
        """Of the latent and deterministic sites at each point, on their own scales.

        Discrete sites are drawn from their posterior, or else left out with all that may need them.
        """
        summed = bool(self.named("discrete"))
        names = self.named("latent", *("discrete", "deterministic") * (discrete or not summed))
        around = partial(infer_discrete, first_available_dim=-1 - self.nesting)

        def reader() -> dict[str, Tensor]:
            if self.choices:  # The Gumbel trick, since a graph cannot read a drawn index.
                totals = self._totals(1.0)
                at = (totals - (-torch.rand_like(totals).log()).log()).argmax(0, keepdim=True)
                nodes = self.trace(
                    self._placing({k: v[at][0] for k, v in self.choices.items()})
                ).nodes
            else:
                nodes = self.trace(
                    self._placing(), around if summed and discrete else self.enumerated
                ).nodes
            return {name: nodes[name]["value"] for name in names}

        found = self.read(points, reader) if names else {}
        return {k: v.reshape(-1, *self.sites[k]["value"].shape) for k, v in found.items()}


def _mixes_precision(error: DataError) -> bool:
    return bool(re.search("[Dd]ouble|float64", str(error.__cause__)))


def _joint_values(fns: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each site's part (count, *shape) in every joint value of them all, or none if too many."""
    supports = [fn.enumerate_support(False).reshape(-1, *fn.event_shape) for fn in fns.values()]
    sizes = [fn.batch_shape.numel() for fn in fns.values()]
    cells = np.repeat([len(support) for support in supports], sizes)
    if np.log2(cells).sum() > math.log2(_MOST_JOINT):
        return {}
    parts = zip(fns, supports, torch.tensor([*np.ndindex(*cells)]).split(sizes, 1), strict=True)
    return {name: support[pick].view(-1, *fns[name].shape()) for name, support, pick in parts}


def _agrees(site: Site, plain: Site, by_axis: dict[int, Site], picks: dict[str, Tensor]) -> bool:
    """Whether its enumerated scores, at each discrete entry's pick, are those of the plain run."""
    scores = site["fn"].log_prob(site["value"])
    for axis, parent in by_axis.items():
        if scores.dim() >= -axis and scores.shape[axis] > 1:
            plates = {frame.name for frame in site["cond_indep_stack"]}
            if any(f.vectorized and f.name not in plates for f in parent["cond_indep_stack"]):
                return False
            pick = picks[parent["name"]]
            scores = scores.take_along_dim(pick[(None,) * (scores.dim() - pick.dim())], axis)
    expected = plain["fn"].log_prob(plain["value"]).to(scores)
    return torch.allclose(scores, expected, 1e-4, 1e-4, equal_nan=True)


def _inside(site: Site) -> list[Tensor]:
    """Whether the data is within bounds that move with the point, which `log_prob` may not ask."""
    support = elementwise(site["fn"]).support
    moves = any(getattr(bound, "requires_grad", False) for bound in vars(support).values())
    return [support.check(site["value"]).all()] if moves and site["mask"] is None else []


def _changing(name: str) -> DataError:
    return DataError(
        f"The model has the site {name!r} at some values of its latents and not at others, or "
        "changes its shape. Sample every site in every run, and choose with `torch.where`."
    )
