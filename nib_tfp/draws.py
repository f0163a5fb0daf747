"""Seeds, the one loop over draws, and where per-example noise is a real draw."""

import collections
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
from keras import ops

from nib_tfp import arguments, backend
from nib_tfp.backend import Tensor
from nib_tfp.graph import edges, structure
from nib_tfp.layers.noise import shortcuts
from nib_tfp.layers.noise.stochastic import Stochastic, drawing
from nib_tfp.layers.noisy import Noisy


def seed_word_for(seed: int | None) -> int:
    """Returns the first word of a draw's key. Without a seed it follows `keras.utils.set_random_seed`."""
    return random.getrandbits(31) if seed is None else arguments.count("seed", seed, least=0) % 2**31


def fold_draws(
    layers: Sequence[Stochastic],
    seed_word: Tensor,
    first: Tensor,
    count: Tensor,
    body: Callable[[Tensor, Any], Any],
    state: Any,
    per_example: Collection[Stochastic] = (),
) -> Any:
    """Returns `state` after `state = body(i, state)` for each i below `count`, with `layers` on draw `first + i`."""

    def step(index: Tensor, carried: Any) -> Any:
        with drawing(layers, ops.stack([seed_word, ops.cast(first + index, "int32")]), per_example):
            return body(index, carried)

    return backend.fold(count, step, state)


def exact_per_example(model: keras.Layer) -> list[Noisy]:
    """Returns the noisy dense layers that each example passes exactly once, as one row."""
    calls = list(edges.innermost_calls(edges.Call(model, [])))
    # Any other code might fold a sequence into the batch, or call a layer in a loop.
    inside = [part for call in calls for part in _parts(call.operation)]
    if not all(type(part).__module__.startswith(("keras.src.layers.", "nib_tfp.layers.")) for part in inside):
        return []
    if any(isinstance(part, keras.layers.Lambda) for part in inside):
        return []
    uses = collections.Counter(id(part) for part in inside)
    return [
        layer
        for layer, inputs, _ in calls
        if isinstance(layer, Noisy)
        and uses[id(layer)] == 1
        and type(layer.layer) is keras.layers.Dense
        and [len(tensor.shape) for tensor in inputs] == [2]
        and shortcuts.is_plain(layer.layer, layer.noisy_weights)
    ]


def _parts(operation: Any) -> list[Any]:
    return list(structure.walk(operation)) if isinstance(operation, keras.Layer) else [operation]
