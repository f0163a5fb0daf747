"""Reading a model as a chain of layers whose widths can change, and building it again at other widths."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from nib_tfp.accounting import exposure
from nib_tfp.free_energy.search.posterior import Block
from nib_tfp.graph import copying, edges, structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.affine import AFFINE

_MIXING = ("softmax", "log_softmax", "sparsemax", "glu")
#: Layers that treat each unit alone, by a part of their class's name.
_UNIT_WISE = ("Dropout", "Activation", "ReLU", "ELU", "Pooling", "Flatten", "Identity", "GaussianNoise", "ZeroPadding")


@dataclasses.dataclass
class Link:
    """A dense or convolutional layer, its weights, and the layers without weights that follow it."""

    layer: keras.Layer
    kernel: np.ndarray
    bias: np.ndarray | None
    after: list[keras.Layer] = dataclasses.field(default_factory=list)

    def resized(self, units: int, **changes: Any) -> keras.Layer:
        size = "units" if type(self.layer) is layers.Dense else "filters"
        config = {**self.layer.get_config(), size: int(units), "use_bias": self.bias is not None, **changes}
        return type(self.layer).from_config(config)


class Chain:
    """A model split into fixed preprocessing and links. It only reads the model."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.preprocessing: list[keras.Layer] = []
        self.links: list[Link] = []
        #: The names of the layers whose weights the search trains anew, under the prior.
        self.retrained: set[str] = set()
        found = _in_order(model)
        weighted = [layer for layer in found if type(layer) in AFFINE]
        for layer in found:
            if type(layer) in AFFINE:
                self._add_link(layer)
                self.retrained.add(layer.name)
            elif not self.links and not layer.trainable_weights:
                self.preprocessing.append(layer)
            elif type(layer) is layers.BatchNormalization and self.links:
                self._fold(layer)
                self.retrained.add(layer.name)
            elif self.links and (_is_unit_wise(layer) or self._is_tail(layer, weighted[-1])):
                self.links[-1].after.append(layer)
            else:
                raise _refusal(layer, "only Dense, Conv1D to Conv3D, and layers that treat each unit alone can be")
        if not self.links:
            raise ValueError(f"Model '{model.name}' has no Dense or convolutional layer, so it has no units to prune.")
        for layer in (part for link in self.links[:-1] for part in (link.layer, *link.after)):
            if structure.activation_name(layer) in _MIXING:
                raise _refusal(layer, "its activation mixes the units")

    def _is_tail(self, layer: keras.Layer, last: keras.Layer) -> bool:
        return self.links[-1].layer is last and not layer.trainable_weights

    def _add_link(self, layer: keras.Layer) -> None:
        if getattr(layer, "groups", 1) != 1 or getattr(layer, "data_format", "") == "channels_first":
            raise _refusal(layer, "its channels must come last, in one group")
        if len(layer.trainable_weights) != len(layer.weights) or any(layer is link.layer for link in self.links):
            raise _refusal(layer, "it is frozen or used twice, and pruning trains each layer on its own")
        kernel = _numpy(layer.kernel)
        inputs = self.links[-1].kernel.shape[2] if self.links else kernel.shape[-2]
        bias = _numpy(layer.bias) if layer.use_bias else None
        self.links.append(Link(layer, kernel.reshape(-1, inputs, kernel.shape[-1]), bias))

    def _fold(self, norm: keras.Layer) -> None:
        link = self.links[-1]
        if (
            link.after
            or structure.activation_name(link.layer) != "linear"
            or norm.axis not in (-1, len(link.layer.kernel.shape) - 1)
        ):
            raise _refusal(norm, "it must directly follow a layer with no activation, into which it can be folded")
        gain = (_numpy(norm.gamma) if norm.scale else 1) / np.sqrt(_numpy(norm.moving_variance) + norm.epsilon)
        shift = (0 if link.bias is None else link.bias) - _numpy(norm.moving_mean)
        link.kernel, link.bias = link.kernel * gain, shift * gain + (_numpy(norm.beta) if norm.center else 0)

    @property
    def ends_linear(self) -> bool:
        return structure.activation_name(self.links[-1].layer) == "linear" and not self.links[-1].after

    def require_unseen(self, source: keras.Model, pretrained: bool) -> None:
        """Refuses a chain whose fixed parts may have seen the targets. `source` is the model, before any `strip`."""
        selections = [np.asarray(part.indices) for part in self.preprocessing if isinstance(part, _Selection)]
        declared = {fingerprint for layer in structure.find(source, Noisy) for fingerprint in layer.declared}
        items = [
            item
            for item in exposure.check(self.model, known=selections).unprotected
            if not (item.kind in (exposure.FROZEN, exposure.MOVING) and item.name.split("/")[0] in self.retrained)
            and item.fingerprint not in declared
        ]
        allowed = (exposure.TRAINABLE, exposure.PREPROCESSING, *exposure.DECLARABLE * pretrained)
        exposure.Exposure(items, [], []).require_none(allowed)

    def features(self, x: np.ndarray) -> np.ndarray:
        """Returns what the first link receives for the inputs `x`."""
        shape = tuple(self.model.inputs[0].shape[1:])
        x = x[..., None] if shape[-1:] == (1,) and x.ndim == len(shape) else x
        if x.ndim != len(shape) + 1 or any(a not in (None, b) for a, b in zip(shape, x.shape[1:], strict=True)):
            raise ValueError(f"Each example in `x` must have the model's input shape, {shape}. Received {x.shape[1:]}")
        for layer in self.preprocessing:
            parts = (layer(x[i : i + 4096].astype(np.float32), training=False) for i in range(0, len(x), 4096))
            x = np.concatenate([ops.convert_to_numpy(part) for part in parts])
        return x

    def stock(self, blocks: Sequence[Block], inputs: np.ndarray) -> keras.Model:
        """Returns a model of stock layers with these weights, which takes all inputs and reads only `inputs`."""
        source = self.model.inputs[0]
        values = start = keras.Input(source.shape[1:], dtype=source.dtype, name=source.name)
        for layer in self.preprocessing:
            values = (layer if isinstance(layer, _Selection) else copying.copy_layer(layer))(values)
        if len(inputs) < values.shape[-1]:
            values = ops.take(values, np.asarray(inputs, np.int32), axis=-1)
        for link, block in zip(self.links, blocks, strict=True):
            layer = link.resized(block.kernel.shape[2])
            values = layer(values)
            layer.set_weights([block.kernel.reshape(layer.kernel.shape), *[block.bias] * (block.bias is not None)])
            for follower in link.after:
                values = unbuilt(follower)(values)
        return keras.Model(start, values, name=self.model.name)


