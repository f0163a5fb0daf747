"""The examples behind a certificate: their labels, and which of them are copies."""

import collections
import hashlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import keras
import numpy as np

from nib_tfp import batches, likelihoods
from nib_tfp.backend import datasets
from nib_tfp.batches import Examples
from nib_tfp.likelihoods.classes import Classifier

CHUNK = 512
_REPEATS = "This data repeats its examples, which would count as new evidence. Pass each once, without `.repeat()`."


def first_inputs(data: Examples) -> Any:
    """Returns two examples' inputs, after checking that a certificate can read `data`."""
    if not data.is_rereadable:
        raise ValueError("A certificate reads the data twice, which a generator cannot do. Pass arrays or tf.data.")
    first = next(data.counted(CHUNK), None)
    if first is None or not all(isinstance(array, np.ndarray) for array in batches.leaves(batches.dense(first.x))):
        raise ValueError("A certificate needs examples with weight, and all of one shape. Pad those that are ragged.")
    if datasets.is_repeated(data.source):
        raise ValueError(_REPEATS)
    return batches.dense(batches.rows(first.x, slice(2)))


def classifier(model: keras.Model, data: Examples, outputs: str | None) -> tuple[Classifier, int]:
    """Returns the likelihood of one label for each example, and the length of the output. Refuses any other model."""
    kind = likelihoods.only(model, outputs)
    scores = model(batches.as_tensors(first_inputs(data)), training=False)
    if keras.tree.is_nested(scores) or len(scores.shape) > 2:
        raise ValueError("A certificate needs a classifier with one output: a row of scores for each example.")
    units = int(scores.shape[-1]) if len(scores.shape) == 2 else 1
    if kind is likelihoods.UNKNOWN and units > 1:
        kind = likelihoods.named("logits")
    if not isinstance(kind, Classifier):
        raise ValueError(
            f"A certificate bounds a classifier's error, and '{model.name}' looks like a regression. If it classifies, "
            'compile it with a cross-entropy loss, or pass outputs="logits".'
        )
    return kind.for_one_label(units), units


def count_copies(data: Examples, units: int, independent: bool) -> collections.Counter[bytes]:
    """Returns how often each of the `row_keys` comes, after checking the labels and that no set is simply repeated."""
    copies: collections.Counter[bytes] = collections.Counter()
    count = 0
    for inputs, labels in chunks(data, units, CHUNK):
        copies.update(row_keys(inputs))
        count += len(labels)
        may_not_end = datasets.is_dataset(data.source) and int(data.source.cardinality()) < 0
        if may_not_end and count > max(100_000, 50 * len(copies)):
            raise ValueError(_REPEATS)
    # Independent examples, even discrete ones, almost never all come a multiple of k times.
    if not independent and len(copies) >= 16 and math.gcd(*copies.values()) > 1:
        raise ValueError(_REPEATS)
    return copies


def row_keys(inputs: Any) -> Iterator[bytes]:
    """Yields a hash of each row, as a network in float32 sees it."""
    for start in range(0, batches.size(inputs), CHUNK):
        arrays = batches.leaves(batches.dense(batches.rows(inputs, slice(start, start + CHUNK))))
        arrays = [array.astype("float32") + 0 if array.dtype.kind == "f" else array for array in arrays]
        for row in zip(*arrays, strict=True):
            parts = (np.asarray(part) for part in row)
            yield hashlib.sha1(
                b"".join(repr(p.tolist()).encode() if p.dtype.kind in "OSU" else p.tobytes() for p in parts)
            ).digest()


def chunks(
    data: Examples, units: int, size: int, without: Collection[bytes] | None = None
) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields inputs and class indices, `size` at a time however the source is batched."""
    held: list[Any] = []
    seen = set(without or ())
    for inputs, labels, _ in data.counted(size):
        if labels is None:
            raise ValueError("A certificate needs labels. Pass `y`, or a data set of (x, y) batches.")
        part = (batches.dense(inputs), likelihoods.class_indices(batches.dense(labels), (batches.size(inputs), units)))
        held.append(part if without is None else batches.rows(part, first_copies(inputs, seen)))
        while sum(len(part[1]) for part in held) >= size:
            whole = batches.join(held)
            yield batches.rows(whole, slice(size))
            held = [batches.rows(whole, slice(size, None))]
    if sum(len(part[1]) for part in held):
        yield batches.join(held)


def first_copies(inputs: Any, seen: set[bytes]) -> np.ndarray:
    """Returns which rows are the first of their kind and not in `seen`, and adds them to it."""
    firsts = []
    for key in row_keys(inputs):
        firsts.append(key not in seen)
        seen.add(key)
    return np.array(firsts, bool)
