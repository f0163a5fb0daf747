"""The training set of a free energy, and how badly outputs fit its targets."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, likelihoods
from nib_tfp.backend import Tensor
from nib_tfp.likelihoods.base import Likelihood


def training_set(x: Any, y: Any) -> tuple[Any, Any]:
    """Returns the inputs and targets that have weight, as dense arrays."""
    x, y, weights = batches.dense(batches.Examples(x, y).whole())
    if y is None:
        raise ValueError("A free energy needs targets. Pass `y`, or a data set of (x, y) batches.")
    if any(np.ptp(part.astype(float)) for part in batches.leaves(weights)):
        raise ValueError("A free energy counts each example once, so sample weights must be 0 or all the same.")
    return x, y


def likelihood_of(model: keras.Model, y: Any, shape: tuple[int | None, ...], stated: str | None) -> Likelihood:
    """Returns what outputs of this shape mean: as stated, from the model, or else from the targets."""
    if (kind := likelihoods.only(model, stated)) is likelihoods.UNKNOWN:
        kind = likelihoods.named("logits" if shape[-1] != 1 and np.ndim(y) and np.size(y) == len(y) else "values")
    return kind.sized(shape)


def finite(name: str, values: Any) -> np.ndarray:
    """Returns `values` as an array of finite numbers, or raises an error that names them."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(f"`{name}` must be one array of numbers, with a row per example. Received: {type(values)}")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` holds NaN or infinite values. Drop those examples or fill the gaps.")
    return array


def misfit(outputs: Tensor, y: Tensor, kind: Likelihood) -> Tensor:
    """Returns a batch's summed NLL: one for each unit where each has a noise of its own to be measured, or else one."""
    nats = kind.nll(outputs if "32" in str(outputs.dtype) else ops.cast(outputs, "float32"), y)
    return ops.sum(ops.reshape(nats, (-1, outputs.shape[-1] if kind.has_noise else 1)), axis=0)
