"""A model's architecture as JSON, and back again without running anything but Keras' own layers."""

import copy
import json
import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from nib_tfp.coding import parts
from nib_tfp.coding.stream import Shape
from nib_tfp.graph import fingerprints, structure
from nib_tfp.messages import cause

#: The parts of Keras that a file may name.
_MODULES = (
    "keras.layers",
    "keras.initializers",
    "keras.regularizers",
    "keras.constraints",
    "keras.activations",
    "keras.dtype_policies",
)
_PRIVATE_MODULES = ("keras.src.ops.", "keras.src.layers.", "keras.src.activations.")
_CLASSES = ("Sequential", "Functional", "DTypePolicy")
_VALUES = ("__tuple__", "__keras_tensor__", "__tensor__", "__numpy__", "__slice__", "__ellipsis__", "__bytes__")
#: These run code, or read files.
_UNSAFE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "__lambda__")


def describe(model: keras.Model) -> dict[str, Any] | None:
    """Returns the configuration of a stock model, or None if it cannot be built again from one."""
    try:
        config = json.loads(json.dumps(_lean(keras.saving.serialize_keras_object(model))))
        build(config, shapes(model))
    except (ValueError, TypeError, NotImplementedError):
        return None
    return config


def shapes(model: keras.Model) -> list[Shape]:
    return [tuple(variable.shape) for _, variable in parts.variables(model)]


def build(config: Any, expected: Sequence[Shape]) -> keras.Model:
    """Returns a new model, whose tensors have the `expected` shapes."""
    try:
        _check(config)
        with structure.at_most_weights(sum(map(math.prod, expected))), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = keras.saving.deserialize_keras_object(copy.deepcopy(config), safe_mode=True)
        if not isinstance(model, keras.Model) or shapes(model) != list(expected):
            raise ValueError("Its weights are not those of the code")
    except Exception as error:  # Keras raises anything.
        raise ValueError(
            f"The file's architecture cannot be built. {cause(error)}. Pass the model as `like`."
        ) from None
    return model


def _check(node: Any) -> None:
    if isinstance(node, dict) and "class_name" in node:
        name, module = node["class_name"], node.get("module") or ""
        is_own = (
            module in _MODULES
            or module.startswith(_PRIVATE_MODULES)
            or (name in _CLASSES and module.split(".")[0] == "keras")
        )
        # Some releases of Keras look up the registered name where the class's is missing.
        is_own &= node.get("registered_name") in (None, name, node.get("config"))
        if name in _UNSAFE or not (name in _VALUES or is_own) or (name == "function" and "activations" not in module):
            raise ValueError(f"{module}.{name} is not one of Keras' own layers that run no code")
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if key == "vocabulary" and not (value is None or isinstance(value, list)):
            raise ValueError("A vocabulary must be in the file, and not named by it")
        _check(value)


def _lean(node: Any) -> Any:
    """Returns a configuration without what only matters to saving in another format."""
    if isinstance(node, dict):
        return {key: _lean(value) for key, value in node.items() if key not in ("compile_config", "shared_object_id")}
    return [_lean(value) for value in node] if isinstance(node, list | tuple) else node


def vocabularies(model: keras.Model) -> list[Any]:
    """Returns what `adapt` taught each look-up layer, which is in no tensor; or None if it was given its words."""
    found = [
        None if fingerprints.is_given(layer) else fingerprints.vocabulary(layer)
        for layer in fingerprints.lookups(model)
    ]
    return found if any(found) else []


def set_vocabularies(model: keras.Model, found: Any) -> None:
    try:
        for layer, learned in zip(fingerprints.lookups(model), found, strict=True):
            if learned is not None:
                layer.set_vocabulary(list(learned[0]), idf_weights=learned[1])
    except Exception as error:  # Keras raises anything.
        raise ValueError(f"The code's vocabularies do not fit the model: {cause(error)}") from None
