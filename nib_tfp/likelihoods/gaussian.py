"""A regression."""

from typing import Any

import numpy as np
from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.likelihoods.base import Head, Likelihood


class Gaussian(Likelihood):
    """Each output is the mean of an observation with Gaussian noise."""

    names, has_noise = ("values",), True

    @classmethod
    def recognize(cls, head: Head) -> str | None:
        return "values" if head.is_regression else None

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For a noise of 1, and without the constant."""
        return ops.square(outputs - targets) / 2

    def total_variance(self, prediction: Any) -> np.ndarray:
        if (noise := prediction.observation_noise) is None:
            raise ValueError(
                "An interval needs the observation noise, which was not measured for these weights. "
                "Call nib_tfp.calibrate(model, x, y) on held-out rows, then predict again."
            )
        return prediction.variance * np.array(noise["share"]) + np.array(noise["variance"])


#: Outputs that nothing explains. They are treated as plain numbers, where the user asks for that.
UNKNOWN = Gaussian(None)
