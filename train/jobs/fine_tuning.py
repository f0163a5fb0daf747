"""Fine-tuning a backbone under noise, starting from a fitted head."""

import warnings
from pathlib import Path

import keras
import numpy as np

import nib_tfp
from models.pretrained import Extractor
from nib_tfp import loop
from nib_tfp.coding import parts
from nib_tfp.graph import structure

BATCH = 16
_RATE = 1e-4
#: A few examples say little about most words, and less about a batch's statistics than the base knows.
_KEPT = (keras.layers.Embedding, keras.layers.BatchNormalization)


def fine_tune(
    extractor: Extractor, head: keras.Model, x: np.ndarray, y: np.ndarray, steps: int, seed: int, folder: Path | None
) -> list[np.ndarray]:
    """Returns new weights for the backbone, and leaves it as it is."""
    keras.utils.set_random_seed(seed)
    backbone, whole = extractor.backbone, extractor.whole
    try:
        backbone.trainable = True
        for layer in structure.walk(backbone):
            layer.trainable = layer.trainable and not isinstance(layer, _KEPT)
        model = nib_tfp.bottleneck(keras.Model(whole.input, nib_tfp.strip(head)(whole.output)), train_size=len(x))
    finally:
        backbone.trainable = False
    schedule = loop.Schedule(steps, BATCH, _RATE, seed, rounds=8)
    loop.compile_for(model, head.loss, schedule, xla=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")  # For a part that the features do not use.
        loop.fit(model, x, y, schedule, folder and folder / "fine_tuning.npz", progress=bool(folder))
    tuned = parts.read(model.get_layer(backbone.name), pretrained=False)
    by_variable = {id(old): part.values for (_, old), part in zip(parts.variables(backbone), tuned, strict=True)}
    return [by_variable[id(weight)] for weight in backbone.weights]
