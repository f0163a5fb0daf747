"""Running a model: on draws of its weights, or on their means with a look at its features."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, likelihoods
from nib_tfp.backend import Tensor
from nib_tfp.draws import fold_draws
from nib_tfp.fitting.xla import is_dense_network, suits_xla
from nib_tfp.graph import structure, taps, trunks
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.stochastic import Stochastic, drawing
from nib_tfp.likelihoods.base import Likelihood

#: More features than this are averaged with their neighbours.
_MOST_FEATURES = 1024
#: A model with more weights than this takes an eighth of the batch, which fits in memory and in caches.
_BATCH, _LARGE = 256, 5_000_000
_SMALL, _FEW = 30_000, 64
_traits: "weakref.WeakKeyDictionary[keras.Model, _Traits]" = weakref.WeakKeyDictionary()


class Moments(NamedTuple):
    """Of one output's expectation, over draws. Only a classifier has the mean of its `entropy`."""

    mean: np.ndarray
    variance: np.ndarray
    entropy: np.ndarray | None = None


def halves(model: keras.Model) -> trunks.Halves | None:
    """Returns a model's frozen trunk and the rest, if it has such a trunk."""
    return trunks.split(model, lambda layer: isinstance(layer, Stochastic))


def past_trunk(model: keras.Model, x: Any) -> tuple[keras.Model, Any]:
    """Returns the part of `model` that draws can change, and its inputs."""
    return (found.rest, outputs_of(found.trunk, x)) if (found := halves(model)) else (model, x)


def outputs_of(model: keras.Model, x: Any) -> Any:
    """Returns the outputs at the mean weights."""
    # Under a strategy, `predict_on_batch` would answer once for each replica.
    run = backend.compiled_for(model, "mean weights", lambda model, part: model(part, training=False), False)
    return in_batches(model, x, lambda rows: run(batches.as_tensors(rows)))


def moments(model: keras.Model, x: Any, kinds: list[Likelihood], draws: int, seed: int) -> tuple[Any, list[Moments]]:
    """Returns the layout of the outputs for one batch, and each one's moments."""
    dense, count, (is_small, is_dense, may_compile, _, is_by_row) = batches.is_dense(x), batches.size(x), traits(model)
    # XLA compiles for each shape. With many rows, a larger network spends its time in products that need no compiling.
    xla = dense and (is_small or is_by_row or (is_dense and count <= _FEW) or backend.has_gpu()) and may_compile
    sampler = backend.compiled_for(model, (*kinds, dense, xla), functools.partial(_moments, kinds=kinds), xla)
    request, layouts = ops.convert_to_tensor([seed, draws], "int32"), []

    def run(rows: Any) -> list[Any]:
        layout, found = sampler(batches.as_tensors(rows), request)
        layouts.append(layout)
        return found

    # Noise on activations follows a row's place in its batch, which must therefore stay whole.
    size = (
        _BATCH
        if is_small and not is_by_row
        else max(_FEW if is_dense else 8, 1 << (count - 1).bit_length())
        if xla
        else count
    )
    found = _padded(x, structure.fixed_batch_size(model) or size, run)
    return layouts[0], [Moments(*parts) for parts in found]


def one_draw(model: keras.Model, x: Any, kinds: list[Likelihood], index: int) -> list[np.ndarray]:
    """Returns each output's expectation under draw `index` of the seed 0."""

    def run(model: keras.Model, inputs: Any, draw: Tensor) -> list[Tensor]:
        with drawing(structure.find(model, Stochastic), draw):
            return [value for _, value in _expectations(model(inputs, training=False), kinds)]

    compiled = backend.compiled_for(model, ("one draw", *kinds), run, xla=False)
    return in_batches(model, x, lambda rows: compiled(batches.as_tensors(rows), ops.convert_to_tensor([0, index])))


