"""Everything in a model that can learn from data but that no noise covers."""

import functools
import hashlib
import inspect
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp import structure
from nib_tfp.layers.noisy import Noisy

_LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.IntegerLookup)


class Uncovered(NamedTuple):
    name: str
    kind: str
    fingerprint: str


def uncovered(model: keras.Layer) -> list[Uncovered]:
    """Returns the trainable and frozen weights, moving statistics and adapted preprocessing that have no noise."""
    wrappers = structure.find(model, Noisy)
    covered = {id(weight.variable) for layer in wrappers for weight in layer.noisy_weights}
    # A layer that is also called outside its wrapper shows its weights there without noise.
    for layer in structure.walk(model, stop=lambda inner: isinstance(inner, Noisy)):
        if not isinstance(layer, Noisy):
            covered -= {id(weight) for weight in structure.own_weights(layer)}
    found = [Uncovered(name, "adapted preprocessing", digest) for name, digest in vocabularies(model).items()]
    found += [Uncovered(name, "frozen", _digest(weight)) for name, weight in captured(model)]
    for owner, weights in structure.owners(model):
        if not isinstance(owner, (Noisy, keras.layers.Normalization)):
            found += [
                Uncovered(f"{owner.name}/{weight.name}", _kind(weight), _digest(weight))
                for weight in weights
                if id(weight) not in covered
            ]
        elif isinstance(owner, keras.layers.Normalization):
            found.append(Uncovered(owner.name, "adapted preprocessing", _digest([owner.mean, owner.variance])))
    return found


def captured(model: keras.Layer) -> list[tuple[str, keras.Variable]]:
    """Returns the weights that the functions of `Lambda` layers refer to, which Keras does not track, with names."""
    found = []
    for layer in structure.find(model, keras.layers.Lambda):
        seen, pending = set(), [layer.function, *layer.arguments.values()]
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, keras.Layer | keras.Variable):
                found += [(f"{layer.name}/{weight.path}", weight) for weight in getattr(value, "weights", [value])]
            elif isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, functools.partial):
                pending += [value.func, value.args, value.keywords]
            elif inspect.ismethod(value):
                pending.append(value.__self__)
            elif inspect.isfunction(value) and not (value.__module__ or "").startswith(("keras.", "tensorflow.")):
                names = inspect.getclosurevars(value)
                pending += [*names.nonlocals.values(), *names.globals.values(), *(value.__defaults__ or ())]
    return found


def vocabularies(model: keras.Layer) -> dict[str, str]:
    """Returns a fingerprint of each layer's preprocessing that is kept in no variable."""
    found = {}
    for layer in structure.walk(model, stop=lambda inner: isinstance(inner, _LOOKUPS)):
        if isinstance(layer, _LOOKUPS):
            found[layer.name] = _digest(np.array(layer.get_vocabulary(), dtype=str))
        elif isinstance(layer, keras.layers.Discretization):
            found[layer.name] = _digest(np.array(layer.bin_boundaries or []))
        elif isinstance(layer, keras.layers.Normalization) and layer.input_mean is not None:
            found[layer.name] = _digest(np.append(layer.input_mean, layer.input_variance))
        elif hasattr(layer, "stand_ins"):
            found.update(vocabularies(layer.original()))
    return found


def _kind(weight: keras.Variable) -> str:
    if weight.name.startswith("moving_"):
        return "moving statistic"
    return "trainable" if weight.trainable else "frozen"


def _digest(values: object) -> str:
    array = values if isinstance(values, np.ndarray) else ops.convert_to_numpy(ops.convert_to_tensor(values))
    return hashlib.sha256(array.tobytes()).hexdigest()[:32]
