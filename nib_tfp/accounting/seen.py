"""Which rows a model is known to have learned from. This stays in memory: in a file it would tell of the data."""

import collections
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nib_tfp import batches
from nib_tfp.batches import Batch

_CHUNK = 512
#: Of larger data, about this many rows or bytes are remembered, which is enough to know it again.
_MOST_ROWS, _MOST_BYTES = 4096, 2**23


def row_keys(inputs: Any) -> Iterator[bytes]:
    """Yields a hash of each row, as a network in float32 sees it."""
    for start in range(0, batches.size(inputs), _CHUNK):
        arrays = batches.leaves(batches.dense(batches.rows(inputs, slice(start, start + _CHUNK))))
        arrays = [array.astype("float32") + 0 if array.dtype.kind == "f" else array for array in arrays]
        for row in zip(*arrays, strict=True):
            parts = (np.asarray(part) for part in row)
            yield hashlib.sha1(
                b"".join(repr(p.tolist()).encode() if p.dtype.kind in "OSU" else p.tobytes() for p in parts)
            ).digest()


def sampled(parts: list[Batch]) -> frozenset[bytes]:
    """Returns the `row_keys` of small data, or of a sample of large data."""
    return frozenset(_sampled(parts))


def _sampled(parts: list[Batch]) -> list[bytes]:
    arrays = batches.leaves(parts[0].x) if parts else []
    if not arrays or any(hasattr(array, "ragged_rank") for array in arrays):
        return []
    rows = min(_MOST_ROWS, _MOST_BYTES // (4 * sum(int(np.prod(array.shape[1:])) for array in arrays) or 1) + 1)
    sample = batches.sample(parts, rows)
    return list(row_keys(sample.x)) if sample else []


def of(model: Any) -> frozenset[bytes]:
    return getattr(model, "_seen_rows", frozenset())


def remember(model: Any, keys: Iterable[bytes]) -> None:
    object.__setattr__(model, "_seen_rows", of(model).union(keys))  # Past Keras' tracking.


def remember_training(model: Any, parts: list[Batch]) -> None:
    """Also notes what share of the rows have a twin among them, which is how often a new row would have one."""
    keys, (earlier, twins) = _sampled(parts), getattr(model, "_trained_rows", (frozenset(), 0))
    twinned = sum(count for count in collections.Counter(keys).values() if count > 1)
    object.__setattr__(model, "_trained_rows", (earlier.union(keys), max(twins, twinned / max(1, len(keys)))))
    remember(model, keys)


def trained_on(model: Any, parts: list[Batch]) -> bool:
    """Returns whether more of these rows equal training rows than chance explains."""
    trained, twins = getattr(model, "_trained_rows", (frozenset(), 0))
    keys = _sampled(parts) if trained else []
    return sum(key in trained for key in keys) > 3 + (2 * twins + 0.01) * len(keys)


def pass_on(source: Any, target: Any) -> None:
    """Gives a model that was made from `source` all that is known of that."""
    remember(target, of(source))
    object.__setattr__(target, "_trained_rows", getattr(source, "_trained_rows", (frozenset(), 0)))
