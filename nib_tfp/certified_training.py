"""Training a classifier for the tightest certificate."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, certificates, certification, copying, error_sampling, exposure, structure, tasks
from nib_tfp.backend import Tensor
from nib_tfp.batches import Examples
from nib_tfp.certification import Certificate
from nib_tfp.compiling import suits_xla
from nib_tfp.conversion import bottleneck
from nib_tfp.layers import Noisy, channel, options, origin, plan
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.layers.weight import TRAINED
from nib_tfp.stripping import strip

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
        train: Runs each `Stage` in place of `fit`, for example to add checkpoints.

    The other arguments are those of `certify`. The certificate is for one call: to pick the best of k calls, divide
    `delta` and `delta_draws` by k.

    >>> x = np.random.default_rng(0).normal(size=(2000, 2))
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")])
    >>> train_certified(model, x, x[:, 0] > 0, seed=0).certificate.error_bound < 0.1
    True
    """
    settings = certification.Settings(delta, delta_draws, draws, 1, seed, outputs, independent)
    if prior not in ("learned", "data_free") or not 0 < prior_share < 1:
        raise ValueError(
            f'Expected prior "learned" or "data_free", and 0 < prior_share < 1. Received: {prior!r}, {prior_share}'
        )
    epochs, batch_size = options.count("epochs", epochs), options.count("batch_size", batch_size)
    kind = tasks.single_kind(model, outputs)
    if kind is None and not structure.is_graph(model):
        raise ValueError(f'Say what \'{model.name}\' returns: pass outputs="logits" or outputs="probabilities".')
    units = error_sampling.output_units(model, data := Examples(x, y), kind)
    count, kind = error_sampling.count_copies(data, units, independent).total(), kind or "logits"
    x, y, _ = data.whole()
    y = tasks.class_indices(y, (count, units)).astype("int32")
    random = np.random.default_rng(seed)
    if seed is not None:
        keras.utils.set_random_seed(seed)
    start = _starting_point(model, pretrained, error_sampling.first_inputs(data))
    boundary = round(count * prior_share) if prior == "learned" else 0
    if prior == "learned" and not 0 < boundary < count:
        raise ValueError(f"{count} examples are too few to split at prior_share={prior_share}.")
    prior_rows, rows = np.split(random.permutation(count), [boundary])
    held_x, held_y = batches.rows((x, y), rows)
    seen_by_prior = set(error_sampling.row_keys(batches.rows(x, prior_rows)))
    is_new = np.ones(len(rows), bool) if independent else error_sampling.first_copies(held_x, set(seen_by_prior))
    if is_new.sum() < min(len(rows), _LEAST_NEW_ROWS):
        raise ValueError(
            f"Only {is_new.sum()} of the {len(rows):,} examples for the bound do not repeat another one. Remove the "
            "copies; if rows are equal by chance, as in a table with few possible rows, declare them independent."
        )

    def run(name: str, network: keras.Model, loss: Any, data: Any, passes: float, rate: float) -> None:
        steps = max(_LEAST_STEPS, math.ceil(passes * len(data[1]) / batch_size))
        (train or _fit)(Stage(name, network, loss, data[0], data[1], steps, batch_size, rate))

    def issue(network: keras.Model, kl_nats: float, attempts: int) -> Certificate:
        loss = keras.losses.BinaryCrossentropy if units == 1 else keras.losses.SparseCategoricalCrossentropy
        network.compile("adam", loss(from_logits=kind.endswith("logits")))
        own = dataclasses.replace(settings, attempts=attempts, outputs=kind)
        return certification.issue(network, Examples(held_x, held_y), kl_nats, own, seen_by_prior)

    def surprise(labels: Tensor, scores: Tensor) -> Tensor:
        if units == 1:
            return ops.binary_crossentropy(
                ops.reshape(labels, (-1,)), ops.reshape(scores, (-1,)), kind.endswith("logits")
            )
        return ops.sparse_categorical_crossentropy(ops.reshape(labels, (-1,)), scores, kind.endswith("logits"))

    if prior == "data_free":
        noisy = _around(start, len(rows), scale="learned", bits=2)
        with _without_penalties(noisy):
            loss = _bound_loss(noisy, surprise, len(rows), delta, free_variance=True)
            run("posterior", noisy, loss, (x, y), epochs, learning_rate)
        return CertifiedModel(noisy, issue(noisy, certification.grid_kl_nats(noisy), 1), rows, None)

    learner = bottleneck(start, prior="improper", output_scale=True, pretrained=False)
    run("prior", learner, surprise, batches.rows((x, y), prior_rows), epochs, learning_rate)
    centre = strip(learner)
    scores = centre.predict(batches.as_tensors(held_x), batch_size=256, verbose=0).reshape(len(rows), units)
    wrong = ops.convert_to_numpy(error_sampling.decide(scores, kind)) != held_y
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
    with _without_penalties(moved):
        loss = _bound_loss(moved, surprise, len(rows), delta, free_variance=False)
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


def _bound_loss(
    model: keras.Model, surprise: Any, examples: int, delta: float, free_variance: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the bound as a loss, with a smooth stand-in for the error."""
    # Catoni's bound, at the best of these temperatures, equals the inverse of the KL and has a gradient.
    temperatures = np.geomspace(0.01, 10, 64).astype("float32")

    def bound(labels: Tensor, scores: Tensor) -> Tensor:
        kl_nats = math.log(2 * math.sqrt(examples) / delta)
        for weight in noisy_weights(model):
            state = weight.state()
            spread = ops.mean(ops.square(channel.deviation(state))) + ops.mean(ops.square(channel.noise_scale(state)))
            if free_variance:
                kl_nats += weight.size * (ops.log(spread) / 2 - ops.mean(state["log_scale"]))
            else:
                kl_nats += ops.sum(ops.square(channel.deviation(state))) / (2 * ops.square(state["scales"][0]))
        error = ops.mean(-ops.expm1(-surprise(labels, scores) / 2))  # 1 - sqrt(probability of the label)
        exponents = temperatures * error + kl_nats / examples
        # Past 1, where the bound is of no use, 1 - exp(-x) goes on as a line so that the gradient survives.
        numerators = ops.where(exponents < 1, -ops.expm1(-exponents), 1 - (2 - exponents) / math.e)
        return ops.min(numerators / -np.expm1(-temperatures))

    return bound


@contextlib.contextmanager
def _without_penalties(model: keras.Model) -> Iterator[None]:
    """Sets the regularizers aside, since the bound holds the KL already."""
    saved = [(variable, variable.regularizer) for variable in model.trainable_weights]
    for variable, _ in saved:
        variable.regularizer = None
    yield
    for variable, regularizer in saved:
        variable.regularizer = regularizer


def _fit(stage: Stage) -> None:
    steps_per_epoch = math.ceil(len(stage.y) / stage.batch_size)
    epochs = math.ceil(stage.steps / steps_per_epoch)
    rate = keras.optimizers.schedules.CosineDecay(stage.learning_rate, epochs * steps_per_epoch)
    xla = suits_xla(stage.model) and batches.is_dense(stage.x)
    settings = {"jit_compile": xla, "steps_per_execution": min(steps_per_epoch, 32)}
    stage.model.compile(keras.optimizers.Adam(rate), stage.loss, **settings)
    stage.model.fit(stage.x, stage.y, stage.batch_size, epochs, verbose=0)
