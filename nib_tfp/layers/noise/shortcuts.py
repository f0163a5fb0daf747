"""Calls that never form the noisy weights: per-example noise for dense layers and convolutions, rows for embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from nib_tfp.backend import Tensor, kernels
from nib_tfp.layers.noise import affine, channel
from nib_tfp.layers.noise.affine import AFFINE
from nib_tfp.layers.noise.stochastic import Noise
from nib_tfp.layers.noise.weight import NoisyWeight

_SMALL_TABLE = 500_000


def is_plain(layer: keras.Layer, weights: Sequence[NoisyWeight]) -> bool:
    """Returns whether `layer` does only what its Keras class does, on exactly these weights."""
    expected = ["embeddings"] if type(layer) is keras.layers.Embedding else ["kernel", "bias"][: len(layer.weights)]
    names = [weight.variable.name for weight in weights]
    return names == expected and len(layer.weights) == len(names) and layer.activity_regularizer is None


def call(layer: keras.Layer, weights: Sequence[NoisyWeight], inputs: Tensor, noise: Noise | None) -> Tensor | None:
    """Returns the outputs of a plain `layer`, or None if this call has no shortcut."""
    if type(layer) is keras.layers.Embedding:
        # Where the length varies, the rows in use get no kernel, and a small table is drawn whole in less time.
        is_whole = noise and None in tuple(inputs.shape)[1:] and weights[0].size < _SMALL_TABLE
        return None if is_whole else _look_up(layer, weights[0], inputs, noise)
    if (noise is None or noise.per_example) and _is_affine(layer, inputs):
        return affine.call(layer, weights, inputs, noise and noise.key)
    return None


def positions(noisy: Any) -> int:
    """Returns at how many places a noisy layer of a graph trains each weight with separate noise."""
    inputs = getattr(noisy, "input", None)
    if not (
        hasattr(inputs, "shape") and is_plain(noisy.layer, noisy.noisy_weights) and _is_affine(noisy.layer, inputs)
    ):
        return 1
    return math.prod(noisy.output.shape[1:-1])


def _is_affine(layer: keras.Layer, inputs: Tensor) -> bool:
    if type(layer) is keras.layers.Dense:
        # A sequence uses each weight many times, so it gets one real draw for all of its steps.
        return len(inputs.shape) == 2
    return (
        type(layer) in AFFINE
        and (layer.groups, layer.data_format) == (1, "channels_last")
        and layer.padding != "causal"
        and all(isinstance(size, int) for size in inputs.shape[1:-1])
    )


def _look_up(layer: keras.Layer, table: NoisyWeight, ids: Tensor, noise: Noise | None) -> Tensor:
    ids = ops.cast(ids, "int32")
    parts = {"variable": table.variable, "centre": table.centre, "log_scale": table.log_scale}
    state = {name: ops.take(part, ids, axis=0) for name, part in parts.items() if part is not None}
    whole = table.state()
    state |= {name: whole[name] for name in ("scales", "moving") if name in whole}
    if (prior := table.options.prior_type).caps:
        # No gradient goes through the cap's factor, or every step would touch all rows.
        factor = ops.stop_gradient(kernels.fused(channel.shrinkage, {"state": whole}, prior=prior))
        scale = channel.scales(state)[0]  # Where the cap binds, the factor is in proportion to this.
        state["shrinkage"] = factor * ops.where(factor < 1, scale / ops.stop_gradient(scale), 1.0)
    if noise is None:
        rows = channel.mean(state, prior)
    else:
        rows = kernels.fused(channel.draw, {"state": state, "key": noise.key, "rows": ids}, prior=prior, stream=0)
    return ops.cast(rows, layer.compute_dtype)
