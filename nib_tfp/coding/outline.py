"""What a model's code holds before its bits are shared, and how a noisy model shares them without data."""

import math

import keras
import numpy as np
from keras import ops

from nib_tfp.accounting import shares
from nib_tfp.coding import architecture, budget, container, parts, stream
from nib_tfp.coding.parts import Part
from nib_tfp.coding.stream import BASE, Entry, Stream
from nib_tfp.coding.trellis import MOST_RATE
from nib_tfp.layers.noise.weight import FRESH

#: A network that was trained without noise bears a code of about this many bits a weight.
_PLAIN_BITS = 3


class Outline:
    """A `code` with room for all that has a fixed size, and the tensors that are `sharing` the rest."""

    def __init__(self, model: keras.Model, tensors: list[Part], moves: list[bool]) -> None:
        entries, words = list(map(parts.entry_for, tensors, moves)), architecture.vocabularies(model)
        self.model, self.code = model, Stream(entries, notes=container.deflated(words) if words else b"")
        if any(entry.centre == BASE for entry in entries):
            self.code.base = stream.base_checksum(entries, parts.bases(tensors))
        rows = zip(entries, tensors, moves, strict=True)
        self.sharing = {entry: part for entry, part, moving in rows if moving and entry.size and not entry.width}
        self.least = budget.least_size(self.code, list(self.sharing))
        self.fixed_bits = sum(len(entry.bits) for entry in entries) + 8 * len(self.code.notes)

    @classmethod
    def as_it_is(cls, model: keras.Model, tensors: list[Part]) -> "Outline":
        return cls(model, tensors, [bool(part.noisy and np.any(part.values != part.base)) for part in tensors])

    @classmethod
    def for_training(cls, model: keras.Model, tensors: list[Part]) -> "Outline":
        return cls(model, tensors, [part.trains for part in tensors])

    def require(self, size: int) -> None:
        if size < self.least:
            hint = f" Frozen weights, statistics and words take {self.fixed_bits // 8:,}."
            hint += " A patch (pretrained=True) leaves out the weights of its base."
            raise ValueError(
                f"This model needs a size of at least {self.least} bytes. Received: size={size}."
                + hint * (self.fixed_bits > 4 * self.least)
            )

    def capacity(self) -> int:
        """Returns a noisy model's capacity in bytes, and those of what has no noise."""
        # The numbers that a capacity counts as stored pay for the headers.
        bits: float = self.fixed_bits + shares.stored_bits(self.model)
        bits += sum(_capacity(entry, part) for entry, part in self.sharing.items())
        return max(self.least, int(bits / 8 + 1e-3))

    def known_bits(self) -> float:
        """Returns about how many bits would keep what the trained weights know."""
        return 1 + sum(
            entry.size * (min(math.log2(1 + _ratio(entry, part)) / 2, MOST_RATE) if part.noisy else _PLAIN_BITS)
            for entry, part in self.sharing.items()
        )

    def share_by_noise(self, size: int) -> None:
        """Gives each tensor an error in proportion to its noise."""
        ratios = {entry: _ratio(entry, part) for entry, part in self.sharing.items()}
        budget.allot(self.code, budget.filled(self.code, ratios, size), size)


def _capacity(entry: Entry, part: Part) -> float:
    assert part.noisy is not None
    bits = part.noisy.nominal_bits
    if math.isinf(bits) or (part.noisy.origin != FRESH and entry.centre != BASE):
        # The capacity is of the change alone. To stand alone, the code must hold the trained centre as exactly.
        bits = entry.size * math.log2(1 + _ratio(entry, part)) / 2
    return min(bits, MOST_RATE * entry.size)


def _ratio(entry: Entry, part: Part) -> float:
    """Returns the power of what is to be coded, over that of the noise that the tensor has learned to bear."""
    assert part.noisy is not None
    gain = part.noisy.output_scale.values()["gain"] if part.noisy.output_scale else 1.0
    noise = np.mean(
        np.square(part.noisy.noise_scale * ops.convert_to_numpy(gain) / (1 if entry.gains is None else entry.gains))
    )
    return float(np.clip(parts.size_of(part.change(entry)) ** 2 / max(noise, 1e-300), 1e-12, 1e12))
