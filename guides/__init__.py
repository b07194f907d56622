"""Variational families for Pyro models. They work with stock `pyro.infer.SVI`."""

from guides.catalogue import build, describe, names
from guides.dropout import BernoulliDropout
from guides.effects import conv, linear, per_row
from guides.mean_field import MeanFieldNormal

__all__ = [
    "BernoulliDropout",
    "MeanFieldNormal",
    "build",
    "conv",
    "describe",
    "linear",
    "names",
    "per_row",
]
