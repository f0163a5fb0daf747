"""A proven bound on a noisy classifier's error on new data."""

import dataclasses
import hashlib
import math
import secrets

import keras
import numpy as np

from nib_tfp import arguments, certificates
from nib_tfp.accounting import exposure, shares
from nib_tfp.batches import Examples
from nib_tfp.bounds import error_rates, evidence
from nib_tfp.draws import seed_word_for
from nib_tfp.graph import fingerprints
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.messages import some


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
    #: The rows that equal another one. If there are any, this is the larger of the bounds with and without them.
    copies: int = 0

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
        bound, confidence = evidence.percents(self.error_bound, self.confidence)
        claim = f"With {confidence} confidence, the noisy network's error on new data is at most {bound}."
        if self.vacuous:
            claim = f"The bound is vacuous: {bound} is no better than guessing. Try fewer bits, or train_certified."
        if self.copies:
            claim += f"\n{evidence.copies_note(self.copies)}"
        return (
            f"{claim}\nEmpirical error {self.empirical_error:.2%} on {self.examples:,} examples, over {self.draws:,} "
            f"draws; KL {self.kl_nats:,.1f} nats.\nThe bound is on the error averaged over fresh draws of the weights, "
            "on data drawn like the training data.\nIt covers neither the mean weights nor any one draw. "
            "For the model that you ship, certify a code or held-out rows."
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked arguments of `certify` for fresh draws."""

    delta: float
    delta_draws: float
    draws: int | None
    attempts: int
    seed: int | None
    outputs: str | None
    independent: bool

    def __post_init__(self) -> None:
        certificates.check_confidence(self.delta, self.delta_draws)
        arguments.count("attempts", self.attempts)
        if self.draws is not None:
            arguments.count("draws", self.draws)


def grid_kl_nats(model: keras.Model) -> float:
    """Returns the KL to the best prior of a fixed grid, with the price of that choice and of the stored numbers.

    The user's own prior scale plays no part, so it does not matter how it was tuned.
    """
    total = shares.stored_bits(model) * math.log(2)
    for weight in noisy_weights(model):
        if not math.isfinite(spread := float(np.mean(weight.noise_scale**2)) + weight.power):
            raise ValueError(f"Weight {weight.name} is NaN or infinite. Train the model again at a lower rate.")
        total += weight.kl_nats(certificates.nearest_grid_variance(spread)) + math.log(certificates.GRID_SIZE)
    return total


def for_draws(model: keras.Model, data: Examples, settings: Settings) -> Certificate:
    """Returns the certificate of a noisy model, from its training data.

    Equal rows may be copies, which are no new evidence, or chance, and then leaving them out would bias the sample.
    The larger of the two bounds holds either way.
    """
    if improper := [weight.name for weight in noisy_weights(model) if not weight.options.prior_type.is_proper]:
        raise ValueError(f'The prior of {some(improper)} is improper, so there is no KL. Train with prior="capped".')
    kl_nats = grid_kl_nats(model)
    exposure.check(model, evidence.first_inputs(data)).require_none()
    counts = evidence.count_copies(data, evidence.classifier(model, data, settings.outputs)[1], settings.independent)
    copies = 0 if settings.independent else counts.total() - len(counts)
    found = []
    for distinct in (False, True) if copies else (False,):
        error, draws, examples, classes = error_rates.measure_error(
            model, data, settings.outputs, settings.draws, _seed_word(model, settings.seed), distinct
        )
        confidence = (settings.delta, settings.delta_draws, int(settings.attempts))
        found.append(Certificate(error, draws, kl_nats, examples, *confidence, classes, copies))
    return max(found, key=lambda certificate: certificate.error_bound)


def _seed_word(model: keras.Model, seed: int | None) -> int:
    """With one seed for many models, a later model could have been chosen to suit the draws."""
    if seed is None:
        return secrets.randbits(31)
    state = [seed_word_for(seed), *sorted(fingerprints.digest(weight) for weight in model.weights)]
    return int.from_bytes(hashlib.sha256(repr(state).encode()).digest()[:4]) >> 1
