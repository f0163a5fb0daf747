"""The likelihood of the targets, for each kind of output."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, tasks
from nib_tfp.backend import Tensor


def training_set(x: Any, y: Any) -> tuple[Any, Any]:
    """Returns the inputs and targets that have weight, as dense arrays."""
    x, y, weights = batches.dense(batches.Examples(x, y).whole())
    if y is None:
        raise ValueError("A free energy needs targets. Pass `y`, or a data set of (x, y) batches.")
    if any(np.ptp(part.astype(float)) for part in batches.leaves(weights)):
        raise ValueError("A free energy counts each example once, so sample weights must be 0 or all the same.")
    return x, y


def kind_of(model: keras.Model, y: Any, units: int, stated: str | None) -> str:
    """Returns what the `units` outputs of `model` mean: as stated, from the model, or else from the targets."""
    kind, y = tasks.single_kind(model, stated), np.asarray(y)
    if kind is None:
        kind = "logits" if units > 1 and y.ndim and y.size == len(y) else "values"
    return f"binary_{kind}" if units == 1 and kind in ("logits", "probabilities") else kind


def targets(y: Any, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """Returns class indices, or float64 targets in the outputs' `shape`."""
    if kind in ("logits", "probabilities"):
        return tasks.class_indices(y, shape).astype(np.int32)
    values = finite("y", y).astype(np.float64)
    if values.shape != shape and (*values.shape, 1) != shape:
        raise ValueError(f"`y` must have the shape of the model's outputs, {shape}. Received shape {values.shape}")
    if kind != "values" and not np.isin(values, (0, 1)).all():
        raise ValueError('Yes-or-no outputs need targets of 0 and 1. For a regression, pass outputs="values".')
    return values.reshape(shape)


def finite(name: str, values: Any) -> np.ndarray:
    """Returns `values` as an array of finite numbers, or raises an error that names them."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(f"`{name}` must be one array of numbers, with a row per example. Received: {type(values)}")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` holds NaN or infinite values. Drop those examples or fill the gaps.")
    return array


def misfit(outputs: Tensor, y: Tensor, kind: str) -> Tensor:
    """Returns a batch's summed squared error for each unit of a regression, or else its cross-entropy in nats."""
    outputs = outputs if "32" in str(outputs.dtype) else ops.cast(outputs, "float32")
    if kind == "values":
        return ops.sum(ops.reshape(ops.square(outputs - y), (-1, outputs.shape[-1])), axis=0)
    entropy = ops.binary_crossentropy if kind.startswith("binary") else ops.sparse_categorical_crossentropy
    return ops.reshape(ops.sum(entropy(y, outputs, from_logits=kind.endswith("logits"))), (1,))
