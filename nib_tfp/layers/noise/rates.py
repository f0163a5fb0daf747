"""Bits that train with the weights.

A tensor at b bits has the prior scale s√(1 − D) and the noise s√D, with D = 4⁻ᵇ, so its size s does not depend on b.
Its `scales` stay the one record of its capacity. `Rates` only moves them, within an epoch, and holds zeros otherwise.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp.backend import Tensor, kernels
from nib_tfp.layers.noise.weight import MOVING

#: Fewer bits are no signal, and more are no noise, in float32.
LEAST_BITS, MOST_BITS = 2.0**-16, 32.0


class Course(NamedTuple):
    """How a tensor's bits may move in one epoch."""

    #: The change of ln b for a unit change of the trained variable. At 0 the bits stay as they are.
    speed: Any = 0.0
    log_bits: Any = 0.0
    spread: Any = 0.0
    #: The factor on the data's gradient.
    worth: Any = 0.0
    #: What a bit per weight adds to the loss: as a number, and as a share of that loss.
    cost: Any = 0.0
    relative_cost: Any = 0.0
    #: The share of the total that a bit per weight takes.
    portion: Any = 0.0


class Rates(keras.Layer):
    """The trained change of ln b for each tensor of one noisy layer. Files hold none of this."""

    def __init__(self, tensors: int, dtype: str) -> None:
        super().__init__(name="rates", dtype=dtype)
        self.change = self.add_weight((tensors,), "zeros", autocast=False, name="change")
        shape = (tensors, len(Course()))
        self.courses = self.add_weight(shape, "zeros", trainable=False, autocast=False, name="courses")
        self.built = True

    def start(self, courses: Sequence[Course] | None) -> None:
        """Lets each tensor's bits move from where they are, or with None holds them all."""
        self.courses.assign(np.zeros(self.courses.shape) if courses is None else np.array(courses))
        self.change.assign(np.zeros(self.change.shape))

    def asked(self) -> list[float | None]:
        """Returns the bits per weight that each tensor has reached, or None if it is held."""
        course = Course(*ops.convert_to_numpy(self.courses).astype(float).T)
        log_bits = course.log_bits + course.speed * ops.convert_to_numpy(self.change)
        bits = np.exp(np.clip(log_bits, math.log(LEAST_BITS), math.log(MOST_BITS)))
        return [float(each) if speed else None for each, speed in zip(bits, course.speed, strict=True)]

    def save_own_variables(self, store: Any) -> None:
        pass

    def load_own_variables(self, store: Any) -> None:
        self.start(None)


@contextlib.contextmanager
def moving(layers: Sequence[Any]) -> Iterator[None]:
    """Runs these noisy layers on scales that have a gradient, unless a model around them does."""
    if not layers or MOVING.get() is not None:
        yield
        return
    weights, tensors = [weight for layer in layers for weight in layer.noisy_weights], _joined(layers)
    stored = ops.stack([ops.cast(weight.scales.value, tensors["change"].dtype) for weight in weights])
    rows = ops.unstack(kernels.fused(_scales, {**tensors, "stored": stored}))
    token = MOVING.set({w: ops.cast(row, w.scales.dtype) for w, row in zip(weights, rows, strict=True)})
    try:
        yield
    finally:
        MOVING.reset(token)


def charge(layers: Sequence[Any], share: float, misfit: Tensor) -> Tensor:
    """Returns 0, with the gradient of the bits' price. `share` is this replica's part of the loss."""
    tensors = _joined(layers)
    misfit = ops.stop_gradient(ops.cast(misfit, tensors["change"].dtype))
    return kernels.fused(_charge, {**tensors, "misfit": misfit}, share=share)


def _joined(layers: Sequence[Any]) -> dict[str, Tensor]:
    """One kernel for a whole model costs far less than a few small operations in each layer."""
    dtype = layers[0].rates.change.dtype
    return {
        name: ops.concatenate([ops.cast(getattr(layer.rates, name).value, dtype) for layer in layers])
        for name in ("change", "courses")
    }


def _bits(change: Tensor, courses: Tensor) -> tuple[Tensor, Course]:
    course = Course(*ops.unstack(ops.stop_gradient(courses), axis=1))
    # The gradient is scaled so that SGD moves ln b at its own rate, and only Adam's kind faster.
    moved = _steeper(course.speed * change, 1 / ops.square(ops.where(course.speed > 0, course.speed, 1.0)))
    return ops.exp(ops.clip(course.log_bits + moved, math.log(LEAST_BITS / 2), math.log(2 * MOST_BITS))), course


def _scales(change: Tensor, courses: Tensor, stored: Tensor) -> Tensor:
    (bits, course), stored = _bits(change, courses), ops.stop_gradient(stored)
    used = ops.sum(course.portion * bits)
    # A little under the total, so that rounding never exceeds it.
    bits *= ops.where(course.portion > 0, (1 - 1e-5) / ops.where(used > 0, used, 1.0), 1.0)
    nats = 2 * math.log(2) * ops.minimum(_steeper(bits, course.worth), MOST_BITS)
    parts = [course.spread * ops.sqrt(-ops.expm1(-nats)), course.spread * ops.exp(-nats / 2), stored[:, 2]]
    return ops.where(course.speed[:, None] > 0, ops.stack(parts, axis=1), stored)


def _charge(change: Tensor, courses: Tensor, misfit: Tensor, share: float) -> Tensor:
    bits, course = _bits(change, courses)
    return ops.sum((bits - ops.stop_gradient(bits)) * (share * course.cost + misfit * course.relative_cost))


def _steeper(values: Tensor, factor: Tensor) -> Tensor:
    """Returns `values`, with `factor` times their gradient."""
    held = ops.stop_gradient(values)
    return held + factor * (values - held)
