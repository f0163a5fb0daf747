"""Predictions with uncertainty, from real draws of the weights."""

import dataclasses
import functools
import random
import statistics
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, columns, observations, structure, tasks
from nib_tfp.backend import Tensor
from nib_tfp.compiling import is_dense_network, suits_xla
from nib_tfp.layers import Noisy, options
from nib_tfp.layers.stochastic import Stochastic, drawing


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
        if np.any(np.abs(self.mean - 0.5) > 0.51):
            raise ValueError(
                "The loss takes this model's outputs for probabilities, but they do not lie between 0 and 1. Give the "
                'loss from_logits=True, or pass outputs="logits" to `predict`.'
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
                "An interval needs the observation noise, which was not measured for these weights. "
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

    Each draw is one function for all of `x`, which is in any form that `fit` takes. Dropout and batch normalization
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
    examples = batches.Examples(columns.for_model(model, x))
    kinds = tasks.output_kinds(model, outputs)
    function, xla = functools.partial(_moments, kinds=kinds), suits_xla(model)
    seed_word = seed_word_for(seed)
    results, layout = [], None
    for inputs, _, _ in examples.batches(batch_size):
        dense = batches.is_dense(inputs)
        sampler = backend.compiled_for(model, (*kinds, dense), function, xla and dense)
        layout, moments = sampler(batches.as_tensors(inputs), ops.convert_to_tensor([seed_word, draws], "int32"))
        results.append(keras.tree.map_structure(ops.convert_to_numpy, moments))
    if not results:
        raise ValueError("The data set is empty.")
    predictions = []
    joined = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *results)
    noises = observations.current(model) or [None] * len(joined)
    for (mean, variance, entropy), kind, noise in zip(joined, _for_each(kinds, joined), noises, strict=True):
        predictions.append(Prediction(mean, variance, kind, None if kind in (None, "values") else entropy, noise))
    return keras.tree.pack_sequence_as(layout, predictions)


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
