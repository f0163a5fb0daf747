"""Regressions."""

import statistics
from typing import Any

import numpy as np
from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.likelihoods.base import Head, Likelihood


class Regression(Likelihood):
    """Outputs that predict numbers, and so have intervals."""

    def own_spread(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the standard deviation that the outputs claim for each target. Calibration corrects it."""
        return np.ones_like(self.decide(outputs))

    def total_variance(self, prediction: Any) -> np.ndarray:
        noise = prediction.require(prediction.observation_noise, "Intervals")
        return self.decide(prediction.variance) * np.array(noise["share"]) + np.array(noise["variance"])

    def interval(self, prediction: Any, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        spread, centre = np.sqrt(self.total_variance(prediction)), self.decide(prediction.mean)
        scores, least = prediction.scores, prediction.observation_noise.get("least", -np.inf)
        reach = spread * (scores.limit(coverage) if scores else statistics.NormalDist().inv_cdf((1 + coverage) / 2))
        return np.maximum(centre - reach, least), np.maximum(centre + reach, least)


class Gaussian(Regression):
    """Each output is the mean of an observation with Gaussian noise."""

    names, has_noise = ("values",), True

    @classmethod
    def recognize(cls, head: Head) -> str | None:
        return "values" if head.is_regression else None

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For a noise of 1, and without the constant."""
        return ops.square(outputs - targets) / 2


#: Outputs that nothing explains. They are treated as plain numbers, where the user asks for that.
UNKNOWN = Gaussian(None)
