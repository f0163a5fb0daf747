"""The variational free energy of a trained model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, backend, batches
from nib_tfp.accounting import exposure, shares
from nib_tfp.backend import Tensor
from nib_tfp.draws import exact_per_example, fold_draws, seed_word_for
from nib_tfp.fitting.xla import suits_xla
from nib_tfp.free_energy import targets
from nib_tfp.graph import structure
from nib_tfp.layers.noisy import Noisy, noisy_weights
from nib_tfp.likelihoods.base import Likelihood


@dataclasses.dataclass(frozen=True)
class FreeEnergy:
    """An upper bound on −ln p(y | x), in nats for the whole data set. Lower is better.

    >>> print(FreeEnergy(nats=120.0, standard_error=0.5, kl_nats=20.0))
    120.0 ± 0.5 nats
    """

    nats: float
    #: The Monte Carlo error of `nats`. It says nothing about how well training converged.
    standard_error: float
    #: The part of `nats` that the weights cost. The rest is the expected negative log-likelihood.
    kl_nats: float
    #: For a regression, the standard deviation of each target's noise, in the target's units.
    observation_noise: tuple[float, ...] | None = None

    def __str__(self) -> str:
        return f"{self.nats:,.1f} ± {self.standard_error:.2g} nats"


def estimate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    draws: int = 32,
    outputs: str | None = None,
    observation_noise: float | None = None,
    seed: int | None = 0,
) -> FreeEnergy:
    """Returns the free energy of a trained learned-scale `model` on its training data, in nats.

    It refuses a model in which anything but the noisy weights may have seen the targets, as `certify` does.

    Args:
        x, y: The whole training set, in any form that `fit` takes. Rows of weight 0 are left out.
        draws: The passes over the data, each with new weights.
        outputs: What the outputs mean, as in `nib_tfp.predict`, if neither the loss nor the last activation shows it.
        observation_noise: The standard deviation of a regression's noise. By default, the one that fits best.

    >>> from nib_tfp.layers import NoisyDense
    >>> model = keras.Sequential([keras.Input((1,)), NoisyDense(1, scale="learned", train_size=50)])
    >>> x = np.linspace(-1, 1, 50)[:, None]
    >>> energy = estimate(model, x, 2 * x)
    >>> energy.kl_nats > 0, len(energy.observation_noise)
    (True, 1)
    """
    draws = arguments.count("draws", draws, least=2)
    _require_posterior(model)
    x, y = targets.training_set(x, y)
    # The free energy is about the targets given the inputs, so statistics of the inputs cost nothing.
    exposure.check(model, batches.rows(x, slice(2))).require_none(allowed=[exposure.PREPROCESSING])
    first = model(batches.as_tensors(batches.rows(x, slice(1))))
    kind = targets.likelihood_of(model, y, keras.tree.flatten(first)[0].shape, outputs)
    y = kind.targets(targets.finite("y", y), (batches.size(x), *first.shape[1:]))
    if observation_noise is not None:
        if not kind.has_noise:
            raise ValueError(
                f"`observation_noise` is for regression, and this model returns {kind.name}. Leave it out."
            )
        observation_noise = arguments.positive("observation_noise", observation_noise)
    meter = Meter(model, kind, exact_per_example(model))
    found = meter.measure(x, y, draws, seed_word_for(seed), observation_noise)
    stored_nats = shares.stored_bits(model) * math.log(2)
    return dataclasses.replace(found, nats=found.nats + stored_nats, kl_nats=found.kl_nats + stored_nats)


def _require_posterior(model: keras.Model) -> None:
    weights = noisy_weights(model)
    covered = {id(part) for w in weights if w.options.learned for part in (w.variable, w.log_scale)}
    for owner, own in structure.owners(model):
        if any(weight.trainable and id(weight) not in covered for weight in own):
            raise ValueError(
                f"Layer '{owner.name}' has weights without a learned noise scale, so it has no free energy. Train "
                'nib_tfp.bottleneck(model, scale="learned", train_size=len(x)), or use `rank` on the plain model.'
            )
    if not weights:
        raise ValueError(f"Model '{model.name}' has no noisy weights yet. Build and train it first.")


class Meter:
    """Measures one model's free energy again and again, with one compilation."""

    def __init__(self, model: keras.Model, kind: Likelihood, per_example: Sequence[Noisy]) -> None:
        self.model, self.kind = model, kind
        layers = structure.find(model, Noisy)
        # With a draw for each example, large batches cost no accuracy. Otherwise each batch is one draw.
        self.batch_size = 8192 if len(per_example) == len(layers) else 256

        def passes(x: Tensor, y: Tensor, seed: Tensor, first: Tensor, draws: Tensor, totals: Tensor) -> Tensor:
            def one(index: Tensor, totals: Tensor) -> Tensor:
                misfit = targets.misfit(model(x, training=False), y, kind)
                return totals + ops.one_hot(index, totals.shape[0], dtype="float32")[:, None] * misfit

            return fold_draws(layers, seed, first, draws, one, totals, per_example)

        # A partial, or TensorFlow counts the traces of all meters together and warns of retracing.
        self._passes: Callable[..., Tensor] = backend.compiled(functools.partial(passes), xla=suits_xla(model))

    def measure(self, x: Any, y: np.ndarray, draws: int, seed: int, noise: float | None = None) -> FreeEnergy:
        """Returns the free energy for targets that the likelihood has checked."""
        units = y.shape[-1] if self.kind.has_noise else 1
        totals = np.zeros((draws, units))
        y = y.astype(np.float32) if y.dtype.kind == "f" else y
        for i, batch in enumerate(batches.Examples(x, y).batches(self.batch_size)):
            words = [ops.convert_to_tensor(word, "int32") for word in (seed, i * draws, draws)]
            totals += ops.convert_to_numpy(
                self._passes(*batches.as_tensors(batch[:2]), *words, ops.zeros(totals.shape))
            )
        scales = None
        if self.kind.has_noise:
            count = y.size / units
            variance = np.maximum(2 * totals.mean(axis=0) / count, 1e-30) if noise is None else np.full(units, noise**2)
            totals = totals / variance + count / 2 * np.log(2 * np.pi * variance)
            scales = tuple(np.sqrt(variance).tolist())
        losses, kl_nats = totals.sum(axis=1), sum(weight.kl_nats() for weight in noisy_weights(self.model))
        return FreeEnergy(float(losses.mean()) + kl_nats, float(losses.std(ddof=1)) / math.sqrt(draws), kl_nats, scales)
