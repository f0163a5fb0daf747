"""Layers that limit what a representation says about its input."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, capacity, divergence
from nib_tfp.arguments import positive
from nib_tfp.backend import Tensor
from nib_tfp.layers.noise.perturbation import perturb
from nib_tfp.layers.noise.stochastic import Noise, Stochastic

_MAX_LOG_VARIANCE = 8.0


@keras.saving.register_keras_serializable("nib_tfp")
class GaussianLatent(Stochastic):
    """A β-VAE's latent. It samples in training, else returns the mean, and adds β times the KL in nats to the loss.

    That loss is the negative log density of `prior`, up to a constant. The input is `[mean, log_variance]`, or one
    tensor that holds the two side by side. Past a log variance of 8, the variance grows only linearly.

    >>> mean, log_variance = keras.ops.ones((5, 2)), keras.ops.zeros((5, 2))
    >>> layer = GaussianLatent(beta=4.0)
    >>> tuple(layer([mean, log_variance], training=True).shape), float(layer.losses[0])
    ((5, 2), 4.0)
    """

    def __init__(self, beta: float = 1.0, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **{**kwargs, "autocast": False})
        self.beta = positive("beta", beta)

    def build(self, input_shape: Any) -> None:
        self.side_by_side = not isinstance(input_shape[0], list | tuple)
        if self.side_by_side and input_shape[-1] % 2:
            raise ValueError(f"Expected a mean and a log variance for each latent. Received shape {input_shape}")
        self.latent_shape = (*input_shape[1:-1], input_shape[-1] // 2) if self.side_by_side else input_shape[0][1:]

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        mean, log_variance = (ops.cast(part, self.variable_dtype) for part in split_latent(inputs))
        # Strong weight noise can throw an encoder's log variance far enough to overflow.
        excess = ops.relu(log_variance - _MAX_LOG_VARIANCE)
        log_variance = ops.minimum(log_variance, _MAX_LOG_VARIANCE) + ops.log1p(excess)
        self.add_loss(backend.as_loss(self.beta * ops.mean(latent_kl_nats(mean, log_variance))))
        return ops.cast(_perturbed(mean, ops.exp(log_variance / 2), self.next_noise(training)), self.compute_dtype)

    @property
    def bits(self) -> float:
        """The capacity per component, on average under the prior."""
        return float(capacity.latent_bits(self.beta))

    @property
    def prior(self) -> Any:
        """The `BetaVAEPrior` over each component's mean and variance."""
        from nib_tfp.distributions import BetaVAEPrior

        return BetaVAEPrior(self.beta)

    def posterior(self, inputs: Any) -> Any:
        """Returns the TFP distribution of the latent for these inputs."""
        from nib_tfp.distributions import tfd

        mean, log_variance = split_latent(inputs)
        return tfd.Normal(mean, ops.exp(log_variance / 2))

    def stock(self) -> keras.Layer:
        """Returns stock layers that give the mean."""
        if not self.side_by_side:
            inputs = [keras.Input(self.latent_shape), keras.Input(self.latent_shape)]
            return keras.Model(inputs, inputs[0] + 0 * inputs[1], name=self.name)
        size = self.latent_shape[-1]
        first_half = keras.layers.Dense(size, use_bias=False, trainable=False, name=self.name, dtype=self.dtype_policy)
        first_half.build((None, 2 * size))
        first_half.set_weights([np.eye(2 * size, size)])
        return first_half

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "beta": self.beta}


@keras.saving.register_keras_serializable("nib_tfp")
class ActivationBottleneck(Stochastic):
    """tanh and Gaussian noise: each noisy unit carries at most `bits` about the input, whatever the weights.

    >>> layer = ActivationBottleneck(bits=0.5)
    >>> layer.noise_scale, float(layer(keras.ops.zeros((1, 1)))[0, 0])
    (1.0, 0.0)
    """

    def __init__(self, bits: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.bits = positive("bits", bits, infinite=True)
        self.noise_scale = float(capacity.noise_scale(bits))
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        mean = ops.tanh(ops.cast(inputs, self.variable_dtype))
        scale = ops.convert_to_tensor(self.noise_scale, self.variable_dtype)
        return ops.cast(_perturbed(mean, scale, self.next_noise(training)), self.compute_dtype)

    def posterior(self, inputs: Tensor) -> Any:
        """Returns the TFP distribution of the outputs for these inputs."""
        from nib_tfp.distributions import FixedScaleNormal

        return FixedScaleNormal(ops.tanh(inputs), self.noise_scale)

    def stock(self) -> keras.Layer:
        """Returns the stock layer that gives the mean."""
        return keras.layers.Activation("tanh", name=self.name, dtype=self.dtype_policy)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "bits": self.bits}


def split_latent(inputs: Any) -> list[Tensor]:
    """Returns `[mean, log_variance]` from that pair, or from one tensor that holds them side by side."""
    return list(inputs) if isinstance(inputs, list | tuple) else ops.split(inputs, 2, axis=-1)


def latent_kl_nats(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Returns each example's KL to a unit Gaussian."""
    terms = divergence.kl_nats(ops.square(mean), log_variance, ops.ones((), mean.dtype), ops)
    return ops.sum(terms, axis=tuple(range(1, len(mean.shape))))


def _perturbed(mean: Tensor, scale: Tensor, noise: Noise | None) -> Tensor:
    return mean if noise is None else perturb(mean, ops.broadcast_to(scale, ops.shape(mean)), noise.key)
