"""The dense VAE of the bottleneck paper."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from nib_tfp import VAE


def build_vae(
    image_shape: Sequence[int] = (28, 28, 1),
    latents: int = 2,
    depth: int = 3,
    width: int = 160,
    dropout: float = 0.0,
    **settings: Any,
) -> VAE:
    """Returns a plain VAE whose halves have `depth` dense layers each. `settings` go to `nib_tfp.VAE`.

    >>> build_vae().count_params()
    304468
    """

    def hidden(half: str) -> list[keras.Layer]:
        layers = []
        for i in range(depth - 1):
            layers.append(keras.layers.Dense(width, "relu", name=f"{half}_{i + 1}"))
            if dropout:
                layers.append(keras.layers.Dropout(dropout))
        return layers

    code = keras.layers.Dense(latents if settings.get("latent_bits") else 2 * latents, name=f"encoder_{depth}")
    logits = keras.layers.Dense(math.prod(image_shape), name=f"decoder_{depth}")
    encoder = [keras.Input(tuple(image_shape)), keras.layers.Flatten(), *hidden("encoder"), code]
    decoder = [keras.Input((latents,)), *hidden("decoder"), logits, keras.layers.Reshape(tuple(image_shape))]
    return VAE(keras.Sequential(encoder, name="encoder"), keras.Sequential(decoder, name="decoder"), **settings)
