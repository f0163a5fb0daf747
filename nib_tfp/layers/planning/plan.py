"""Deciding, for each tensor of a layer, its prior and its noise, and creating the state for them."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import structure
from nib_tfp.layers.noise.affine import AFFINE
from nib_tfp.layers.noise.options import Options
from nib_tfp.layers.noise.weight import (
    DECLARED,
    FRESH,
    TRAINED,
    NoisyWeight,
    OutputScale,
    Penalty,
    history_code,
    noise_for,
)
from nib_tfp.layers.planning import defaults, origin

#: An output with more units than this shares one gain and offset, as each stored number costs 32 bits.
MAX_SCALED_UNITS = 8


@dataclasses.dataclass
class TensorPlan:
    """All that is saved in a layer's configuration about one tensor."""

    index: int  # In the wrapped layer's `weights`.
    prior_scale: float
    noise_scale: float
    share: float  # The default signal-to-noise ratio.
    origin: int = FRESH
    #: The gain and offset of a scaled output are held by its kernel's plan: their length, and whether it has an offset.
    scaled_units: int = 0
    shifted: bool = False
    gain_ceiling: float = 1.0
    learning: int = 0
    learning_spread: float | None = None
    has_prior_scales: bool = False


@dataclasses.dataclass
class Inspection:
    """What built layers show about their past, by the `id` of each weight."""

    #: The weights that look trained.
    trained: set[int] = dataclasses.field(default_factory=set)
    #: The centre of a fresh weight's prior, where that may not be 0: its initial constants, or a bias set by hand.
    constants: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    #: Where the origin is not what `trained` and the options imply.
    origins: dict[int, int] = dataclasses.field(default_factory=dict)
    #: Where an output's offsets start, by the `id` of its kernel.
    offsets: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    #: The scales of an earlier posterior, which becomes the prior.
    posteriors: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    #: The `trained_size` of each weight that looks trained. A copy of its layer would not know what follows it.
    sizes: dict[int, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: keras.Layer, pretrained: bool | None = None) -> "Inspection":
        found, evidence = cls(), []
        owners = list(structure.owners(model))
        for owner, weights in owners:
            initial = origin.initial_values(owner)
            # Adapted statistics say nothing about whether the layers around them were trained.
            is_adapted = isinstance(owner, keras.layers.Normalization)
            evidence.append(origin.Evidence.UNKNOWN if is_adapted else origin.examine(owner, weights, initial))
            for weight, values in zip(weights, initial or [], strict=False):
                if defaults.is_kernel(weight):
                    continue
                found.constants[id(weight)] = constants = ops.convert_to_numpy(origin.constant_part(values))
                is_constant = np.array_equal(values, constants) or origin.is_given(owner, weight)
                if is_constant and evidence[-1] is origin.Evidence.UNTOUCHED and pretrained is not False:
                    found.constants[id(weight)] = ops.convert_to_numpy(weight)
        for (owner, weights), trained in zip(owners, origin.settle(evidence), strict=True):
            found.trained.update(id(weight) for weight in weights if trained)
            for weight in (weight for weight in weights if trained and weight.trainable):
                found.sizes[id(weight)] = defaults.trained_size(owner, weight, defaults.fan_in(owner, weight, weights))
        return found

    def for_copies(self, pairs: list[tuple[keras.Variable, keras.Variable]]) -> "Inspection":
        """Returns the same findings about the second weight of each pair."""
        new = {id(old): id(copy) for old, copy in pairs}
        tables = {
            name: {new[key]: value for key, value in getattr(self, name).items() if key in new}
            for name in ("constants", "origins", "posteriors", "sizes")
        }
        return Inspection({new[key] for key in self.trained if key in new}, **tables)


def plan_tensors(
    layer: keras.Layer,
    options: Options,
    past: Inspection,
    network: defaults.Network,
    only: Collection[int] | None = None,
) -> list[TensorPlan]:
    """Returns a plan for each trainable weight of `layer`, or for those whose `id` is in `only`."""
    plans = []
    for index, (owner, weight, siblings) in enumerate(_described(layer)):
        if not weight.trainable or (only is not None and id(weight) not in only):
            continue
        fan_in = defaults.fan_in(owner, weight, siblings)
        implied = TRAINED if id(weight) in past.trained and options.pretrained is None else FRESH
        source = past.origins.get(id(weight), DECLARED if options.pretrained else implied)
        trained = id(weight) in past.trained and source != FRESH
        size = past.sizes.get(id(weight), fan_in**-0.5) if trained else None
        prior_scale = options.prior_scale or network.prior_scale(weight, fan_in, size)
        share = network.signal_to_noise(owner, fan_in, trained)
        default_bits = math.log2(1 + share) / 2
        if options.learned:
            default_bits = max(default_bits, 3)  # Start quiet: the KL raises the scales that the data does not need.
        noise_scale = options.noise_scale or noise_for(options.bits or default_bits, prior_scale)
        spread = None if trained else defaults.spread(fan_in)
        plans.append(TensorPlan(index, prior_scale, noise_scale, share, source, learning_spread=spread))
        if id(weight) in past.posteriors:
            plans[-1].prior_scale = plans[-1].noise_scale = float(np.sqrt(np.mean(past.posteriors[id(weight)] ** 2)))
            plans[-1].has_prior_scales = True
    return plans


