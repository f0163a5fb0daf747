"""Keras' masks as sample weights: its losses leave out masked steps, and so must all else that reads targets."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, likelihoods
from nib_tfp.backend import Tensor
from nib_tfp.batches import Batch
from nib_tfp.graph import structure

_ROWS_AT_ONCE = 128


class _Counted(keras.losses.Loss):
    """A loss of 1 everywhere, which Keras sets to 0 where the outputs are masked."""

    def call(self, targets: Tensor, outputs: Tensor) -> Tensor:
        return ops.ones_like(outputs[..., 0])


def targets_and_weights(model: keras.Model, batch: Batch) -> list[tuple[Any, Any]]:
    """Returns each output's targets and weights, in the order of the flattened outputs. Masked steps have no weight."""
    pairs = likelihoods.by_output(model, batch.y, batch.weights)
    layers = [*structure.walk(model), *dict(structure.owners(model))]
    if not any(map(_starts_masks, layers)):
        return pairs
    counted, parts = _Counted(reduction=None), []
    size, count = structure.fixed_batch_size(model) or min(_ROWS_AT_ONCE, batches.size(batch)), batches.size(batch)
    for start in range(0, count, size):
        inputs = batches.rows(batch.x, np.arange(start, start + size) % count)
        with keras.StatelessScope():
            outputs = keras.tree.flatten(model(batches.as_tensors(inputs), training=False))
            parts.append(
                [ops.convert_to_numpy(counted(o, o)) if len(o.shape) > 1 else np.ones(len(o)) for o in outputs]
            )
    masks = batches.rows(batches.join(parts), slice(count))
    return [
        (y, mask if weights is None else _product(mask, weights))
        for (y, weights), mask in zip(pairs, masks, strict=False)
    ]


def _starts_masks(layer: keras.Layer) -> bool:
    is_own = not type(layer).compute_mask.__module__.startswith(("keras.", "nib_tfp."))
    return is_own or isinstance(layer, keras.layers.Masking) or bool(getattr(layer, "mask_zero", False))


def _product(mask: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return mask * weights.reshape((*weights.shape, *[1] * mask.ndim)[: mask.ndim])
