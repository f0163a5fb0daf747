"""Keeping a model's observation noise for as long as it has the weights that it was measured with."""

import json
import zlib
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import structure


def keep(model: keras.Model, noises: list[Any] | None) -> None:
    """Keeps each output's noise, for the weights that `model` has now."""
    _set(model, noises, _checksum(model) if noises else None)


def current(model: keras.Model) -> list[Any] | None:
    """Returns each output's noise, unless it was never measured or the weights have changed since."""
    noises, checksum = getattr(model, "_observations", (None, None))
    if noises and checksum is None:  # From a file without a checksum, whose weights Keras loaded after it.
        keep(model, noises)
        return noises
    return noises if noises and checksum == _checksum(model) else None


def save(model: keras.Model, store: Any) -> None:
    """Writes the noise into a store of Keras' saving."""
    store["observation_noise"] = np.frombuffer(json.dumps(noises := current(model)).encode(), np.uint8)
    if noises:
        store["observed_weights"] = np.array([model._observations[1]])


def load(model: keras.Model, store: Any) -> None:
    """Reads what `save` wrote."""
    names = set(store.keys())
    noises = json.loads(np.asarray(store["observation_noise"]).tobytes()) if "observation_noise" in names else None
    _set(model, noises, int(store["observed_weights"][0]) if "observed_weights" in names else None)


def _set(model: keras.Model, noises: list[Any] | None, checksum: int | None) -> None:
    object.__setattr__(model, "_observations", (noises, checksum))  # Past Keras' tracking, which would see state.


def _checksum(model: keras.Model) -> int:
    """A sum, since freezing a layer changes the order of the weights."""
    # A stateful network's memory moves with every prediction.
    memories = {id(state) for layer in structure.find(model, keras.layers.RNN) for state in layer.states or ()}
    arrays = (ops.convert_to_numpy(weight) for weight in model.weights if id(weight) not in memories)
    return sum(zlib.crc32(array.tobytes()) for array in arrays)
