"""What guides need to know about a model, and what the zoo asks of a guide.

A model may leave hints in a site's `infer`:

- `init`: a function of no arguments that gives the starting value;
- `input_axis`: the axis that dropout masks, or None for a site that stays a point;
- `reads_inputs`: true for a weight that multiplies the raw inputs;
- `stratified`: true if draws along a leading plate should drop each unit equally often.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from pyro.distributions import Distribution
from pyro.infer.autoguide import AutoDelta, AutoGuide, init_to_median
from pyro.nn import PyroModule
from torch import Tensor
from torch.distributions import constraints

from guides.effects import GaussianNoise, RowNoise

Program = Callable[..., Any]
Site = dict[str, Any]


class Amortised:
    """A model with per-row latents that brings its own encoder for them."""

    def without_rows(self, *args: Any, **kwargs: Any) -> Any:
        """Sample the sites that all rows share, and nothing else."""
        raise NotImplementedError

    def local_guide(self, *args: Any, **kwargs: Any) -> Any:
        """Sample the per-row sites."""
        raise NotImplementedError


def is_real(site: Site) -> bool:
    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def init_like_network(site: Site) -> Tensor:
    """Start matrices at random with variance at most 1/fan_in, and other sites at their median.

    Pyro's defaults start all hidden units alike, which a point guide never undoes.
    """
    if "init" in site.get("infer", ()):
        return site["infer"]["init"]()
    shape = site["fn"].shape()
    if len(shape) < 2 or not is_real(site):
        return init_to_median(site, num_samples=51)
    draws = site["fn"].sample((5,))
    centre = draws.median()
    spread = (draws - centre).abs().median() / 0.6745
    if spread < (limit := shape[1:].numel() ** -0.5):
        return draws[0]
    return centre + limit * torch.randn_like(draws[0])


class GlobalGuide:
    """The part of a guide that covers the global sites: those that all rows share.

    The defaults suit a guide with a density. `over_globals` adapts any Pyro guide to this class.
    """

    chain: Any = None
    """A sampler's draws, where they stand in for a fitted guide."""
    needs_curvature = False
    """Whether it trains as a point, which `set_curvature` then gives a spread."""
    is_prior = False
    """Whether it leaves the global sites to the model."""

    @property
    def is_point(self) -> bool:
        """Whether every draw is the same."""
        return False

    @property
    def has_density(self) -> bool:
        """Whether it has a density, so that its loss bounds the evidence."""
        return not self.is_point

    @property
    def _guide(self) -> Any:
        return self

    def sample_globals(self, *args: Any) -> Any:
        return self._guide(*args)

    def mean_weights(self, *args: Any) -> dict[str, Tensor] | None:
        """None if there is no formula."""
        try:
            return self._guide.median(*args)
        except (AttributeError, NotImplementedError):
            return None

    def hyperparameters(self) -> dict[str, Tensor]:
        """Buffers that training may tune, by name."""
        return {}

    def location(self, site: str) -> Tensor | None:
        """The parameter that is the site's location, if the site has one to itself."""
        found = dict(self._guide.named_parameters())
        return found.get(f"{site}_unconstrained", found.get(f"locs.{site}_unconstrained"))

    def caveat(self) -> str | None:
        """What the user should be told about this guide on this model."""
        return None

    def gaussian_noise(self, site: str) -> GaussianNoise | None:
        """The site's noise, if it can be integrated out."""
        return None

    def linearised_at(self) -> dict[str, Tensor] | None:
        """The weights at which predictions must linearise the model, if any."""
        return None

    def set_curvature(self, fisher: Callable[..., Tensor], priors: Mapping[str, Any]) -> None:
        """Called after training. `fisher(point, unflatten)` is the likelihood's curvature."""

    def rescale(self, factor: float) -> None:
        """Multiply the deviations that the curvature gave."""

    def forget_curvature(self) -> None:
        """Undo `set_curvature`, to train further."""


class Prior(GlobalGuide, PyroModule):
    """The empty guide. It samples no site, so each keeps its prior, and has nothing to train."""

    is_prior, has_density = True, False

    def __init__(self, model: Program) -> None:
        super().__init__()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {}


class SiteGuide(GlobalGuide, AutoGuide):
    """An AutoGuide with one independent factor per site, followed by the model's encoder."""

    def __init__(self, model: Program, **options: Any) -> None:
        self._local_guide: Program = lambda *_, **__: None
        if isinstance(model, Amortised):
            model, self._local_guide = model.without_rows, model.local_guide
        super().__init__(model, **options)

    def factor(self, name: str, site: Site) -> tuple[Distribution, RowNoise | None]:
        """The site's distribution, and its noise per row if it has any."""
        raise NotImplementedError

    def gaussian_noise(self, site: str) -> GaussianNoise | None:
        noise = self.factor(site, self.prototype_trace.nodes[site])[1]
        return noise if isinstance(noise, GaussianNoise) else None

    def sample_globals(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)
        values = {}
        for name, site in self.prototype_trace.iter_stochastic_nodes():
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                factor, noise = self.factor(name, site)
                hints = {} if noise is None else {"row_noise": noise}
                values[name] = pyro.sample(name, factor, infer=hints)
        return values

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values = self.sample_globals(*args, **kwargs)
        self._local_guide(*args, **kwargs)
        return values


class WithEncoder(PyroModule):
    """Any guide over a model's shared sites, followed by the model's encoder."""

    def __init__(self, shared: Any, local_guide: Program) -> None:
        super().__init__()
        self.shared, self._local_guide = shared, local_guide

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = self.shared(*args, **kwargs)
        self._local_guide(*args, **kwargs)
        return values


class _Adapted(GlobalGuide):
    _guide: Any = None

    def __init__(self, guide: Any) -> None:
        self._guide = guide

    @property
    def is_point(self) -> bool:
        return isinstance(self._guide, AutoDelta)


def over_globals(guide: Any) -> GlobalGuide:
    """The part of any guide that covers the global sites."""
    guide = guide.shared if isinstance(guide, WithEncoder) else guide
    return guide if isinstance(guide, GlobalGuide) else _Adapted(guide)
