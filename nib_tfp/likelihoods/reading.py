"""Telling each output's likelihood from a model's last activation and its loss."""

import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import edges, structure
from nib_tfp.likelihoods.base import TYPES, Head, Likelihood, named
from nib_tfp.likelihoods.gaussian import UNKNOWN

_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "huber", "logcosh")


def of(model: keras.Model, stated: Any = None) -> list[Likelihood]:
    """Returns the likelihood of each output: as `stated`, by name, or else as the model shows it."""
    layers = edges.output_layers(model)
    if stated is not None:
        if isinstance(stated, dict):
            outputs = getattr(model, "output", stated)
            if set(stated) != set(known := outputs if isinstance(outputs, dict) else model.output_names):
                raise ValueError(f"`outputs` must name each of {list(known)}. Received: outputs={stated!r}")
        found = [named(name, stated) for name in _in_order(model, stated)]
        return found * len(layers) if len(found) == 1 else found
    losses = _in_order(model, getattr(model, "loss", None))
    count = max(len(layers), len(losses))
    heads = map(_head, for_each(layers, count, None), for_each(losses, count, None))
    names = (next(filter(None, (kind.recognize(head) for kind in TYPES.values())), None) for head in heads)
    return [named(name) if name else UNKNOWN for name in names]


def only(model: keras.Model, stated: Any = None) -> Likelihood:
    """Returns the likelihood of a model's only output."""
    if len(found := of(model, stated)) != 1:
        raise ValueError(f"This needs a model with one output. '{model.name}' has {len(found)}.")
    return found[0]


def for_each(found: list[Any], outputs: int, otherwise: Any = UNKNOWN) -> list[Any]:
    """A subclassed model does not show how many outputs it has, so one item may stand for all."""
    return found if len(found) == outputs else [found[0] if len(found) == 1 else otherwise] * outputs


def by_output(model: keras.Model, y: Any, weights: Any) -> list[tuple[Any, Any]]:
    """Returns the targets and their weights in the order of the model's flattened outputs."""
    return list(itertools.zip_longest(_in_order(model, y), _in_order(model, weights)))


def _in_order(model: keras.Model, nest: Any) -> list[Any]:
    if isinstance(nest, dict) and not isinstance(getattr(model, "output", {}), dict):
        return [nest.get(name) for name in model.output_names]
    return keras.tree.flatten(nest)


def _head(layer: Any, loss: Any) -> Head:
    activation, loss = structure.activation_name(layer), keras.losses.get(loss) if isinstance(loss, str) else loss
    # Only Keras' own losses are known by name. What a user's function is called says nothing.
    stock = [c for c in (loss, *type(loss).__mro__) if str(getattr(c, "__module__", "")).startswith("keras.")]
    name = next((c.__name__ for c in stock if hasattr(c, "__name__")), "").lower().replace("_", "")
    name = "" if name in ("loss", "lossfunctionwrapper", "kerassaveable") else name
    own, shape = loss if callable(loss) and not name else None, _output_shape(layer)
    is_distance = _measures_distance(own, shape) if own else name.startswith(_REGRESSION_LOSSES)
    from_logits = bool(name and hasattr(loss, "get_config") and loss.get_config().get("from_logits"))
    return Head(activation, name, from_logits, is_distance and activation != "softmax", own, shape)


def _output_shape(layer: Any) -> tuple[int, ...]:
    try:
        return tuple(size or 2 for size in layer.output.shape)
    except (AttributeError, ValueError):  # A subclassed model, whose last layer is the best guess.
        dense = structure.find(layer, keras.layers.Dense) if isinstance(layer, keras.Layer) else []
        return (2, dense[-1].units if dense else 1)


def _measures_distance(loss: Any, shape: tuple[int, ...]) -> bool:
    """Returns whether a user's loss is least where outputs equal targets, and follows only their difference."""
    targets, error = np.random.default_rng(0).uniform(0.1, 0.4, (2, *shape)).astype("float32")
    try:
        exact, off, moved = (
            float(ops.mean(loss(ops.convert_to_tensor(targets + shift), ops.convert_to_tensor(targets + shift + miss))))
            for shift, miss in ((0, 0), (0, error), (0.2, error))
        )
    except Exception:  # It expects something else.
        return False
    return exact < off and math.isclose(off, moved, rel_tol=1e-3)
