"""Fingerprints of values, and of the preprocessing that Keras keeps in no variable."""

import hashlib
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import hub, structure

_LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.IntegerLookup)
ADAPTED = (*_LOOKUPS, keras.layers.Discretization, keras.layers.Normalization)


def vocabularies(model: keras.Layer) -> dict[str, str]:
    """Returns a fingerprint of each layer's preprocessing that is kept in no variable."""
    found = {layer.name: digest(np.array(repr(words))) for layer, words in hub.words(model).items()}
    for layer in structure.walk_originals(model, stop=lambda inner: isinstance(inner, _LOOKUPS)):
        if isinstance(layer, _LOOKUPS):
            found[layer.name] = digest(np.array(layer.get_vocabulary(), dtype=str))
        elif isinstance(layer, keras.layers.Discretization):
            found[layer.name] = digest(np.array(layer.bin_boundaries or []))
        elif isinstance(layer, keras.layers.Normalization) and layer.input_mean is not None:
            found[layer.name] = digest(np.append(layer.input_mean, layer.input_variance))
    return found


def lookups(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that have a vocabulary."""
    layers = structure.walk_originals(model, stop=lambda inner: isinstance(inner, _LOOKUPS))
    return [layer for layer in layers if isinstance(layer, _LOOKUPS)]


def is_given(layer: keras.Layer) -> bool:
    """Returns whether a look-up layer's words are in its configuration, and did not come from `adapt`."""
    return isinstance(layer.get_config().get("vocabulary"), list)


def vocabulary(layer: keras.Layer) -> list[Any]:
    """Returns the arguments of `set_vocabulary` that restore a look-up layer: its words, and any idf weights."""
    weights = getattr(getattr(layer, "_lookup_layer", layer), "idf_weights", None)
    words = [word.item() if hasattr(word, "item") else word for word in layer.get_vocabulary()]
    return [words, None if weights is None else weights.numpy().tolist()]


def digest(values: Any) -> str:
    """Returns the fingerprint of an array or tensor, as stored declarations hold it."""
    array = values if isinstance(values, np.ndarray) else ops.convert_to_numpy(ops.convert_to_tensor(values))
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()[:32]
