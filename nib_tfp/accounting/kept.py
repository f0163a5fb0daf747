"""Keeping what was measured about a model for as long as it has the weights that it was measured with."""

import weakref
import zlib
from typing import Any

import keras

from nib_tfp import backend
from nib_tfp.graph import structure

#: In place of a checksum: for whatever weights the model has, or for those that it has at the next look.
ANY_WEIGHTS, NEXT_WEIGHTS = -1, -2
_memories: "weakref.WeakKeyDictionary[keras.Layer, list[Any]]" = weakref.WeakKeyDictionary()


def keep(model: keras.Layer, value: Any, weights: int | None = None) -> None:
    """Keeps `value`, which has `names` for a report. `weights` is their `checksum`, by default of the present ones."""
    weights = checksum(model) if weights is None and value is not None else weights
    object.__setattr__(model, "_kept", (value, weights))  # Past Keras' tracking, which would see state.


def current(model: keras.Layer) -> Any:
    """Returns what was kept, unless the weights have changed since."""
    value, weights = getattr(model, "_kept", (None, 0))
    if weights == NEXT_WEIGHTS:
        keep(model, value)
    return value if value is None or weights < 0 or weights == checksum(model) else None


def is_training(model: keras.Layer) -> bool:
    return getattr(model, "_kept", (None, None))[1] == ANY_WEIGHTS


def checksum(model: keras.Layer) -> int:
    """A sum, since freezing a layer changes the order of the weights."""
    # A stateful network's memory moves with every prediction.
    if model not in _memories:
        _memories[model] = [layer for layer in structure.find(model, keras.layers.RNN) if layer.stateful]
    memories = {id(state) for layer in _memories[model] for state in layer.states or ()}
    return sum(zlib.crc32(backend.read(weight).tobytes()) for weight in model.weights if id(weight) not in memories)
