"""Guides that know nothing of this package, such as Pyro's own."""

from typing import Any

from pyro.infer.autoguide import AutoDelta
from pyro.nn import PyroModule

from guides.base import GlobalGuide
from guides.sites import Program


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
