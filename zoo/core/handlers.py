"""Reading a model's `forward` through Pyro's effect handlers."""

from collections.abc import Callable, Mapping
from functools import singledispatch
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, distributions

from guides.base import Site
from zoo.data.batch import OUTCOME, ROWS, Batch, Weights
from zoo.errors import DataError
from zoo.likelihoods.likelihood import Row

_WRAPPERS = (distributions.Independent, dist.MaskedDistribution, ExpandedDistribution)


def traced(program: Callable[..., Any], rows: Batch) -> dict[str, Site]:
    """The sample sites of one run."""
    with poutine.trace() as tracer:
        rows.run(program)
    return sites_of(tracer.trace)


def sites_of(trace: poutine.Trace) -> dict[str, Site]:
    """Its sample sites, less those that a plate makes."""
    nodes = trace.nodes.items()
    return {name: s for name, s in nodes if s["type"] == "sample" and not site_is_subsample(s)}


def is_per_row(site: Site) -> bool:
    return any(frame.name == ROWS for frame in site["cond_indep_stack"])


def scale_of(site: Site) -> Tensor | float:
    """The site's scale, less the plate's: a row count would be baked into a traced step."""
    scale = site["scale"]
    for frame in site["cond_indep_stack"]:
        if frame.name == ROWS:
            scale = scale * frame.size / frame.full_size
    return scale if isinstance(scale, Tensor) else float(f"{scale:.12g}")


@singledispatch
def from_normal(fn: Any, noise: Tensor, spare: Tensor) -> Tensor:
    """The draw that standard Normal `noise` stands for. `spare` is one more such number."""
    if isinstance(fn, _WRAPPERS):
        return from_normal(fn.base_dist, noise, spare)
    if isinstance(fn, distributions.TransformedDistribution):
        base = from_normal(fn.base_dist, noise, spare)
        return distributions.ComposeTransform(fn.transforms)(base)
    if isinstance(fn, distributions.Normal):
        return fn.loc + fn.scale * noise
    return fn.icdf(torch.special.ndtr(noise).clamp(1e-7, 1 - 1e-7))


class Given(Messenger):
    """Sets every site: global ones to `weights`, and a row's from `z` or else from `noise`.

    It keeps the latents with their log density, and the outcome's site, which it does not draw.
    """

    def __init__(self, spans: Mapping[str, slice], weights: Weights, z: Any, noise: Any) -> None:
        super().__init__()
        self._spans, self._weights, self._z, self._noise = spans, weights, z, noise
        self.latents: Weights = {}
        self.log_density: Any = 0.0
        self.outcome: Site = {}

    @property
    def z(self) -> Tensor:
        parts = [self.latents[name] for name in reversed(list(self._spans))]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def _pyro_weights(self, msg: Site) -> None:
        msg["value"], msg["done"] = self._weights, True

    def _pyro_param(self, msg: Site) -> None:
        # A module's parameter is its own value, and storing it would fail under `vmap`.
        value, free = msg["args"][-1], msg["kwargs"]["constraint"] is distributions.constraints.real
        if free and isinstance(value, torch.nn.Parameter):
            msg["value"], msg["done"] = value, True

    def _pyro_sample(self, msg: Site) -> None:
        name, fn = msg["name"], msg["fn"]
        if name == OUTCOME:
            self.outcome = msg
            if msg["value"] is None:
                msg["value"] = row_of(fn).f.new_zeros(()).expand(fn.shape())
        elif name in self._weights:
            msg["value"] = self._weights[name]
        elif name in self._spans:
            span = self._spans[name]
            known = self._z is not None and self._z.shape[-1] >= -span.start
            value = (self._z if known else self._noise)[..., span]
            value = value.reshape(*value.shape[:-1], *fn.event_shape)
            msg["value"] = value = value if known else from_normal(fn, value, self._noise[..., :1])
            self.latents[name] = value.reshape(*value.shape[: value.dim() - fn.event_dim], -1)
            self.log_density = self.log_density + fn.log_prob(value)


def elementwise(fn: Any) -> Any:
    """A distribution without the wrappers that only mask, expand or sum it."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def row_of(fn: Any) -> Row:
    if not isinstance(fn := elementwise(fn), Row):
        raise DataError(
            f"The model's forward draws {OUTCOME!r} from a {type(fn).__name__}. Draw it from "
            "self.likelihood(outputs), and give another distribution as a Family in `likelihood`."
        )
    return fn
