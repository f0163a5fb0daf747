"""The one walk along a graph's edges, and what follows from it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from nib_tfp.graph import structure


class Call(NamedTuple):
    """One use of a layer or an operation."""

    operation: Any
    #: The symbolic tensors that it reads, and all of its positional arguments.
    inputs: list[keras.KerasTensor]
    arguments: tuple[Any, ...] = ()


def calls(inputs: Any, outputs: Any) -> Iterator[Call]:
    """Yields each call between these symbolic tensors once, from the outputs back."""
    starts, seen, pending = set(map(id, keras.tree.flatten(inputs))), set(), keras.tree.flatten(outputs)
    while pending:
        tensor = pending.pop()
        operation, index, _ = tensor._keras_history
        if (id(operation), index) not in seen and id(tensor) not in starts:
            seen.add((id(operation), index))
            node = operation._inbound_nodes[index]
            pending += node.input_tensors
            yield Call(operation, node.input_tensors, node.arguments.args)


def innermost_calls(call: Call) -> Iterator[Call]:
    """Yields `call`, or for a graph the calls in it and in the graphs nested there."""
    if structure.is_graph(model := call.operation) and getattr(model, "outputs", None):
        for inner in calls(model.inputs, model.outputs):
            yield from innermost_calls(inner)
    else:
        yield call


def output_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layer that makes each output of a graph, looking into nested graphs."""
    if not structure.is_graph(model):
        return [model]
    if isinstance(model, keras.Sequential):
        return output_layers(model.layers[-1])
    sources = [tensor._keras_history for tensor in model.outputs]
    return [
        output_layers(s.operation)[s.tensor_index] if structure.is_graph(s.operation) else s.operation for s in sources
    ]


def heads(model: keras.Model) -> list[keras.Layer]:
    """Returns the last layer with weights before each output."""
    if isinstance(model, keras.Sequential):
        return [layer for layer in structure.leaves(model) if layer.weights][-1:]
    found = []
    for layer in output_layers(model):
        earlier = () if getattr(layer, "weights", None) else calls(model.inputs, layer.output)
        ends = (call.operation for call in earlier if getattr(call.operation, "weights", None) or len(call.inputs) != 1)
        head = next(ends, layer)
        found += heads(head) if structure.is_graph(head) else [head]
    return found


def free_input_names(inputs: Any, outputs: Any) -> None:
    """Renames each operation between `inputs` and `outputs` that has an input's name, which Keras would refuse."""
    names = {tensor.name for tensor in keras.tree.flatten(inputs)}
    for operation, _, _ in calls(inputs, outputs):
        while operation.name in names:
            operation.name += "_"


def normalizer_of(layer: keras.Layer) -> keras.layers.BatchNormalization | None:
    """Returns the batch normalization that reads the outputs of `layer` along their last axis, if one does."""
    readers = (node.operation for node in layer._outbound_nodes)
    normalizers = (reader for reader in readers if isinstance(reader, keras.layers.BatchNormalization))
    return next((one for one in normalizers if one.axis in (-1, len(one.output.shape) - 1)), None)
