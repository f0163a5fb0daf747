"""Telling when two compiled models differ only in the values of their variables."""

import json
from typing import Any

import keras

from nib_tfp.graph import fingerprints, structure

#: A larger model trains for far longer than it compiles, and a shared graph would keep its weights in memory.
_MOST_WEIGHTS = 5_000_000
_NAMES = ("name", "keras_history", "input_layers", "output_layers")
#: These entries of any configuration, and then of a noisy layer's, only say where variables start or how they are set.
_STARTS = ("seed", "shared_object_id", "compile_config")
_NOISE = ("bits", "noise_scale", "prior_scale", "learning", "learning_spread", "price", "total")


def form(model: keras.Model) -> str | None:
    """Returns a text that is equal for models whose steps are one computation, or None if that cannot be told."""
    layers, optimizer = list(structure.walk(model)), getattr(model.optimizer, "inner_optimizer", model.optimizer)
    is_adapted = any(isinstance(layer, keras.layers.Normalization) and layer.weights for layer in layers)
    is_patched = any({"train_step", "test_step", "compute_loss", "compute_metrics"} & set(vars(x)) for x in layers)
    if is_adapted or is_patched or getattr(optimizer, "weight_decay", None) or fingerprints.lookups(model):
        return None
    if not model.built or model.count_params() > _MOST_WEIGHTS or structure.fixed_batch_size(model):
        return None
    if not all(type(layer).__module__.startswith(("keras.", "nib_tfp.")) for layer in layers):
        return None
    rules = [(getattr(w.regularizer, "users_regularizer", w.regularizer), w.constraint) for w in model.weights]
    ends = [[end.name for end in getattr(model, "inputs", None) or ()], getattr(model, "output_names", [])]
    try:
        found = keras.saving.serialize_keras_object([model, model.get_compile_config(), model.optimizer, model.loss])
        others = [
            [keras.saving.serialize_keras_object(r) for r in rule if not hasattr(r, "__self__")] for rule in rules
        ]
        plain = _without_values([found, others], {}, "")
        return json.dumps([plain, [names for names in ends if len(names) > 1], keras.config.floatx()])
    except (TypeError, ValueError, NotImplementedError):
        return None


def build_metrics(model: keras.Model, batch: Any) -> None:
    """Creates the variables that a first step would."""
    model._symbolic_build(data_batch=batch)


def _without_values(node: Any, names: dict[str, int], under: str, is_noisy: bool = False) -> Any:
    if isinstance(node, list | tuple):
        return [_without_values(part, names, under, is_noisy) for part in node]
    if not isinstance(node, dict):
        is_rate = under == "learning_rate" and isinstance(node, float)
        return names.setdefault(node, len(names)) if under in _NAMES and isinstance(node, str) else is_rate or node
    kind = str(node.get("class_name", ""))
    if "lambda" in kind.lower() or not str(node.get("module") or "keras").startswith(("keras", "nib_tfp")):
        raise ValueError("It has code of the user's.")
    if ".metrics" in str(node.get("module")):  # The logs go by its name.
        return [node, _without_values(node["config"], names, "")]
    is_noisy = "tensors" in node or (is_noisy and under in ("tensors", "terms"))
    return {
        key: None if key in _NOISE and is_noisy else _without_values(value, names, key, is_noisy)
        for key, value in node.items()
        if key not in _STARTS
    }
