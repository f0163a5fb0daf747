"""Fingerprints of values, and of the preprocessing that Keras keeps in no variable."""

import hashlib
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import structure

_LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.IntegerLookup)
ADAPTED = (*_LOOKUPS, keras.layers.Discretization, keras.layers.Normalization)


def vocabularies(model: keras.Layer) -> dict[str, str]:
    """Returns a fingerprint of each layer's preprocessing that is kept in no variable."""
    found = {}
    for layer in structure.walk(model, stop=lambda inner: isinstance(inner, _LOOKUPS)):
        if isinstance(layer, _LOOKUPS):
            found[layer.name] = digest(np.array(layer.get_vocabulary(), dtype=str))
        elif isinstance(layer, keras.layers.Discretization):
            found[layer.name] = digest(np.array(layer.bin_boundaries or []))
        elif isinstance(layer, keras.layers.Normalization) and layer.input_mean is not None:
            found[layer.name] = digest(np.append(layer.input_mean, layer.input_variance))
        elif hasattr(layer, "stand_ins"):
            found.update(vocabularies(layer.original()))
    return found


def digest(values: Any) -> str:
    """Returns the fingerprint of an array or tensor, as stored declarations hold it."""
    array = values if isinstance(values, np.ndarray) else ops.convert_to_numpy(ops.convert_to_tensor(values))
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()[:32]
