"""Measuring a noisy classifier's error over many independent draws, in a few passes over the data."""

import collections
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, structure, tasks
from nib_tfp.backend import Tensor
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
    model: keras.Model, x: Any, y: Any, kind: str | None, draws: int | None, seed_word: int
) -> Measurement:
    """Returns the error when each example, or each equal group of them, gets a draw of its own.

    The groups' errors are then independent, lie in [0, 1], and average to the error over all draws and examples.
    """
    units = output_units(model, x, y, kind)
    examples = count_examples(x, y, units)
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
    for inputs, labels in _chunks(x, y, units, groups * group):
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


def output_units(model: keras.Model, x: Any, y: Any, kind: str | None) -> int:
    """Returns the length of a classifier's output, and refuses any other model."""
    if isinstance(x, Iterator):
        raise ValueError("A certificate reads the data twice, which a generator cannot do. Pass arrays or tf.data.")
    batches.require_finite(x)
    if backend.is_dataset(x) and _has_repeat(x):
        raise ValueError(_REPEATS)
    outputs = model(batches.as_tensors(batches.rows(batches.sample(x, y, 2)[0], slice(2))), training=False)
    if keras.tree.is_nested(outputs) or len(outputs.shape) > 2:
        raise ValueError("A certificate needs a classifier with one output: a row of scores for each example.")
    units = outputs.shape[-1] if len(outputs.shape) == 2 else 1
    if kind == "values" or (kind is None and units == 1):
        raise ValueError(
            f"A certificate bounds a classifier's error, and '{model.name}' looks like a regression. If it classifies, "
            'compile it with a cross-entropy loss, or pass outputs="logits".'
        )
    return int(units)


def count_examples(x: Any, y: Any, units: int) -> int:
    """Returns the number of examples, after checking their labels and that they are not copies of a smaller set."""
    copies: collections.Counter[bytes] = collections.Counter()
    count = 0
    for inputs, labels in _chunks(x, y, units, _CHUNK):
        arrays = [a.astype(str) if a.dtype == object else a for a in keras.tree.flatten(inputs)]
        copies.update(hashlib.sha1(b"".join(a[i].tobytes() for a in arrays)).digest() for i in range(len(labels)))
        count += len(labels)
        if backend.is_dataset(x) and int(x.cardinality()) < 0 and count > max(100_000, 50 * len(copies)):
            raise ValueError(_REPEATS)
    # Independent examples, even discrete ones, almost never all come a multiple of k times.
    if len(copies) >= 16 and math.gcd(*copies.values()) > 1:
        raise ValueError(_REPEATS)
    return count


def _has_repeat(dataset: Any) -> bool:
    return "Repeat" in type(dataset).__name__ or any(map(_has_repeat, dataset._inputs()))


def _chunks(x: Any, y: Any, units: int, size: int) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields inputs and class indices, `size` at a time however the source is batched."""
    held: list[Any] = []

    def joined() -> Any:
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *held)

    for inputs, labels in batches.batches(x, y, size):
        if labels is None:
            raise ValueError("A certificate needs labels. Pass `y`, or a data set of (x, y) batches.")
        inputs = keras.tree.map_structure(np.asarray, inputs)
        held.append((inputs, tasks.class_indices(labels, (batches.size(inputs), units))))
        while sum(len(part[1]) for part in held) >= size:
            whole = joined()
            yield batches.rows(whole, slice(size))
            held = [batches.rows(whole, slice(size, None))]
    if sum(len(part[1]) for part in held):
        yield joined()
