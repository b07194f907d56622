"""Pyro programs, with their priors and likelihoods."""

from zoo.models.bnn import BNN
from zoo.models.recipe import Recipe
from zoo.models.vae import VAE

RECIPES: dict[str, type[Recipe]] = {"bnn": BNN, "vae": VAE}

__all__ = ["BNN", "RECIPES", "VAE"]
