"""The prior scale and share of bits for each tensor whose bits are not learned, or not yet."""

import dataclasses
import math

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import edges
from nib_tfp.layers.noise.affine import AFFINE

#: The fan-in at which signal and noise are equal (half a bit). The ratio falls with the square of the fan-in, since a
#: unit that sums many weights needs little from each.
EVEN_FAN_IN = 230
#: The ends of the signal-to-noise ratio: 0.07 bit, 1 bit, and 4 bits for convolutions, whose few first filters have
#: to pick faint edges out of bright pixels, and for linear models, which have no spare units to average noise over.
MIN_SNR, ONE_BIT_SNR, MAX_SNR = 0.1, 3.0, 255.0
#: Noise adds up over layers, so networks with more layers than this get less of it.
SHALLOW_DEPTH = 3
#: The prior scale of a trained tensor, as a share of its size.
TRAINED_RADIUS = 0.25
#: Deeper networks also take this many steps to reach their full noise: at the start it would silence their units.
WARMUP_STEPS = 300
#: A network whose capped layers cannot amplify its inputs this much may make up for it in the output's gain. A larger
#: one may not, or it would grow overconfident on data that it can separate.
ENOUGH_AMPLIFICATION = 32


_KERNELS = ("kernel", "recurrent_kernel", "depthwise_kernel", "pointwise_kernel", "embeddings", "lora_kernel_a")
_GAIN_FAN_IN = 16  # Gains and shifts have no fan-in. This gives them a prior scale of 0.25.


def is_kernel(weight: keras.Variable) -> bool:
    return weight.name in _KERNELS and len(weight.shape) > 1


def fan_in(owner: keras.Layer, weight: keras.Variable, siblings: list[keras.Variable]) -> int:
    """Returns how many inputs each unit of `weight` sums. A bias counts as one more row of its layer's kernel."""
    shape, kind = tuple(weight.shape), type(owner).__name__
    if weight.name == "lora_kernel_b":
        return int(shape[0])
    if weight.name == "bias" or len(shape) < 2:
        kernels = [other for other in siblings if other.name not in ("bias", "lora_kernel_b") and len(other.shape) > 1]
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


def trained_size(owner: keras.Layer, weight: keras.Variable, fan_in: int) -> float:
    """Returns the size beside which a change of a trained tensor is small or large."""

    def size(tensor: keras.Variable) -> float:
        return float(ops.sqrt(ops.mean(ops.square(tensor))))

    if weight.name == "lora_kernel_b":  # It starts at 0, and what counts is the product's size beside the kernel.
        factor = size(owner.lora_kernel_a) * owner.lora_alpha / math.sqrt(owner.lora_rank)
        return size(owner.weights[0]) / factor
    if is_kernel(weight):
        normalizer, squares = edges.normalizer_of(owner), np.square(ops.convert_to_numpy(weight), dtype=float)
        if (
            normalizer is None
            or squares.size % normalizer.moving_variance.shape[0]
            or "Transpose" in type(owner).__name__
        ):
            return math.sqrt(squares.mean()) or fan_in**-0.5
        # The normalization blows up a faint channel, and its noise with it.
        gains = np.square(normalizer.gamma if normalizer.scale else 1) / (
            np.array(normalizer.moving_variance) + normalizer.epsilon
        )
        return math.sqrt(np.average(squares.reshape(-1, len(gains)).mean(0), weights=gains + 1e-30)) or fan_in**-0.5
    # A token or a block's scale may be tiny but for a few entries. A bias adds to sums that are larger than itself.
    typical = 0 if weight.name in ("bias", "beta") else np.median(np.abs(ops.convert_to_numpy(weight)))
    return min(fan_in**-0.5, float(typical) or math.inf)


def spread(fan_in: int) -> float:
    """Returns the size of a fresh tensor whose bits are learned, signal and noise together: He's scale."""
    return math.sqrt(2 / fan_in)


@dataclasses.dataclass(frozen=True)
class Network:
    """What the defaults know about the network around a layer. A layer used alone knows nothing."""

    depth: int | None = None
    #: A generative model's targets are whole images, which support far more bits than labels do.
    generative: bool = False
    #: How many trained layers get noise, counting those inside blocks.
    trained_depth: int = 0

    @property
    def is_deep(self) -> bool:
        return (self.depth or 0) > SHALLOW_DEPTH

    @property
    def _relative_depth(self) -> float:
        return max(1.0, (self.depth or 0) / SHALLOW_DEPTH)

    def prior_scale(self, weight: keras.Variable, fan_in: int, trained_size: float | None = None) -> float:
        """Returns the prior's scale, given the `trained_size` of weights that are trained."""
        if trained_size is not None:
            # All of this may turn into noise, whose variance adds up over the layers.
            return TRAINED_RADIUS * trained_size * math.sqrt(SHALLOW_DEPTH / max(SHALLOW_DEPTH, self.trained_depth))
        if self.depth is None:
            return fan_in**-0.5
        if self.generative and not self.is_deep:
            # The weights' noise lands on every pixel, so it has to be small; the biases have to hold the mean image.
            return 0.2 if weight.name == "bias" else 0.375 * spread(fan_in)
        # Half of He's scale regularizes best, but a deep network needs all of it to keep its signal.
        return spread(fan_in) * min(math.sqrt(self._relative_depth) / 2, 1)

    def gain_ceiling(self, layers: list[keras.Layer]) -> float:
        """Returns the factor by which training may raise the output gain of a network of these layers."""
        kernels = [(layer, layer.weights[0]) for layer in layers if type(layer) in AFFINE and layer.trainable]
        norms = [self.prior_scale(k, fan_in(layer, k, [k])) * math.sqrt(math.prod(k.shape)) for layer, k in kernels]
        return max(1.0, ENOUGH_AMPLIFICATION / math.prod(norms))

    def signal_to_noise(self, owner: keras.Layer, fan_in: int, trained: bool) -> float:
        """Returns the ratio of the prior's variance to the noise's."""
        least = ONE_BIT_SNR if trained or self.generative or self.depth is None else MIN_SNR
        most = MAX_SNR if hasattr(owner, "kernel_size") or self.depth == 1 else ONE_BIT_SNR
        ratio = min(max((EVEN_FAN_IN / fan_in) ** 2, least), most)
        return min(ratio * max(self._relative_depth, trained * self.trained_depth / SHALLOW_DEPTH), MAX_SNR)
