"""A multilayer perceptron."""

from collections.abc import Sequence

import keras


def build_mlp(
    input_shape: Sequence[int],
    outputs: int,
    widths: Sequence[int] = (256, 256),
    activation: str = "relu",
    output_activation: str | None = None,
    dropout: float = 0.0,
) -> keras.Sequential:
    """Returns a plain MLP, ready for `nib_tfp.bottleneck`. By default it gives logits or plain values.

    >>> build_mlp((28, 28), 10, widths=(300, 100)).count_params()
    266610
    """
    layers = [keras.Input(tuple(input_shape), name="inputs"), *[keras.layers.Flatten()] * (len(input_shape) > 1)]
    for i, width in enumerate(widths):
        layers.append(keras.layers.Dense(width, activation, name=f"hidden_{i + 1}"))
        if dropout:
            layers.append(keras.layers.Dropout(dropout))
    head = keras.layers.Dense(outputs, output_activation, name="outputs", dtype="float32")
    return keras.Sequential([*layers, head], name="mlp")
