"""The frozen start of a graph, which gives every draw the same features and so needs to run only once."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from nib_tfp.graph import edges, structure

#: A trunk with fewer weights is not worth a pass of its own.
_LEAST_WEIGHTS = 10_000
_found: "weakref.WeakKeyDictionary[keras.Model, tuple[Any, Halves | None]]" = weakref.WeakKeyDictionary()


class Halves(NamedTuple):
    """Two graphs on the layers of one."""

    trunk: keras.Model
    rest: keras.Model


def split(model: keras.Model, is_random: Callable[[keras.Layer], bool]) -> Halves | None:
    """Returns the halves of a graph whose trainable or random layers see only one row of features for each example."""
    if not structure.is_graph(model) or not getattr(model, "outputs", None) or structure.fixed_batch_size(model):
        return None
    state = [(id(weight), weight.trainable) for weight in model.weights]
    if _found.get(model, (None,))[0] != state:
        _found[model] = state, _split(model, is_random)
    return _found[model][1]


def _split(model: keras.Model, is_random: Callable[[keras.Layer], bool]) -> Halves | None:
    def is_live(operation: Any) -> bool:
        is_layer = isinstance(operation, keras.Layer)
        return is_layer and (bool(operation.trainable_weights) or any(map(is_random, structure.walk(operation))))

    def is_early(tensor: keras.KerasTensor) -> bool:
        return not any(is_live(call.operation) for call in edges.calls(model.inputs, tensor))

    frozen = sum(layer.count_params() for layer in model.layers if layer.weights and not is_live(layer))
    if frozen < _LEAST_WEIGHTS or any(map(is_early, model.outputs)):
        return None
    outputs = model.outputs[0] if isinstance(model, keras.Sequential) and len(model.outputs) == 1 else model.output
    border, pending, seen = {}, list(model.outputs), set()
    while pending:
        if id(tensor := pending.pop()) not in seen:
            seen.add(id(tensor))
            if is_early(tensor):
                border[id(tensor)] = tensor
            else:
                pending += next(edges.calls(model.inputs, tensor)).inputs
    features, *others = border.values()
    # Only a sequence can carry a mask, which would not cross from one graph to the other.
    if others or len(features.shape) != 2 or any(features is tensor for tensor in model.inputs):
        return None
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) and len(model.inputs) == 1 else model.input
    trunk = keras.Model(inputs, features, name="trunk")
    return (
        Halves(trunk, keras.Model(features, outputs, name=model.name))
        if trunk.count_params() >= _LEAST_WEIGHTS
        else None
    )
