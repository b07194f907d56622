"""Opening a saved fit."""

import os
from pathlib import Path

from torch import nn

from guides.catalogue import GuideLike
from zoo.errors import DataError
from zoo.results import storage
from zoo.results.latent import LatentFit
from zoo.results.record import Record
from zoo.results.supervised import OutcomeFit


def fit_of(record: Record) -> LatentFit | OutcomeFit:
    """The kind of fit that has the methods which make sense for this record."""
    return LatentFit(record) if record.schema.inputs is None else OutcomeFit(record)


def load(
    path: str | os.PathLike[str],
    network: nn.Module | None = None,
    *,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    guide: GuideLike | None = None,
) -> LatentFit | OutcomeFit:
    """Open a fit on the CPU. The file holds no code, so pass any module or guide of your own."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    given = {"network": network, "encoder": encoder, "decoder": decoder}
    modules = {option: module for option, module in given.items() if module is not None}
    return fit_of(storage.loads(content, str(path), modules, guide))
