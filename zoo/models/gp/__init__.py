"""Gaussian processes: kernels, one sparse layer, and the models that are built from it."""
