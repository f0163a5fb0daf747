"""A variational autoencoder that trains by `fit`."""

from nib_tfp.vae.model import VAE

__all__ = ["VAE"]
