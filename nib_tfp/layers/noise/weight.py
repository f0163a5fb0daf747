"""One noisy tensor: its state, its prior's penalty, and the bits that it holds."""

import contextvars
import dataclasses
import enum
import math
import secrets
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, capacity, divergence
from nib_tfp.backend import Tensor, kernels
from nib_tfp.layers.noise import channel
from nib_tfp.layers.noise.options import Options

#: Where a prior's centre came from: an initializer, trained weights, or those declared to come from other data.
FRESH, TRAINED, DECLARED = 0, 1, 2
ORIGINS = ("fresh", "trained", "declared")
#: One gain has to keep up with a whole layer's weights, each of which an optimizer moves about as far per step.
_OUTPUT_SCALE_SPEED = 5.0
#: A learned share of a total is one float32.
SHARE_BITS = 32

#: The scales, with a gradient, that tensors run on while their bits are learned.
MOVING: contextvars.ContextVar[dict["NoisyWeight", Tensor] | None] = contextvars.ContextVar("moving", default=None)


class Learning(enum.IntEnum):
    """Where a tensor's bits come from."""

    FIXED = 0
    #: A price, and a share of a total: each before its first `fit`, and from then on.
    TO_PRICE = 1
    PRICED = 2
    TO_SHARE = 3
    SHARED = 4


def history_code(origin: int, learning: int) -> int:
    """Returns the third of a tensor's `scales`."""
    return origin + len(ORIGINS) * learning


