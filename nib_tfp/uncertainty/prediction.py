"""Predictions with uncertainty, from real draws of the weights."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, backend, batches, likelihoods
from nib_tfp.backend import Tensor
from nib_tfp.draws import fold_draws, seed_word_for
from nib_tfp.fitting.xla import is_dense_network, suits_xla
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.stochastic import Stochastic, drawing
from nib_tfp.likelihoods.base import Likelihood
from nib_tfp.tables import columns
from nib_tfp.uncertainty import observations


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
    def _likelihood(self) -> Likelihood:
        return likelihoods.named(self.kind).sized(self.mean.shape) if self.kind else likelihoods.UNKNOWN

    @property
    def entropy(self) -> np.ndarray:
        """A classifier's whole uncertainty about each example, in nats."""
        if self.expected_entropy is None:
            raise ValueError(
                "Entropy is for classifiers, and nothing shows that this model is one. Compile it with a cross-entropy "
                'loss, or pass outputs="logits" or outputs="probabilities" to `predict`.'
            )
        if isinstance(self._likelihood, likelihoods.Classifier) and np.any(np.abs(self.mean - 0.5) > 0.51):
            raise ValueError(
                "The loss takes this model's outputs for probabilities, but they do not lie between 0 and 1. Give the "
                'loss from_logits=True, or pass outputs="logits" to `predict`.'
            )
        return self._likelihood.entropy(self.mean, np)

    @property
    def mutual_information(self) -> np.ndarray:
        """The part of `entropy` that comes from the weights, in nats. It is high for unfamiliar inputs."""
        return np.maximum(self.entropy - self.expected_entropy, 0)

    @property
    def total_variance(self) -> np.ndarray:
        """The variance of a new observation in a regression, in the target's units squared."""
        return self._likelihood.total_variance(self)

    def interval(self, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two ends of an interval that holds a new observation with this probability."""
        if not 0 < coverage < 1:
            raise ValueError(f"`coverage` must lie between 0 and 1, such as 0.9. Received: coverage={coverage}")
        return self._likelihood.interval(self, coverage)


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
    draws = arguments.count("draws", draws)
    batch_size = _default_batch_size(model) if batch_size is None else arguments.count("batch_size", batch_size)
    if not structure.find(model, Stochastic):
        raise ValueError(
            f"Model '{model.name}' has no noise to draw. Convert it with nib_tfp.bottleneck and train that."
        )
    examples = batches.Examples(columns.for_model(model, x))
    kinds = likelihoods.of(model, outputs)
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
    for (mean, variance, *entropy), kind, noise in zip(
        joined, likelihoods.for_each(kinds, len(joined)), noises, strict=True
    ):
        predictions.append(Prediction(mean, variance, kind.name, entropy[0] if entropy else None, noise))
    return keras.tree.pack_sequence_as(layout, predictions)


def _default_batch_size(model: keras.Model) -> int:
    """Each batch draws the weights again, so a network whose examples take little memory gets large ones."""
    shapes = [tensor.shape for tensor in getattr(model, "inputs", None) or ()]
    shapes += [(None, layer.units) for layer in structure.find(model, keras.layers.Dense)]
    is_small = getattr(model, "inputs", None) and all(len(s) == 2 and (s[1] or np.inf) <= 4096 for s in shapes)
    # Noise on activations follows a row's place in its batch, so there the size is part of what a seed means.
    weights_only = all(isinstance(layer, Noisy) for layer in structure.find(model, Stochastic))
    return structure.fixed_batch_size(model) or (4096 if is_small and weights_only and is_dense_network(model) else 512)


def _moments(model: keras.Model, inputs: Any, request: Tensor, kinds: list[Likelihood]) -> Any:
    """Returns the outputs' layout, and each one's mean, variance and any mean entropy. `request` is `[seed, draws]`."""
    layers, layouts = structure.find(model, Stochastic), []

    def one_draw() -> Iterator[list[Tensor]]:
        outputs = model(inputs, training=False)
        layouts.append(keras.tree.map_structure(lambda _: 0, outputs))
        flat = [ops.cast(o, "float64" if "64" in str(o.dtype) else "float32") for o in keras.tree.flatten(outputs)]
        for output, kind in zip(flat, likelihoods.for_each(kinds, len(flat)), strict=True):
            value = (kind := kind.sized(output.shape)).expectation(output)
            yield batches.leaves([value, kind.entropy(value, ops)])

    def accumulate(index: Tensor, totals: list[Any]) -> list[Any]:
        updated = []
        for (mean, squares, *entropy), (value, *more) in zip(totals, one_draw(), strict=True):
            step = (value - mean) / ops.cast(index + 2, value.dtype)  # Welford's update.
            updated.append(
                (mean + step, squares + (value - mean) * (value - mean - step), *map(ops.add, entropy, more))
            )
        return updated

    with drawing(layers, ops.stack([request[0], 0])):  # The first draw shows the shapes.
        totals = [(value, ops.zeros_like(value), *entropy) for value, *entropy in one_draw()]
    totals = fold_draws(layers, request[0], 1, request[1] - 1, accumulate, totals)
    return layouts[0], [(mean, *(part / ops.cast(request[1], mean.dtype) for part in rest)) for mean, *rest in totals]
