"""The variational autoencoder."""

from zoo.models.vae.recipe import VAE

__all__ = ["VAE"]
