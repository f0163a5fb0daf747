"""The classes of converted models: Keras' own, with a `fit` that also scales the outputs and calibrates them."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import keras

from nib_tfp import batches
from nib_tfp.accounting import kept
from nib_tfp.convert import output_scale
from nib_tfp.fitting.checks import ChecksData, FitData
from nib_tfp.fitting.rounds import Verdict
from nib_tfp.graph import hub, structure, tasks
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise import stochastic
from nib_tfp.tables import columns
from nib_tfp.uncertainty import calibration, verdicts
from nib_tfp.uncertainty.heldout import Rows


def _is_stateful(model: keras.Model) -> bool:
    return any(getattr(layer, "stateful", False) for layer in structure.walk(model))


class _Converted(ChecksData):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with stochastic.training(kwargs.get("training")):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        with stochastic.training(kwargs.get("training")):
            return super().stateless_call(*args, **kwargs)  # type: ignore[misc]

    def before_training(self: Any, data: FitData) -> None:
        if output_scale.is_untrained(self):
            output_scale.set_scales(self, data.training)

    def judge(self: Any, logs: dict[str, float]) -> Verdict | None:
        rows = kept.current(self)
        return verdicts.of(self, rows.fitting, logs) if isinstance(rows, Rows) else super().judge(logs)

    @contextlib.contextmanager
    def training_on(self: Any, data: FitData) -> Iterator[None]:
        # A checkpoint may ask for a calibration at any step. Other calls would disturb a stateful network.
        rows = None if _is_stateful(self) else Rows.of(self, batches.drawn(data.training), data.held_out)
        kept.keep(self, rows, kept.ANY_WEIGHTS)
        try:
            yield
        finally:
            kept.keep(self, rows)

    def train_on_batch(self: Any, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.compiled and self.train_function is None and output_scale.is_untrained(self):
            output_scale.set_scales(self, batches.Examples(x, y, sample_weight).start(1))
        return super().train_on_batch(x, y, sample_weight, *args, **kwargs)

    def predict(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(columns.for_model(self, x), *args, **kwargs)  # type: ignore[misc]

    def evaluate(self: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(columns.for_model(self, x), *args, **kwargs)  # type: ignore[misc]

    def get_config(self: Any) -> dict[str, Any]:
        hub.keep_words(self)
        return super().get_config()  # type: ignore[misc]

    def save_own_variables(self, store: Any) -> None:
        calibration.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        calibration.load(hub.freeze_again(self), store)


@keras.saving.register_keras_serializable("nib_tfp")
class NoisySequential(_Converted, keras.Sequential):
    """What `bottleneck` returns for a Sequential model."""


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyFunctional(_Converted, keras.Model):
    """What `bottleneck` returns for a functional model."""


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyTask(_Converted, keras.Model):
    """What `bottleneck` returns for a keras-hub task. `strip` gives back the task's own class."""

    task: dict[str, Any]

    def describe(self, task: Any) -> "NoisyTask":
        object.__setattr__(self, "task", task)  # Past Keras' tracking, which would take it for state.
        return self

    @property
    def backbone(self) -> keras.Layer:
        return tasks.part(self, "backbone")

    @property
    def preprocessor(self) -> keras.Layer | None:
        return tasks.part(self, "preprocessor")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "task": json.dumps(self.task)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "NoisyTask":
        graph = {key: value for key, value in config.items() if key != "task"}
        return super().from_config(graph, custom_objects).describe(json.loads(config["task"]))


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyWhole(_Converted, keras.Model):
    """What `bottleneck` returns for a subclassed model, or one with tied weights: one wrapper around all of it."""

    def __init__(self, noisy: Noisy, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": noisy.variable_dtype, "autocast": False})
        self.noisy = noisy
        noisy.build()
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = self.noisy(inputs, training=training)
        # Keras keeps only the shapes of a subclassed model's inputs, and a report needs their types too.
        object.__setattr__(self, "_last_inputs", structure.symbolic(inputs))
        return outputs

    def inner_model(self) -> keras.Layer:
        return self.noisy

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "noisy": keras.saving.serialize_keras_object(self.noisy)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NoisyWhole":
        return cls(keras.saving.deserialize_keras_object(config["noisy"]), name=config["name"])
