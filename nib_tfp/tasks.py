"""Telling what a model's outputs mean."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import structure
from nib_tfp.backend import Tensor
from nib_tfp.layers import Noisy

#: One distribution over the last axis, a separate yes or no for each unit, or plain numbers.
KINDS = ("probabilities", "logits", "binary_probabilities", "binary_logits", "values")
_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "mse", "mae", "mape", "msle", "huber", "logcosh")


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
    name = (loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)).lower().replace("_", "")
    activation = activation_name(layer)
    if name.startswith(_REGRESSION_LOSSES) and activation != "softmax":
        return "values"
    prefix = "binary_" * (name.startswith(("binary", "bce")) or (activation == "sigmoid" and "categorical" not in name))
    if activation in ("softmax", "sigmoid"):
        return prefix + "probabilities"
    if "crossentropy" in name or name in ("bce", "cce"):
        settings = loss.get_config() if hasattr(loss, "get_config") else {}
        return prefix + ("logits" if settings.get("from_logits") else "probabilities")
    return "logits" if activation == "log_softmax" else None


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
