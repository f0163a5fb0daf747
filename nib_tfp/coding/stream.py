"""A code's bytes: a header for each tensor, and then each one's bits. NumPy alone; docs/nib-format.md defines it."""

import binascii
import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nib_tfp.coding.trellis import LEAST_RATE, MOST_RATE, Trellis

VERSION = 1
MOST_WEIGHTS = 500_000_000
#: What a tensor's decoded values are added to.
ZERO, ONE, BASE = 0, 1, 2
#: A matrix with up to this many columns may have a gain for each.
MOST_GAINS = 8
_GAIN_DIGITS = 2
_LEAST_EXPONENT = -44

Shape = tuple[int, ...]
#: Whole numbers, each with its length in bits.
Fields = list[tuple[int, int]]


@dataclasses.dataclass(eq=False)
class Entry:
    """One tensor. Without a `grade` or a `width` it is its centre."""

    shape: Shape
    centre: int = ZERO
    #: For a trellis code: the header's rounded form of its `bits`, and the factors on its values.
    grade: int | None = None
    scale: float = 1.0
    gains: np.ndarray | None = None
    #: For numbers that are stored one by one: the bits of each.
    width: int = 0
    is_whole: bool = False
    #: The tensor's bits, one in each byte.
    bits: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint8))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def lanes(self, trellis: Trellis) -> np.ndarray:
        """Returns a view of `bits` with a row for each lane."""
        return self.bits[: trellis.lanes * trellis.lane_bits].reshape(trellis.lanes, -1)

    def set_scale(self, scale: float) -> None:
        """Takes the nearest scale that the header can hold."""
        assert self.grade is not None
        self.scale = _number(_number_field(scale, _digits(self.grade)))

    def set_numbers(self, values: np.ndarray) -> None:
        """Stores whole numbers, or the first `width` bits of each float32 after rounding."""
        words: np.ndarray
        if self.is_whole:
            words = values.astype(np.int64).ravel().view(np.uint64)
        else:
            dropped = 32 - self.width
            words = (values.astype(np.float32).ravel().view(np.uint32) + (1 << dropped >> 1)) >> dropped
        self.bits = np.unpackbits(words.astype(">u8").view(np.uint8).reshape(-1, 8), 1)[:, -self.width :].ravel()

    def numbers(self) -> np.ndarray:
        rows = np.pad(self.bits.reshape(-1, self.width), [(0, 0), (0, 64 - self.width)])
        words = np.packbits(rows, 1).view(">i8").reshape(self.shape)
        return words >> 64 - self.width if self.is_whole else (words >> 32).astype(np.int32).view(np.float32)

    def header(self, is_patch: bool) -> Fields:
        if self.width:
            return [(0b010 + self.is_whole, 3), (self.width - 1, 6)]
        centre = [(self.centre == BASE, 1)] * is_patch + [(self.centre == ONE, 1)] * (self.centre != BASE)
        if self.grade is None:
            return [(0, 2), *centre]
        gains = [_number_field(gain, _GAIN_DIGITS) for gain in (() if self.gains is None else self.gains)]
        scale = _number_field(self.scale, _digits(self.grade))
        return [(1, 1), *centre, (self.grade, 8), scale, *[(bool(gains), 1)] * takes_gains(self.shape), *gains]


