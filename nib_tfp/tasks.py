"""Telling what a model's outputs mean."""

import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import structure
from nib_tfp.backend import Tensor
from nib_tfp.layers import Noisy

#: One distribution over the last axis, a separate yes or no for each unit, or plain numbers.
KINDS = ("probabilities", "logits", "binary_probabilities", "binary_logits", "values")
_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "huber", "logcosh")


def output_kinds(model: keras.Model, stated: Any = None) -> list[str | None]:
    """Returns one of `KINDS` for each output, from `stated`, the last activation or the loss; None where unknown."""
    layers = structure.output_layers(model)
    if stated is not None:
        kinds = keras.tree.flatten(stated)
        if not all(kind in KINDS for kind in kinds):
            raise ValueError(f"`outputs` must be one of {KINDS}, or one for each output. Received: {stated!r}")
        return kinds * len(layers) if len(kinds) == 1 else kinds
    loss = getattr(model, "loss", None)
    if isinstance(loss, dict) and not isinstance(getattr(model, "output", {}), dict):
        loss = [loss.get(name) for name in model.output_names]
    losses = keras.tree.flatten(loss)
    count = max(len(layers), len(losses))
    layers, losses = (
        found if len(found) == count else [found[0] if len(found) == 1 else None] * count for found in (layers, losses)
    )
    return [_kind(layer, loss) for layer, loss in zip(layers, losses, strict=True)]


def activation_name(layer: Any) -> str:
    """Returns the name of a layer's activation, or else of its class, in lower case."""
    layer = layer.layer if isinstance(layer, Noisy) else layer
    return str(getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__)).lower()


def _kind(layer: Any, loss: Any) -> str | None:
    activation = activation_name(layer)
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    # Only Keras' own losses are known by name. What a user's function is called says nothing.
    stock = [c for c in (loss, *type(loss).__mro__) if str(getattr(c, "__module__", "")).startswith("keras.")]
    name = next((c.__name__ for c in stock if hasattr(c, "__name__")), "").lower().replace("_", "")
    is_own = loss is not None and name in ("", "loss", "lossfunctionwrapper", "kerassaveable")
    if activation != "softmax" and (_measures_distance(loss, layer) if is_own else name.startswith(_REGRESSION_LOSSES)):
        return "values"
    prefix = "binary_" * (name.startswith("binary") or (activation == "sigmoid" and "categorical" not in name))
    if activation in ("softmax", "sigmoid"):
        return prefix + "probabilities"
    if "crossentropy" in name:
        settings = loss.get_config() if hasattr(loss, "get_config") else {}
        return prefix + ("logits" if settings.get("from_logits") else "probabilities")
    return "logits" if activation == "log_softmax" else None


def _measures_distance(loss: Any, layer: Any) -> bool:
    """Returns whether a user's loss is least where outputs equal targets, and follows only their difference."""
    try:
        shape = [size or 2 for size in layer.output.shape]
    except (AttributeError, ValueError):
        shape = [2, 1]
    targets, error = np.random.default_rng(0).uniform(0.1, 0.4, (2, *shape)).astype("float32")
    try:
        exact, off, moved = (
            float(ops.mean(loss(ops.convert_to_tensor(targets + shift), ops.convert_to_tensor(targets + shift + miss))))
            for shift, miss in ((0, 0), (0, error), (0.2, error))
        )
    except Exception:  # It expects something else.
        return False
    return exact < off and math.isclose(off, moved, rel_tol=1e-3)


def by_output(model: keras.Model, y: Any, weights: Any) -> list[tuple[Any, Any]]:
    """Returns the targets and their weights in the order of the model's flattened outputs."""

    def ordered(nest: Any) -> list[Any]:
        if isinstance(nest, dict) and not isinstance(getattr(model, "output", {}), dict):
            return [nest.get(name) for name in model.output_names]
        return keras.tree.flatten(nest)

    return [(targets, weight) for targets, weight in itertools.zip_longest(ordered(y), ordered(weights))]


def column_means(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Returns the mean of each entry of the last axis, with sample weights for the rows or for their steps too."""
    values = np.asarray(values[:, None] if values.ndim == 1 else values, np.float64)
    weights = np.ones(1) if weights is None else weights.reshape(weights.shape[: values.ndim])
    weights = np.broadcast_to(weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim)), values.shape)
    others = tuple(range(values.ndim - 1))
    with np.errstate(invalid="ignore"):
        return np.where(weights != 0, weights * values, 0).sum(others) / weights.sum(others)


def single_kind(model: keras.Model, stated: Any = None) -> str | None:
    """Returns the kind of a model's only output."""
    kinds = output_kinds(model, stated)
    if len(kinds) != 1:
        raise ValueError(f"This needs a model with one output. '{model.name}' has {len(kinds)}.")
    return kinds[0]


def to_probabilities(outputs: Tensor, kind: str | None) -> Tensor:
    """Returns probabilities for logits, and anything else unchanged."""
    if kind == "binary_logits" or (kind == "logits" and outputs.shape[-1] == 1):
        return ops.sigmoid(outputs)
    return ops.softmax(outputs) if kind == "logits" else outputs


def class_indices(labels: Any, outputs_shape: tuple[int, ...]) -> np.ndarray:
    """Returns class indices for labels given as indices or one-hot rows, checked against the outputs."""
    labels, units = np.asarray(labels), outputs_shape[-1]
    if labels.dtype.kind in "biuf" and units > 1 and labels.shape == tuple(outputs_shape):
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()):
            raise ValueError("Labels in the shape of the outputs must be one-hot: a single 1 in each row.")
        labels = labels.argmax(-1)
    fits = labels.shape in (tuple(outputs_shape[:-1]), (*outputs_shape[:-1], 1))
    if not (fits and labels.dtype.kind in "biuf" and np.isin(labels, np.arange(max(units, 2))).all()):
        raise ValueError(
            f"The labels do not fit outputs of shape {tuple(outputs_shape)}: expected one-hot rows, or a whole number "
            f"from 0 to {max(units, 2) - 1} for each example. "
            f"Received shape {labels.shape}, with {np.unique(labels)[:12]}"
        )
    return labels.reshape(outputs_shape[:-1]).astype(np.int64)
