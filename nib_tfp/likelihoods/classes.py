"""Classifiers, whose outputs are logits or probabilities."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.likelihoods.base import Head, Likelihood

_TINY = 1e-37


class Classifier(Likelihood):
    """`names` has that of probabilities first, and then that of logits."""

    in_target_units = False

    @property
    def from_logits(self) -> bool:
        return self.name == self.names[1]

    @classmethod
    def recognize(cls, head: Head) -> str | None:
        is_binary = head.loss.startswith("binary") or (head.activation == "sigmoid" and "categorical" not in head.loss)
        if head.is_regression or is_binary != (cls is Bernoulli):
            return None
        if head.activation in ("softmax", "sigmoid"):
            return cls.names[0]
        if "crossentropy" in head.loss:
            return cls.names[head.from_logits]
        return cls.names[1] if head.activation == "log_softmax" else None

    def averaged(self) -> "Classifier":
        return type(self)(self.names[0])

    def for_one_label(self, units: int) -> "Classifier":
        """Returns the likelihood of one label for each row of these outputs."""
        kind = Categorical if units > 1 else Bernoulli
        return kind(kind.names[self.from_logits])

    def keras_loss(self) -> keras.losses.Loss:
        raise NotImplementedError

    def logits(self, outputs: Any, library: Any) -> Any:
        """Returns logits for these outputs. `library` is NumPy or `keras.ops`."""
        return outputs if self.from_logits else library.log(library.maximum(outputs, _TINY))

    def tempered(self, outputs: Tensor, temperature: float) -> Tensor:
        """Returns the outputs with their logits divided by `temperature`, which changes no decision."""
        logits = self.logits(outputs, ops) / temperature
        return logits if self.from_logits else type(self)(self.names[1]).expectation(logits)

    def table(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns a probability for each class or label, along the last axis."""
        return probabilities

    def truth(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Returns which entries of the `table` hold, for outputs of this shape."""
        return self.targets(y, shape)[..., None] == np.arange(shape[-1])

    def entropy(self, expectation: Any, library: Any) -> Any:
        return -library.sum(expectation * library.log(library.maximum(expectation, 1e-30)), axis=-1)


class Categorical(Classifier):
    """One distribution over the last axis."""

    names = ("probabilities", "logits")

    def sized(self, shape: tuple[int | None, ...]) -> Likelihood:
        return self if len(shape) > 1 and shape[-1] != 1 else self.for_one_label(1)

    def count(self, shape: tuple[int | None, ...]) -> int:
        return super().count(shape[:-1])

    def expectation(self, outputs: Tensor) -> Tensor:
        return ops.softmax(outputs) if self.from_logits else outputs

    def average(self, draws: Tensor) -> Tensor:
        if not self.from_logits:
            return super().average(draws)
        return ops.logsumexp(ops.log_softmax(draws), axis=1) - math.log(draws.shape[1])

    def decide(self, outputs: Tensor) -> Tensor:
        return ops.cast(ops.argmax(outputs, axis=-1), "int32")

    def targets(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return class_indices(y, shape).astype(np.int32)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ops.sparse_categorical_crossentropy(targets, outputs, self.from_logits)

    def keras_loss(self) -> keras.losses.Loss:
        return keras.losses.SparseCategoricalCrossentropy(self.from_logits)


class Bernoulli(Classifier):
    """A separate yes or no for each unit."""

    names = ("binary_probabilities", "binary_logits")

    def expectation(self, outputs: Tensor) -> Tensor:
        return ops.sigmoid(outputs) if self.from_logits else outputs

    def average(self, draws: Tensor) -> Tensor:
        if not self.from_logits:
            return super().average(draws)
        return ops.logsumexp(ops.log_sigmoid(draws), axis=1) - ops.logsumexp(ops.log_sigmoid(-draws), axis=1)

    def decide(self, outputs: Tensor) -> Tensor:
        return ops.cast(outputs > (0.0 if self.from_logits else 0.5), "int32")

    def targets(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if not np.isin(y, (0, 1)).all():
            raise ValueError('Yes-or-no outputs need targets of 0 and 1. For a regression, pass outputs="values".')
        return super().targets(y, shape)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = ops.reshape(ops.cast(targets, outputs.dtype), (-1, *outputs.shape[1:]))
        return (
            ops.softplus(outputs) - targets * outputs if self.from_logits else ops.binary_crossentropy(targets, outputs)
        )

    def keras_loss(self) -> keras.losses.Loss:
        return keras.losses.BinaryCrossentropy(self.from_logits)

    def logits(self, outputs: Any, library: Any) -> Any:
        # A float32 that has rounded to 1 was about this close to it.
        no = library.log(library.maximum(1 - outputs, 2.0**-25))
        return outputs if self.from_logits else super().logits(outputs, library) - no

    def table(self, probabilities: np.ndarray) -> np.ndarray:
        """One unit gives two classes, and several give a label each."""
        yes = probabilities[:, None] if probabilities.ndim == 1 else probabilities
        return np.concatenate([1 - yes, yes], -1) if yes.shape[-1] == 1 else yes

    def truth(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return self.table(self.targets(y, shape)) == 1

    def entropy(self, expectation: Any, library: Any) -> Any:
        yes = library.expand_dims(expectation, -1) if len(expectation.shape) == 1 else expectation
        return super().entropy(library.concatenate([yes, 1 - yes], axis=-1), library)


def class_indices(labels: Any, outputs_shape: tuple[int, ...]) -> np.ndarray:
    """Returns class indices for labels given as indices or one-hot rows, checked against the outputs."""
    labels, units = np.asarray(labels), outputs_shape[-1]
    if labels.dtype.kind in "biuf" and units > 1 and labels.shape == tuple(outputs_shape):
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()):
            raise ValueError("Labels in the shape of the outputs must be one-hot: a single 1 in each row.")
        labels = labels.argmax(-1)
    fits = labels.shape in (tuple(outputs_shape[:-1]), (*outputs_shape[:-1], 1))
    if not (fits and labels.dtype.kind in "biuf" and np.isin(labels, np.arange(max(units, 2))).all()):
        raise ValueError(
            f"The labels do not fit outputs of shape {tuple(outputs_shape)}: expected one-hot rows, or a whole number "
            f"from 0 to {max(units, 2) - 1} for each example. "
            f"Received shape {labels.shape}, with {np.unique(labels)[:12]}"
        )
    return labels.reshape(outputs_shape[:-1]).astype(np.int64)
