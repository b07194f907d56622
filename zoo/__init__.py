"""Bayesian neural networks, VAEs and Gaussian processes on Pyro, with interchangeable guides."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.errors import DataError, Notice, TrainingError

if TYPE_CHECKING:
    from zoo import datasets
    from zoo.api.comparing import compare
    from zoo.api.fitting import fit
    from zoo.data import read
    from zoo.diagnostics import Diagnosis
    from zoo.models import BNN, GPLVM, VAE, DeepGP, RecurrentGP
    from zoo.results.conditional import ConditionalImageFit
    from zoo.results.fit import Fit
    from zoo.results.latent import LatentFit
    from zoo.results.loading import load
    from zoo.results.prediction import Prediction
    from zoo.results.program import ProgramFit
    from zoo.results.relevance import GPLVMFit
    from zoo.results.sequence import SequenceFit
    from zoo.results.supervised import OutcomeFit
    from zoo.svi import SVI

__all__ = [
    "BNN",
    "GPLVM",
    "SVI",
    "VAE",
    "ConditionalImageFit",
    "DataError",
    "DeepGP",
    "Diagnosis",
    "Fit",
    "GPLVMFit",
    "LatentFit",
    "Notice",
    "OutcomeFit",
    "Prediction",
    "ProgramFit",
    "RecurrentGP",
    "SequenceFit",
    "TrainingError",
    "compare",
    "datasets",
    "fit",
    "load",
    "read",
]

# Imported on first use, so that `zoo --help` does not wait for torch.
_HOMES = {
    "BNN": "models",
    "GPLVM": "models",
    "RecurrentGP": "models",
    "SVI": "svi",
    "VAE": "models",
    "DeepGP": "models",
    "Diagnosis": "diagnostics",
    "Prediction": "results.prediction",
    "ConditionalImageFit": "results.conditional",
    "Fit": "results.fit",
    "GPLVMFit": "results.relevance",
    "LatentFit": "results.latent",
    "OutcomeFit": "results.supervised",
    "ProgramFit": "results.program",
    "SequenceFit": "results.sequence",
    "compare": "api.comparing",
    "fit": "api.fitting",
    "load": "results.loading",
    "read": "data",
}


def __getattr__(name: str) -> Any:
    if name in ("datasets", "sklearn"):
        return import_module(f"zoo.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    return getattr(import_module(f"zoo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
