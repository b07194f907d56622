"""Opening a saved fit."""

import os
from typing import Any

from torch import nn

from guides.catalogue import GuideLike
from zoo.data import Images
from zoo.io import storage
from zoo.io.record import Record
from zoo.models import GPLVM
from zoo.results.conditional import ConditionalImageFit
from zoo.results.latent import LatentFit
from zoo.results.relevance import GPLVMFit
from zoo.results.sequence import SequenceFit
from zoo.results.supervised import OutcomeFit
from zoo.runtime import archive


def fit_of(record: Record) -> Any:
    """The kind of fit that has the methods which make sense for this record."""
    if record.spec.layout.lengths:
        return SequenceFit(record)
    if record.schema.inputs is None:
        return (GPLVMFit if isinstance(record.spec.recipe, GPLVM) else LatentFit)(record)
    pictured = isinstance(record.schema.outcomes, Images)
    return ConditionalImageFit(record) if pictured else OutcomeFit(record)


def load(
    path: str | os.PathLike[str],
    network: nn.Module | None = None,
    *,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    guide: GuideLike | None = None,
) -> Any:
    """Open a fit on the CPU. The file holds no code, so pass any module or guide of your own."""
    content = archive.read("saved fit", path)
    given = {"network": network, "encoder": encoder, "decoder": decoder}
    modules = {option: module for option, module in given.items() if module is not None}
    return fit_of(storage.loads(content, str(path), modules, guide))
