"""The frame that this package's own guides share."""

from contextlib import ExitStack
from typing import Any

import pyro
from pyro.distributions import Distribution
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from guides.effects import RowNoise
from guides.sites import Program, Site, split


class SiteGuide(AutoGuide):
    """An AutoGuide with one independent factor per site, followed by the model's encoder."""

    def __init__(self, model: Program, **options: Any) -> None:
        shared, self._local_guide = split(model)
        super().__init__(shared, **options)

    def factor(self, name: str, site: Site) -> tuple[Distribution, RowNoise | None]:
        """The site's distribution, and its noise per row if it has any."""
        raise NotImplementedError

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
                values[name] = pyro.sample(
                    name, factor, infer={} if noise is None else {"row_noise": noise}
                )
        return values

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values = self.sample_globals(*args, **kwargs)
        self._local_guide(*args, **kwargs)
        return values