def unbuilt(layer: keras.Layer) -> keras.Layer:
    """Returns a copy of a layer that follows a link, ready for another number of units."""
    return type(layer).from_config(layer.get_config()) if _is_unit_wise(layer) else copying.copy_layer(layer)


def _in_order(model: keras.Model) -> list[keras.Layer]:
    if not (structure.is_graph(model) and getattr(model, "outputs", None)):
        raise ValueError(
            f"'{getattr(model, 'name', model)}' must be a Sequential or functional model that starts with keras.Input."
        )
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise ValueError(f"Model '{model.name}' must have one input and one output to be pruned.")
    found: list[Any] = []
    for operation, inputs, arguments in edges.calls(model.inputs, model.outputs):
        if len(inputs) != 1:
            raise _refusal(operation, "it joins branches, and only a single chain of layers can be")
        if not isinstance(operation, keras.Layer):
            if type(operation).__name__ != "Take":
                raise _refusal(operation, "it is an operation and not a layer")
            operation = _Selection(operation, arguments[1])
        found[:0] = _in_order(operation) if structure.is_graph(operation) else [operation]
    return found


class _Selection:
    """The choice of inputs in a model that was pruned before, in the guise of a preprocessing layer."""

    trainable_weights = weights = ()

    def __init__(self, operation: Any, indices: Any) -> None:
        self.name, self.axis, self.indices = operation.name, operation.axis, indices

    def __call__(self, values: Any, training: bool = False) -> Any:
        return ops.take(values, self.indices, axis=self.axis)


def _is_unit_wise(layer: keras.Layer) -> bool:
    is_stock = type(layer).__module__.startswith("keras.") and not layer.weights
    channels_last = getattr(layer, "data_format", "") != "channels_first"
    return is_stock and channels_last and any(word in type(layer).__name__ for word in _UNIT_WISE)


def _refusal(layer: Any, reason: str) -> ValueError:
    return ValueError(
        f"Layer '{layer.name}' ({type(layer).__name__}) cannot be pruned: {reason}. "
        "Prune the part of the model after it, on that part's inputs, or replace the layer."
    )


def _numpy(tensor: Any) -> np.ndarray:
    return np.array(ops.convert_to_numpy(tensor), np.float64)
