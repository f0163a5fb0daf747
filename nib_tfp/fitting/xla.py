"""When to use XLA, which Keras never turns on for a CPU.

Our own loops use it unless a layer cannot, or a CPU would run a convolution. A user's `fit` does too, but only where it
would hide no error: Keras' own dense layers and losses, on plain arrays of numbers with every label in range.
"""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from nib_tfp import backend, batches
from nib_tfp.backend import datasets, sharing
from nib_tfp.graph import forms, structure

#: Layers that XLA compiles for any dense input, and in which it loses none of TensorFlow's checks.
_DENSE_LAYERS = (
    keras.layers.Activation,
    keras.layers.Add,
    keras.layers.BatchNormalization,
    keras.layers.Concatenate,
    keras.layers.Dense,
    keras.layers.Dropout,
    keras.layers.Flatten,
    keras.layers.Identity,
    keras.layers.InputLayer,
    keras.layers.LayerNormalization,
    keras.layers.LeakyReLU,
    keras.layers.Normalization,
    keras.layers.ReLU,
    keras.layers.Rescaling,
    keras.layers.Reshape,
    keras.layers.Softmax,
)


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
    """For a model whose `fit` takes `jit_compile="auto"` to mean XLA on a CPU too, where that is safe."""

    #: None unless the choice is ours. It holds the step that we compiled, out of sight of Keras' tracking.
    _xla: types.SimpleNamespace | None = None

    def compile(self: Any, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)  # type: ignore[misc]
        given = inspect.signature(keras.Model.compile).bind(self, *args, **kwargs).arguments
        self._xla = types.SimpleNamespace(step=None) if given.get("jit_compile", "auto") == "auto" else None
        # Keras asks only the model's own policy, which a wrapper or a loaded graph does not share with its layers.
        is_half = any(layer.dtype_policy.name == "mixed_float16" for layer in structure.walk(self))
        scaled = keras.optimizers.LossScaleOptimizer
        if is_half and given.get("auto_scale_loss", True) and self.optimizer and not isinstance(self.optimizer, scaled):
            self.optimizer = scaled(self.optimizer, name="loss_scale_optimizer")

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
        if self._xla and not _is_safe(self, x, y):
            self._drop_compiled_step()
        elif self._xla and self.train_function is None:
            self.jit_compile = True
            self.make_train_function()
            self.jit_compile, self._xla.step = False, self.train_function
        return super().fit(x, y, *args, **kwargs)  # type: ignore[misc]

    def make_train_function(self: Any, force: bool = False) -> Any:
        with _sharing(self, "train_step", force or self.train_function is None):
            return super().make_train_function(force)  # type: ignore[misc]

    def make_test_function(self: Any, force: bool = False) -> Any:
        with _sharing(self, "test_step", force or self.test_function is None):
            return super().make_test_function(force)  # type: ignore[misc]

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._drop_compiled_step()  # Nothing has checked this batch.
        return super().train_on_batch(*args, **kwargs)  # type: ignore[misc]

    def _drop_compiled_step(self: Any) -> None:
        if self._xla and self.train_function is self._xla.step:
            self.train_function = self._xla.step = None


@contextlib.contextmanager
def _sharing(model: Any, name: str, is_due: bool) -> Iterator[None]:
    """Has Keras wrap a step that all models of this form share, in place of the model's own."""
    is_plain = is_due and backend.ON_TENSORFLOW and not (model.run_eagerly or backend.is_constrained(model))
    if not is_plain or backend.tf.config.functions_run_eagerly() or (form := forms.form(model)) is None:
        yield
        return

    def variables() -> list[keras.Variable]:
        return [
            *model.variables,
            *model.metrics_variables,
            *(model.optimizer.variables if name == "train_step" else ()),
        ]

    def build(batch: Any) -> None:
        if name == "train_step" and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        forms.build_metrics(model, batch)

    xla, model.jit_compile = model.jit_compile, False
    vars(model)[name] = sharing.shared((form, name), getattr(model, name), variables, build, xla)
    try:
        yield
    finally:
        del vars(model)[name]
        model.jit_compile = xla


def _is_safe(model: Any, x: Any, y: Any) -> bool:
    """Returns whether XLA can run this `fit`, and would hide no error in it."""
    if not backend.ON_TENSORFLOW or model.jit_compile or model.run_eagerly or backend.is_constrained(model):
        return False
    if not (_is_numeric(x, y) and is_dense_network(model)) or structure.custom_objects(model):
        return False
    if "sparse" not in str(keras.saving.serialize_keras_object(model.loss)).lower():
        return True
    # XLA answers a label that is out of range with NaN weights, where TensorFlow raises an error that names it.
    outputs = getattr(model, "outputs", None) or []
    if len(outputs) != 1 or not hasattr(y, "__array__"):
        return False
    return bool(np.all((np.asarray(y) >= 0) & (np.asarray(y) < outputs[0].shape[-1])))


def _is_numeric(x: Any, y: Any) -> bool:
    """Returns whether the data is dense arrays of numbers, or a `tf.data.Dataset` of them, in parts unused too."""
    if datasets.is_dataset(x):
        specs = keras.tree.flatten(x.element_spec)
        return all(isinstance(spec, backend.tf.TensorSpec) and spec.dtype != backend.tf.string for spec in specs)
    return not batches.is_stream(x) and batches.is_dense(batches.Examples(x, y).start(0))
