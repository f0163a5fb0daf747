"""Deciding where XLA pays on a CPU, on which Keras never turns it on."""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from nib_tfp import backend, batches, structure

_NAMES = "Activation Add BatchNormalization Concatenate Dense Dropout Flatten Identity InputLayer LayerNormalization"
_NAMES += " LeakyReLU Normalization ReLU Rescaling Reshape Softmax"
#: Layers that XLA compiles for any dense input, and in which it loses none of TensorFlow's checks.
_DENSE_LAYERS = tuple(getattr(keras.layers, name) for name in _NAMES.split())


def suits_xla(model: keras.Layer) -> bool:
    """Returns whether XLA can compile `model` and makes it faster, which on a CPU it does not for convolutions."""
    layers = list(structure.walk(model))
    has_convolution = any("Conv" in type(layer).__name__ or hasattr(layer, "stand_ins") for layer in layers)
    return all(layer.supports_jit for layer in layers) and (backend.has_gpu() or not has_convolution)


def is_dense_network(model: keras.Layer) -> bool:
    """Returns whether `model` is graphs of dense layers, with none but the plainest of Keras' layers between them."""
    layers = list(structure.walk(model))
    operations = [operation for layer in layers for operation in getattr(layer, "operations", ())]
    return suits_xla(model) and all(
        type(part) in _DENSE_LAYERS or structure.is_graph(part) or type(part).__module__.startswith("nib_tfp.")
        for part in layers + operations
    )


class ChoosesXLA:
    """For a model whose `fit` takes `jit_compile="auto"` to mean XLA on a CPU too, where only the speed changes."""

    #: None unless the choice is ours. It holds the compiled step out of sight of Keras' tracking.
    _xla: types.SimpleNamespace | None = None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)  # type: ignore[misc]
        choice = inspect.signature(keras.Model.compile).bind(self, *args, **kwargs).arguments.get("jit_compile", "auto")
        self._xla = types.SimpleNamespace(step=None) if choice == "auto" else None

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()  # type: ignore[misc]
        return {**config, "jit_compile": "auto"} if self._xla else config

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        # Keras leaves a loaded model uncompiled if its class has a `compile`. That is right only for a user's own.
        if type(self).compile is not ChoosesXLA.compile:
            super().compile_from_config(config)  # type: ignore[misc]
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)

    def fit(self: Any, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with _compiled_step(self) if self._xla and _is_safe(self, x, y) else contextlib.nullcontext():
            return super().fit(x, y, *args, **kwargs)  # type: ignore[misc]


@contextlib.contextmanager
def _compiled_step(model: Any) -> Iterator[None]:
    """Lends the step to this one `fit`: other calls may bring data that XLA cannot take."""
    usual, held = model.train_function, model._xla
    if held.step is None:
        model.jit_compile = True
        model.make_train_function(force=True)
        model.jit_compile, held.step = False, model.train_function
    model.train_function = held.step
    try:
        yield
    finally:
        if model.train_function is held.step:  # Else a callback has compiled the model again.
            model.train_function = usual


def _is_safe(model: Any, x: Any, y: Any) -> bool:
    if not backend.ON_TENSORFLOW or model.jit_compile or model.run_eagerly or backend.is_constrained(model):
        return False
    is_numeric = batches.is_readable(x) and (backend.is_dataset(x) or not batches.is_stream(x))
    if not (is_numeric and is_dense_network(model)) or structure.custom_objects(model):
        return False
    if "sparse" not in str(keras.saving.serialize_keras_object(model.loss)).lower():
        return True
    # XLA answers a label that is out of range with NaN weights, where TensorFlow raises an error that names it.
    outputs = getattr(model, "outputs", None) or []
    is_checkable = len(outputs) == 1 and hasattr(y, "__array__") and np.asarray(y).dtype.kind in "iuf"
    return is_checkable and bool(np.all((np.asarray(y) >= 0) & (np.asarray(y) < outputs[0].shape[-1])))
