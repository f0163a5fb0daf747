"""Changing what stock models return: the average of several, or a temperature."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from nib_tfp import likelihoods
from nib_tfp.graph import edges, structure
from nib_tfp.layers.noise.affine import AFFINE
from nib_tfp.likelihoods.base import Likelihood


def average(
    members: list[keras.Model], kinds: list[Likelihood], name: str, trunk: keras.Model | None = None
) -> keras.Model:
    """Returns one model that averages the members' expectations. They may share a `trunk`."""
    inputs = structure.input_specs(trunk or members[0])
    features = trunk(inputs) if trunk else inputs
    for i, member in enumerate(members):
        member.name = f"draw_{i}"
    outputs = [member(features) for member in members]
    by_output = list(zip(*map(keras.tree.flatten, outputs), strict=True))

    def mean(index: int, kind: Likelihood) -> Any:
        return kind.average(ops.cast(ops.stack(list(by_output[index]), axis=1), members[0].variable_dtype))

    return _ending_in(mean, members[0], inputs, outputs[0], kinds, name)


def tempered(stock: keras.Model, kinds: list[Likelihood], temperatures: list[float]) -> keras.Model:
    """Returns `stock` with each output's logits divided by its temperature: in its last weights, where that does it."""
    if set(temperatures) <= {1}:
        return stock
    lasts = [_maker_of_logits(stock, layer) for layer in edges.output_layers(stock)]
    if len(lasts) == len(temperatures) and all(last or t == 1 for last, t in zip(lasts, temperatures, strict=True)):
        for last, temperature in zip(lasts, temperatures, strict=True):
            for weight in last.weights if last else ():
                weight.assign(weight / temperature)
        return stock
    outputs = stock(inputs := structure.input_specs(stock))

    def divided(index: int, kind: Any) -> Any:
        output = keras.tree.flatten(outputs)[index]
        return output if temperatures[index] == 1 else kind.tempered(output, temperatures[index])

    return _ending_in(divided, stock, inputs, outputs, kinds, f"{stock.name}_tempered")


def _maker_of_logits(model: keras.Model, last: keras.Layer) -> keras.Layer | None:
    """Returns the affine layer whose outputs are the logits of `last`, if nothing else uses it."""
    calls = list(edges.innermost_calls(edges.Call(model, [])))
    squashes = ("softmax", "sigmoid", "log_softmax", "linear")
    if structure.activation_name(last) not in squashes or [call.operation for call in calls].count(last) != 1:
        return None
    inputs = next(call.inputs for call in calls if call.operation is last)
    if type(last) in (keras.layers.Activation, keras.layers.Softmax):
        before = [c.operation for c in calls if getattr(c.operation, "output", None) is inputs[0]]
        last = before[0] if len(before) == 1 and structure.activation_name(before[0]) == "linear" else last
    readers = sum(any(tensor is getattr(last, "output", None) for tensor in call.inputs) for call in calls)
    is_own = (
        type(last) in AFFINE and len(last.weights) <= 2 and readers <= (structure.activation_name(last) == "linear")
    )
    return last if is_own else None


def _ending_in(
    change: Callable[[int, Any], Any], like: keras.Model, inputs: Any, outputs: Any, kinds: list[Likelihood], name: str
) -> keras.Model:
    """Returns the model from `inputs` to each `change(index, likelihood)`, under the names of the outputs of `like`."""
    flat, names = keras.tree.flatten(outputs), [layer.name for layer in edges.output_layers(like)]
    ends, is_named = [], len({name, like.name, *names}) == len(flat) + 2
    for index, (output, kind) in enumerate(zip(flat, likelihoods.for_each(kinds, len(flat)), strict=True)):
        end = change(index, kind.sized(output.shape))
        ends.append(keras.layers.Identity(name=names[index] if is_named else None, dtype=end.dtype)(end))
    edges.free_input_names(inputs, ends)
    return keras.Model(inputs, keras.tree.pack_sequence_as(outputs, ends), name=name)
