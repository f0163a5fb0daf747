"""Training a classifier for the tightest certificate."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, batches, certificates, likelihoods, loop
from nib_tfp.accounting import exposure
from nib_tfp.backend import Tensor
from nib_tfp.batches import Examples
from nib_tfp.bounds import evidence, fixed
from nib_tfp.bounds.fixed import ModelCertificate
from nib_tfp.bounds.routes import for_code
from nib_tfp.coding.code import Code
from nib_tfp.coding.compression import fulfil, outline_of
from nib_tfp.coding.request import Request
from nib_tfp.convert.converter import bottleneck
from nib_tfp.convert.stripping import for_export
from nib_tfp.draws import seed_word_for
from nib_tfp.graph import copying, structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.planning import origin, plan

#: The search starts at this many bits for each example, and moves by this factor. It ends at once if that size's bound
#: is this many times the other route's.
_FIRST_BITS, _SIZE_STEP, _HOPELESS = 0.04, 1.4, 1.5
_LEAST_STEPS = 1000
#: With fewer rows than this that repeat no other, a bound is not worth training for.
_LEAST_NEW_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Stage:
    """One stretch of training, with Adam and a rate that decays along a cosine."""

    name: str
    model: keras.Model
    loss: Callable[[Tensor, Tensor], Tensor]
    x: Any
    y: np.ndarray
    steps: int
    batch_size: int
    learning_rate: float

    def fit(self, seed: int | None = None, **settings: Any) -> None:
        """Trains the stage's model. The `seed` orders the batches, and `settings` go to the training loop."""
        schedule = loop.Schedule(self.steps, self.batch_size, self.learning_rate, seed_word_for(seed))
        loop.compile_for(self.model, self.loss, schedule)
        loop.fit(self.model, self.x, self.y, schedule, **settings)


@dataclasses.dataclass(frozen=True)
class CertifiedModel:
    """What `train_certified` returns."""

    #: A stock Keras model, which the certificate covers.
    model: keras.Model
    certificate: ModelCertificate
    #: The rows on which the certificate rests.
    certifying_rows: np.ndarray
    #: The bound of the route with held-out rows, if that was tried.
    holdout_bound: float | None
    #: The code that `model` is decoded from, if that route won.
    code: Code | None = None


def train_certified(
    model: keras.Model | Sequence[keras.Model],
    x: Any,
    y: Any = None,
    *,
    prior: str | None = None,
    prior_share: float = 0.7,
    size: int | None = None,
    epochs: int = 30,
    steps: int | None = None,
    batch_size: int = 128,
    learning_rate: float = 2e-3,
    delta: float = fixed.DELTA,
    delta_draws: float = 0.0,
    draws: int | None = None,
    attempts: int = 1,
    pretrained: bool = False,
    seed: int | None = None,
    outputs: str | None = None,
    train: Callable[[Stage], None] | None = None,
    independent: bool = False,
    checkpoints: Path | None = None,
) -> CertifiedModel:
    """Trains copies of a plain, untrained classifier, and returns the stock `.model` with the tightest `.certificate`.

    Args:
        model: One architecture, or several to choose from. The bound pays for each choice of architecture and route.
        x, y: As in `certify`. They must fit in memory.
        prior: The route; by default the better of both. "learned" trains on a random `prior_share` of the examples,
            and holds the rest out. "data_free" trains a code on all, and bounds its model by the code's length.
        size: The code's bytes, which chooses that route. By default the size that gives the lowest bound.
        epochs: Passes over the data; small data sets get more, up to 1,000 steps. `steps` replaces it.
        learning_rate: For the route with held-out rows.
        delta_draws, draws: A fixed model needs no draws, so `delta_draws` is added to `delta`, and `draws` is unused.
        attempts: The number of calls of which you may pick the best.
        pretrained: Declares that the model's weights and preprocessing came from other data, and keeps them.
        train: Runs each `Stage` of the route with held-out rows, in place of its `fit`.
        checkpoints: A folder from which the same call resumes after a stop. Progress is then shown.

    The other arguments are those of `certify`.

    >>> x = np.random.default_rng(0).normal(size=(2000, 2))
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")])
    >>> train_certified(model, x, x[:, 0] > 0, seed=0).certificate.error_bound < 0.1
    True
    """
    if prior not in (None, "learned", "data_free") or not 0 < prior_share < 1 or (size and prior == "learned"):
        raise ValueError(
            'Expected prior "learned", without a size, or "data_free"; and 0 < prior_share < 1. '
            f"Received: {prior!r}, {size}, {prior_share}"
        )
    models, data = list(model) if isinstance(model, Sequence) else [model], Examples(x, y)
    holds_out, codes = prior != "data_free" and not size, prior != "learned"
    choices = arguments.count("attempts", attempts) * len(models) * (holds_out + codes)
    claim = fixed.Claim(delta + delta_draws, choices, independent=independent)
    epochs, batch_size = arguments.count("epochs", epochs), arguments.count("batch_size", batch_size)
    if seed is not None:
        keras.utils.set_random_seed(seed)
    starts = []
    for one in models:
        if likelihoods.only(one, outputs) is likelihoods.UNKNOWN and not structure.is_graph(one):
            raise ValueError(f'Say what \'{one.name}\' returns: pass outputs="logits" or outputs="probabilities".')
        kind, units = evidence.classifier(one, data, outputs)
        count = evidence.count_copies(data, units, independent).total()
        starts.append((_starting_point(one, pretrained, evidence.first_inputs(data)), kind))
    x, y, _ = batches.dense(data.whole())
    y = likelihoods.class_indices(y, (count, units)).astype("int32")
    split = Split.of(x, prior_share, seed, independent) if holds_out else None

    def length(rows: int) -> int:
        return steps or max(_LEAST_STEPS, math.ceil(epochs * rows / batch_size))

    def kept(name: str) -> dict[str, Any]:
        return {"checkpoint": checkpoints / f"{name}.npz"} if checkpoints else {}

    found: list[CertifiedModel] = []
    for i, (start, kind) in enumerate(starts if split else ()):
        assert split is not None
        learner = bottleneck(start, prior="improper", output_scale=True, pretrained=False)
        own_x, own_y = batches.rows((x, y), split.training)
        stage = Stage("prior", learner, _surprise(kind), own_x, own_y, length(len(own_y)), batch_size, learning_rate)
        train(stage) if train else stage.fit(seed, progress=bool(checkpoints), **kept(f"held_out_{i}"))
        stock = for_export(learner, 0)
        certificate = split.certify(stock, x, y, dataclasses.replace(claim, outputs=kind.name))
        found.append(CertifiedModel(stock, certificate, split.held, None))
    holdout_bound = min((one.certificate.error_bound for one in found), default=None)
    for i, (start, kind) in enumerate(starts if codes else ()):
        start.compile(loss=kind.keras_loss())

        def at(size: int, start: keras.Model = start, i: int = i) -> CertifiedModel:
            request = Request(
                size,
                pretrained,
                length(count),
                batch_size,
                seed=seed,
                verbose=bool(checkpoints),
                **kept(f"code_{i}_{size}"),
            )
            code = fulfil(request, start, Examples(x, y))
            certificate = for_code(code, Examples(x, y), dataclasses.replace(claim, outputs=code.outputs))
            return CertifiedModel(code.model, certificate, np.arange(count), None, code)

        least = outline_of(start, pretrained).least
        found += [at(size)] if size else _search(at, least, count, holdout_bound or 1.0)
    best = min(found, key=lambda one: one.certificate.error_bound)
    return dataclasses.replace(best, holdout_bound=holdout_bound)


