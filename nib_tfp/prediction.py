"""Predictions with uncertainty, from real draws of the weights."""

import dataclasses
import functools
import itertools
import random
import statistics
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, structure, tasks
from nib_tfp.backend import Tensor
from nib_tfp.compiling import is_dense_network, suits_xla
from nib_tfp.layers import Noisy, options
from nib_tfp.layers.stochastic import Stochastic, drawing
from nib_tfp.reporting import report

_CALIBRATION_EXAMPLES, _CALIBRATION_VALUES = 2048, 500_000


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The `mean` and `variance` of a model's outputs over draws of its weights; for classifiers, of the probabilities.

    >>> Prediction(np.array([[0.5, 0.5]]), np.zeros((1, 2)), "probabilities", np.zeros(1)).entropy.round(3)
    array([0.693])
    """

    mean: np.ndarray
    variance: np.ndarray
    kind: str | None
    #: The entropy of one draw's prediction in nats, averaged over the draws.
    expected_entropy: np.ndarray | None = None
    #: From `calibrate`: the "variance" of the observations, and the "share" of the draws' variance that is real error.
    observation_noise: dict[str, Any] | None = None

    @property
    def entropy(self) -> np.ndarray:
        """A classifier's whole uncertainty about each example, in nats."""
        if self.expected_entropy is None:
            raise ValueError(
                "Entropy is for classifiers, and nothing shows that this model is one. Compile it with a cross-entropy "
                'loss, or pass outputs="logits" or outputs="probabilities" to `predict`.'
            )
        return _entropy(self.mean, self.kind, np)

    @property
    def mutual_information(self) -> np.ndarray:
        """The part of `entropy` that comes from the weights, in nats. It is high for unfamiliar inputs."""
        return np.maximum(self.entropy - self.expected_entropy, 0)

    @property
    def total_variance(self) -> np.ndarray:
        """The variance of a new observation in a regression, in the target's units squared."""
        if self.expected_entropy is not None:
            raise ValueError("Intervals are for regression. For a classifier, use `entropy`.")
        if self.observation_noise is None:
            raise ValueError(
                "An interval needs the observation noise, which this model has not measured. "
                "Call nib_tfp.calibrate(model, x, y) on held-out rows, then predict again."
            )
        return self.variance * np.array(self.observation_noise["share"]) + np.array(self.observation_noise["variance"])

    def interval(self, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two ends of a Gaussian interval that holds a new observation with this probability."""
        if not 0 < coverage < 1:
            raise ValueError(f"`coverage` must lie between 0 and 1, such as 0.9. Received: coverage={coverage}")
        reach = statistics.NormalDist().inv_cdf((1 + coverage) / 2) * np.sqrt(self.total_variance)
        return self.mean - reach, self.mean + reach


def predict(
    model: keras.Model,
    x: Any,
    draws: int = 32,
    seed: int | None = None,
    batch_size: int | None = None,
    outputs: Any = None,
) -> Any:
    """Returns a `Prediction` from `draws` draws of the weights; for several outputs, one for each.

    Each draw is one function for all of `x`, which is arrays or a batched data set. Dropout and batch normalization
    stay in inference mode. `outputs` says what the model returns where neither its loss nor its last activation
    does: "logits", "probabilities", "binary_logits", "binary_probabilities" or "values". `batch_size` is 512 by
    default, or 4,096 for a dense network with flat inputs and at most that many units.

    >>> from nib_tfp.layers import NoisyDense
    >>> model = keras.Sequential([keras.Input((2,)), NoisyDense(3, activation="softmax")])
    >>> prediction = predict(model, np.ones((5, 2)), draws=8, seed=0)
    >>> prediction.mean.shape, prediction.mutual_information.shape
    ((5, 3), (5,))
    """
    draws = options.count("draws", draws)
    batch_size = _default_batch_size(model) if batch_size is None else options.count("batch_size", batch_size)
    if not structure.find(model, Stochastic):
        raise ValueError(
            f"Model '{model.name}' has no noise to draw. Convert it with nib_tfp.bottleneck and train that."
        )
    batches.require_finite(x)
    kinds = tasks.output_kinds(model, outputs)
    sampler = backend.compiled_for(model, tuple(kinds), functools.partial(_moments, kinds=kinds), suits_xla(model))
    seed_word = seed_word_for(seed)
    results, layout = [], None
    for inputs, _ in batches.batches(x, None, batch_size):
        layout, moments = sampler(batches.as_tensors(inputs), ops.convert_to_tensor([seed_word, draws], "int32"))
        results.append(keras.tree.map_structure(ops.convert_to_numpy, moments))
    if not results:
        raise ValueError("The data set is empty.")
    predictions = []
    joined = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *results)
    noises = getattr(model, "observation_noise", None) or [None] * len(joined)
    for (mean, variance, entropy), kind, noise in zip(joined, _for_each(kinds, joined), noises, strict=True):
        predictions.append(Prediction(mean, variance, kind, None if kind in (None, "values") else entropy, noise))
    return keras.tree.pack_sequence_as(layout, predictions)


def calibrate(model: keras.Model, x: Any, y: Any = None, held_out: bool = True) -> None:
    """Measures a regression model's observation noise, which `Prediction.interval` needs, and keeps it in the model.

    A model from `bottleneck` does this at the end of `fit`: on the validation data if there is any, else on the
    training data, whose errors are too small and are corrected for that (`held_out=False`).

    >>> from nib_tfp.layers import NoisyDense
    >>> model = keras.Sequential([keras.Input((2,)), NoisyDense(1)])
    >>> calibrate(model, np.ones((20, 2)), np.arange(20.0))
    >>> lower, upper = predict(model, np.ones((5, 2))).interval(0.9)
    """
    if isinstance(x, Iterator):
        x = x if (first := next(x, None)) is None else itertools.chain([first], [first], x)  # The next line reads one.
    # Large examples hold many values each, so fewer of them will do.
    values = sum(np.size(part) for part in keras.tree.flatten(batches.rows(batches.sample(x, y, 1), slice(1))))
    total = 0 if batches.is_stream(x) else batches.size(batches.sample(x, y, 2**62)[0])
    x, y = batches.sample(x, y, int(np.clip(_CALIBRATION_VALUES // values, 64, _CALIBRATION_EXAMPLES)))
    # A model cannot have fitted the noise in its examples by more than it has learned about each.
    nats_per_example = report(model).realized_bits * np.log(2) / max(total, batches.size(x))
    if y is None:
        raise ValueError("`calibrate` needs targets. Pass `y`, or a data set of (x, y) batches.")
    noises: list[Any] = []
    predictions = keras.tree.flatten(predict(model, x, seed=0, batch_size=128))
    for prediction, targets in zip(predictions, targets_by_output(model, y), strict=True):
        if prediction.expected_entropy is not None or targets is None or targets.size != prediction.mean.size:
            noises.append(None)
            continue
        columns = prediction.mean.shape[-1] if prediction.mean.ndim > 1 else 1
        error = np.mean(np.reshape((targets.reshape(prediction.mean.shape) - prediction.mean) ** 2, (-1, columns)), 0)
        spread = np.mean(np.reshape(prediction.variance, (-1, columns)), 0) + 1e-30
        if not held_out:
            # For a Gaussian posterior, the error on new data exceeds that on training data by twice its variance.
            error = error + np.minimum(2 * spread, error * min(1, 2 * nats_per_example))
        # A fixed noise can exceed the real error. Then only a share of it counts.
        share = np.minimum(1, 0.5 * error / spread)
        noises.append({"variance": (error - share * spread).tolist(), "share": share.tolist()})
    # Past Keras' tracking, which would take the list for state.
    object.__setattr__(model, "observation_noise", noises)


def targets_by_output(model: keras.Model, y: Any) -> list[Any]:
    """Returns the targets in the order of the model's flattened outputs."""
    if isinstance(y, dict) and not isinstance(getattr(model, "output", {}), dict):
        return [y.get(name) for name in model.output_names]
    return keras.tree.flatten(y)


def seed_word_for(seed: int | None) -> int:
    """Returns the first word of a draw's key. Without a seed it follows `keras.utils.set_random_seed`."""
    return random.getrandbits(31) if seed is None else options.count("seed", seed, least=0) % 2**31


def _default_batch_size(model: keras.Model) -> int:
    """Each batch draws the weights again, so a network whose examples take little memory gets large ones."""
    shapes = [tensor.shape for tensor in getattr(model, "inputs", None) or ()]
    shapes += [(None, layer.units) for layer in structure.find(model, keras.layers.Dense)]
    is_small = getattr(model, "inputs", None) and all(len(s) == 2 and (s[1] or np.inf) <= 4096 for s in shapes)
    # Noise on activations follows a row's place in its batch, so there the size is part of what a seed means.
    weights_only = all(isinstance(layer, Noisy) for layer in structure.find(model, Stochastic))
    return 4096 if is_small and weights_only and is_dense_network(model) else 512


def _for_each(kinds: Any, outputs: list[Any]) -> list[str | None]:
    """A subclassed model does not show how many outputs it has, so one kind may stand for all."""
    return list(kinds) if len(kinds) == len(outputs) else [kinds[0] if len(kinds) == 1 else None] * len(outputs)


def _moments(model: keras.Model, inputs: Any, request: Tensor, kinds: list[str | None]) -> Any:
    """Returns the outputs' layout, and each one's mean, variance and mean entropy. `request` is `[seed, draws]`."""
    layers, layouts = structure.find(model, Stochastic), []

    def one_draw(index: Tensor) -> list[Tensor]:
        with drawing(layers, ops.stack([request[0], ops.cast(index, "int32")])):
            outputs = model(inputs, training=False)
        layouts.append(keras.tree.map_structure(lambda _: 0, outputs))
        flat = [ops.cast(o, "float64" if "64" in str(o.dtype) else "float32") for o in keras.tree.flatten(outputs)]
        return [tasks.to_probabilities(o, kind) for o, kind in zip(flat, _for_each(kinds, flat), strict=True)]

    def accumulate(index: Tensor, totals: list[Any]) -> list[Any]:
        updated = []
        for (mean, squares, entropy), value, kind in zip(totals, one_draw(index), each, strict=True):
            step = (value - mean) / ops.cast(index + 1, value.dtype)  # Welford's update.
            squares += (value - mean) * (value - mean - step)
            updated.append((mean + step, squares, entropy + _entropy(value, kind, ops)))
        return updated

    first = one_draw(0)
    each = _for_each(kinds, first)
    totals = [(value, ops.zeros_like(value), _entropy(value, k, ops)) for value, k in zip(first, each, strict=True)]
    totals = backend.loop(1, request[1], accumulate, totals)
    count = ops.cast(request[1], first[0].dtype)
    return layouts[0], [(mean, squares / count, entropy / count) for mean, squares, entropy in totals]


def _entropy(probabilities: Any, kind: str | None, library: Any) -> Any:
    if kind in (None, "values"):
        return library.zeros_like(probabilities)
    if len(probabilities.shape) == 1:
        probabilities = library.expand_dims(probabilities, -1)
    if str(kind).startswith("binary") or probabilities.shape[-1] == 1:
        probabilities = library.concatenate([probabilities, 1 - probabilities], axis=-1)
    return -library.sum(probabilities * library.log(library.maximum(probabilities, 1e-30)), axis=-1)
