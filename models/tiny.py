"""A convnet for codes of a few hundred bytes."""

from collections.abc import Sequence

import keras
from keras import layers


def build_tiny(
    input_shape: Sequence[int] = (28, 28, 1), classes: int = 10, widths: Sequence[int] = (8, 16, 16)
) -> keras.Sequential:
    """Returns three convolutions without biases, pooled to 2 x 2 so that the softmax layer needs few weights.

    >>> build_tiny().count_params()
    4306
    """
    stack = [keras.Input(tuple(input_shape), name="images")]
    for width, taps in zip(widths, (5, 3), strict=False):
        stack += [layers.Conv2D(width, taps, use_bias=False), layers.MaxPooling2D(), layers.Activation("silu")]
    last = layers.Conv2D(widths[2], 3, padding="same", activation="silu", use_bias=False)
    side = ((input_shape[0] - 4) // 2 - 2) // 2
    pool = layers.AveragePooling2D(side - side // 2, side // 2)
    return keras.Sequential([*stack, last, pool, layers.Flatten(), layers.Dense(classes, "softmax")], name="tiny")
