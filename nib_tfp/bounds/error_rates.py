"""Measuring a noisy classifier's error over many independent draws, in a few passes over the data."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches
from nib_tfp.backend import Tensor
from nib_tfp.batches import Examples
from nib_tfp.bounds import evidence
from nib_tfp.draws import exact_per_example, fold_draws
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.stochastic import Stochastic

#: Draws by default: where each example's own noise is a draw, and where each draw has to form all weights.
CHEAP_DRAWS, COSTLY_DRAWS = 150_000, 10_000


class Measurement(NamedTuple):
    error: float
    draws: int
    examples: int
    classes: int


def measure_error(
    model: keras.Model,
    data: Examples,
    outputs: str | None,
    draws: int | None,
    seed_word: int,
    distinct: bool = False,
) -> Measurement:
    """Returns the error when each example, or each equal group of them, gets a draw of its own.

    The groups' errors are then independent, lie in [0, 1], and average to the error over all draws and examples.
    With `distinct`, equal rows count once.
    """
    kind, units = evidence.classifier(model, data, outputs)
    examples = sum(len(labels) for _, labels in evidence.chunks(data, units, evidence.CHUNK, distinct))
    layers, dense = structure.find(model, Stochastic), exact_per_example(model)
    is_exact = len(dense) == len(structure.find(model, Noisy))
    wanted = draws or (CHEAP_DRAWS if is_exact else COSTLY_DRAWS)
    passes = math.ceil(wanted / examples)
    group = evidence.CHUNK if is_exact else min(max(1, examples // wanted), evidence.CHUNK)
    groups = evidence.CHUNK // group

    def mistakes(inputs: Any, labels: Tensor, first_draw: Tensor, used: Tensor) -> Tensor:
        def add_group(i: Tensor, total: Tensor) -> Tensor:
            own_inputs, own_labels = keras.tree.map_structure(lambda t: ops.take(t, i, axis=0), (inputs, labels))
            scores = ops.reshape(ops.cast(model(own_inputs, training=False), "float32"), (-1, units))
            guesses = ops.reshape(kind.decide(scores), (-1,))
            wrong = ops.logical_or(ops.not_equal(guesses, own_labels), ops.any(ops.isnan(scores), -1))
            return total + ops.sum(ops.cast(ops.logical_and(wrong, own_labels >= 0), "int32"))

        return fold_draws(layers, seed_word, first_draw, used, add_group, ops.zeros((), "int32"), dense)

    run = backend.compiled(mistakes, xla=all(layer.supports_jit for layer in structure.walk(model)))
    total = seen = next_draw = 0
    for inputs, labels in evidence.chunks(data, units, groups * group, distinct):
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
