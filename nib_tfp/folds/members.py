"""The plain networks of all folds as one stock model, and the way from their outputs to the user's units."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from nib_tfp import moments

_SAMPLE = 1000


class Targets(NamedTuple):
    """Classes with these `shares`, or numbers that the networks see at unit size, perhaps after a logarithm."""

    shares: np.ndarray | None = None
    centre: float = 0.0
    spread: float = 1.0
    is_log: bool = False

    @classmethod
    def of(cls, y: np.ndarray, classes: int, weights: np.ndarray | None = None, is_log: bool = False) -> "Targets":
        if classes:
            counts = np.bincount(y, None if weights is None else weights / weights.mean(), classes) + 0.5
            return cls(counts / counts.sum())
        centre, spread = moments.standard_units(np.log(y) if is_log else y, weights)
        return cls(None, float(centre[0]), float(spread[0]), is_log)

    @property
    def classes(self) -> int:
        return 0 if self.shares is None else len(self.shares)

    @property
    def loss(self) -> str:
        """Of a model that ends in `outputs`."""
        return "sparse_categorical_crossentropy" if self.classes else "mean_squared_error"

    def for_network(self, y: np.ndarray) -> np.ndarray:
        if self.classes:
            return y.astype("int32")
        values = np.log(y, dtype=float) if self.is_log else y.astype(float)
        return ((values - self.centre) / (self.spread or 1)).astype("float32")[:, None]

    def outputs(self, values: Any) -> Any:
        """Returns probabilities for logits, or numbers in the user's units."""
        if self.classes:
            return layers.Activation("softmax", name="prediction")(values)
        scaled = layers.Rescaling(self.spread, self.centre, name="units" if self.is_log else "prediction")(values)
        return layers.Activation("exponential", name="prediction")(scaled) if self.is_log else scaled


def build(size: int, targets: Targets, count: int, widths: Sequence[int] = (), seed: int | None = None) -> keras.Model:
    """Returns the model from so many features to (examples, count, units): a linear path, plus one through `widths`.

    All members start by giving the targets' mean or shares.
    """
    features = keras.Input((size,), name="features")
    seeds: Any = itertools.repeat(None) if seed is None else itertools.count(seed)

    def dense(x: Any, units: int, name: str, activation: str | None = None) -> Any:
        scale = math.sqrt(2 / (x.shape[-1] + units))
        start = keras.initializers.RandomNormal(0, scale, next(seeds)) if activation else "zeros"
        options: dict[str, Any] = {"activation": activation, "kernel_initializer": start, "name": name}
        if len(x.shape) == 3:
            return layers.EinsumDense("abc,bcd->abd", (count, units), bias_axes="bd", **options)(x)
        return ops.reshape(layers.Dense(count * units, **options)(x), (-1, count, units))

    outputs, hidden = dense(features, targets.classes or 1, "linear"), features
    for i, width in enumerate(widths):
        hidden = dense(hidden, width, f"hidden_{i + 1}", "silu")
    if widths:
        outputs += dense(hidden, targets.classes or 1, "outputs")
    if targets.shares is not None:
        # Rounded, so that fits on like rows have the same graph, and share its compiled step.
        offsets = np.round(np.log(targets.shares / targets.shares.max())) + 0.0
        outputs = layers.Rescaling(1.0, offsets.tolist(), name="class_shares")(outputs)
    return keras.Model(features, outputs, name="members")


def centred(features: keras.Model, x: np.ndarray, weights: Any = 1.0) -> keras.Model:
    """Returns `features` with their mean on rows like `x` taken off, times `weights`, at unit size in all."""
    sample = ops.convert_to_numpy(features(x[np.random.default_rng(0).permutation(len(x))[:_SAMPLE]]))
    size = math.sqrt(np.mean(sample.var(0, dtype=float) * np.square(weights))) or 1
    variance = np.broadcast_to(np.square(size / weights), sample.shape[1]).tolist()
    centre = layers.Normalization(mean=sample.mean(0, dtype=float).tolist(), variance=variance, name="centre")
    return keras.Model(features.input, centre(features.output), name="front")
