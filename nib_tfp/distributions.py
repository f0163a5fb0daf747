"""The posteriors and priors, as TensorFlow Probability distributions. Log densities and KLs are in nats."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

tfd = tfp.distributions

__all__ = ["BetaVAEPrior", "FixedScaleNormal", "NoisyLatent"]


class FixedScaleNormal(tfp.distributions.Normal):
    """A Gaussian posterior whose scale is a setting: no gradient reaches `scale`.

    >>> posterior = FixedScaleNormal(loc=[0.0, 1.0], scale=1.0)
    >>> posterior.kl_divergence(tfd.Normal(0.0, 1.0)).numpy().tolist()
    [0.0, 0.5]
    """

    def __init__(
        self,
        loc: Any,
        scale: Any,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "FixedScaleNormal",
    ) -> None:
        parameters = {name: value for name, value in locals().items() if name != "__class__"}
        super().__init__(loc, scale, validate_args, allow_nan_stats, name)
        self._parameters = parameters

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        return tfd.Normal.parameter_properties(dtype)

    @property
    def scale(self) -> tf.Tensor:
        return tf.stop_gradient(self._scale)


@tfd.RegisterKL(FixedScaleNormal, FixedScaleNormal)
@tfd.RegisterKL(FixedScaleNormal, tfd.Normal)
@tfd.RegisterKL(tfd.Normal, FixedScaleNormal)
def _kl_between_normals(a: Any, b: Any, name: str | None = None) -> tf.Tensor:
    return tfd.kl_divergence(tfd.Normal(a.loc, a.scale), tfd.Normal(b.loc, b.scale), name=name)


class _OfBeta(tfp.distributions.AutoCompositeTensorDistribution):
    """What the two distributions that β alone determines have in common."""

    def _set_up(self, parameters: dict[str, Any], fields: Any) -> None:
        beta = parameters["beta"]
        is_reference = isinstance(beta, tf.Variable | tf.Module)
        self._beta = beta if is_reference else tf.convert_to_tensor(beta, dtype_hint=tf.float32)
        super().__init__(
            dtype=tf.nest.map_structure(lambda _: self._beta.dtype, fields),
            reparameterization_type=tf.nest.map_structure(lambda _: tfd.FULLY_REPARAMETERIZED, fields),
            parameters=parameters,
            **{key: parameters[key] for key in ("validate_args", "allow_nan_stats", "name")},
        )

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        return {"beta": tfd.Gamma.parameter_properties(dtype)["rate"]}

    @property
    def beta(self) -> tf.Tensor:
        """The weight of the KL term in the β-VAE objective."""
        return self._beta

    def _parts(self) -> dict[str, Any]:
        beta = tf.convert_to_tensor(self.beta)
        return {
            "mean": tfd.Normal(tf.zeros_like(beta), tf.math.rsqrt(beta)),
            "variance": tfd.Gamma(beta / 2 + 1, rate=beta / 2, validate_args=self.validate_args),
        }

    def _parameter_control_dependencies(self, is_init: bool) -> list[Any]:
        return [tf.debugging.assert_positive(self.beta, "`beta` must be positive.")] if self.validate_args else []


class BetaVAEPrior(_OfBeta):
    """The prior over a latent's `{"mean": ..., "variance": ...}` under which MAP is the β-VAE objective.

    >>> round(float(BetaVAEPrior(1.0).log_prob({"mean": 0.0, "variance": 1.0})), 4)
    -2.3379
    """

    def __init__(
        self, beta: Any, validate_args: bool = False, allow_nan_stats: bool = True, name: str = "BetaVAEPrior"
    ) -> None:
        self._set_up(dict(locals()), {"mean": 0, "variance": 0})

    def _each(self, statistic: str) -> dict[str, Any]:
        return {name: getattr(part, statistic)() for name, part in self._parts().items()}

    def _event_shape(self) -> dict[str, tf.TensorShape]:
        return {name: tf.TensorShape([]) for name in self.dtype}

    def _event_shape_tensor(self) -> dict[str, tf.Tensor]:
        return self._each("event_shape_tensor")

    def _sample_n(self, n: Any, seed: Any = None) -> dict[str, tf.Tensor]:
        seeds = tfp.random.split_seed(seed, salt="BetaVAEPrior")
        return {name: part.sample(n, seed=seeds[i]) for i, (name, part) in enumerate(self._parts().items())}

    def _log_prob(self, value: dict[str, tf.Tensor]) -> tf.Tensor:
        return sum(part.log_prob(value[name]) for name, part in self._parts().items())

    def _entropy(self) -> tf.Tensor:
        return sum(self._each("entropy").values())

    def _mean(self) -> dict[str, tf.Tensor]:
        return self._each("mean")

    def _mode(self) -> dict[str, tf.Tensor]:
        return self._each("mode")

    def _variance(self) -> dict[str, tf.Tensor]:
        return self._each("variance")

    def _stddev(self) -> dict[str, tf.Tensor]:
        return self._each("stddev")


@tfd.RegisterKL(BetaVAEPrior, BetaVAEPrior)
def _kl_between_priors(a: BetaVAEPrior, b: BetaVAEPrior, name: str | None = None) -> tf.Tensor:
    return sum(tfd.kl_divergence(part, b._parts()[key], name=name) for key, part in a._parts().items())


class NoisyLatent(_OfBeta):
    """The marginal of a noisy latent: a Gaussian whose mean and variance come from `BetaVAEPrior`.

    >>> float(NoisyLatent(1.0).variance())
    4.0
    """

    def __init__(
        self, beta: Any, validate_args: bool = False, allow_nan_stats: bool = True, name: str = "NoisyLatent"
    ) -> None:
        self._set_up(dict(locals()), 0)

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _event_shape_tensor(self) -> tf.Tensor:
        return tf.constant([], tf.int32)

    def _sample_n(self, n: Any, seed: Any = None) -> tf.Tensor:
        first, second = tfp.random.split_seed(seed, salt="NoisyLatent")
        latent = BetaVAEPrior(self.beta).sample(n, seed=first)
        return tfd.Normal(latent["mean"], tf.sqrt(latent["variance"])).sample(seed=second)

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        # Quadrature over the log variance, on a grid that narrows with the Gamma and reaches far into the tails.
        beta = tf.cast(self.beta, tf.float64)[..., None]
        shape = beta / 2 + 1
        grid = 0.125 * np.arange(-288, 161) / tf.sqrt(shape)
        log_weights = tf.nn.log_softmax(-shape * (tf.math.expm1(grid) - grid))
        components = tfd.Normal(np.float64(0), tf.sqrt((1 + 2 * shape * tf.exp(grid)) / beta))
        terms = log_weights + components.log_prob(tf.cast(x, tf.float64)[..., None])
        return tf.cast(tf.reduce_logsumexp(terms, axis=-1), self.dtype)

    def _mean(self) -> tf.Tensor:
        return tf.zeros_like(self.beta)

    def _mode(self) -> tf.Tensor:
        return self._mean()

    def _variance(self) -> tf.Tensor:
        return 1 + 3 / tf.convert_to_tensor(self.beta)

    def _entropy(self) -> tf.Tensor:
        grid = tf.reshape(tf.range(-20, 20, 0.125, self.dtype), tf.pad([-1], [[0, tf.rank(self.beta)]], "CONSTANT", 1))
        log_density = self._log_prob(grid * self.stddev())
        return -0.125 * self.stddev() * tf.reduce_sum(tf.exp(log_density) * log_density, axis=0)
