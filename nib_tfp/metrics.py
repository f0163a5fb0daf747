"""Scores for predicted probabilities. Labels are class indices or one-hot rows.

Rows of 0 and 1 that are not one-hot give several labels at once. Each label then counts as a yes-or-no example.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nib_tfp import likelihoods

__all__ = ["accuracy", "brier_score", "calibration_error", "negative_log_likelihood", "reliability_plot"]


def negative_log_likelihood(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Returns the mean negative log probability of the true class, in nats.

    >>> round(negative_log_likelihood([0], [[0.5, 0.5]]), 3)
    0.693
    """
    truth, table = _checked(labels, probabilities)
    return float(-np.log(np.maximum(table[truth], np.finfo(np.float32).tiny)).mean())


def accuracy(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Returns the share of examples whose likeliest class is the true one.

    >>> accuracy([0, 0], [[0.9, 0.1], [0.2, 0.8]])
    0.5
    """
    truth, table = _checked(labels, probabilities)
    return float(np.mean(truth.argmax(1) == table.argmax(1)))


def brier_score(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Returns the squared error of the probabilities, summed over classes: from 0 to 2.

    >>> brier_score([0], [[0.5, 0.5]])
    0.5
    """
    truth, table = _checked(labels, probabilities)
    return float(np.square(table - truth).sum(1).mean())


def calibration_error(labels: ArrayLike, probabilities: ArrayLike, bins: int = 15) -> float:
    """Returns the mean gap between confidence and accuracy over `bins` equal ranges of confidence: from 0 to 1.

    >>> calibration_error([0, 1], [[0.75, 0.25], [0.75, 0.25]])
    0.25
    """
    counts, confidence, correct = _bins(labels, probabilities, bins)
    return float(np.average(np.abs(confidence - correct), weights=counts))


def reliability_plot(labels: ArrayLike, probabilities: ArrayLike, bins: int = 15) -> Any:
    """Returns a Matplotlib figure of accuracy against confidence.

    >>> figure = reliability_plot([0, 1], [[0.75, 0.25], [0.4, 0.6]])
    """
    from matplotlib.figure import Figure

    counts, confidence, correct = _bins(labels, probabilities, bins)
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", label="perfect")
    axes.plot(confidence, correct)
    axes.scatter(confidence, correct, s=10 + 200 * counts / counts.max(), label="bins, sized by examples")
    error = calibration_error(labels, probabilities, bins)
    axes.set(xlabel="confidence", ylabel="accuracy", title=f"Calibration error {error:.3f}")
    axes.legend()
    return figure


def _bins(labels: ArrayLike, probabilities: ArrayLike, bins: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    truth, table = _checked(labels, probabilities)
    confidence, correct = table.max(1), truth.argmax(1) == table.argmax(1)
    _, index, counts = np.unique(np.minimum(confidence * bins // 1, bins - 1), return_inverse=True, return_counts=True)
    return counts, np.bincount(index, confidence) / counts, np.bincount(index, correct) / counts


def _checked(labels: ArrayLike, probabilities: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    table = np.asarray(probabilities, np.float64)
    table = table[:, None] if table.ndim == 1 else table
    given = np.asarray(labels)
    if given.shape == table.shape and np.isin(given, (0, 1)).all():
        is_one_class = np.all(given.sum(-1) == 1) and np.allclose(table.sum(-1), 1, atol=0.02)
        given, table = (given, table) if is_one_class else (given.reshape(-1, 1), table.reshape(-1, 1))
    indices = likelihoods.class_indices(given, table.shape).ravel()
    table = np.concatenate([1 - table, table], axis=-1) if table.shape[-1] == 1 else table
    if not (np.all(table >= 0) and np.allclose(table.sum(-1), 1, atol=0.02)):
        raise ValueError("Expected probabilities that sum to 1 in each row, such as nib_tfp.predict(model, x).mean.")
    return indices[:, None] == np.arange(table.shape[-1]), table.reshape(len(indices), -1)
