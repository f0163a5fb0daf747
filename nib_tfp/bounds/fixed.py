"""A proven bound on the error of one fixed model: the one that ships."""

import dataclasses
import math
from collections.abc import Mapping, Set
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, certificates, likelihoods
from nib_tfp.accounting import seen
from nib_tfp.batches import Examples
from nib_tfp.bounds import evidence
from nib_tfp.uncertainty import passes

DELTA = 0.05
_BATCH = 256


@dataclasses.dataclass(frozen=True)
class ModelCertificate:
    """A bound on one model's error on new data, from its `errors` on independent `examples`.

    >>> round(ModelCertificate(errors=170, examples=10_000).error_bound, 4)
    0.0193
    """

    errors: int
    examples: int
    delta: float = DELTA
    attempts: int = 1
    #: The bits that describe the model, if it trained on these examples. 0 if it never saw them.
    bits: float = 0.0
    classes: int | None = None
    #: For a regression: an error is a miss by more than this.
    tolerance: float | None = None
    #: The rows that equal another one. If there are any, this is the larger of the bounds with and without them.
    copies: int = 0
    #: On request, a bound for the examples of each class. They hold all together with the same confidence.
    by_class: Mapping[int, "ModelCertificate"] = dataclasses.field(default_factory=dict)
    #: Whether the bits are of a patch alone.
    assumes_base: bool = False

    @property
    def empirical_error(self) -> float:
        return self.errors / max(self.examples, 1)

    @property
    def error_bound(self) -> float:
        surprise = self.bits * math.log(2) + math.log(self.attempts / self.delta)
        return certificates.binomial_bound(self.errors, self.examples, surprise) if self.examples else 1.0

    @property
    def confidence(self) -> float:
        return 1 - self.delta

    @property
    def vacuous(self) -> bool:
        """Whether the bound is no better than guessing a class at random."""
        return self.error_bound >= (1 - 1 / self.classes if self.classes else 1)

    def __str__(self) -> str:
        fails = "is wrong" if self.tolerance is None else f"misses by more than {self.tolerance:g}"
        bound, confidence = evidence.percents(self.error_bound, self.confidence)
        source = (
            f"that it trained on, and is described in {math.ceil(self.bits):,} bits"
            if self.bits
            else "that it never saw"
        )
        lines = [
            f"With {confidence} confidence, this model {fails} on at most {bound} of new examples from the same source."
            + " That is vacuous: guessing does as well." * self.vacuous,
            f"It failed on {self.errors:,} of {self.examples:,} examples {source}.",
            *["This assumes that the patch's base never saw these examples."] * self.assumes_base,
            *[evidence.copies_note(self.copies)] * bool(self.copies),
        ]
        for label, one in self.by_class.items():
            lines.append(
                f"Class {label}: at most {evidence.percents(one.error_bound, 1)[0]}, from {one.examples:,} examples."
            )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Claim:
    """The checked arguments of `certify` for a fixed model."""

    delta: float = DELTA
    attempts: int = 1
    tolerance: float | None = None
    by_class: bool = False
    outputs: str | None = None
    independent: bool = False

    def __post_init__(self) -> None:
        if not arguments.positive("delta", self.delta) < 1:
            raise ValueError(f"`delta` must lie between 0 and 1. Received: delta={self.delta}")
        arguments.count("attempts", self.attempts)
        if self.tolerance is not None and arguments.positive("tolerance", self.tolerance) and self.by_class:
            raise ValueError("`tolerance` is for a regression, which has no classes. Leave out `by_class`.")


def held_out(model: keras.Model, data: Examples, claim: Claim) -> ModelCertificate:
    """Returns the bound from examples that the model never saw, unless we know that it did."""
    return issue(model, data, claim, forbidden=frozenset() if claim.independent else seen.of(model))


def issue(
    model: keras.Model,
    data: Examples,
    claim: Claim,
    bits: float = 0.0,
    forbidden: Set[bytes] = frozenset(),
    trained_on: Set[bytes] = frozenset(),
) -> ModelCertificate:
    """Returns the bound for a description of `bits` that the caller vouches for.

    Of the `row_keys`, `forbidden` ones are an error, and those that the model `trained_on` count as copies.
    """
    kind, units = evidence.classifier(model, data, claim.outputs) if claim.tolerance is None else (None, None)
    if not kind and isinstance(likelihoods.only(model, claim.outputs), likelihoods.Classifier):
        raise ValueError(f"`tolerance` is for a regression, and '{model.name}' is a classifier. Leave it out.")
    counts, probe = evidence.count_copies(data, units, claim.independent), evidence.first_inputs(data)
    if known := len(counts.keys() & forbidden):
        raise ValueError(
            f"The model was trained or chosen on at least {known:,} of these rows, so they are not held out. Pass "
            "others; or if they are equal to its rows by chance, declare them independent."
        )
    first, second = (passes.outputs_of(model, probe) for _ in range(2))
    if not np.array_equal(first, second, equal_nan=True):
        raise ValueError(f"'{model.name}' answers differently each time, so it is no fixed model. Turn its noise off.")
    rows, earlier = [], set(trained_on)
    for inputs, targets in evidence.chunks(data, units, _BATCH):
        outputs = np.asarray(passes.outputs_of(model, inputs), float).reshape(len(targets), -1)
        if kind:
            guesses = ops.convert_to_numpy(kind.decide(outputs)).ravel()
            wrong, labels = (guesses != targets) | np.isnan(outputs).any(1), targets
        elif not np.isfinite(targets.astype(float)).all():
            raise ValueError("The targets hold NaN or an infinite value. Leave those rows out.")
        else:
            misses = np.abs(outputs - likelihoods.UNKNOWN.targets(targets.reshape(len(targets), -1), outputs.shape))
            wrong, labels = ~np.all(misses <= (claim.tolerance or 0), axis=1), np.zeros(len(targets))
        may_repeat = len(counts) < counts.total() or trained_on
        is_new = (
            evidence.first_copies(inputs, earlier) if may_repeat and not claim.independent else np.ones(len(labels))
        )
        rows.append(np.stack([wrong, labels, is_new]).astype(int))
    wrong, labels, is_new = np.concatenate(rows, axis=1)
    if len(wrong) != counts.total():
        raise ValueError(
            f"The data set gave {counts.total()} examples, then {len(wrong)}. Pass one that is the same at each pass."
        )
    classes = units and max(units, 2)
    terms = ModelCertificate(0, 0, claim.delta, claim.attempts, bits, classes, claim.tolerance)
    each = dataclasses.replace(terms, attempts=claim.attempts * (classes or 1))
    by_class = {
        c: counted(each, wrong[labels == c], is_new[labels == c]) for c in range((classes or 0) * claim.by_class)
    }
    return counted(dataclasses.replace(terms, by_class=by_class), wrong, is_new)


def counted(terms: ModelCertificate, wrong: np.ndarray, is_new: np.ndarray) -> ModelCertificate:
    """Returns the larger of the bounds from all rows and from the new ones, which holds for copies and for chance."""
    copies: dict[str, Any] = {"copies": int(np.sum(is_new == 0))}
    parts = (wrong[is_new > 0], wrong)[: 1 + bool(copies["copies"])]
    found = [dataclasses.replace(terms, errors=int(part.sum()), examples=len(part), **copies) for part in parts]
    return max(found, key=lambda certificate: certificate.error_bound)
