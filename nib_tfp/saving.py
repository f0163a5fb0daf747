"""Exports that open with or without this package."""

import dataclasses
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp import backend, cards, copying, directories, structure
from nib_tfp.reporting import report
from nib_tfp.stripping import input_specs, strip

_NOISY_MODEL = "noisy.keras"
_STOCK_MODEL = ("config.json", "metadata.json", "model.weights.h5")


def export(
    model: keras.Model,
    path: str | Path,
    draws: int = 0,
    overwrite: bool = False,
    card: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
) -> None:
    """Writes a directory that `keras.models.load_model`, `tf.saved_model.load` and `nib_tfp.load` all open.

    The first two get `strip(model, draws)` and do not need this package. The directory appears whole or not at all.
    `overwrite` replaces only an earlier export, and keeps any files that were added to it. `card` adds entries to
    card.json, and `files` adds files by name.

    >>> import tempfile
    >>> from nib_tfp.layers import NoisyDense
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(keras.Sequential([keras.Input((4,)), NoisyDense(2)]), folder + "/model")
    ...     type(keras.models.load_model(folder + "/model").layers[0]).__name__
    'Dense'
    """
    if not backend.ON_TENSORFLOW:
        raise ValueError(
            "An export holds a SavedModel, which needs TensorFlow. Here, use nib_tfp.strip(model).save(...)."
        )
    path = Path(path).expanduser().resolve()
    cards.check_replaceable(path, overwrite)
    if not all(np.isfinite(keras.ops.convert_to_numpy(weight)).all() for weight in model.trainable_weights):
        raise ValueError(f"Model '{model.name}' has weights that are NaN or infinite. Train it again at a lower rate.")
    stock, summary = strip(model, draws), report(model)
    entries = {
        "settings": {},
        "data": None,
        **(card or {}),
        "draws": draws,
        "capacity": {
            **{name: getattr(summary, name) for name in ("parameters", "nominal_bits", "realized_bits", "guaranteed")},
            **{name: value for name, value in dataclasses.asdict(summary).items() if name != "train_size"},
            "covers": "one noisy draw of the weights; not the mean weights, nor an average of draws",
        },
        "observation_noise": getattr(model, "observation_noise", None),
        "compile": model.get_compile_config() if model.compiled else None,
    }
    with directories.replacing(path) as staging:
        earlier = cards.check_replaceable(path, overwrite)
        # An uncompiled copy, because the optimizer's state would triple the size.
        copying.copy_layer(model).save(staging / _NOISY_MODEL)
        keras.saving.save_model(stock, staging, zipped=False)
        _write_saved_model(stock, staging)
        for name, content in (files or {}).items():
            (staging / name).write_bytes(content)
        cards.write_card(staging, entries)
        if earlier is not None:
            _keep_added_files(path, staging, earlier)


def load(path: str | Path, custom_objects: dict[str, Any] | None = None) -> keras.Model:
    """Returns the noisy model of an export, compiled as it was but with a new optimizer state.

    Keras' safe mode stays on, so no code runs from the files. Your own classes and losses go in `custom_objects`.

    >>> load("saved_models/vae_2bit").name
    'vae'
    """
    folder = Path(path).expanduser()
    card = cards.read_card(folder)
    model = keras.saving.load_model(cards.verify(folder, card, _NOISY_MODEL), custom_objects, False, safe_mode=True)
    object.__setattr__(model, "observation_noise", card.get("observation_noise"))
    if card.get("compile"):
        try:
            model.compile(**keras.saving.deserialize_keras_object(card["compile"], custom_objects, safe_mode=True))
        except (TypeError, ValueError):
            warnings.warn(
                "The loss or a metric is not in `custom_objects`, so the model is not compiled.", stacklevel=2
            )
    return model


def load_stock(path: str | Path) -> keras.Model:
    """Returns the stock model of an export, after checking its files against the card."""
    folder = Path(path).expanduser()
    card = cards.read_card(folder)
    for name in _STOCK_MODEL:
        cards.verify(folder, card, name)
    return keras.saving.load_model(str(folder), compile=False, safe_mode=True)


def _write_saved_model(stock: keras.Model, folder: Path) -> None:
    tf = backend.tf
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, _identifier(x.name)), input_specs(stock))

    def serve(inputs: Any) -> Any:
        return stock(inputs, training=False)

    def named(inputs: Any) -> dict[str, Any]:
        outputs = serve(inputs)
        flat = keras.tree.flatten(outputs)
        names = [getattr(layer, "name", "") for layer in structure.output_layers(stock)]
        if isinstance(outputs, dict) and len(outputs) == len(flat):
            return outputs
        if not structure.is_graph(stock) or len(set(names)) != len(flat):
            names = [f"output_{i}" for i in range(len(flat))]
        return dict(zip(map(_identifier, names), flat, strict=True))

    archive = keras.export.ExportArchive()
    archive.track(stock)
    for name, function in (("serve", serve), ("serving_default", named)):
        archive.add_endpoint(name, function, input_signature=[specs])
    try:
        archive.write_out(str(folder), verbose=False)
    except tf.errors.OpError as error:
        raise OSError(f"The SavedModel could not be written: {error.message}") from error


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def _keep_added_files(old: Path, new: Path, card: dict[str, Any]) -> None:
    for file in old.rglob("*"):
        name = file.relative_to(old)
        if (file.is_symlink() or file.is_file()) and name.as_posix() not in card["files"] and not (new / name).exists():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, new / name, follow_symlinks=False)
