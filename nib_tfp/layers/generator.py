"""Gaussian noise as a pure function of a key and a position.

XLA fuses this hash into the loop that uses the noise, which makes it several times faster on a CPU than the library
generators. Any part of a draw can also be computed alone, so an embedding pays only for the rows in use.
"""

import math

from keras import ops

from nib_tfp.backend import Tensor


def normal(key: Tensor, like: Tensor, stream: int = 0) -> Tensor:
    """Returns float32 standard normal samples in the shape of `like`. `key` holds three int32 words."""
    shape = ops.shape(like)
    return normal_at(key, ops.reshape(ops.arange(math.prod(shape), dtype="int32"), shape), stream)


def normal_at(key: Tensor, positions: Tensor, stream: int = 0) -> Tensor:
    """Returns the entries of `normal(key, ...)` at these int32 positions in its flattened form."""
    first = _mix(_mix(_mix(key[0] + 0x3C6EF372) + key[1]) + key[2]) + stream
    second = _mix(_mix(_mix(key[2] + 0x1F83D9AB + stream * 7919) + key[1]) + key[0])
    word = _mix(ops.bitwise_xor(_mix(positions + _mix(first)), second))
    # The centres of 2^23 equal cells of (-1, 1): exact in float32, symmetric, and never at an end.
    uniform = (ops.cast(ops.right_shift(word, 9), "float32") + 0.5) * 2.0**-22
    return math.sqrt(2) * ops.erfinv(uniform)


def _mix(word: Tensor) -> Tensor:
    """A bijection of 32 bits in which each input bit flips each output bit half of the time."""
    return _fold(_fold(_fold(word, 16) * 0x21F0AAAD, 15) * 0x735A2D97, 15)


def _fold(word: Tensor, shift: int) -> Tensor:
    # The mask makes the signed shift a logical one.
    return ops.bitwise_xor(word, ops.bitwise_and(ops.right_shift(word, shift), (1 << (32 - shift)) - 1))
