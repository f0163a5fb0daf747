"""The VAE: its loss, its bounds, and its stock form."""

import dataclasses
import functools
import json
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, backend, batches
from nib_tfp.backend import Tensor
from nib_tfp.draws import exact_per_example, fold_draws, seed_word_for
from nib_tfp.fitting.checks import ChecksData, FitData
from nib_tfp.fitting.xla import suits_xla
from nib_tfp.graph import edges, structure
from nib_tfp.layers import ActivationBottleneck, GaussianLatent, Noisy
from nib_tfp.layers.latent import latent_kl_nats, split_latent
from nib_tfp.layers.noise import generator
from nib_tfp.layers.noise.stochastic import layer_key
from nib_tfp.vae import observed


@keras.saving.register_keras_serializable("nib_tfp")
class VAE(ChecksData, keras.Model):
    """A VAE on images or table rows. Compile it with an optimizer and no loss; its loss is in nats per example.

    Args:
        encoder: A model from images to `[mean, log_variance]`; with `latent_bits`, to one tensor.
        decoder: A model from latents to each pixel's logit. The pixel's mean is the sigmoid of that.
        beta: The weight of the latent's KL.
        latent_bits: A hard cap on each latent component, by an `ActivationBottleneck` in place of the KL.
        likelihood: "bernoulli", for values from 0 to 1, which reads those above 0.5 as 1; or "gaussian", for any. If
            the first `fit` has values outside that range, a Gaussian VAE standardizes each column or channel, and the
            decoder gives standardized means in place of logits. `report` counts those numbers as stored.
        pixel_scale: The Gaussian likelihood's standard deviation, in the data's units. By default 0.1, or a tenth of
            a standardized column's own.

    >>> from nib_tfp.layers import NoisyDense
    >>> encoder = keras.Sequential([keras.Input((6,)), NoisyDense(4, bits=2)])
    >>> decoder = keras.Sequential([keras.Input((2,)), NoisyDense(6, bits=2)])
    >>> vae = VAE(encoder, decoder)
    >>> vae.compile("adam")
    >>> history = vae.fit(np.eye(6), verbose=0)
    >>> vae.elbo(np.eye(6)).shape
    (6,)
    """

    def __init__(
        self,
        encoder: keras.Model,
        decoder: keras.Model,
        beta: float = 1.0,
        latent_bits: float | None = None,
        likelihood: str = "bernoulli",
        pixel_scale: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        units = kwargs.pop("units", None)
        super().__init__(**{"name": "vae", **kwargs, "dtype": encoder.variable_dtype})
        if likelihood not in observed.KINDS:
            raise ValueError(f'`likelihood` must be "bernoulli" or "gaussian". Received: likelihood={likelihood!r}')
        if latent_bits is not None and beta != 1:
            raise ValueError("`beta` and `latent_bits` both limit the latent. Pass only one of them.")
        if getattr(edges.output_layers(decoder)[0], "activation", None) is keras.activations.sigmoid:
            raise ValueError("The decoder must return logits. Remove its last sigmoid: the VAE applies it.")
        self.encoder, self.decoder = encoder, decoder
        self.beta, self.latent_bits, self.likelihood_name, self.seed = beta, latent_bits, likelihood, seed
        self.pixel_scale = None if pixel_scale is None else arguments.positive("pixel_scale", pixel_scale)
        self.observed = observed.KINDS[likelihood](self.pixel_scale, units)
        common = {"seed": seed, "dtype": self.dtype, "name": "latent"}
        if latent_bits is None:
            self.sampler = GaussianLatent(beta, **common)
        else:
            self.sampler = ActivationBottleneck(arguments.positive("latent_bits", latent_bits), **common)
        if getattr(encoder, "outputs", None):
            self.sampler(encoder.outputs if len(encoder.outputs) > 1 else encoder.outputs[0])
            self.built = decoder.built

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        pixels = self._pixels(ops.convert_to_tensor(images, sparse=False))
        logits = self._decode(self.sampler(self._encode(pixels, training), training=training), training)
        self.add_loss(backend.as_loss(-ops.mean(self._log_likelihood(pixels, logits))))
        return self.observed.means(logits)

    def before_training(self, data: FitData) -> None:
        self.adapt_units(data.training)
        self.observed.check(data.validation)

    def adapt_units(self, parts: list[batches.Batch]) -> None:
        self._set_units(self.observed.for_training(parts, self).units)

    def _set_units(self, units: dict[str, Any] | None) -> None:
        if units != self.observed.units:
            self.observed = dataclasses.replace(self.observed, units=units)
            backend.forget_compiled(self)

    @property
    def stored_numbers(self) -> list[np.ndarray]:
        return self.observed.numbers

    def inner_model(self) -> keras.Layer:
        return self.encoder

    def latent(self, images: Tensor) -> Any:
        """Returns the TFP distribution of the latent for these images, at the encoder's mean weights."""
        return self.sampler.posterior(self._encode(self._pixels(images), None))

    def likelihood(self, latents: Tensor) -> Any:
        """Returns the TFP distribution of whole images for these latents, at the decoder's mean weights."""
        from nib_tfp.distributions import tfd

        logits = self._decode(latents, False)
        return tfd.Independent(self.observed.distribution(logits), len(logits.shape) - 1)

    def elbo(self, images: Any, weight_noise: bool = True, samples: int = 8, seed: int | None = 0) -> np.ndarray:
        """Returns each image's ELBO in nats, with β = 1, averaged over `samples` latents.

        With `weight_noise` each sample also draws the decoder. The encoder stays at its means, as any encoder gives a
        valid bound.
        """
        return self._bounds(images, weight_noise, samples, seed)[0]

    def log_likelihood(self, images: Any, samples: int = 128, seed: int | None = 0) -> np.ndarray:
        """Returns an importance-weighted lower bound on each image's log-likelihood in nats, at the mean weights."""
        return self._bounds(images, False, samples, seed)[1]

    def _bounds(self, images: Any, weight_noise: bool, samples: int, seed: int | None) -> np.ndarray:
        samples, seed_word = arguments.count("samples", samples), seed_word_for(seed)
        function = functools.partial(VAE._batch_bounds, weight_noise=weight_noise)
        run = backend.compiled_for(self, weight_noise, function, suits_xla(self))
        results, done = [], 0
        for i, batch in enumerate(batches.Examples(images).batches(500)):
            self.observed.check([batch], done)
            request = ops.convert_to_tensor([seed_word, i * samples, samples], "int32")
            results.append(run(batches.as_tensors(batches.dense(batch.x)), request))
            done += batches.size(batch)
        return np.concatenate([ops.convert_to_numpy(result) for result in results], axis=1)

    def _batch_bounds(self, images: Tensor, request: Tensor, weight_noise: bool) -> Tensor:
        """Returns the ELBO and the importance-weighted bound. `request` is `[seed, first draw, samples]`."""
        noisy = structure.find(self.decoder, Noisy) if weight_noise else []
        pixels = self._pixels(images)
        mean, log_variance = self._posterior(self._encode(pixels, False))
        # The KL is to the latent's prior: a unit Gaussian, or the widest that a capped latent can fill.
        log_prior = 0.0 if self.latent_bits is None else math.log1p(self.sampler.noise_scale**2)
        kl = latent_kl_nats(mean * math.exp(-log_prior / 2), log_variance - log_prior)

        def accumulate(index: Tensor, totals: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            draw = ops.stack([request[0], request[1] + index])
            noise = ops.cast(generator.normal(layer_key(draw, len(noisy)), mean), self.dtype)
            latents = mean + ops.exp(log_variance / 2) * noise
            fit = self._log_likelihood(pixels, self._decode(latents, False))
            ratio = ops.square(noise) + log_variance - log_prior - ops.square(latents) * math.exp(-log_prior)
            return totals[0] + fit, ops.logaddexp(totals[1], fit + _sum_each(ratio) / 2)

        start = (ops.zeros_like(kl), ops.zeros_like(kl) - 1e30)
        fit, weighted = fold_draws(
            noisy, request[0], request[1], request[2], accumulate, start, exact_per_example(self.decoder)
        )
        samples = ops.cast(request[2], self.dtype)
        return ops.stack([fit / samples - kl, weighted - ops.log(samples)])

    def _pixels(self, images: Tensor) -> Tensor:
        return self.observed.read(ops.cast(images, self.dtype))

    def _encode(self, pixels: Tensor, training: bool | None) -> Any:
        return self.encoder(self.observed.standardized(pixels), training=training)

    def _posterior(self, encoded: Any) -> list[Tensor]:
        if self.latent_bits is None:
            return [ops.cast(part, self.dtype) for part in split_latent(encoded)]
        mean = ops.tanh(ops.cast(encoded, self.dtype))
        return [mean, 0 * mean + 2 * math.log(self.sampler.noise_scale)]

    def _decode(self, latents: Tensor, training: bool | None) -> Tensor:
        return ops.cast(self.decoder(latents, training=training), self.dtype)

    def _log_likelihood(self, pixels: Tensor, logits: Tensor) -> Tensor:
        pixels, logits = (ops.reshape(t, (-1, math.prod(logits.shape[1:]))) for t in (pixels, logits))
        return -_sum_each(self.observed.nll(logits, pixels))

    def with_halves(self, encoder: keras.Model, decoder: keras.Model) -> "VAE":
        """Returns a VAE with the same settings around other halves."""
        return VAE(encoder, decoder, **self.settings())

    def stock(self, encoder: keras.Model, decoder: keras.Model) -> keras.Model:
        """Returns a functional model from images to reconstruction means, around halves without our layers."""
        encoder.name, decoder.name = "encoder_network", "decoder_network"
        pixels = keras.Input(encoder.inputs[0].shape[1:], name="images")
        encoder = keras.Model(
            pixels, self._posterior(encoder(self.observed.standardized(self._pixels(pixels)))), name="encoder"
        )
        latents = keras.Input(encoder.outputs[0].shape[1:], name="latents")
        decoder = keras.Model(latents, self.observed.means(ops.cast(decoder(latents), self.dtype)), name="decoder")
        images = keras.Input(pixels.shape[1:], name="images")
        reconstruction = keras.layers.Identity(name="reconstruction", dtype=self.dtype)(decoder(encoder(images)[0]))
        return keras.Model(images, reconstruction, name=self.name)

    @classmethod
    def from_stock(cls, stock: keras.Model, settings: dict[str, Any]) -> "VAE":
        """Returns a VAE around the halves in a model from `stock`, given the `settings` of the VAE that made it."""
        return cls(*(stock.get_layer(half).get_layer(f"{half}_network") for half in ("encoder", "decoder")), **settings)

    def settings(self) -> dict[str, Any]:
        """Returns the constructor's arguments, less the halves."""
        names = ("beta", "latent_bits", "pixel_scale", "seed", "name")
        settings = {"likelihood": self.likelihood_name, "units": self.observed.units}
        settings |= {name: getattr(self, name) for name in names}
        return {name: value for name, value in settings.items() if value is not None}

    def save_own_variables(self, store: Any) -> None:
        if self.observed.units:
            store["units"] = np.frombuffer(json.dumps(self.observed.units).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        self._set_units(json.loads(np.asarray(store["units"]).tobytes()) if "units" in set(store.keys()) else None)

    def get_config(self) -> dict[str, Any]:
        halves = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("encoder", "decoder")}
        return {**halves, **self.settings()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VAE":
        halves = {name: structure.deserialize_built(config[name]) for name in ("encoder", "decoder")}
        return cls(**{**config, **halves})


def _sum_each(terms: Tensor) -> Tensor:
    return ops.sum(terms, axis=tuple(range(1, len(terms.shape))))
