"""Gaussian noise as a pure function of a key and a position.

XLA compiles this to vector instructions, which makes it over ten times faster on a CPU than the library
generators. Any part of a draw can also be computed alone, so an embedding pays only for the rows in use.
"""

import functools
import math
import statistics

import numpy as np
from keras import ops

from nib_tfp import backend
from nib_tfp.backend import Tensor, kernels


def normal(key: Tensor, like: Tensor, stream: int = 0) -> Tensor:
    """Returns float32 standard normal samples in the shape of `like`. `key` holds three words of 32 bits."""
    shape = ops.shape(like)
    rows, columns = (math.prod(shape[:-1]), shape[-1]) if len(like.shape) else (1, 1)
    row_starts = ops.reshape(ops.arange(rows, dtype="int32") * columns, (*shape[:-1], 1))
    return ops.reshape(normal_rows(key, row_starts, columns, stream), shape)


def normal_rows(key: Tensor, row_starts: Tensor, columns: Tensor, stream: int = 0) -> Tensor:
    """Returns the rows of `normal(key, ...)` that start at these flat int32 positions, of shape (..., 1)."""
    offsets, stream = ops.arange(columns, dtype="int32"), ops.convert_to_tensor(stream, "int32")
    samples = kernels.traced_once(_samples, ops.cast(key, "int32"), stream, row_starts, offsets)
    return ops.reshape(samples, (*ops.shape(row_starts)[:-1], columns))


def _samples(key: Tensor, stream: Tensor, row_starts: Tensor, offsets: Tensor) -> Tensor:
    start = _mix(_mix(_mix(_mix(key[0] + 0x3C6EF372) + key[1]) + key[2]) + stream)
    salt = _mix(_mix(_mix(key[2] + 0x1F83D9AB + stream) + key[1]) + key[0])
    # The key enters before the two ranges meet, or XLA would store every position as a constant.
    word = _mix(ops.bitwise_xor(_mix((row_starts + start) + offsets), salt))
    # The centres of 2^23 equal cells of (-1, 1): exact in float32, symmetric, and never at an end.
    uniform = (ops.cast(ops.right_shift(word, 9), "float32") + 0.5) * 2.0**-22
    # Each sample is one long chain of operations, and a processor overlaps two short loops better than one long one.
    return quantile(kernels.apart(uniform))


def quantile(uniform: Tensor) -> Tensor:
    """Returns sqrt(2) erfinv(`uniform`) to 4 digits, by polynomials that vectorize five times better than erfinv."""
    log2_of_mantissa, ratio = _polynomials()
    bits = backend.float_bits((1 - uniform) * (1 + uniform))
    mantissa = ops.cast(ops.bitwise_and(bits, 0x7FFFFF), "float32") * 2.0**-23
    shifted_log2 = ops.cast(ops.right_shift(bits, 23) - (127 - _MIDDLE), "float32") + _at(log2_of_mantissa, mantissa)
    return uniform * _at(ratio, shifted_log2)


_MIDDLE = 11  # log2(1 - u²) lies between -22 and 0. Centred on 0, its powers stay accurate in float32.


@functools.cache
def _polynomials() -> list[list[float]]:
    nodes = (1 - np.cos(np.pi * (np.arange(200) + 0.5) / 200)) / 2
    uniform = np.sqrt(1 - 2 ** (-2 * _MIDDLE * nodes))
    ratio = np.array([statistics.NormalDist().inv_cdf((1 + u) / 2) / u for u in uniform])
    return [
        np.polyfit(nodes, np.log2(1 + nodes), 4).tolist(),
        np.polyfit(_MIDDLE * (1 - 2 * nodes), ratio, 9, w=1 / ratio).tolist(),
    ]


def _at(coefficients: list[float], value: Tensor) -> Tensor:
    return functools.reduce(lambda total, coefficient: total * value + coefficient, coefficients)


def _mix(word: Tensor) -> Tensor:
    """A bijection of 32 bits in which each input bit flips each output bit half of the time."""
    return _fold(_fold(_fold(word, 16) * 0x21F0AAAD, 15) * 0x735A2D97, 15)


def _fold(word: Tensor, shift: int) -> Tensor:
    # The mask makes the signed shift a logical one.
    return ops.bitwise_xor(word, ops.bitwise_and(ops.right_shift(word, shift), (1 << (32 - shift)) - 1))
