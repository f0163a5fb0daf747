"""The one slope and the offsets that make held-out outputs fit their targets."""

from typing import Any, NamedTuple

import keras
import numpy as np

#: The priors' standard deviations: on the log of a classifier's slope, on its offsets, and on a regression's slope.
_LOG_SLOPE, _OFFSET, _SLOPE = 0.7, 0.5, 0.3


class Line(NamedTuple):
    slope: float = 1.0
    offsets: Any = 0.0

    @classmethod
    def fit(cls, outputs: np.ndarray, y: np.ndarray, weights: np.ndarray) -> "Line":
        """`y` is labels for logits, or a column of numbers. The `weights` have a mean of 1."""
        return (_for_numbers if y.ndim == 2 else _for_classes)(outputs.astype(float), y, weights)

    def losses(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Returns each row's NLL, or its squared error."""
        moved = self.slope * outputs.astype(float) + self.offsets
        if y.ndim == 2:
            return np.square(moved - y)[:, 0]
        return np.logaddexp.reduce(moved, 1) - moved[np.arange(len(y)), y]

    def layer(self, units: int) -> keras.Layer:
        """A normalization, which a report counts among what no capacity covers."""
        mean, variance = (np.broadcast_to(part, units).tolist() for part in (self.offsets, self.slope**2))
        return keras.layers.Normalization(mean=mean, variance=variance, invert=True, name="held_out_line")


def _for_numbers(outputs: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Line:
    covariance = np.cov(outputs[:, 0], y[:, 0], aweights=weights, bias=True)
    pull = np.average(np.square(outputs - y)[:, 0], weights=weights) / _SLOPE**2 / len(y) + 1e-12
    slope = max(0.0, (covariance[0, 1] + pull) / (covariance[0, 0] + pull))
    return Line(float(slope), np.average(y - slope * outputs, 0, weights))


def _for_classes(logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Line:
    from scipy import optimize, special

    truth, priors = np.eye(logits.shape[1])[y], np.r_[_LOG_SLOPE, [_OFFSET] * logits.shape[1]]
    # The slope leaves the classes' average logits where they are.
    logits = logits - (middle := np.average(logits, 0, weights))

    def cost(terms: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax((scaled := np.exp(terms[0]) * logits) + middle + terms[1:], 1)
        misses = weights[:, None] * (np.exp(logs) - truth)
        nats = np.sum(np.square(terms / priors)) / 2 - weights @ np.sum(logs * truth, 1)
        return nats, np.r_[np.sum(misses * scaled), misses.sum(0)] + terms / priors**2

    terms = optimize.minimize(cost, 0 * priors, jac=True, bounds=[(-7, 7)] * len(priors)).x
    return Line(slope := float(np.exp(terms[0])), terms[1:] + (1 - slope) * middle)
