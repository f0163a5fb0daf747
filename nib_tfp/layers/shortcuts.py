"""Calls that never form the noisy weights: per-example noise for dense layers and convolutions, rows for embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from nib_tfp import backend
from nib_tfp.backend import Tensor
from nib_tfp.layers import channel, generator
from nib_tfp.layers.stochastic import Noise, strength
from nib_tfp.layers.weight import NoisyWeight

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

#: For each spatial axis: the kernel's size, the stride, the dilation, and the padding before and after.
Windows = tuple[tuple[int, int, int, int, int], ...]


def is_plain(layer: keras.Layer, weights: Sequence[NoisyWeight]) -> bool:
    """Returns whether `layer` does only what its Keras class does, on exactly these weights."""
    expected = ["embeddings"] if type(layer) is keras.layers.Embedding else ["kernel", "bias"][: len(layer.weights)]
    names = [weight.variable.name for weight in weights]
    return names == expected and len(layer.weights) == len(names) and layer.activity_regularizer is None


def call(layer: keras.Layer, weights: Sequence[NoisyWeight], inputs: Tensor, noise: Noise | None) -> Tensor | None:
    """Returns the outputs of a plain `layer`, or None if this call has no shortcut."""
    if type(layer) is keras.layers.Embedding:
        return _look_up(layer, weights[0], inputs, noise)
    if noise is not None and not noise.per_example:
        return None
    if type(layer) is keras.layers.Dense:
        # A sequence uses each weight many times, so it gets one real draw for all of its steps.
        return _affine(layer, weights, inputs, noise, ops.matmul, ()) if len(inputs.shape) == 2 else None
    if type(layer) in _CONVOLUTIONS and layer.groups == 1 and layer.data_format == "channels_last":
        sizes = inputs.shape[1:-1]
        if layer.padding != "causal" and all(isinstance(size, int) for size in sizes):
            return _affine(layer, weights, inputs, noise, layer.convolution_op, _windows(layer, sizes))
    return None


def _look_up(layer: keras.Layer, table: NoisyWeight, ids: Tensor, noise: Noise | None) -> Tensor:
    ids = ops.cast(ids, "int32")
    parts = {"variable": table.variable, "centre": table.centre, "log_scale": table.log_scale}
    state = {name: ops.take(part, ids, axis=0) for name, part in parts.items() if part is not None}
    state["scales"] = ops.convert_to_tensor(table.scales)
    # No gradient goes through the cap's factor, or every step would touch all rows.
    factor = (
        ops.stop_gradient(backend.fused(channel.shrinkage, {"state": table.state()}, cap=True)) if table.cap else 1.0
    )
    rows = state["variable"] = channel.deviation(state) * factor + state.pop("centre", 0.0)
    if noise is not None:
        rows = backend.fused(channel.draw, {"state": state, "key": noise.key, "rows": ids}, cap=False, stream=0)
    return ops.cast(rows, layer.compute_dtype)


def _affine(
    layer: keras.Layer,
    weights: Sequence[NoisyWeight],
    inputs: Tensor,
    noise: Noise | None,
    linear: Any,
    windows: Windows,
) -> Tensor:
    dtype, kernel = layer.compute_dtype, weights[0]
    inputs = ops.cast(inputs, dtype)
    states = [weight.state() for weight in weights]
    # For a dense kernel around 0 the cap is one factor, which is cheaper to apply to the outputs than to the kernel.
    cap_outputs = kernel.centre is None and not windows
    if cap_outputs or not kernel.cap:
        matrix = states[0]["variable"]
    else:
        matrix = (
            channel.mean(states[0], kernel.cap)
            if noise is None
            else backend.fused(channel.mean, {"state": states[0]}, cap=kernel.cap)
        )
    tensors = {"signal": linear(inputs, ops.cast(matrix, dtype)), "states": states}
    tensors |= kernel.output_scale.values() if kernel.output_scale else {}
    # Other activations stay outside: Keras' losses look behind a softmax or sigmoid for its logits.
    relu = layer.activation is keras.activations.relu
    settings: dict[str, Any] = {"cap": kernel.cap, "cap_outputs": cap_outputs, "windows": windows, "relu": relu}
    if noise is None:
        outputs = _finish(**tensors, **settings)
    else:
        tensors["key"] = noise.key
        if kernel.log_scale is None:
            tensors["inputs"] = inputs
        else:
            squares = ops.square(ops.cast(inputs, layer.variable_dtype))
            tensors["variance"] = linear(squares, ops.exp(2 * states[0]["log_scale"]))
        outputs = backend.fused(_finish, tensors, **settings)
    return outputs if relu else layer.activation(outputs)


def _finish(
    signal: Tensor,
    states: list[channel.State],
    cap: bool,
    cap_outputs: bool,
    windows: Windows,
    relu: bool,
    key: Tensor = None,
    inputs: Tensor = None,
    variance: Tensor = None,
    gain: Tensor = 1.0,
    offset: Tensor = 0.0,
) -> Tensor:
    """Turns inputs times kernel into the layer's outputs: the cap, the bias, and each output's own noise."""
    kernel, *bias = states
    dtype = kernel["variable"].dtype
    outputs = ops.cast(signal, dtype) * channel.shrinkage(kernel, cap and cap_outputs)
    if bias:
        outputs += channel.mean(bias[0], cap)
    outputs = outputs * gain + offset
    if key is not None:
        shared = variance is None
        if shared:
            # With one scale for the whole kernel, the variance needs only the inputs' norm.
            energy = ops.sum(ops.square(ops.cast(inputs, dtype)), axis=-1)
            variance = _box_filter(energy, windows) * ops.square(channel.noise_scale(kernel))
        if bias:
            variance += ops.square(channel.noise_scale(bias[0]))
        # The floor keeps the root's gradient finite where the inputs are all 0.
        spread = ops.sqrt(ops.maximum(variance, 1e-24))
        # A convolution's positions get independent samples. Sharing one, as a real draw nearly does, is faster but
        # makes the gradients so noisy that the network learns much worse features.
        unit = ops.cast(generator.normal(key, signal), dtype) * (gain * strength(key, dtype))
        outputs += unit * (ops.expand_dims(spread, -1) if shared else spread)
    return ops.cast(ops.relu(outputs) if relu else outputs, signal.dtype)


def _windows(layer: keras.Layer, sizes: Sequence[int]) -> Windows:
    windows = []
    for size, taps, stride, dilation in zip(sizes, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True):
        needed = (math.ceil(size / stride) - 1) * stride + (taps - 1) * dilation + 1
        padding = max(needed - size, 0) if layer.padding == "same" else 0
        windows.append((taps, stride, dilation, padding // 2, padding - padding // 2))
    return tuple(windows)


def _box_filter(energy: Tensor, windows: Windows) -> Tensor:
    """Sums `energy` over each of a convolution's windows, one axis at a time."""
    if windows:
        energy = ops.pad(energy, [(0, 0), *[window[3:] for window in windows]])
    for axis, (taps, stride, dilation, _, _) in enumerate(windows, start=1):
        span = energy.shape[axis] - (taps - 1) * dilation
        starts = range(0, taps * dilation, dilation)
        energy = sum(energy[(*[slice(None)] * axis, slice(start, start + span, stride))] for start in starts)
    return energy