@dataclasses.dataclass(eq=False)
class Stream:
    """All that a code holds."""

    entries: list[Entry]
    #: For a patch, the `base_checksum`.
    base: bytes = b""
    thorough: bool = False
    #: What was learned and is no tensor.
    notes: bytes = b""

    @property
    def header_bits(self) -> int:
        fields = (field for entry in self.entries for field in entry.header(bool(self.base)))
        return 8 * (3 + len(self._extras())) + sum(length for _, length in fields)

    def trellis(self, entry: Entry) -> Trellis:
        return Trellis(entry.size, len(entry.bits), self.thorough)

    def pack(self) -> bytes:
        fields = (field for entry in self.entries for field in entry.header(bool(self.base)))
        header = np.array([int(value) >> i & 1 for value, length in fields for i in range(length)[::-1]], np.uint8)
        rest = self._extras() + np.packbits(np.concatenate([header, *(e.bits for e in self.entries)])).tobytes()
        flags = bytes([VERSION << 3 | bool(self.base) << 2 | self.thorough << 1 | bool(self.notes)])
        return flags + _check([entry.shape for entry in self.entries], flags + rest) + rest

    def _extras(self) -> bytes:
        return self.base + (len(self.notes).to_bytes(4, "big") + self.notes) * bool(self.notes)

    @classmethod
    def unpack(cls, data: bytes, shapes: Sequence[Shape]) -> "Stream":
        """Reads a code for tensors of these shapes."""
        require_within_limit(shapes)
        if len(data) < 3 or data[1:3] != _check(shapes, data[:1] + data[3:]):
            raise ValueError(
                "The code is damaged, or is for a model with other shapes. Restore it, and pass the same "
                "architecture as `like`."
            )
        if data[0] >> 3 != VERSION:
            raise ValueError(f"The code has version {data[0] >> 3}, and this nib_tfp reads {VERSION}. Upgrade nib_tfp.")
        reader = _Reader(data[3:])
        base = np.packbits(reader.take(32 * (data[0] >> 2 & 1))).tobytes()
        notes = np.packbits(reader.take(8 * reader.number(32))).tobytes() if data[0] & 1 else b""
        entries = [reader.entry(shape, bool(base)) for shape in shapes]
        lengths = [e.width * e.size if e.grade is None else graded_bits(e.grade) for e in entries]
        if coded := [i for i, entry in enumerate(entries) if entry.grade is not None]:
            last = max(coded, key=lambda i: lengths[i])
            lengths[last] = min(reader.left - sum(lengths) + lengths[last], MOST_RATE * entries[last].size)
        _require(all(least_bits(entries[i].size) <= lengths[i] <= MOST_RATE * entries[i].size for i in coded))
        for entry, length in zip(entries, lengths, strict=True):
            entry.bits = reader.take(length)
        _require(reader.left < 8)
        return cls(entries, base, bool(data[0] & 2), notes)

    def decode(self, base: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """Returns each tensor's values. A patch needs those of its `base`."""
        if self.base and base is None:
            raise ValueError(
                "This code is a patch, which holds only the change from a base. Pass that model as `like`."
            )
        if self.base and base is not None and self.base != base_checksum(self.entries, base):
            raise ValueError("This patch is for another base. Pass as `like` the model from before the fine-tuning.")
        tensors = []
        for i, entry in enumerate(self.entries):
            centre = base[i] if base and entry.centre == BASE else np.full(entry.shape, entry.centre, np.float32)
            if entry.grade is not None:
                trellis = self.trellis(entry)
                values = trellis.decode(entry.lanes(trellis)).reshape(entry.shape)
                values *= np.float32(entry.scale) * (1 if entry.gains is None else entry.gains)
                centre = np.add(values, centre, out=values, dtype=np.float32)
            tensors.append(entry.numbers() if entry.width else centre)
        return tensors


def require_within_limit(shapes: Sequence[Shape]) -> None:
    if (count := sum(map(math.prod, shapes))) > MOST_WEIGHTS:
        raise ValueError(f"A code can have {MOST_WEIGHTS:,} weights, and this one has {count:,}.")


def base_checksum(entries: Sequence[Entry], base: Sequence[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for entry, values in zip(entries, base, strict=True):
        digest.update(values.astype("<f4").tobytes() if entry.centre == BASE else b"")
    return digest.digest()[:4]


def takes_gains(shape: Shape) -> bool:
    return len(shape) > 1 and 1 < shape[-1] <= MOST_GAINS


def rounded_gains(gains: np.ndarray) -> np.ndarray:
    return np.array([_number(_number_field(gain, _GAIN_DIGITS)) for gain in gains], np.float32)


def graded_bits(grade: int) -> int:
    """Returns a tensor's bits. The first with the highest grade has instead all that is left."""
    return 8 + grade % 8 << grade // 8


def least_bits(size: int) -> int:
    return max(8, math.ceil(size * LEAST_RATE))


def _digits(grade: int) -> int:
    """A tensor with more bits has a finer scale."""
    return grade // 16 + 2


def _number_field(value: float, digits: int) -> tuple[int, int]:
    fraction, exponent = math.frexp(max(value, 2.0**_LEAST_EXPONENT))
    field = (exponent - 1 - _LEAST_EXPONENT << digits) + round((2 * fraction - 1) * 2**digits)
    return min(field, (64 << digits) - 1), 6 + digits


def _number(field: tuple[int, int]) -> float:
    digits = field[1] - 6
    return math.ldexp(1 + field[0] % 2**digits / 2**digits, (field[0] >> digits) + _LEAST_EXPONENT)


def _check(shapes: Sequence[Shape], data: bytes) -> bytes:
    sizes = np.array([size for shape in shapes for size in (len(shape), *shape)], ">u4")
    return binascii.crc_hqx(sizes.tobytes() + data, 0xFFFF).to_bytes(2, "big")


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("The code is damaged: its headers do not match its length. Restore it.")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.bits = np.unpackbits(np.frombuffer(data, np.uint8))

    @property
    def left(self) -> int:
        return len(self.bits)

    def take(self, length: int) -> np.ndarray:
        _require(length <= self.left)
        taken, self.bits = self.bits[:length], self.bits[length:]
        return taken

    def number(self, length: int) -> int:
        return sum(bit << i for i, bit in enumerate(self.take(length)[::-1].tolist()))

    def entry(self, shape: Shape, is_patch: bool) -> Entry:
        is_coded = self.number(1)
        if not is_coded and self.number(1):
            kind: dict[str, Any] = {"is_whole": bool(self.number(1)), "width": self.number(6) + 1}
            _require(kind["is_whole"] or kind["width"] <= 32)
            return Entry(shape, **kind)
        entry = Entry(shape, BASE if is_patch and self.number(1) else self.number(1))
        if is_coded:
            entry.grade = self.number(8)
            entry.scale = self._scale(_digits(entry.grade))
            if takes_gains(shape) and self.number(1):
                entry.gains = np.array([self._scale(_GAIN_DIGITS) for _ in range(shape[-1])], np.float32)
        return entry

    def _scale(self, digits: int) -> float:
        return _number((self.number(6 + digits), 6 + digits))
