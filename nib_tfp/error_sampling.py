"""Measuring a noisy classifier's error over many independent draws, in a few passes over the data."""

import collections
import hashlib
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, structure, tasks
from nib_tfp.backend import Tensor
from nib_tfp.batches import Examples
from nib_tfp.layers import Noisy
from nib_tfp.layers.exactness import exact_per_example
from nib_tfp.layers.stochastic import Stochastic, drawing

#: Draws by default: where each example's own noise is a draw, and where each draw has to form all weights.
CHEAP_DRAWS, COSTLY_DRAWS = 150_000, 10_000
_CHUNK = 512
_REPEATS = "This data repeats its examples, which would count as new evidence. Pass each once, without `.repeat()`."


class Measurement(NamedTuple):
    error: float
    draws: int
    examples: int
    classes: int


def measure_error(
    model: keras.Model,
    data: Examples,
    kind: str | None,
    draws: int | None,
    seed_word: int,
    without: Collection[bytes] | None = None,
) -> Measurement:
    """Returns the error when each example, or each equal group of them, gets a draw of its own.

    The groups' errors are then independent, lie in [0, 1], and average to the error over all draws and examples.
    With `without`, rows count only if their `row_keys` are not in it, and equal ones count once.
    """
    units = output_units(model, data, kind)
    examples = sum(len(labels) for _, labels in _chunks(data, units, _CHUNK, without))
    layers, dense = structure.find(model, Stochastic), exact_per_example(model)
    is_exact = len(dense) == len(structure.find(model, Noisy))
    wanted = draws or (CHEAP_DRAWS if is_exact else COSTLY_DRAWS)
    passes = math.ceil(wanted / examples)
    group = _CHUNK if is_exact else min(max(1, examples // wanted), _CHUNK)
    groups = _CHUNK // group

    def mistakes(inputs: Any, labels: Tensor, first_draw: Tensor, used: Tensor) -> Tensor:
        def add_group(i: Tensor, total: Tensor) -> Tensor:
            own_inputs, own_labels = keras.tree.map_structure(lambda t: ops.take(t, i, axis=0), (inputs, labels))
            with drawing(layers, ops.stack([seed_word, first_draw + i]), dense):
                outputs = ops.reshape(ops.cast(model(own_inputs, training=False), "float32"), (-1, units))
            wrong = ops.logical_or(ops.not_equal(decide(outputs, kind), own_labels), ops.any(ops.isnan(outputs), -1))
            return total + ops.sum(ops.cast(ops.logical_and(wrong, own_labels >= 0), "int32"))

        return backend.loop(0, used, add_group, ops.zeros((), "int32"))

    run = backend.compiled(mistakes, xla=all(layer.supports_jit for layer in structure.walk(model)))
    total = seen = next_draw = 0
    for inputs, labels in _chunks(data, units, groups * group, without):
        count = len(labels)
        # Label -1 marks padding, which is never wrong.
        index = np.minimum(np.arange(groups * group), count - 1).reshape(groups, group)
        labels = np.where(np.arange(index.size).reshape(index.shape) < count, labels[index], -1).astype("int32")
        tensors, used = batches.as_tensors((batches.rows(inputs, index), labels)), math.ceil(count / group)
        for _ in range(passes):
            total += int(run(*tensors, *(ops.convert_to_tensor(n, "int32") for n in (next_draw, used))))
            next_draw += used
        seen += count
    if seen != examples:
        raise ValueError(f"The data set gave {examples} examples, then {seen}. Pass one that is the same at each pass.")
    # Only whole groups count as draws. A short last one has a smaller range, which only tightens the estimate.
    return Measurement(
        total / (examples * passes), passes * (examples // (1 if is_exact else group)), examples, max(units, 2)
    )


def decide(outputs: Tensor, kind: str | None) -> Tensor:
    """Returns the class that each row of outputs stands for."""
    if outputs.shape[-1] > 1:
        return ops.cast(ops.argmax(outputs, axis=-1), "int32")
    return ops.cast(outputs[:, 0] > (0.5 if str(kind).endswith("probabilities") else 0.0), "int32")


def first_inputs(data: Examples) -> Any:
    """Returns two examples' inputs, after checking that a certificate can read `data`."""
    if not data.is_rereadable:
        raise ValueError("A certificate reads the data twice, which a generator cannot do. Pass arrays or tf.data.")
    first = next(data.counted(_CHUNK), None)
    if first is None or not all(isinstance(array, np.ndarray) for array in batches.leaves(batches.dense(first.x))):
        raise ValueError("A certificate needs examples with weight, and all of one shape. Pad those that are ragged.")
    if backend.is_dataset(data.source) and _has_repeat(data.source):
        raise ValueError(_REPEATS)
    return batches.dense(batches.rows(first.x, slice(2)))


def output_units(model: keras.Model, data: Examples, kind: str | None) -> int:
    """Returns the length of a classifier's output, and refuses any other model."""
    outputs = model(batches.as_tensors(first_inputs(data)), training=False)
    if keras.tree.is_nested(outputs) or len(outputs.shape) > 2:
        raise ValueError("A certificate needs a classifier with one output: a row of scores for each example.")
    units = outputs.shape[-1] if len(outputs.shape) == 2 else 1
    if kind == "values" or (kind is None and units == 1):
        raise ValueError(
            f"A certificate bounds a classifier's error, and '{model.name}' looks like a regression. If it classifies, "
            'compile it with a cross-entropy loss, or pass outputs="logits".'
        )
    return int(units)


def count_copies(data: Examples, units: int, independent: bool) -> collections.Counter[bytes]:
    """Returns how often each of the `row_keys` comes, after checking the labels and that no set is simply repeated."""
    copies: collections.Counter[bytes] = collections.Counter()
    count = 0
    for inputs, labels in _chunks(data, units, _CHUNK):
        copies.update(row_keys(inputs))
        count += len(labels)
        may_not_end = backend.is_dataset(data.source) and int(data.source.cardinality()) < 0
        if may_not_end and count > max(100_000, 50 * len(copies)):
            raise ValueError(_REPEATS)
    # Independent examples, even discrete ones, almost never all come a multiple of k times.
    if not independent and len(copies) >= 16 and math.gcd(*copies.values()) > 1:
        raise ValueError(_REPEATS)
    return copies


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


def _has_repeat(dataset: Any) -> bool:
    return "Repeat" in type(dataset).__name__ or any(map(_has_repeat, dataset._inputs()))


def _chunks(
    data: Examples, units: int, size: int, without: Collection[bytes] | None = None
) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields inputs and class indices, `size` at a time however the source is batched."""
    held: list[Any] = []
    seen = set(without or ())
    for inputs, labels, _ in data.counted(size):
        if labels is None:
            raise ValueError("A certificate needs labels. Pass `y`, or a data set of (x, y) batches.")
        part = (batches.dense(inputs), tasks.class_indices(batches.dense(labels), (batches.size(inputs), units)))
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
