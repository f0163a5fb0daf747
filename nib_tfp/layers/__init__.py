"""Keras 3 layers with a capacity in bits."""

from nib_tfp.layers.drop_in import NoisyConv2D, NoisyDense
from nib_tfp.layers.latent import ActivationBottleneck, GaussianLatent
from nib_tfp.layers.noisy import Noisy

__all__ = ["ActivationBottleneck", "GaussianLatent", "Noisy", "NoisyConv2D", "NoisyDense"]
