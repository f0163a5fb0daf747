"""The bound as a loss."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.layers.noise import channel
from nib_tfp.layers.noisy import noisy_weights


def bound_loss(
    model: keras.Model, surprise: Any, examples: int, delta: float, free_variance: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the bound as a loss, with a smooth stand-in for the error."""
    # Catoni's bound, at the best of these temperatures, equals the inverse of the KL and has a gradient.
    temperatures = np.geomspace(0.01, 10, 64).astype("float32")

    def bound(labels: Tensor, scores: Tensor) -> Tensor:
        kl_nats = math.log(2 * math.sqrt(examples) / delta)
        for weight in noisy_weights(model):
            state = weight.state()
            spread = ops.mean(ops.square(channel.deviation(state))) + ops.mean(ops.square(channel.noise_scale(state)))
            if free_variance:
                kl_nats += weight.size * (ops.log(spread) / 2 - ops.mean(state["log_scale"]))
            else:
                kl_nats += weight.options.prior_type.penalty_nats(channel.deviation(state), state["scales"][0])
        error = ops.mean(-ops.expm1(-surprise(labels, scores) / 2))  # 1 - sqrt(probability of the label)
        exponents = temperatures * error + kl_nats / examples
        # Past 1, where the bound is of no use, 1 - exp(-x) goes on as a line so that the gradient survives.
        numerators = ops.where(exponents < 1, -ops.expm1(-exponents), 1 - (2 - exponents) / math.e)
        return ops.min(numerators / -np.expm1(-temperatures))

    return bound


@contextlib.contextmanager
def without_penalties(model: keras.Model) -> Iterator[None]:
    """Sets the regularizers aside, since the bound holds the KL already."""
    saved = [(variable, variable.regularizer) for variable in model.trainable_weights]
    for variable, _ in saved:
        variable.regularizer = None
    yield
    for variable, regularizer in saved:
        variable.regularizer = regularizer
