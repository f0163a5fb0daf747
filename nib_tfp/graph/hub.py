"""What Keras' files and configurations would lose of a keras-hub model."""

import base64
import functools
import importlib
from typing import Any

import keras

from nib_tfp.graph import structure
from nib_tfp.messages import cause

#: keras-hub does not save this weight of DINOv2, but works it out again from a frozen table.
UNSAVED = "interpolated_position_embeddings"


def library() -> Any:
    """Returns keras-hub, which is optional and slow to import."""
    try:
        return importlib.import_module("keras_hub")
    except ImportError as error:
        raise ValueError(
            f"This needs keras-hub, on a Keras that it supports ({cause(error)}). In the project's folder, run: "
            'pip install ".[pretrained]"'
        ) from None


def preprocessors(model: keras.Layer) -> list[keras.Layer]:
    """Returns the outermost layers of keras-hub that have no weights and may hold a tokenizer."""

    def is_one(layer: keras.Layer) -> bool:
        return structure.is_from_hub(layer) and (hasattr(layer, "tokenizer") or hasattr(layer, "tokenize"))

    return [layer for layer in structure.walk(model, stop=is_one) if is_one(layer)]


def words(model: keras.Layer) -> dict[keras.Layer, dict[str, Any]]:
    """Returns each tokenizer's vocabulary, as the arguments of its constructor."""
    found = {}
    for layer in (part for whole in preprocessors(model) for part in structure.walk(whole)):
        given = {name: getattr(layer, name, None) for name in ("vocabulary", "merges", "proto")}
        given["proto"] = given["proto"] and base64.b64encode(given["proto"]).decode()
        if hasattr(layer, "tokenize") and any(given.values()):
            found[layer] = {name: value for name, value in given.items() if value}
    return found


def keep_words(model: keras.Layer) -> None:
    """Puts each tokenizer's words in its configuration, since Keras runs a graph before it loads their assets."""
    for tokenizer, arguments in words(model).items():
        vars(tokenizer)["get_config"] = functools.partial(dict, type(tokenizer).get_config(tokenizer), **arguments)


def freeze_again(model: keras.Layer) -> keras.Layer:
    """A backbone that was saved frozen loads with layers that are not."""
    for layer in structure.walk(model):
        if (
            isinstance(layer, keras.Model)
            and not layer.trainable
            and any(map(structure.is_from_hub, structure.walk(layer)))
        ):
            layer.trainable = True  # TensorFlow skips an assignment that changes nothing.
            layer.trainable = False
    return model


def setup(layer: keras.Layer) -> dict[str, list[Any]]:
    """Returns where LoRA is on and what is frozen, of which a backbone's configuration says nothing."""
    parts = list(structure.walk(layer))
    if not any(map(structure.is_from_hub, parts)):
        return {}
    return {
        "lora": [[i, p.lora_rank, p.lora_alpha] for i, p in enumerate(parts) if getattr(p, "lora_enabled", False)],
        "frozen_layers": [i for i, part in enumerate(parts) if not part.trainable],
        "frozen_weights": [i for i, weight in enumerate(layer.weights) if not weight.trainable],
    }


def set_up(layer: keras.Layer, found: dict[str, list[Any]]) -> keras.Layer:
    """Gives a layer that was built from a configuration the `setup` of its original."""
    parts = list(structure.walk(layer)) if found else []
    for index, rank, alpha in found.get("lora", ()):
        if not parts[index].lora_enabled:
            parts[index].enable_lora(rank, alpha)
    for index, part in enumerate(parts):
        if part.trainable == (index in found["frozen_layers"]):
            part.trainable = not part.trainable
    for index, weight in enumerate(layer.weights if found else ()):
        weight.trainable = index not in found["frozen_weights"]
    return layer
