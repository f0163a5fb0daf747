"""The workloads as Keras 3 models, on any backend."""

from typing import Any

import keras

import nib_tfp
from benchmarks.speed.workloads import Workload

TRAIN_SIZE = 10_000


def network(workload: Workload, noise: str = "plain") -> keras.Model:
    """Returns the model. `noise` is "plain", "ours" for fixed bits, "priced" for learned ones, or a "learned" scale."""
    halves: list[keras.Model] = []
    x = workload.data()[0]
    outputs = inputs = keras.Input(workload.input_shape, dtype=str(x.dtype))
    for kind, *sizes in workload.layers:
        if kind == "latent":
            halves.append(keras.Model(inputs, outputs))
            outputs = inputs = keras.Input((outputs.shape[-1] // 2,))
        elif kind == "attention":
            outputs = keras.layers.LayerNormalization()(
                outputs + keras.layers.MultiHeadAttention(*sizes)(outputs, outputs)
            )
        elif kind == "conv":
            outputs = keras.layers.Conv2D(sizes[0], 3, sizes[1], "same", activation="relu")(outputs)
        else:
            outputs = getattr(keras.layers, "LSTM" if kind == "lstm" else kind.title())(*sizes)(outputs)
    model = nib_tfp.VAE(halves[0], keras.Model(inputs, outputs)) if halves else keras.Model(inputs, outputs)
    options: dict[str, Any] = {"scale": "learned", "train_size": TRAIN_SIZE} if noise == "learned" else {}
    return model if noise == "plain" else nib_tfp.bottleneck(model, None if noise == "priced" else {}, **options)


def compile_model(model: keras.Model, **settings: Any) -> keras.Model:
    is_vae = isinstance(model, nib_tfp.VAE)
    model.compile("adam", None if is_vae else keras.losses.SparseCategoricalCrossentropy(from_logits=True), **settings)
    return model
