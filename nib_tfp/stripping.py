"""Back from a noisy model to stock Keras layers."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import copying, structure, tasks
from nib_tfp.converted import NoisyWhole
from nib_tfp.layers import Noisy, options
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.layers.stochastic import Stochastic, layer_key
from nib_tfp.prediction import seed_word_for
from nib_tfp.vae import VAE


def strip(model: keras.Model, draws: int = 0, seed: int | None = 0) -> keras.Model:
    """Returns an uncompiled copy of `model` made of stock layers: the mean weights, or an average of fixed draws.

    The draws are those of `predict` with the same `seed`. Classifiers average probabilities, and still return logits
    if `model` does. No capacity covers the mean weights; one of k draws averaged is covered as if the noise's
    variance were k times smaller. A class of your own that creates our layers keeps them, with the noise off.

    >>> from nib_tfp.layers import NoisyDense
    >>> plain = strip(keras.Sequential([keras.Input((4,)), NoisyDense(2)]))
    >>> type(plain.layers[0]).__name__
    'Dense'
    """
    draws = options.count("draws", draws, least=0)
    if not model.weights:
        raise ValueError(f"Model '{model.name}' has no weights yet. Build or train it first.")
    if isinstance(model, VAE):
        if draws:
            raise ValueError("An average of VAEs has no latent of its own. Use draws=0.")
        return model.stock(_stripped(model.encoder, None, True), _stripped(model.decoder, None, True))
    seed_word = seed_word_for(seed)
    members = [_stripped(model, [seed_word, i], True) for i in range(draws)] or [_stripped(model, None, True)]
    return members[0] if len(members) == 1 else _average(members, tasks.output_kinds(model), model.name)


def strip_weights(model: keras.Model) -> keras.Model:
    """Returns `model` on its mean weights, with its noisy activations left in place."""
    if isinstance(model, VAE):
        return model.with_halves(_stripped(model.encoder, None, False), _stripped(model.decoder, None, False))
    return _stripped(model, None, False)


def _stripped(model: keras.Model, draw: list[int] | None, activations_too: bool) -> keras.Model:
    values = {}
    for position, layer in enumerate(structure.find(model, Stochastic)):
        key = None if draw is None else layer_key(ops.convert_to_tensor(draw), position)
        for weight in getattr(layer, "noisy_weights", ()):
            values[id(weight.variable)] = ops.convert_to_numpy(weight.value(key))

    def stock(layer: keras.Layer) -> keras.Layer:
        if activations_too and hasattr(layer, "stock"):
            return layer.stock()
        if type(layer) is keras.layers.TimeDistributed and isinstance(layer.layer, Stochastic):
            return keras.layers.TimeDistributed(stock(layer.layer), name=layer.name)
        source = layer.layer if isinstance(layer, Noisy) else layer
        copy = copying.copy_layer(source)
        if copy is not source:
            copy.name = layer.name
        for old, new in zip(*([w for _, ws in structure.owners(m) for w in ws] for m in (source, copy)), strict=True):
            if id(old) in values:
                new.assign(values[id(old)])
        for weight in noisy_weights(copy):
            weight.scales.assign([1e15, 0, weight.origin])  # Neither a cap nor noise.
            if weight.log_scale is not None:
                weight.log_scale.assign(np.full(weight.log_scale.shape, -80.0))
        return copy

    if isinstance(model, NoisyWhole):
        return stock(model.noisy)
    return copying.rebuild(model, stock) if structure.is_graph(model) else stock(model)


def input_specs(model: keras.Model) -> Any:
    """Returns symbolic inputs for `model`, with a free batch size."""
    if structure.is_graph(model):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        return keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype, name=x.name), inputs)
    config = (model.original() if isinstance(model, copying.Borrowed) else model).get_build_config() or {}
    if "input_shape" not in config:
        raise ValueError(f"The input shape of '{model.name}' is unknown. Call it once on a single batch argument.")
    names = (f"input_{i}" for i in itertools.count())
    return keras.tree.map_shape_structure(lambda shape: keras.Input(shape[1:], name=next(names)), config["input_shape"])


def _average(members: list[keras.Model], kinds: list[str | None], name: str) -> keras.Model:
    inputs, names = input_specs(members[0]), [layer.name for layer in structure.output_layers(members[0])]
    for i, member in enumerate(members):
        member.name = f"draw_{i}"
    outputs = [member(inputs) for member in members]
    averages, is_named = [], len({name, *names}) == len(keras.tree.flatten(outputs[0])) + 1
    for i, values in enumerate(zip(*map(keras.tree.flatten, outputs), strict=True)):
        kind = kinds[min(i, len(kinds) - 1)]
        stacked = ops.cast(ops.stack(list(values), axis=1), members[0].variable_dtype)
        if kind == "binary_logits" or (kind == "logits" and stacked.shape[-1] == 1):
            average = ops.logsumexp(ops.log_sigmoid(stacked), axis=1) - ops.logsumexp(ops.log_sigmoid(-stacked), axis=1)
        elif kind == "logits":
            average = ops.logsumexp(ops.log_softmax(stacked), axis=1) - float(np.log(len(members)))
        else:
            average = ops.mean(stacked, axis=1)
        name_of_output = names[i] if is_named else None
        averages.append(keras.layers.Identity(name=name_of_output, dtype=average.dtype)(average))
    return keras.Model(inputs, keras.tree.pack_sequence_as(outputs[0], averages), name=name)
