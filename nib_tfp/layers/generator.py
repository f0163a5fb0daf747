"""Gaussian noise as a pure function of a key and a position.

XLA fuses this into the loop that uses the noise, which makes it over ten times faster on a CPU than the library
generators. Any part of a draw can also be computed alone, so an embedding pays only for the rows in use.
"""

import functools
import math
import statistics
from collections.abc import Callable

import numpy as np
from keras import ops

from nib_tfp import backend
from nib_tfp.backend import Tensor


def normal(key: Tensor, like: Tensor, stream: int = 0) -> Tensor:
    """Returns float32 standard normal samples in the shape of `like`. `key` holds three int32 words."""
    shape = ops.shape(like)
    rows, columns = (math.prod(shape[:-1]), shape[-1]) if len(like.shape) else (1, 1)
    row_starts = ops.reshape(ops.arange(rows, dtype="int32") * columns, (*shape[:-1], 1))
    return ops.reshape(normal_rows(key, row_starts, columns, stream), shape)


def normal_rows(key: Tensor, row_starts: Tensor, columns: Tensor, stream: int = 0) -> Tensor:
    """Returns the rows of `normal(key, ...)` that start at these flat int32 positions, of shape (..., 1)."""
    offsets, stream = ops.arange(columns, dtype="int32"), ops.convert_to_tensor(stream, "int32")
    samples = backend.traced_once(_samples, ops.convert_to_tensor(key), stream, row_starts, offsets)
    return ops.reshape(samples, (*ops.shape(row_starts)[:-1], columns))


def _samples(key: Tensor, stream: Tensor, row_starts: Tensor, offsets: Tensor) -> Tensor:
    start = _mix(_mix(_mix(_mix(key[0] + 0x3C6EF372) + key[1]) + key[2]) + stream)
    salt = _mix(_mix(_mix(key[2] + 0x1F83D9AB + stream) + key[1]) + key[0])
    # The key enters before the two ranges meet, or XLA would store every position as a constant.
    word = _mix(ops.bitwise_xor(_mix((row_starts + start) + offsets), salt))
    # The centres of 2^23 equal cells of (-1, 1): exact in float32, symmetric, and never at an end.
    return quantile((ops.cast(ops.right_shift(word, 9), "float32") + 0.5) * 2.0**-22)


def quantile(uniform: Tensor) -> Tensor:
    """Returns sqrt(2) erfinv(`uniform`) to 4 digits, by polynomials that vectorize five times better than erfinv."""
    log2_of_mantissa, ratio = _polynomials()
    bits = backend.float_bits((1 - uniform) * (1 + uniform))
    mantissa = ops.cast(ops.bitwise_and(bits, 0x7FFFFF), "float32") * 2.0**-23
    log2 = ops.cast(ops.right_shift(bits, 23) - 127, "float32") + log2_of_mantissa(mantissa)
    return uniform * ratio(ops.sqrt(_SOFTENING - log2))


_SOFTENING = 8.0  # The ratio is nearly linear in sqrt(_SOFTENING - log2(1 - u²)), so a low degree fits it.


@functools.cache
def _polynomials() -> list[Callable[[Tensor], Tensor]]:
    nodes = (1 - np.cos(np.pi * (np.arange(200) + 0.5) / 200)) / 2
    uniform = np.sqrt(1 - 2 ** (-22 * nodes))
    ratio = np.array([statistics.NormalDist().inv_cdf((1 + u) / 2) / u for u in uniform])
    return [_fit(nodes, np.log2(1 + nodes), 5), _fit(np.sqrt(_SOFTENING + 22 * nodes), ratio, 8)]


def _fit(x: np.ndarray, y: np.ndarray, degree: int) -> Callable[[Tensor], Tensor]:
    centre = float(x.mean())
    coefficients = np.polyfit(x - centre, y, degree).tolist()

    def polynomial(value: Tensor) -> Tensor:
        shifted = value - centre
        return functools.reduce(lambda total, coefficient: total * shifted + coefficient, coefficients)

    return polynomial


def _mix(word: Tensor) -> Tensor:
    """A bijection of 32 bits in which each input bit flips each output bit half of the time."""
    return _fold(_fold(_fold(word, 16) * 0x21F0AAAD, 15) * 0x735A2D97, 15)


def _fold(word: Tensor, shift: int) -> Tensor:
    # The mask makes the signed shift a logical one.
    return ops.bitwise_xor(word, ops.bitwise_and(ops.right_shift(word, shift), (1 << (32 - shift)) - 1))