@dataclasses.dataclass(eq=False)
class NoisyWeight:
    """A tensor of a `Noisy` layer. `posterior` and `prior` are TFP distributions over its entries.

    >>> from nib_tfp.layers import NoisyDense
    >>> layer = NoisyDense(3, bits=2)
    >>> layer.build((None, 4))
    >>> kernel, bias = layer.noisy_weights
    >>> kernel.posterior.batch_shape.as_list(), round(kernel.nominal_bits)
    ([4, 3], 24)
    """

    variable: keras.Variable
    owner_name: str
    #: The default signal-to-noise ratio, by which tensors share a total capacity.
    share: float
    options: Options
    stream: int
    #: The prior scale, the noise scale and `history_code`, as a variable so that they travel with the weights.
    scales: keras.Variable
    #: The `spread` that it takes when it starts to learn its bits.
    learning_spread: float | None = None
    centre: keras.Variable | None = None
    log_scale: keras.Variable | None = None
    #: The prior's scale for each entry, where an earlier posterior gave it. `scales` then has their root mean square.
    prior_scales: keras.Variable | None = None
    #: What the network multiplies this tensor by, and adds to it if it is the bias, where it makes a scaled output.
    output_scale: "OutputScale | None" = None
    penalty: "Penalty | None" = None

    @property
    def name(self) -> str:
        return f"{self.owner_name}/{self.variable.name}"

    @property
    def size(self) -> int:
        return math.prod(self.variable.shape)

    @property
    def prior_scale(self) -> float:
        return float(_numpy(self.scales)[0])

    @property
    def noise_scale(self) -> np.ndarray:
        return _numpy(channel.noise_scale(self.state()))

    @property
    def origin(self) -> int:
        return int(_numpy(self.scales)[2]) % len(ORIGINS)

    @property
    def learning(self) -> Learning:
        return Learning(int(_numpy(self.scales)[2]) // len(ORIGINS))

    @property
    def spread(self) -> float:
        """The size of signal and noise together. It is rounded, so that it keeps no trace of bits that were learned."""
        fraction, exponent = math.frexp(math.hypot(*_numpy(self.scales)[:2]))
        return math.ldexp(round(fraction * 1024) / 1024, exponent)

    @property
    def stored_bits(self) -> int:
        """The bits of a fresh centre that the user chose, such as a bias from the classes' shares. It has no noise."""
        if self.centre is None or self.origin != FRESH:
            return 0
        return 8 * np.dtype(self.centre.dtype).itemsize * _described_numbers(_numpy(self.centre))

    def set_bits(self, bits: float) -> None:
        """Fixes the bits."""
        if self.learning in (Learning.FIXED, Learning.TO_PRICE):
            self.scales.assign([self.prior_scale, noise_for(bits, self.prior_scale), self.origin])
        else:
            self.set_rate(bits, Learning.FIXED)

    def set_rate(self, bits: float, learning: Learning, spread: float | None = None) -> None:
        """Sets the bits, and by default keeps the `spread`."""
        prior_scale = (spread or self.spread) * math.sqrt(-math.expm1(-2 * math.log(2) * bits))
        self.scales.assign([prior_scale, noise_for(bits, prior_scale), history_code(self.origin, learning)])

    def record(self) -> None:
        """Stores the scales that this step runs on, for whatever looks before the next."""
        self.scales.assign(ops.stop_gradient((MOVING.get() or {})[self]))

    def state(self) -> channel.State:
        parts = {"variable": self.variable, "scales": self.scales, "centre": self.centre, "log_scale": self.log_scale}
        parts["moving"] = (MOVING.get() or {}).get(self)
        return {name: ops.convert_to_tensor(part) for name, part in parts.items() if part is not None}

    def value(self, key: Tensor = None) -> Tensor:
        """Returns the tensor as the network uses it: the draw for `key`, or the mean."""
        if key is None:
            return self._scaled(channel.mean(self.state(), self.options.prior_type))
        tensors = {"state": self.state(), "key": key}
        return self._scaled(kernels.fused(channel.draw, tensors, prior=self.options.prior_type, stream=self.stream))

    def secret_draw(self) -> Tensor:
        """Returns a draw from the system's entropy. Anyone could try all keys of `value`, and subtract the noise."""
        from scipy.special import ndtri

        words = np.frombuffer(secrets.token_bytes(8 * self.size), np.uint64) >> np.uint64(12)
        noise = ndtri((words + 0.5) * 2.0**-52).reshape(tuple(self.variable.shape))
        draw = _numpy(channel.mean(self.state(), self.options.prior_type)) + self.noise_scale * noise
        return self._scaled(ops.convert_to_tensor(np.asarray(draw, self.variable.dtype)))

    def _scaled(self, value: Tensor) -> Tensor:
        scale = self.output_scale.values() if self.output_scale else {}
        value = value * scale["gain"] if scale else value
        return value + scale["offset"] if "offset" in scale and self.variable.name == "bias" else value

    @property
    def posterior(self) -> Any:
        """The distribution of the noisy weights, before any output scale."""
        from nib_tfp.distributions import FixedScaleNormal, tfd

        state = self.state()
        kind = tfd.Normal if self.options.learned else FixedScaleNormal
        return kind(channel.mean(state, self.options.prior_type), channel.noise_scale(state))

    @property
    def prior(self) -> Any:
        """The prior's distribution, or None for the improper one."""
        state = self.state()
        centre = state.get("centre", ops.zeros_like(state["variable"]))
        return self.options.prior_type.distribution(centre, self.prior_spread())

    def prior_spread(self) -> Tensor:
        """Returns the prior's scale: one number, or one for each entry."""
        return self.scales.value[0] if self.prior_scales is None else ops.convert_to_tensor(self.prior_scales)

    @property
    def power(self) -> float:
        """The mean squared distance of the means from the prior's centre."""
        return float(np.mean(self._squares()))

    def _squares(self) -> np.ndarray:
        centre = 0.0 if self.centre is None else _numpy(self.centre)
        return (_numpy(channel.mean(self.state(), self.options.prior_type)) - centre) ** 2

    def kl_nats(self, prior_variance: float | None = None) -> float:
        """Returns the KL from the noisy weights to the prior, or to one with the same centre and this variance."""
        variance = _numpy(self.prior_spread()) ** 2 if prior_variance is None else prior_variance
        with np.errstate(divide="ignore"):
            each = divergence.kl_nats(self._squares(), 2 * np.log(self.noise_scale), variance, np)
        return self.size * float(np.maximum(np.mean(each), 0))  # At the prior itself, rounding can go below 0.

    @property
    def nominal_bits(self) -> float:
        """The channel's capacity; for a learned scale, which can shrink, the KL."""
        prior = self.options.prior_type
        return prior.bits(self, self.prior_scale) if prior.is_proper else math.inf

    @property
    def realized_bits(self) -> float:
        """The capacity at the power that the weights really have."""
        return math.nan if math.isnan(power := self.power) else self.options.prior_type.bits(self, math.sqrt(power))


@dataclasses.dataclass(eq=False)
class OutputScale:
    """An output's gain and offset, which have no noise. `adapt` sets where they start, and training moves them."""

    gain: keras.Variable
    offset: keras.Variable | None
    #: The trained change of the gain and of the offset, a row each, in units of the starting gain.
    change: keras.Variable
    #: The factor by which training may raise the gain.
    ceiling: float

    def values(self) -> dict[str, Tensor]:
        """Returns the numbers that the network uses. They are all that it shows of the three variables."""
        change, gain = _OUTPUT_SCALE_SPEED * self.change.value, self.gain.value
        offset = {} if self.offset is None else {"offset": self.offset.value + gain * change[1]}
        return {"gain": gain * ops.minimum(1 + change[0], self.ceiling), **offset}

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.gain.dtype).itemsize * self.gain.shape[0] * (1 if self.offset is None else 2)


