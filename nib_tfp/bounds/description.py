"""How many bits describe a decoded model: its code, and the data that its configuration may hold."""

import math
from typing import Any

import keras
import numpy as np

from nib_tfp.accounting import exposure
from nib_tfp.coding import architecture, container, parts
from nib_tfp.coding.code import Code, decompress
from nib_tfp.coding.stream import BASE, Stream
from nib_tfp.graph import fingerprints, hub, structure
from nib_tfp.layers.planning import defaults
from nib_tfp.messages import some

#: Every variable is decoded from the code, and preprocessing is in the code or is counted here.
_COVERED = (exposure.TRAINABLE, exposure.FROZEN, exposure.MOVING, exposure.PREPROCESSING)
_CHECK_BYTES = 2


def decoded(code: Code, inputs: Any) -> tuple[keras.Model, float]:
    """Returns a new model from `code`, and the bits that describe it. Refuses what they would not cover."""
    model = decompress(code.data, code.like)
    if items := [item for item in exposure.check(model, inputs).unprotected if item.kind not in _COVERED]:
        raise ValueError(
            f"The code does not hold {some([f'{item.name} ({item.kind})' for item in items])}, which may have learned "
            "from these examples. Make it a weight of a layer, or certify on held-out rows."
        )
    if "model" in vars(code) and not all(map(np.array_equal, code.model.get_weights(), model.get_weights())):
        raise ValueError(
            "`code.model` was changed after it was decoded, so the code no longer describes it. Compress it again."
        )
    stream, tensors = Stream.unpack(code.data, architecture.shapes(model)), parts.variables(model)
    own = [variable for (_, variable), entry in zip(tensors, stream.entries, strict=True) if entry.centre != BASE]
    # A width may have come from pruning, which no model shows. The last one is the task's.
    widths = [variable.shape[-1] for variable in own if defaults.is_kernel(variable)][:-1]
    words = [] if stream.base else list(hub.words(model).values())
    bits = _code_bits(stream, len(code.data)) + (_bytes(len(container.deflated(words))) if words else 0)
    return model, bits + sum(map(_whole, widths)) + _configured(model)


def _code_bits(stream: Stream, length: int) -> float:
    """A patch has a shorter form, which gives back its bytes.

    The checksums follow from the rest and the base. One number says how many tensors changed, and one for each how many
    unchanged ones come before it, in place of a header for each of those.
    """
    if not stream.base:
        return _bytes(length)
    changed = [i for i, entry in enumerate(stream.entries) if entry.centre != BASE or len(entry.bits)]
    headers = [entry.header(True) for i, entry in enumerate(stream.entries) if i not in changed]
    bits = 8 * (length - _CHECK_BYTES - len(stream.base)) - sum(size for fields in headers for _, size in fields)
    return bits + _whole(bits) + _whole(len(changed) + 1) + sum(map(_whole, np.diff([-1, *changed]).tolist()))


def _configured(model: keras.Model) -> float:
    """Returns the bits of the statistics and the words that were given to layers, and so are not in the code."""
    bits = 0.0
    for layer in structure.walk_originals(model):
        if isinstance(layer, keras.layers.Normalization) and layer.input_mean is not None:
            bits += _bytes(
                np.dtype(layer.compute_dtype).itemsize * (np.size(layer.input_mean) + np.size(layer.input_variance))
            )
        elif isinstance(layer, keras.layers.Discretization):
            bits += _bytes(8 * len(layer.bin_boundaries or ()) + 1)
    given = [layer for layer in fingerprints.lookups(model) if fingerprints.is_given(layer)]
    return bits + (_bytes(len(container.deflated([*map(fingerprints.vocabulary, given)]))) if given else 0)


def _bytes(count: int) -> float:
    return 8 * count + _whole(count)


def _whole(number: int) -> float:
    """The chances 1 / (n (n + 1)) add up to 1, so they are a prefix code for whole numbers."""
    return math.log2(number * (number + 1))
