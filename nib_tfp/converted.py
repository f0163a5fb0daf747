"""The classes of converted models: Keras' own, with a `fit` that also scales the outputs and measures their noise."""

import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from nib_tfp import batches, output_scale, prediction, structure, tasks
from nib_tfp.compiling import ChoosesXLA
from nib_tfp.layers import Noisy, stochastic


class _Converted(ChoosesXLA):
    observation_noise: list[Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with stochastic.training(kwargs.get("training")):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        with stochastic.training(kwargs.get("training")):
            return super().stateless_call(*args, **kwargs)  # type: ignore[misc]

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs).arguments
        del call["self"]
        x, y, validation = call.get("x"), call.get("y"), call.get("validation_data")
        weights = call.get("sample_weight")
        readable = batches.is_readable(x)
        is_arrays = readable and not batches.is_stream(x)
        if is_arrays and validation is None and (split := call.get("validation_split")):
            x, y = batches.sample(x, y, 2**62)
            boundary = int(batches.size(x) * (1 - split))
            (x, y), validation = (batches.rows((x, y), part) for part in (slice(boundary), slice(boundary, None)))
        if is_arrays and isinstance(weights, np.ndarray) and weights.ndim == 1 and not weights.all():
            x, y = batches.sample(x, y, 2**62)
            x, y = batches.rows((x, y), weights[: batches.size(x)] > 0)  # Examples without weight may hold any target.
        if isinstance(x, Iterator):
            # A generator can be read only once, so we look at a copy of its first batches and hand them back.
            first = list(itertools.islice(x, 16))
            call["x"], x = (batch for batch in itertools.chain(first, x)), iter(first)
        if readable and self.compiled and output_scale.is_untrained(self):
            output_scale.adapt(self, x, y)
        history = super().fit(**call)
        is_stateful = any(getattr(layer, "stateful", False) for layer in structure.walk(self))
        if readable and not is_stateful and "values" in tasks.output_kinds(self):
            if validation is not None and not isinstance(validation, Iterator):
                prediction.calibrate(self, *([validation] if batches.is_stream(validation) else validation[:2]))
            elif not isinstance(x, Iterator):
                prediction.calibrate(self, x, y, held_out=False)
        return history

    def save_own_variables(self, store: Any) -> None:
        store["observation_noise"] = np.frombuffer(json.dumps(self.observation_noise).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if "observation_noise" in store.keys():  # noqa: SIM118 (Keras' store has no `in`)
            object.__setattr__(self, "observation_noise", json.loads(np.asarray(store["observation_noise"]).tobytes()))


@keras.saving.register_keras_serializable("nib_tfp")
class NoisySequential(_Converted, keras.Sequential):
    """What `bottleneck` returns for a Sequential model."""


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyFunctional(_Converted, keras.Model):
    """What `bottleneck` returns for a functional model."""


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyWhole(_Converted, keras.Model):
    """What `bottleneck` returns for a subclassed model, or one with tied weights: one wrapper around all of it."""

    def __init__(self, noisy: Noisy, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.noisy = noisy
        noisy.build()
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.noisy(inputs, training=training)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "noisy": keras.saving.serialize_keras_object(self.noisy)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NoisyWhole":
        return cls(keras.saving.deserialize_keras_object(config["noisy"]), name=config["name"])