@dataclasses.dataclass(frozen=True)
class Split:
    """A random choice of rows to train on, and of rows to hold out."""

    training: np.ndarray
    held: np.ndarray
    #: The `row_keys` of the training rows.
    keys: frozenset[bytes]

    @classmethod
    def of(cls, x: Any, share: float, seed: int | None, independent: bool) -> "Split":
        count = batches.size(x)
        if not 0 < (boundary := round(count * share)) < count:
            raise ValueError(f"{count} examples are too few to split at prior_share={share}.")
        training, held = np.split(np.random.default_rng(seed).permutation(count), [boundary])
        keys = frozenset(() if independent else evidence.row_keys(batches.rows(x, training)))
        new = len(held) if independent else evidence.first_copies(batches.rows(x, held), set(keys)).sum()
        if new < min(len(held), _LEAST_NEW_ROWS):
            raise ValueError(
                f"Only {new} of the {len(held):,} examples for the bound do not repeat another one. Remove the "
                "copies; if rows are equal by chance, as in a table with few possible rows, declare them independent."
            )
        return cls(training, held, keys)

    def certify(self, model: keras.Model, x: Any, y: np.ndarray, claim: fixed.Claim) -> ModelCertificate:
        return fixed.issue(model, Examples(*batches.rows((x, y), self.held)), claim, trained_on=self.keys)


def _surprise(kind: likelihoods.Likelihood) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda labels, scores: kind.nll(scores, ops.reshape(labels, (-1,)))


def _search(at: Callable[[int], CertifiedModel], least: int, count: int, rival: float) -> list[CertifiedModel]:
    """Walks the sizes downhill. A code's bound holds for all lengths at once, so the search costs no attempt."""
    if certificates.binomial_bound(0, count, 8 * least * math.log(2)) >= rival:
        return []
    first = max(2 * least, round(_FIRST_BITS * count / 8))
    found = {first: at(first)}
    if found[first].certificate.error_bound > _HOPELESS * rival:
        return [*found.values()]
    for factor in (1 / _SIZE_STEP, _SIZE_STEP):
        while (
            size := max(least, round(min(found, key=lambda s: found[s].certificate.error_bound) * factor))
        ) not in found:
            if any(abs(size - tried) <= 1 for tried in found):
                break
            found[size] = at(size)
    return [*found.values()]


def _starting_point(model: keras.Model, pretrained: bool, inputs: Any) -> keras.Model:
    """Returns a copy of `model` that knows nothing about the examples."""
    if structure.find(model, Noisy):
        raise ValueError("`train_certified` adds the noise itself. Pass the plain model.")
    copy = copying.copy_layer(model)
    exposure.check(copy, inputs).require_none(
        allowed=(exposure.TRAINABLE, exposure.MOVING, *exposure.DECLARABLE * pretrained)
    )
    if pretrained:
        return copy
    is_trained = bool(plan.Inspection.of(model).trained)
    # Training can go unnoticed, so the weights start afresh in any case.
    for owner, weights in structure.owners(copy):
        if any(
            isinstance(v, keras.initializers.Constant) and np.size(v.value) > 1 for v in structure.attributes(owner)
        ):
            raise ValueError(
                f"Layer '{owner.name}' starts from given values, which may have seen these examples. Use a random "
                "initializer, or pass pretrained=True if they came from other data."
            )
        if (values := origin.initial_values(owner)) is None:
            raise ValueError(f"Layer '{owner.name}' cannot be initialized again. Give it a complete `get_config`.")
        for weight, value in zip(weights, values, strict=True):
            weight.assign(value)
    if is_trained:
        raise ValueError(
            f"Model '{model.name}' is trained already, and may have seen these examples. Pass a new one, or "
            "pretrained=True if it was trained on other data."
        )
    return copy
