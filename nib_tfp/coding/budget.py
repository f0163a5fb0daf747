"""Fitting tensors and their headers into a number of bytes."""

import bisect
import dataclasses
import math

import numpy as np

from nib_tfp.accounting.shares import water_filled
from nib_tfp.coding.stream import BASE, Entry, Stream, graded_bits, least_bits
from nib_tfp.coding.trellis import MOST_RATE

_LENGTHS = [graded_bits(grade) for grade in range(256)]
#: About what a trellis code adds to a tensor's header.
_HEADER_BITS = 20


def grade_for(bits: float, size: int) -> int:
    """Returns the grade nearest to `bits` that a tensor of this size can have."""
    nearest = bisect.bisect(_LENGTHS, bits * 1.045) - 1
    return min(
        max(nearest, bisect.bisect_left(_LENGTHS, least_bits(size))), bisect.bisect(_LENGTHS, MOST_RATE * size) - 1
    )


def reserve(entry: Entry, bits: float) -> None:
    """Gives `entry` room for a trellis code of about this many bits."""
    entry.grade = grade_for(bits, entry.size)
    entry.bits = np.zeros(graded_bits(entry.grade), np.uint8)


def used_bits(stream: Stream) -> int:
    return stream.header_bits + sum(len(entry.bits) for entry in stream.entries)


def least_size(stream: Stream, sharing: list[Entry]) -> int:
    """Returns the bytes that the tensors of `stream` need: a little for each of `sharing` that has no base."""
    return math.ceil((used_bits(stream) + sum(_cost(stream, entry, 0) for entry in _needed(sharing))) / 8)


def spare_bits(stream: Stream, sharing: list[Entry], size: int) -> float:
    """Returns about how many bits of `size` bytes are left for the codes of `sharing`, after their headers."""
    left = 8 * size - used_bits(stream)
    return max(left - _HEADER_BITS * len(sharing), left / 4)


def filled(stream: Stream, ratios: dict[Entry, float], size: int) -> dict[Entry, float]:
    """Returns the bits at which one factor on these signal-to-noise ratios fills `size` bytes."""
    if not ratios:
        return {}
    sizes, spare = np.array([entry.size for entry in ratios]), spare_bits(stream, list(ratios), size)
    return dict(zip(ratios, sizes * water_filled(sizes, np.array([*ratios.values()]), spare, MOST_RATE), strict=True))


def allot(stream: Stream, asked: dict[Entry, float], size: int) -> None:
    """Reserves bits in proportion to those `asked`, up to `size` bytes. One that asks for almost none gets none."""
    left, order = 8 * size - used_bits(stream), sorted(asked, key=lambda entry: asked[entry])
    wanted, floors = sum(asked.values()), {entry: _cost(stream, entry, 0) for entry in _needed(order)}
    promised = sum(floors.values())
    for i, entry in enumerate(order):
        bits = asked[entry] / max(wanted, asked[entry], 1e-30) * (left - _HEADER_BITS * (len(order) - i))
        wanted, promised = wanted - asked[entry], promised - floors.get(entry, 0)
        if bits > least_bits(entry.size) / 2 or (entry in floors and len(entry.shape) > 1):
            while bits >= 1 and _cost(stream, entry, bits) > left - promised:
                bits *= 0.95
            if (cost := _cost(stream, entry, bits)) <= left - promised:
                left -= cost
                reserve(entry, bits)
    _fill(stream, size)


def _fill(stream: Stream, size: int) -> None:
    """Gives what is left to the first tensor with the highest grade, as a decoder will."""
    if coded := [entry for entry in stream.entries if entry.grade is not None]:
        last = max(coded, key=lambda entry: entry.grade or 0)
        last.bits = np.zeros(min(len(last.bits) + 8 * size - used_bits(stream), MOST_RATE * last.size), np.uint8)


def _cost(stream: Stream, entry: Entry, bits: float) -> int:
    coded = dataclasses.replace(entry, grade=(grade := grade_for(bits, entry.size)))
    before, after = (sum(length for _, length in each.header(bool(stream.base))) for each in (entry, coded))
    return after - before + graded_bits(grade)


def _needed(sharing: list[Entry]) -> list[Entry]:
    return [entry for entry in sharing if entry.centre != BASE] or sorted(sharing, key=lambda entry: entry.size)[:1]
