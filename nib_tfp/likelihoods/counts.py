"""Counts."""

import numpy as np
from keras import ops

from nib_tfp import backend
from nib_tfp.backend import Tensor
from nib_tfp.likelihoods.base import Head
from nib_tfp.likelihoods.gaussian import Regression

#: The spread of a count never falls below that at this rate, so a rare event has a finite score.
_LEAST_RATE = 0.05


class Poisson(Regression):
    """Each output is the expected value of a count, as Keras' Poisson loss takes it."""

    names = ("counts",)

    @classmethod
    def recognize(cls, head: Head) -> str | None:
        return "counts" if head.loss == "poisson" else None

    def targets(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if np.any(y < 0):
            raise ValueError('Counts cannot be negative. For a regression, pass outputs="values".')
        return super().targets(y, shape)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = ops.cast(targets, outputs.dtype)
        return outputs - targets * ops.log(ops.maximum(outputs, 1e-30)) + backend.log_gamma(targets + 1)

    def own_spread(self, outputs: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(outputs, 0) + _LEAST_RATE)
