"""Dense layers and convolutions with noise for each example, drawn on their outputs instead of their weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from nib_tfp.backend import Tensor, kernels
from nib_tfp.layers.noise import channel
from nib_tfp.layers.noise.perturbation import perturb
from nib_tfp.layers.noise.priors.base import Prior
from nib_tfp.layers.noise.stochastic import strength
from nib_tfp.layers.noise.weight import NoisyWeight

AFFINE = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
#: For each spatial axis: the kernel's size, the stride, the dilation, and the padding before and after.
Windows = tuple[tuple[int, int, int, int, int], ...]


def call(layer: keras.Layer, weights: Sequence[NoisyWeight], inputs: Tensor, key: Tensor) -> Tensor:
    """Returns the outputs of a dense layer or a convolution; without a `key`, those at the mean weights."""
    dtype, kernel = layer.compute_dtype, weights[0]
    inputs, states, prior = ops.cast(inputs, dtype), [weight.state() for weight in weights], kernel.options.prior_type
    windows = () if type(layer) is keras.layers.Dense else _windows(layer, inputs.shape[1:-1])
    linear = layer.convolution_op if windows else ops.matmul
    # The mean weights alone are not worth the time that a kernel takes to compile.
    run: Callable[..., Any] = _directly if key is None else kernels.fused
    tensors: dict[str, Any] = {"states": states, "scale": kernel.output_scale.values() if kernel.output_scale else {}}
    if key is not None and kernel.log_scale is None:
        tensors |= {"key": key, "source": {"inputs": _norms(inputs) if hasattr(inputs, "dense_shape") else inputs}}
    elif key is not None:
        squares = ops.square(ops.cast(inputs, layer.variable_dtype))
        tensors |= {"key": key, "source": {"variance": linear(squares, ops.exp(2 * states[0]["log_scale"]))}}
    # Other activations stay outside: Keras' losses look behind a softmax or sigmoid for its logits.
    relu = layer.activation is keras.activations.relu and not kernel.output_scale
    if windows or (prior.caps and kernel.centre is not None):
        # Without a cap the means are the variables, which a kernel would only copy.
        means = (run if prior.caps else _directly)(_means, {"states": states}, prior=prior)
        matrix, *bias = (ops.cast(mean, dtype) for mean in means)
        # Large outputs set a convolution's cost, so the bias stays in its own pass over them.
        mean = ops.add(linear(inputs, matrix), *bias) if bias else linear(inputs, matrix)
        outputs = _finish(mean, **tensors, windows=windows, relu=relu)
    else:
        signal = linear(inputs, ops.cast(states[0]["variable"], dtype))
        outputs = run(_cap_and_finish, {"signal": signal, **tensors}, prior=prior, relu=relu)
    outputs = ops.cast(outputs, dtype)
    return outputs if relu else layer.activation(outputs)


def _norms(sparse: Tensor) -> Tensor:
    """Returns dense rows of the same length, which is all that the noise needs of them."""
    return ops.sqrt(ops.matmul(ops.square(sparse), ops.ones((sparse.shape[-1], 1), sparse.dtype)))


def _directly(function: Callable[..., Any], tensors: dict[str, Any], **settings: Any) -> Any:
    return function(**tensors, **settings)


def _means(states: list[channel.State], prior: Prior) -> list[Tensor]:
    return [channel.mean(state, prior) for state in states]


def _cap_and_finish(signal: Tensor, states: list[channel.State], prior: Prior, **rest: Any) -> Tensor:
    """The cap of a dense kernel around 0 is one factor, which costs less on the outputs than on the kernel."""
    mean = ops.cast(signal, states[0]["variable"].dtype) * channel.shrinkage(states[0], prior)
    return _finish(sum(_means(states[1:], prior), mean), states, windows=(), **rest)


def _finish(
    mean: Tensor,
    states: list[channel.State],
    scale: dict[str, Tensor],
    windows: Windows,
    relu: bool,
    key: Tensor = None,
    source: dict[str, Tensor] | None = None,
) -> Tensor:
    """Turns the outputs at the mean weights into the layer's own: the noise, and then a ReLU or the output scale."""
    if source is None:
        outputs = ops.relu(mean) if relu else mean
    else:
        # Apart from the means, so that no gradient is asked of `_spread` unless the inputs or a learned scale need one.
        noise_scales = [channel.noise_scale(state) for state in states]
        spread = kernels.fused(_spread, {"noise_scales": noise_scales, "key": key, **source}, windows=windows)
        if "variance" in source:
            # A learned scale's gradient reads the noise back from the outputs, and 16 bits would round it away.
            mean = ops.cast(mean, spread.dtype)
        # A convolution's positions get independent samples. Sharing one, as a real draw nearly does, is faster but
        # makes the gradients so noisy that the network learns much worse features.
        outputs = perturb(mean, spread, key, relu)
    return ops.cast(outputs, scale["gain"].dtype) * scale["gain"] + scale.get("offset", 0.0) if scale else outputs


def _spread(
    noise_scales: list[Tensor], key: Tensor, windows: Windows, inputs: Tensor = None, variance: Tensor = None
) -> Tensor:
    """Returns the outputs' standard deviation, from the `inputs` or from the `variance` that the kernel gives them."""
    kernel, *bias = noise_scales
    if variance is None:
        # With one scale for the whole kernel, the variance needs only the inputs' norm.
        energy = ops.sum(ops.square(ops.cast(inputs, kernel.dtype)), axis=-1)
        variance = ops.expand_dims(_box_filter(energy, windows), -1) * ops.square(kernel)
    # The floor keeps the root's gradient finite where the inputs are all 0.
    return ops.sqrt(ops.maximum(sum(map(ops.square, bias), variance), 1e-24)) * strength(key, kernel.dtype)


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
