"""Where per-example noise is exactly a draw of the weights for each example."""

import collections
from collections.abc import Iterator
from typing import Any

import keras

from nib_tfp import structure
from nib_tfp.layers import shortcuts
from nib_tfp.layers.noisy import Noisy


def exact_per_example(model: keras.Layer) -> list[Noisy]:
    """Returns the noisy dense layers that each example passes exactly once, as one row."""
    calls = list(_calls(model))
    # Any other code might fold a sequence into the batch, or call a layer in a loop.
    inside = [part for operation, _ in calls for part in _parts(operation)]
    if not all(type(part).__module__.startswith(("keras.src.layers.", "nib_tfp.layers.")) for part in inside):
        return []
    if any(isinstance(part, keras.layers.Lambda) for part in inside):
        return []
    uses = collections.Counter(id(part) for part in inside)
    return [
        layer
        for layer, inputs in calls
        if isinstance(layer, Noisy)
        and uses[id(layer)] == 1
        and type(layer.layer) is keras.layers.Dense
        and len(inputs[0].shape) == 2
        and shortcuts.is_plain(layer.layer, layer.noisy_weights)
    ]


def _parts(operation: Any) -> list[Any]:
    return list(structure.walk(operation)) if isinstance(operation, keras.Layer) else [operation]


def _calls(model: Any, inputs: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yields each use of a layer or operation, with its symbolic inputs, through nested graphs."""
    if not (structure.is_graph(model) and getattr(model, "outputs", None)):
        yield model, inputs
        return
    seen, pending = set(), list(model.outputs)
    while pending:
        tensor = pending.pop()
        operation, index, _ = tensor._keras_history
        if (id(operation), index) not in seen and not any(tensor is start for start in model.inputs):
            seen.add((id(operation), index))
            sources = operation._inbound_nodes[index].input_tensors
            pending += sources
            yield from _calls(operation, sources)