def create_weights(
    holder: keras.Layer, layer: keras.Layer, options: Options, plans: list[TensorPlan], past: Inspection
) -> tuple[NoisyWeight, ...]:
    """Adds the state that `plans` need to `holder`, and the prior's penalty to the weights of `layer`."""
    described = _described(layer)

    def add(name: str, shape: Any, fill: Any, trainable: bool = False) -> keras.Variable:
        # Keras may run initializers later, in a trace, so `fill` is a function where it reads another weight.
        def initializer(shape: Any, dtype: Any = None) -> Any:
            return ops.zeros(shape, dtype) + ops.convert_to_tensor(fill() if callable(fill) else fill, dtype)

        return holder.add_weight(shape=shape, initializer=initializer, trainable=trainable, name=name, autocast=False)

    # Trainable state comes first, so that a frozen layer lists its weights in the same order.
    variables = [described[plan.index][1] for plan in plans]
    starts = [past.posteriors.get(id(v), plan.noise_scale) for plan, v in zip(plans, variables, strict=True)]
    log_scales = [
        add(f"log_scale_{i}", variable.shape, np.log(starts[i]), trainable=True) if options.learned else None
        for i, variable in enumerate(variables)
    ]
    changes = {
        i: add(f"output_change_{i}", (2, plan.scaled_units), 0, trainable=True)
        for i, plan in enumerate(plans)
        if plan.scaled_units
    }
    weights, output_scales = [], {}
    for i, plan in enumerate(plans):
        owner, variable, _ = described[plan.index]
        scales = add(
            f"scales_{i}", (3,), [plan.prior_scale, plan.noise_scale, history_code(plan.origin, plan.learning)]
        )
        weight = NoisyWeight(variable, owner.name, plan.share, options, i, scales, plan.learning_spread)
        weight.log_scale = log_scales[i]
        if plan.origin != FRESH:
            weight.centre = add(f"centre_{i}", variable.shape, lambda v=variable: v.value)
        elif not defaults.is_kernel(variable):
            constants = past.constants.get(id(variable), lambda v=variable: origin.constant_part(v.value))
            weight.centre = add(f"centre_{i}", variable.shape, constants)
        if plan.has_prior_scales:
            weight.prior_scales = add(f"prior_scales_{i}", variable.shape, starts[i])
        if plan.scaled_units:
            shape = (plan.scaled_units,)
            gain = add(f"gain_{i}", shape, 1)
            offset = add(f"offset_{i}", shape, past.offsets.get(id(variable), 0)) if plan.shifted else None
            output_scales[id(owner)] = OutputScale(gain, offset, changes[i], plan.gain_ceiling)
        weight.output_scale = output_scales.get(id(owner))
        if options.prior_type.is_penalized:
            earlier = variable.regularizer
            weight.penalty = Penalty(weight, earlier.users_regularizer if isinstance(earlier, Penalty) else earlier)
            variable.regularizer = weight.penalty
            if weight.log_scale is not None:
                weight.log_scale.regularizer = weight.penalty.on_log_scales
        weights.append(weight)
    return tuple(weights)


def plan_output_scale(
    layer: keras.Layer, options: Options, plans: list[TensorPlan], past: Inspection, gain_ceiling: float
) -> None:
    """Gives the last dense or convolutional part of `layer` a stored gain and offset, if it is fresh and noisy."""
    described = _described(layer)
    owner, _, weights = described[plans[-1].index]
    own = [plan for plan in plans if described[plan.index][0] is owner]
    if type(owner) in AFFINE and len(own) == len(weights) == 1 + owner.use_bias and id(weights[0]) not in past.trained:
        units, own[0].gain_ceiling = weights[0].shape[-1], gain_ceiling
        # A softmax ignores an offset that its units share.
        own[0].shifted = owner.use_bias and (
            units <= MAX_SCALED_UNITS or owner.activation is not keras.activations.softmax
        )
        own[0].scaled_units = units if own[0].shifted and units <= MAX_SCALED_UNITS else 1
        if not (own[0].shifted and own[0].scaled_units == units):
            return
        bias = past.constants.get(id(weights[1]))
        if own[1].origin == FRESH and bias is not None and bias.any():
            # A bias that the user chose moves into the offsets, where the gain does not multiply it.
            past.offsets[id(weights[0])], past.constants[id(weights[1])] = bias, np.zeros_like(bias)
            weights[1].assign(ops.convert_to_numpy(weights[1]) - bias)
        if not (options.prior_scale or options.noise_scale):
            # The offsets do the bias's work, and its noise would drown a small input such as an average of embeddings.
            own[1].prior_scale /= 16
            own[1].noise_scale /= 16
            own[1].learning_spread = own[1].learning_spread and own[1].learning_spread / 16


def _described(layer: keras.Layer) -> list[tuple[keras.Layer, keras.Variable, list[keras.Variable]]]:
    by_id = {id(w): (owner, w, weights) for owner, weights in structure.owners(layer) for w in weights}
    return [by_id.get(id(weight), (layer, weight, [weight])) for weight in layer.weights]