@dataclasses.dataclass(eq=False)
class Penalty:
    """The prior's share of the loss per example, as regularizers: these count once for shared layers and replicas."""

    weight: NoisyWeight
    users_regularizer: Callable[[Tensor], Tensor] | None

    def on_means(self, values: Tensor) -> Tensor:
        state = {**self.weight.state(), "variable": ops.convert_to_tensor(values)}
        deviation, scale = channel.deviation(state), self.weight.prior_spread()
        if self.weight.prior_scales is not None:
            deviation, scale = deviation / scale, ops.ones((), scale.dtype)
        return self._per_example(self.weight.options.prior_type.penalty_nats(deviation, scale))

    def on_log_scales(self, values: Tensor) -> Tensor:
        prior_variance = ops.square(self.weight.prior_spread())
        return self._per_example(
            ops.sum(divergence.variance_nats(2 * ops.convert_to_tensor(values), prior_variance, ops))
        )

    def total(self) -> float:
        log_scale = self.weight.log_scale
        return float(self.on_means(self.weight.variable) + (0 if log_scale is None else self.on_log_scales(log_scale)))

    def __call__(self, values: Tensor) -> Tensor:
        return self.on_means(values) + (
            backend.as_loss(self.users_regularizer(values)) if self.users_regularizer else 0
        )

    def _per_example(self, nats: Tensor) -> Tensor:
        options = self.weight.options
        return backend.as_loss(nats * (options.beta / (options.train_size or 1)))


def noise_for(bits: float, prior_scale: float) -> float:
    """Returns the float32 noise scale for `bits`, rounded up so that the capacity is never exceeded."""
    exact = capacity.noise_scale(bits, float(np.float32(prior_scale)))
    rounded = np.float32(exact)
    return float(rounded if float(rounded) >= exact else np.nextafter(rounded, np.float32(np.inf)))


def _numpy(tensor: Tensor) -> np.ndarray:
    return np.asarray(
        backend.read(tensor) if isinstance(tensor, keras.Variable) else ops.convert_to_numpy(tensor), float
    )


def _described_numbers(centre: np.ndarray) -> int:
    """Returns how many numbers a fresh tensor's centre takes to describe. An initializer's own pattern takes none."""
    runs = 1 + np.count_nonzero(np.diff(centre.ravel()))
    is_round = np.allclose(centre * 100, np.round(centre * 100), rtol=1e-6, atol=1e-7)
    is_identity = centre.ndim == 2 and np.array_equal(centre, centre[0, 0] * np.eye(*centre.shape))
    return 0 if is_round and (runs <= 3 or is_identity) else 1 if runs == 1 else centre.size
