"""Training a classifier for the tightest certificate."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import arguments, batches, certificates, likelihoods, loop
from nib_tfp.accounting import exposure
from nib_tfp.backend import Tensor
from nib_tfp.batches import Examples
from nib_tfp.bounds import evidence, objective, pac_bayes
from nib_tfp.bounds.pac_bayes import Certificate
from nib_tfp.convert.converter import bottleneck
from nib_tfp.convert.stripping import strip
from nib_tfp.draws import seed_word_for
from nib_tfp.graph import copying, structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.weight import TRAINED
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.layers.planning import origin, plan

#: The noise around a learned prior, as a share of each tensor's size: too small to cost accuracy.
_POSTERIOR_NOISE = 0.03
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

    model: keras.Model
    certificate: Certificate
    #: The rows that the prior never saw, on which the certificate rests.
    certifying_rows: np.ndarray
    #: For comparison: the plain hold-out bound of the learned prior's mean weights, on those rows.
    holdout_bound: float | None


def train_certified(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    prior: str = "learned",
    prior_share: float = 0.7,
    epochs: int = 30,
    batch_size: int = 128,
    learning_rate: float = 2e-3,
    delta: float = 0.025,
    delta_draws: float = 0.01,
    draws: int | None = None,
    pretrained: bool = False,
    seed: int | None = None,
    outputs: str | None = None,
    train: Callable[[Stage], None] | None = None,
    independent: bool = False,
) -> CertifiedModel:
    """Trains a copy of a plain, untrained classifier under the bound, and returns its `.model` and `.certificate`.

    Args:
        x, y: As in `certify`. They must fit in memory.
        prior: "learned" trains the prior on a random `prior_share` of the examples and certifies on the rest.
            "data_free" centres it on the initial weights and certifies on all.
        epochs: Passes over the data; small data sets get more, up to 1,000 steps.
        pretrained: Declares that the model's weights and preprocessing came from other data, and keeps them.
        train: Runs each `Stage` in place of its `fit`, for example to add checkpoints.

    The other arguments are those of `certify`. The certificate is for one call: to pick the best of k calls, divide
    `delta` and `delta_draws` by k.

    >>> x = np.random.default_rng(0).normal(size=(2000, 2))
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")])
    >>> train_certified(model, x, x[:, 0] > 0, seed=0).certificate.error_bound < 0.1
    True
    """
    settings = pac_bayes.Settings(delta, delta_draws, draws, 1, seed, outputs, independent)
    if prior not in ("learned", "data_free") or not 0 < prior_share < 1:
        raise ValueError(
            f'Expected prior "learned" or "data_free", and 0 < prior_share < 1. Received: {prior!r}, {prior_share}'
        )
    epochs, batch_size = arguments.count("epochs", epochs), arguments.count("batch_size", batch_size)
    if likelihoods.only(model, outputs) is likelihoods.UNKNOWN and not structure.is_graph(model):
        raise ValueError(f'Say what \'{model.name}\' returns: pass outputs="logits" or outputs="probabilities".')
    kind, units = evidence.classifier(model, data := Examples(x, y), outputs)
    count = evidence.count_copies(data, units, independent).total()
    x, y, _ = batches.dense(data.whole())
    y = likelihoods.class_indices(y, (count, units)).astype("int32")
    random = np.random.default_rng(seed)
    if seed is not None:
        keras.utils.set_random_seed(seed)
    start = _starting_point(model, pretrained, evidence.first_inputs(data))
    boundary = round(count * prior_share) if prior == "learned" else 0
    if prior == "learned" and not 0 < boundary < count:
        raise ValueError(f"{count} examples are too few to split at prior_share={prior_share}.")
    prior_rows, rows = np.split(random.permutation(count), [boundary])
    held_x, held_y = batches.rows((x, y), rows)
    seen_by_prior = set(evidence.row_keys(batches.rows(x, prior_rows)))
    is_new = np.ones(len(rows), bool) if independent else evidence.first_copies(held_x, set(seen_by_prior))
    if is_new.sum() < min(len(rows), _LEAST_NEW_ROWS):
        raise ValueError(
            f"Only {is_new.sum()} of the {len(rows):,} examples for the bound do not repeat another one. Remove the "
            "copies; if rows are equal by chance, as in a table with few possible rows, declare them independent."
        )

    def run(name: str, network: keras.Model, loss: Any, data: Any, passes: float, rate: float) -> None:
        steps = max(_LEAST_STEPS, math.ceil(passes * len(data[1]) / batch_size))
        (train or Stage.fit)(Stage(name, network, loss, data[0], data[1], steps, batch_size, rate))

    def issue(network: keras.Model, kl_nats: float, attempts: int) -> Certificate:
        network.compile("adam", kind.keras_loss())
        own = dataclasses.replace(settings, attempts=attempts, outputs=kind.name)
        return pac_bayes.issue(network, Examples(held_x, held_y), kl_nats, own, seen_by_prior)

    def surprise(labels: Tensor, scores: Tensor) -> Tensor:
        return kind.nll(scores, ops.reshape(labels, (-1,)))

    if prior == "data_free":
        noisy = _around(start, len(rows), scale="learned", bits=2)
        with objective.without_penalties(noisy):
            loss = objective.bound_loss(noisy, surprise, len(rows), delta, free_variance=True)
            run("posterior", noisy, loss, (x, y), epochs, learning_rate)
        return CertifiedModel(noisy, issue(noisy, pac_bayes.grid_kl_nats(noisy), 1), rows, None)

    learner = bottleneck(start, prior="improper", output_scale=True, pretrained=False)
    run("prior", learner, surprise, batches.rows((x, y), prior_rows), epochs, learning_rate)
    centre = strip(learner)
    scores = centre.predict(batches.as_tensors(held_x), batch_size=256, verbose=0).reshape(len(rows), units)
    wrong = ops.convert_to_numpy(kind.decide(scores)).ravel() != held_y
    budget = -math.log(delta + delta_draws)
    holdout_bound = max(
        certificates.kl_inverse(float(part.mean()), budget / len(part)) for part in (wrong, wrong[is_new])
    )
    # This prior's variances are fixed before any certifying example is read, so they need no grid.
    candidates = [_around(centre, len(rows), prior="gaussian") for _ in range(2)]
    for weight in (weight for candidate in candidates for weight in noisy_weights(candidate)):
        scale = _POSTERIOR_NOISE * max(float(ops.sqrt(ops.mean(ops.square(weight.variable)))), 0.01)
        weight.scales.assign([scale, scale, TRAINED])
    moved, weights = candidates[1], noisy_weights(candidates[1])
    with objective.without_penalties(moved):
        loss = objective.bound_loss(moved, surprise, len(rows), delta, free_variance=False)
        # One step of this size in every weight costs about a hundredth of a nat.
        rate = 0.15 / math.sqrt(sum(weight.size / weight.prior_scale**2 for weight in weights))
        run("posterior", moved, loss, (held_x, held_y), epochs / 10, rate)
    issued = [issue(network, sum(w.kl_nats() for w in noisy_weights(network)), 2) for network in candidates]
    best = int(np.argmin([certificate.error_bound for certificate in issued]))
    return CertifiedModel(candidates[best], issued[best], rows, holdout_bound)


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


def _around(centre: keras.Model, examples: int, **settings: Any) -> keras.Model:
    """Returns a noisy model whose prior is centred on `centre`, with any moving statistics held where they are."""
    for layer in structure.find(centre, keras.layers.BatchNormalization):
        layer.trainable = False
    return bottleneck(centre, train_size=examples, pretrained=True, **settings)
