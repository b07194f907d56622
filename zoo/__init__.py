"""Bayesian neural networks and VAEs on Pyro, with interchangeable guides."""
