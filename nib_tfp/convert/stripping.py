"""Back from a noisy model to stock Keras layers."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, backend
from nib_tfp.accounting import seen
from nib_tfp.backend import Tensor
from nib_tfp.convert import distillation, heads
from nib_tfp.convert.noisy_models import NoisyTask, NoisyWhole
from nib_tfp.draws import seed_word_for
from nib_tfp.graph import copying, structure, tasks
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.stochastic import Stochastic, layer_key
from nib_tfp.layers.noise.weight import NoisyWeight
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.uncertainty import calibration, passes
from nib_tfp.vae.model import VAE

#: Gives a tensor's values, from the tensor and its layer's position among the model's noisy layers.
Values = Callable[[NoisyWeight, int], Tensor]


def strip(model: keras.Model, draws: int = 0, seed: int | None = None, distill: Any = None) -> keras.Model:
    """Returns an uncompiled copy of `model` made of stock layers: the mean weights, or an average of fixed draws.

    The draws come from the system's entropy, so each call gives others. With a `seed` they are those of `predict`, and
    no capacity covers them, since the noise can be subtracted; nor does one cover the mean weights or an
    `ActivationBottleneck`, which becomes a tanh. Classifiers average probabilities, with the temperature that `predict`
    applies, and still return logits if `model` does. A class of your own that creates our layers keeps them, with the
    noise off.

    `distill` takes inputs, such as the training data, in any form that `fit` does. The copy then has one set of
    weights, trained on mixtures of those inputs to answer as the average of many draws does.

    >>> from nib_tfp.layers import NoisyDense
    >>> plain = strip(keras.Sequential([keras.Input((4,)), NoisyDense(2)]))
    >>> type(plain.layers[0]).__name__
    'Dense'
    """
    stock = _stock(model, draws, seed, None, distill)
    stock = _with_temperatures(stock, model, draws, distill) if draws or distill is not None else stock
    if isinstance(model, NoisyTask) and draws < 2 and stock.name == model.name:
        seen.pass_on(model, stock := tasks.folded(stock, model.task))
    return stock


def for_export(model: keras.Model, draws: int, distill: Any = None, tempered: bool = False) -> keras.Model:
    """Returns a stock copy, in float32 where `model` mixes precisions: few servers take others."""
    with backend.dtype_policy("float64" if model.variable_dtype == "float64" else "float32"):
        stock = _stock(model, draws, None, "float32" if model.variable_dtype == "float32" else None, distill)
        return _with_temperatures(stock, model, draws, distill) if tempered else stock


def _with_temperatures(stock: keras.Model, model: keras.Model, draws: int, distill: Any) -> keras.Model:
    state, count = calibration.of(model), draws if distill is None else distillation.AS_MANY_DRAWS
    found = (state.answer(count, output) for output in range(len(state.kinds)))
    stock = heads.tempered(stock, calibration.kinds_of(model), [a.temperature if a else 1.0 for a in found])
    seen.pass_on(model, stock)
    return stock


def _stock(model: keras.Model, draws: int, seed: int | None, policy: str | None, distill: Any) -> keras.Model:
    draws, model = arguments.count("draws", draws, least=0), tasks.unfolded(model)
    if not model.weights:
        raise ValueError(f"Model '{model.name}' has no weights yet. Build or train it first.")
    if isinstance(model, VAE):
        if draws or distill is not None:
            raise ValueError("An average of VAEs has no latent of its own. Use draws=0, without `distill`.")
        return model.stock(*(_stripped(half, _mean, True, policy) for half in (model.encoder, model.decoder)))
    if distill is not None:
        if draws:
            raise ValueError("`distill` gives one network in place of an average. Leave out `draws`.")
        lessons = distillation.Lessons.of(model, distill, seed)
        return lessons.teach(_stripped(model, _mean, True, policy))

    def drawn(index: int) -> Values:
        if seed is None:
            return lambda weight, _: weight.secret_draw()
        draw = ops.convert_to_tensor([seed_word_for(seed), index])
        return lambda weight, position: weight.value(layer_key(draw, position))

    if draws > 1 and (halves := passes.halves(model)):
        members = [_stripped(halves.rest, drawn(index), True, policy) for index in range(draws)]
        trunk = _stripped(halves.trunk, _mean, True, policy)
        return heads.average(members, calibration.kinds_of(model), model.name, trunk)
    members = [_stripped(model, values, True, policy) for values in [*map(drawn, range(draws))] or [_mean]]
    seen.pass_on(model, members[0])
    return members[0] if len(members) == 1 else heads.average(members, calibration.kinds_of(model), model.name)


def _mean(weight: NoisyWeight, position: int) -> Tensor:
    return weight.value()


def strip_weights(model: keras.Model, values: Values = _mean) -> keras.Model:
    """Returns `model` on its mean weights, or on other `values`, with its noisy activations left in place."""
    if isinstance(model, VAE):
        return model.with_halves(_stripped(model.encoder, values, False), _stripped(model.decoder, values, False))
    return _stripped(model, values, False)


def _stripped(model: keras.Model, source_of: Values, activations_too: bool, policy: str | None = None) -> keras.Model:
    values = {
        id(weight.variable): ops.convert_to_numpy(source_of(weight, position))
        for position, layer in enumerate(structure.find(model, Stochastic))
        for weight in getattr(layer, "noisy_weights", ())
    }

    def in_policy(layer: keras.Layer) -> keras.Layer:
        if (copy := stock(layer)) is layer:
            copy = copying.unconnected(layer)
        for part in structure.walk(copy):
            if policy and part.dtype_policy.name.startswith("mixed_"):
                part.dtype_policy = policy
                if isinstance(part, keras.layers.Normalization):
                    part.finalize_state()
        return copy

    def stock(layer: keras.Layer) -> keras.Layer:
        if activations_too and hasattr(layer, "stock"):
            return layer.stock()
        if type(layer) is keras.layers.TimeDistributed and isinstance(layer.layer, Stochastic):
            return keras.layers.TimeDistributed(stock(layer.layer), name=layer.name)
        source = layer.layer if isinstance(layer, Noisy) else layer
        copy = copying.copy_layer(source)
        if copy is source:
            return layer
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
        return in_policy(model.noisy)
    return copying.rebuild(model, in_policy, policy=policy) if structure.is_graph(model) else in_policy(model)
