"""The examples behind a certificate: their labels, and which of them are copies."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from nib_tfp import batches, likelihoods
from nib_tfp.accounting.seen import row_keys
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
            'compile it with a cross-entropy loss, or pass outputs="logits". If not, pass a `tolerance`.'
        )
    return kind.for_one_label(units), units


def count_copies(data: Examples, units: int | None, independent: bool) -> collections.Counter[bytes]:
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


def chunks(data: Examples, units: int | None, size: int, distinct: bool = False) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields inputs and class indices, or without `units` targets, `size` at a time however the source is batched."""
    held: list[Any] = []
    seen: set[bytes] = set()
    for inputs, labels, _ in data.counted(size):
        if labels is None:
            raise ValueError("A certificate needs labels. Pass `y`, or a data set of (x, y) batches.")
        labels = batches.dense(labels)
        targets = likelihoods.class_indices(labels, (batches.size(inputs), units)) if units else np.asarray(labels)
        part = (batches.dense(inputs), targets)
        held.append(batches.rows(part, first_copies(inputs, seen)) if distinct else part)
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


def percents(bound: float, confidence: float) -> tuple[str, str]:
    """Returns both as text, each rounded so that the claim stays true."""
    return f"{math.ceil(bound * 1e4) / 100:.2f}%", f"{math.floor(confidence * 1e8 + 1e-6) / 1e6:.10g}%"


def copies_note(copies: int) -> str:
    return (
        f"{copies:,} rows equal another, so this is the larger of the bounds with and without them. "
        "Remove copies first; if the rows are equal by chance, declare them independent."
    )
