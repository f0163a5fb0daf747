"""The plain copy of a model that trains under a size, and the weights that it starts from."""

import dataclasses

import keras
import numpy as np

from nib_tfp import backend, batches
from nib_tfp.batches import Batch, Examples
from nib_tfp.coding import parts
from nib_tfp.coding.code import assign
from nib_tfp.coding.parts import Part
from nib_tfp.convert import converter, output_scale
from nib_tfp.convert.stripping import strip_weights
from nib_tfp.fitting import checks
from nib_tfp.fitting.learning import nat_units
from nib_tfp.graph import copying, structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.weight import FRESH
from nib_tfp.layers.planning import defaults, plan
from nib_tfp.uncertainty import passes
from nib_tfp.vae.model import VAE


@dataclasses.dataclass(frozen=True)
class Beginning:
    """The compiled copy with its own tensors, and the first of the data."""

    whole: keras.Model
    #: What trains, and its data: all of it, or the part past a frozen trunk.
    network: keras.Model
    data: Examples
    tensors: list[Part]
    is_fresh: bool
    first: list[Batch]
    #: From `nat_units`.
    units: tuple[float, float]

    @classmethod
    def of(cls, model: keras.Model, tensors: list[Part], data: Examples, are_features: bool) -> "Beginning":
        if not model.compiled:
            raise ValueError("`compress` needs the loss. Compile the model first.")
        if backend.has_strategy():
            raise ValueError("`compress` trains on one device. Call it outside the strategy's scope.")
        is_noisy = any(part.noisy for part in tensors)
        whole = network = strip_weights(model) if is_noisy else copying.copy_layer(model)
        # A trunk that augments the data has to run at each step.
        halves = None if data.is_stream else passes.halves(whole)
        if halves and not any(type(layer).__name__.startswith("Random") for layer in structure.walk(halves.trunk)):
            x, *rest = data.start(0)[0]
            network, data = halves.rest, Examples(x if are_features else passes.outputs_of(halves.trunk, x), *rest)
        first = data.start(batches.SAMPLE_SIZE)
        if (sample := batches.sample(first, batches.SAMPLE_SIZE)) is None:
            raise ValueError("The data has no examples, or none with a weight above 0.")
        if sample.y is None and model.loss is not None:
            raise ValueError("The model's loss needs targets. Pass `y`, or a data set of (x, y) batches.")
        own, is_fresh = _prepare(model, whole, network, tensors, first)
        return cls(
            whole, network, data, own, is_fresh, first, nat_units(network, checks.probe(network, sample), sample)
        )


def _prepare(
    model: keras.Model, whole: keras.Model, network: keras.Model, tensors: list[Part], data: list[Batch]
) -> tuple[list[Part], bool]:
    """Compiles and initializes `network`. Returns the tensors of the `whole` copy, and whether they start fresh."""
    hook = converter.own_hook(model)
    if structure.find(network, Noisy):
        raise ValueError(f"Model '{model.name}' creates noisy layers itself. Train it, and call compress without data.")
    if hook and not converter.own_hook(network):
        raise ValueError(
            f"A copy of {type(model).__name__} would lose its own `{hook}`. Pass a plain model with a complete "
            "`get_config`; or train it under `bottleneck`, and call compress without data."
        )
    whole.compile(loss=model.loss)
    network.compile(loss=model.loss, loss_weights=structure.loss_weights(model))
    if isinstance(network, VAE):
        network.adapt_units(data)
    checks.require_finite(network, data, "training")
    checks.try_loss(network, data, "training")
    own = [
        dataclasses.replace(part, owner=owner, variable=variable, noisy=None)
        for part, (owner, variable) in zip(tensors, parts.variables(whole), strict=True)
    ]
    if not network.trainable_weights:
        raise ValueError(f"Model '{model.name}' has no trainable weights. Unfreeze some.")
    fresh = [part for part, is_fresh in zip(own, _untrained(model, tensors), strict=True) if is_fresh]
    inside = {id(weight) for weight in network.weights}
    assign(whole, [part.values for part in own])
    _initialize(
        network,
        [part for part in own if id(part.variable) in inside],
        [part for part in fresh if part.base is None and part.variable.trainable],
        data,
    )
    for part in own:
        # A patch keeps the base's moving statistics, which would take more bits than all the rest.
        if part.is_moving and part.base is not None and part.owner.trainable:
            weights, part.owner.trainable = part.owner.trainable_weights, False
            for weight in weights:
                weight.trainable = True
    return own, all(part in fresh for part in own if part.variable.trainable)


def _untrained(model: keras.Model, tensors: list[Part]) -> list[bool]:
    noisy = [part.noisy for part in tensors if part.noisy]
    if not noisy:
        trained = plan.Inspection.of(model).trained
        return [id(part.variable) not in trained for part in tensors]
    biases = [weight for weight in noisy if weight.centre is not None]
    is_new = biases and not any(weight.power for weight in biases)
    return [bool(is_new and part.noisy and part.noisy.origin == FRESH) for part in tensors]


def _initialize(network: keras.Model, tensors: list[Part], fresh: list[Part], data: list[Batch]) -> None:
    """Gives fresh kernels the scale 1 / sqrt(fan-in), and a regression's fresh last layer the scale of its targets."""
    for part in fresh:
        if defaults.is_kernel(part.variable) and (size := parts.size_of(part.values)):
            fan_in = defaults.fan_in(part.owner, part.variable, [part.variable])
            part.values = part.values * np.float32(fan_in**-0.5 / size)
    assign(network, [part.values for part in tensors])
    if any(part.is_scaled for part in fresh) and not (converter.own_hook(network) or isinstance(network, VAE)):
        noisy = converter.bottleneck(network, {}, pretrained=False)
        output_scale.set_scales(noisy, data)
        for part, twin in zip(tensors, parts.read(noisy, pretrained=False), strict=True):
            if part in fresh and twin.noisy and twin.noisy.output_scale:
                part.values = twin.values
