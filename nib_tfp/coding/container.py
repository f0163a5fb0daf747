"""The .nib file: a description of the model, its code, and a checksum. It needs no Keras."""

import hashlib
import json
import zlib
from typing import Any

from nib_tfp.coding import stream

MAGIC, VERSION = b"\x89NIB", 1
#: The most that a description or a code's notes may unpack to.
MOST_TEXT = 64 * 2**20
MOST_BYTES = stream.MOST_WEIGHTS * 8 + 2 * MOST_TEXT
_MOST_TENSORS, _MOST_AXES, _CHECKSUM = 100_000, 32, 8


def pack(description: dict[str, Any], data: bytes) -> bytes:
    """Returns the file. `description` has the tensors' "shapes", and whatever else JSON can hold."""
    text = deflated(description)
    content = MAGIC + bytes([VERSION]) + len(text).to_bytes(4, "big") + text + data
    return content + hashlib.sha256(content).digest()[:_CHECKSUM]


def unpack(content: bytes) -> tuple[dict[str, Any], bytes]:
    """Returns the description and the code."""
    if len(content) > len(MAGIC) and content[len(MAGIC)] > VERSION:
        raise ValueError(
            f"The file has version {content[len(MAGIC)]}, and this nib_tfp reads up to {VERSION}. Upgrade nib_tfp."
        )
    if hashlib.sha256(content[:-_CHECKSUM]).digest()[:_CHECKSUM] != content[-_CHECKSUM:]:
        raise ValueError("The file is cut short or changed: it does not match its checksum. Restore it.")
    end = 9 + int.from_bytes(content[5:9], "big")
    description = inflated(content[9:end])
    shapes = description.get("shapes") if isinstance(description, dict) else None
    if not (isinstance(shapes, list) and len(shapes) <= _MOST_TENSORS and all(map(_is_shape, shapes))):
        raise ValueError("The file is damaged: it has no valid list of shapes. Restore it.")
    stream.require_within_limit([tuple(max(size, 1) for size in shape) for shape in shapes])
    return description | {"shapes": [tuple(shape) for shape in shapes]}, content[end:-_CHECKSUM]


def deflated(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    if len(text) > MOST_TEXT:
        raise ValueError(
            f"The model's configuration and vocabularies take over {MOST_TEXT:,} bytes. Make them smaller."
        )
    return zlib.compress(text, 9)


def inflated(packed: bytes) -> Any:
    try:
        return json.loads(zlib.decompressobj().decompress(packed, MOST_TEXT))
    except (zlib.error, ValueError, RecursionError):
        raise ValueError(
            f"The file is damaged: its text is not JSON of up to {MOST_TEXT:,} bytes. Restore it."
        ) from None


def _is_shape(shape: Any) -> bool:
    return (
        isinstance(shape, list) and len(shape) <= _MOST_AXES and all(type(n) is int and 0 <= n < 2**32 for n in shape)
    )
