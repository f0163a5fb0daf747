"""A whole run of Adam as one compiled loop. On a small network, `fit` would spend most of its time between steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from nib_tfp import backend
from nib_tfp.backend import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.99


def adam(loss: Callable[..., Tensor], weights: Sequence[keras.Variable], xla: bool) -> Callable[..., None]:
    """Returns a function that lowers `loss(x, y, step, beta)` by moving `weights`.

    Its arguments are the shuffled data, how many of its rows to use, the number of the first step, the steps, the batch
    size, the first and last beta, and each weight's peak rate. The rates rise briefly and then fall to 0.
    Beta reaches its last value halfway.
    """
    if not backend.ON_TENSORFLOW:
        raise ValueError(
            "Pruning and ranking train on TensorFlow. Set KERAS_BACKEND=tensorflow; the result runs anywhere."
        )
    tf, variables = backend.tf, [weight.value for weight in weights]

    def run(
        x: Tensor, y: Tensor, used: Tensor, first: Tensor, steps: Tensor, batch: Tensor, beta: Tensor, rates: Tensor
    ) -> Tensor:
        def step(index: Tensor, moments: list[Any]) -> list[Any]:
            count = tf.cast(index + 1, "float32")
            progress = count / tf.cast(steps, "float32")
            rows = (tf.cast(first + index, "int64") * batch.shape[0] + batch) % tf.cast(used, "int64")
            weight = beta[0] * (beta[1] / beta[0]) ** tf.minimum(2 * progress, 1)
            with tf.GradientTape() as tape:
                value = loss(tf.gather(x, rows), tf.gather(y, rows), first + index, weight)
            schedule = tf.minimum(20 * progress, 1) * (1 + tf.cos(math.pi * progress)) / 2
            schedule *= tf.sqrt(1 - _MEMORY**count) / (1 - _MOMENTUM**count)
            updated = []
            gradients = tape.gradient(value, variables)
            for i, (variable, gradient, (mean, power)) in enumerate(zip(variables, gradients, moments, strict=True)):
                mean += (1 - _MOMENTUM) * (gradient - mean)
                power += (1 - _MEMORY) * (gradient**2 - power)
                variable.assign_sub(rates[i] * schedule * mean * tf.math.rsqrt(power + 1e-20))
                updated.append((mean, power))
            return updated

        backend.fold(steps, step, [(tf.zeros_like(variable), tf.zeros_like(variable)) for variable in variables])
        return steps

    # A partial, or TensorFlow counts the traces of all loops together and warns of retracing.
    compiled = tf.function(functools.partial(run), jit_compile=xla, autograph=False)

    def descend(
        x: np.ndarray,
        y: np.ndarray,
        used: int,
        first: int,
        steps: int,
        batch: int,
        beta: tuple[float, float],
        rates: np.ndarray,
    ) -> None:
        rows = tf.range(min(batch, len(x)), dtype="int64")
        compiled(
            *map(tf.constant, (x, y, used, first, steps)),
            rows,
            tf.constant(beta, "float32"),
            tf.constant(rates, "float32"),
        )

    return descend
