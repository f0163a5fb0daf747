"""A proven bound on a noisy classifier's error on new data."""

import dataclasses
import math
import secrets
from typing import Any

import keras
import numpy as np

from nib_tfp import allocation, certificates, error_sampling, learned_state, structure, tasks
from nib_tfp.layers import options
from nib_tfp.layers.noisy import Noisy, noisy_weights
from nib_tfp.layers.weight import TRAINED
from nib_tfp.prediction import seed_word_for


@dataclasses.dataclass(frozen=True)
class Certificate:
    """A bound on the error, averaged over fresh draws of the weights, on data drawn like the training data.

    Errors are shares from 0 to 1. `kl_nats` includes the price of choosing the prior's variances and of any numbers
    stored without noise.

    >>> certificate = Certificate(0.02, 150_000, 3.0, 30_000, 0.025, 0.01, attempts=1, classes=10)
    >>> round(certificate.error_bound, 4), round(certificate.confidence, 3)
    (0.0256, 0.965)
    """

    empirical_error: float
    draws: int
    kl_nats: float
    examples: int
    delta: float
    delta_draws: float
    attempts: int
    classes: int

    @property
    def error_bound(self) -> float:
        return certificates.risk_bound(*dataclasses.astuple(self)[:7])

    @property
    def confidence(self) -> float:
        return 1 - self.delta - self.delta_draws

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no better than guessing a class at random."""
        return self.error_bound >= 1 - 1 / self.classes

    def __str__(self) -> str:
        bound = f"{math.ceil(self.error_bound * 1e4) / 100:.2f}%"
        confidence = f"{math.floor(self.confidence * 1e8 + 1e-6) / 1e6:.10g}%"
        claim = f"With {confidence} confidence, the noisy network's error on new data is at most {bound}."
        if self.vacuous:
            claim = f"The bound is vacuous: {bound} is no better than guessing. Try fewer bits, or train_certified."
        return (
            f"{claim}\nEmpirical error {self.empirical_error:.2%} on {self.examples:,} examples, over {self.draws:,} "
            f"draws; KL {self.kl_nats:,.1f} nats.\nThe bound is on the error averaged over fresh draws of the weights, "
            "on data drawn like the training data.\nIt covers neither the mean weights nor any one draw."
        )


def certify(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.025,
    delta_draws: float = 0.01,
    draws: int | None = None,
    attempts: int = 100,
    seed: int | None = None,
    outputs: str | None = None,
) -> Certificate:
    """Returns a `Certificate` for a noisy classifier from its training data, or refuses where none would be valid.

    Args:
        x, y: Independent examples, each once: arrays, or a data set of `(x, y)` batches.
        delta, delta_draws: The chances that the examples, or the draws, mislead.
        draws: How many draws to measure, at least. By default 150,000 for dense networks, and else 10,000.
        attempts: The bound stays valid if you pick the best of this many certificates.
        seed: Fixes the draws. By default they come from the system, so training cannot have seen them.
        outputs: As in `predict`.

    >>> from nib_tfp.layers import NoisyDense
    >>> x = np.random.default_rng(0).normal(size=(500, 2))
    >>> untrained = keras.Sequential([keras.Input((2,)), NoisyDense(2, activation="softmax", bits=0.001)])
    >>> certify(untrained, x, x[:, 0] > 0, seed=0).vacuous
    True
    """
    certificates.check_confidence(delta, delta_draws)
    weights = noisy_weights(model)
    if not weights:
        raise ValueError(f"Model '{model.name}' has no noise. Train nib_tfp.bottleneck(model), or use train_certified.")
    if improper := [weight.name for weight in weights if weight.options.prior == "improper"]:
        raise ValueError(f'The prior of {_some(improper)} is improper, so there is no KL. Train with prior="capped".')
    if seen := [weight.name for weight in weights if weight.origin == TRAINED]:
        raise ValueError(
            f"The prior of {_some(seen)} is centred on trained weights, which may have seen these examples. If they "
            "came from other data, convert with pretrained=True. Otherwise start from fresh weights."
        )
    return issue(model, x, y, grid_kl_nats(model), delta, delta_draws, draws, attempts, seed, outputs)


def grid_kl_nats(model: keras.Model) -> float:
    """Returns the KL to the best prior of a fixed grid, with the price of that choice and of the stored numbers.

    The user's own prior scale plays no part, so it does not matter how it was tuned.
    """
    total = allocation.stored_bits(model) * math.log(2)
    for weight in noisy_weights(model):
        if not math.isfinite(spread := float(np.mean(weight.noise_scale**2)) + weight.power):
            raise ValueError(f"Weight {weight.name} is NaN or infinite. Train the model again at a lower rate.")
        total += weight.kl_nats(certificates.nearest_grid_variance(spread)) + math.log(certificates.GRID_SIZE)
    return total


def issue(
    model: keras.Model,
    x: Any,
    y: Any,
    kl_nats: float,
    delta: float,
    delta_draws: float,
    draws: int | None,
    attempts: int,
    seed: int | None,
    outputs: str | None,
) -> Certificate:
    """Returns the certificate for a KL whose prior the caller vouches for."""
    declared = {fingerprint for layer in structure.find(model, Noisy) for fingerprint in layer.declared}
    refuse_uncovered([item for item in learned_state.uncovered(model) if item.fingerprint not in declared])
    draws, attempts = None if draws is None else options.count("draws", draws), options.count("attempts", attempts)
    seed_word = secrets.randbits(31) if seed is None else seed_word_for(seed)
    measured = error_sampling.measure_error(model, x, y, tasks.single_kind(model, outputs), draws, seed_word)
    return Certificate(
        measured.error, measured.draws, kl_nats, measured.examples, delta, delta_draws, attempts, measured.classes
    )


def refuse_uncovered(items: list[learned_state.Uncovered]) -> None:
    if items:
        raise ValueError(
            f"No noise covers {_some([f'{item.name} ({item.kind})' for item in items])}, which may have learned from "
            "these examples. Make every trained layer noisy, and use LayerNormalization for BatchNormalization. What "
            "came from other data must be frozen, and declared with pretrained=True."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
