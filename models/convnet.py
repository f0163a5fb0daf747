"""The convnet of the bottleneck paper's supervised experiment."""

from collections.abc import Sequence

import keras


def build_convnet(
    input_shape: Sequence[int] = (32, 32, 3),
    classes: int = 10,
    width: int = 128,
    output_activation: str | None = None,
    dropout: float = 0.0,
) -> keras.Sequential:
    """Returns six 3x3 convolutions of `width` channels, every second with stride 2, and a linear map to logits.

    >>> build_convnet().count_params()
    761994
    """
    layers = [keras.Input(tuple(input_shape), name="images")]
    for i in range(6):
        layers.append(keras.layers.Conv2D(width, 3, 1 + i % 2, "same", activation="relu", name=f"conv_{i + 1}"))
        if dropout and i % 2:
            layers.append(keras.layers.Dropout(dropout))
    head = keras.layers.Dense(classes, output_activation, name="outputs", dtype="float32")
    return keras.Sequential([*layers, keras.layers.Flatten(), head], name="convnet")
