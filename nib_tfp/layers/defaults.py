"""The default prior scale and share of bits for each tensor."""

import math
import os

import keras

#: A unit's signal-to-noise ratios, summed over its incoming weights. Every unit can then learn about as much, so a
#: small first layer gets many bits per weight and a wide layer few.
UNIT_SNR = float(os.environ.get("K", 200))
#: The least signal-to-noise ratio of a weight. Below it, wide layers start as noise and learn slowly.
MIN_SNR = float(os.environ.get("M", 0.25))
#: Noise adds up over layers, so networks deeper than this get less of it.
SHALLOW_DEPTH = 8
#: The prior of a trained tensor, as a share of its size, and its least signal-to-noise ratio (1 bit).
TRAINED_RADIUS, TRAINED_SNR = 0.25, 3.0

_KERNELS = ("kernel", "recurrent_kernel", "depthwise_kernel", "pointwise_kernel", "embeddings")
_GAIN_FAN_IN = 16  # Gains and shifts have no fan-in. This gives them a prior scale of 0.25.


def is_kernel(weight: keras.Variable) -> bool:
    return weight.name in _KERNELS and len(weight.shape) > 1


def fan_in(owner: keras.Layer, weight: keras.Variable, siblings: list[keras.Variable]) -> int:
    """Returns how many inputs each unit of `weight` sums. A bias counts as one more row of its layer's kernel."""
    shape, kind = tuple(weight.shape), type(owner).__name__
    if weight.name == "bias" or len(shape) < 2:
        kernels = [other for other in siblings if other.name != "bias" and len(other.shape) > 1]
        return fan_in(owner, kernels[-1], siblings) if kernels else _GAIN_FAN_IN
    if weight.name in ("gamma", "beta", "alpha", "scale"):
        return _GAIN_FAN_IN
    if isinstance(owner, keras.layers.Embedding):
        return int(shape[-1])
    if isinstance(owner, keras.layers.EinsumDense):
        kernel_axes, output_axes = owner.equation.split(",")[1].split("->")
        return math.prod(size for size, axis in zip(shape, kernel_axes, strict=True) if axis not in output_axes)
    if weight.name == "depthwise_kernel" or kind.startswith("Depthwise"):
        return math.prod(shape[:-2])
    if kind.endswith("Transpose"):
        return math.prod(shape[:-2]) * shape[-1]
    return math.prod(shape[:-1])


def prior_scale(fan_in: int, trained_size: float | None = None) -> float:
    """Returns the prior's scale, given the root mean square of the weights if they are trained."""
    scale = float(os.environ.get("P", 1)) / math.sqrt(fan_in)
    return scale if trained_size is None else TRAINED_RADIUS * (trained_size or scale)


def signal_to_noise(fan_in: int, trained: bool, depth: int = 1) -> float:
    """Returns the ratio of the prior's variance to the noise's, in a network with `depth` kernels."""
    ratio = max((UNIT_SNR / fan_in) ** float(os.environ.get("X", 1)), TRAINED_SNR if trained else MIN_SNR)
    return ratio * max(1.0, depth / SHALLOW_DEPTH) ** 2