def at_means(model: keras.Model, x: Any, kinds: list[Likelihood]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Returns each output's expectation at the mean weights, and the features at up to four depths."""

    def run(model: keras.Model, inputs: Any) -> Any:
        with keras.StatelessScope(), drawing([], None), taps.recording(_tapped(model)) as seen:
            outputs = model(inputs, training=False)
        usable = [tensor for tensor in seen if _is_feature(tensor)]
        depths = {0, 1, len(usable) // 2, len(usable) - 1} & set(range(len(usable)))
        return [value for _, value in _expectations(outputs, kinds)], {str(i): _pooled(usable[i]) for i in depths}

    compiled = backend.compiled_for(model, ("at means", *kinds), run, xla=False)

    def of_batch(rows: Any) -> Any:
        outputs, features = compiled(batches.as_tensors(rows))
        # A layer may also run on something other than the examples, such as a table of its own.
        return outputs, {depth: part for depth, part in features.items() if len(part) == batches.size(rows)}

    return in_batches(model, x, of_batch)


def in_batches(model: keras.Model, x: Any, run: Callable[[Any], Any]) -> Any:
    """Returns `run(x)` as NumPy arrays, from batches of a size that `model` takes."""
    if size := structure.fixed_batch_size(model) or _BATCH * (traits(model).is_small and batches.is_dense(x)):
        return _padded(x, size, run)
    size = _BATCH if model.count_params() < _LARGE else _BATCH // 8
    parts = (run(batches.rows(x, slice(start, start + size))) for start in range(0, batches.size(x), size))
    return batches.join([keras.tree.map_structure(ops.convert_to_numpy, part) for part in parts])


def _padded(x: Any, size: int, run: Callable[[Any], Any]) -> Any:
    """Returns `run(x)` from batches of exactly this size, the last one filled up with other rows."""
    count = batches.size(x)
    parts = (
        run(x if size == count else batches.rows(x, np.arange(i, i + size) % count)) for i in range(0, count, size)
    )
    return batches.rows(batches.join([keras.tree.map_structure(ops.convert_to_numpy, p) for p in parts]), slice(count))


class _Traits(NamedTuple):
    """What a model's layers decide about its passes."""

    #: Whether a whole batch takes hardly longer than one row, so that one shape can serve any number of them.
    is_small: bool
    is_dense: bool
    suits_xla: bool
    is_noisy: bool
    #: Whether some noise is on activations.
    is_by_row: bool


def traits(model: keras.Model) -> _Traits:
    """To walk the layers at each call would take longer than a small network's draws."""
    if model not in _traits or not model.built:
        shapes = [tensor.shape for tensor in getattr(model, "inputs", None) or ()]
        is_dense = bool(shapes) and all(len(shape) == 2 for shape in shapes) and is_dense_network(model)
        noisy = structure.find(model, Stochastic)
        is_by_row = not all(isinstance(layer, Noisy) for layer in noisy)
        found = _Traits(is_dense and model.count_params() < _SMALL, is_dense, suits_xla(model), bool(noisy), is_by_row)
        return _traits.setdefault(model, found) if model.built else found
    return _traits[model]


def default_batch_size(model: keras.Model) -> int:
    """Each batch draws the weights again, so a network whose examples take little memory gets large ones."""
    # Noise on activations follows a row's place in its batch, so there the size is part of what a seed means.
    is_light = (known := traits(model)).is_dense and not known.is_by_row
    if is_light and not known.is_small:
        widths = [tensor.shape[1] or np.inf for tensor in model.inputs]
        is_light = max(*widths, *(layer.units for layer in structure.find(model, keras.layers.Dense)), 0) <= 4096
    return structure.fixed_batch_size(model) or (4096 if is_light else 512)


def _expectations(outputs: Any, kinds: list[Likelihood]) -> Iterator[tuple[Likelihood, Tensor]]:
    flat = [ops.cast(o, "float64" if "64" in str(o.dtype) else "float32") for o in keras.tree.flatten(outputs)]
    for output, kind in zip(flat, likelihoods.for_each(kinds, len(flat)), strict=True):
        yield (kind := kind.sized(output.shape)), kind.expectation(output)


def _moments(model: keras.Model, inputs: Any, request: Tensor, kinds: list[Likelihood]) -> Any:
    """Returns the outputs' layout, and each one's mean, variance and any mean entropy. `request` is `[seed, draws]`."""
    layers, layouts = structure.find(model, Stochastic), []

    def draw() -> Iterator[list[Tensor]]:
        outputs = model(inputs, training=False)
        layouts.append(keras.tree.map_structure(lambda _: 0, outputs))
        return (batches.leaves([value, kind.entropy(value, ops)]) for kind, value in _expectations(outputs, kinds))

    def accumulate(index: Tensor, totals: list[Any]) -> list[Any]:
        updated = []
        for (mean, squares, *entropy), (value, *more) in zip(totals, draw(), strict=True):
            step = (value - mean) / ops.cast(index + 2, value.dtype)  # Welford's update.
            updated.append(
                (mean + step, squares + (value - mean) * (value - mean - step), *map(ops.add, entropy, more))
            )
        return updated

    with drawing(layers, ops.stack([request[0], 0])):  # The first draw shows the shapes.
        totals = [(value, ops.zeros_like(value), *entropy) for value, *entropy in draw()]
    totals = fold_draws(layers, request[0], 1, request[1] - 1, accumulate, totals)
    return layouts[0], [(mean, *(part / ops.cast(request[1], mean.dtype) for part in rest)) for mean, *rest in totals]


def _tapped(model: keras.Model) -> list[keras.Layer]:
    """Returns the innermost layers that multiply their inputs by a matrix, or their noisy wrappers."""

    def bare(layer: keras.Layer) -> keras.Layer:
        return layer.layer if isinstance(layer, Noisy) else layer

    def is_whole(layer: keras.Layer) -> bool:
        loops = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
        has_parts = hasattr(bare(layer), "stand_ins") or any(part.weights for part in structure.children(bare(layer)))
        return isinstance(bare(layer), loops) or not has_parts

    return [
        layer
        for layer in structure.walk_originals(model, is_whole)
        if is_whole(layer)
        and not isinstance(bare(layer), keras.layers.Embedding)
        and any(len(weight.shape) > 1 for weight in bare(layer).weights)
    ]


def _is_feature(tensor: Any) -> bool:
    is_dense = ops.is_tensor(tensor) and not (hasattr(tensor, "dense_shape") or hasattr(tensor, "ragged_rank"))
    with contextlib.suppress(ValueError):  # Even its rank is unknown.
        is_shaped = is_dense and len(tensor.shape) > 1 and tensor.shape[-1]
        return bool(is_shaped and "float" in str(tensor.dtype) and backend.is_in_reach(tensor))
    return False


def _pooled(tensor: Tensor) -> Tensor:
    """Returns a row for each example. Of positions or steps, it keeps each channel's mean and standard deviation."""
    rows, positions = ops.cast(tensor, "float32"), tuple(range(1, len(tensor.shape) - 1))
    rows = ops.concatenate([ops.mean(rows, positions), ops.std(rows, positions)], -1) if positions else rows
    group = -(-rows.shape[-1] // _MOST_FEATURES)
    if group == 1:
        return rows
    rows = ops.pad(rows, [(0, 0), (0, -rows.shape[-1] % group)])
    return ops.mean(ops.reshape(rows, (-1, rows.shape[-1] // group, group)), -1)
