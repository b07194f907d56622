"""Checks, scores, plots and the bridge to ArviZ. Takes NumPy arrays and knows no fit."""

from zoo.diagnostics.diagnosis import Check, Diagnosis

__all__ = ["Check", "Diagnosis"]
