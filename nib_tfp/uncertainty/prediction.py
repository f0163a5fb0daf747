"""Predictions with uncertainty, from real draws of the weights."""

import dataclasses
from typing import Any

import keras
import numpy as np

from nib_tfp import arguments, batches, likelihoods
from nib_tfp.draws import seed_word_for
from nib_tfp.likelihoods.base import Likelihood
from nib_tfp.tables import columns
from nib_tfp.uncertainty import answers, calibration, passes
from nib_tfp.uncertainty.conformal import Scores
from nib_tfp.uncertainty.novelty import Place
from nib_tfp.uncertainty.passes import Moments
from nib_tfp.uncertainty.state import Calibration


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The `mean` and `variance` of a model's outputs over draws of its weights; for classifiers, of the probabilities.

    A calibrated classifier's `mean` has its temperature applied.

    >>> Prediction(np.array([[0.5, 0.5]]), np.zeros((1, 2)), "probabilities", np.zeros(1)).entropy.round(3)
    array([0.693])
    """

    mean: np.ndarray
    variance: np.ndarray
    kind: str | None
    #: The entropy of one draw's prediction in nats, averaged over the draws. A temperature moves it with `entropy`.
    expected_entropy: np.ndarray | None = None
    #: From calibration: the "variance" of the observations, and the "share" of the draws' variance to add to it.
    observation_noise: dict[str, Any] | None = None
    scores: Scores | None = dataclasses.field(default=None, repr=False)
    place: Place | None = dataclasses.field(default=None, repr=False)
    refusal: str = dataclasses.field(default=Calibration.refusal, repr=False)

    @property
    def _likelihood(self) -> Likelihood:
        return likelihoods.named(self.kind).sized(self.mean.shape) if self.kind else likelihoods.UNKNOWN

    @property
    def entropy(self) -> np.ndarray:
        """A classifier's whole uncertainty about each example, in nats."""
        return self._classifier("Entropy is").entropy(self.mean, np)

    @property
    def mutual_information(self) -> np.ndarray:
        """The part of `entropy` that comes from the weights, in nats. For unfamiliar inputs, `novelty` does better."""
        return np.maximum(self.entropy - self.expected_entropy, 0)

    @property
    def total_variance(self) -> np.ndarray:
        """The variance of a new observation in a regression, in the target's units squared."""
        return self._likelihood.total_variance(self)

    @property
    def novelty(self) -> np.ndarray:
        """Each example's distance from the training data. About 1 in 100 ordinary examples is above 1."""
        if self.place is None:
            raise ValueError(
                "Novelty needs statistics of a dozen training rows or more, and these weights have none. Call "
                "nib_tfp.calibrate(model, x_train, held_out=False), then predict again."
            )
        return self.place.novelty

    def interval(self, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two ends of intervals that hold this share of new observations, on average over rows."""
        return self._likelihood.interval(self, _checked(coverage))

    def sets(self, coverage: float = 0.9) -> np.ndarray:
        """Returns booleans, (examples, classes): sets that hold the true class for this share of new examples.

        A set is empty where no class is likely enough. With several labels, a set holds all true ones that often.
        """
        table = self._classifier("Sets are").table(self.mean)
        return table >= -self.require(self.scores, "Sets").limit(_checked(coverage))

    def require(self, calibrated: Any, what: str) -> Any:
        if calibrated is None:
            raise ValueError(
                f"{what} {self.refusal}. Give `fit` validation data, or call nib_tfp.calibrate(model, x, y) on "
                "held-out rows. Then predict again."
            )
        return calibrated

    def _classifier(self, subject: str) -> Any:
        if self.expected_entropy is None:
            raise ValueError(
                f"{subject} for classifiers, and nothing shows that this model is one. Compile it with a cross-entropy "
                'loss, or pass outputs="logits" or outputs="probabilities" to `predict`.'
            )
        if isinstance(self._likelihood, likelihoods.Classifier) and np.any(np.abs(self.mean - 0.5) > 0.51):
            raise ValueError(
                "The loss takes this model's outputs for probabilities, but they do not lie between 0 and 1. Give the "
                'loss from_logits=True, or pass outputs="logits" to `predict`.'
            )
        return self._likelihood


def predict(
    model: keras.Model,
    x: Any,
    draws: int = 32,
    seed: int | None = None,
    batch_size: int | None = None,
    outputs: Any = None,
) -> Any:
    """Returns a `Prediction` from `draws` draws of the weights; for several outputs, one for each.

    Each draw is one function for all of `x`, which is in any form that `fit` takes. Dropout and batch normalization
    stay in inference mode. `outputs` says what the model returns where neither its loss nor its last activation
    does: "logits", "probabilities", "binary_logits", "binary_probabilities", "values", "counts", or a form of a mean
    and a variance, such as "mean_log_variance". `batch_size` is 512 by default, or 4,096 for a dense network with flat
    inputs and at most that many units.

    >>> from nib_tfp.layers import NoisyDense
    >>> model = keras.Sequential([keras.Input((2,)), NoisyDense(3, activation="softmax")])
    >>> prediction = predict(model, np.ones((5, 2)), draws=8, seed=0)
    >>> prediction.mean.shape, prediction.mutual_information.shape
    ((5, 3), (5,))
    """
    draws, seed_word = arguments.count("draws", draws), seed_word_for(seed)
    size = passes.default_batch_size(model) if batch_size is None else arguments.count("batch_size", batch_size)
    examples, kinds = batches.Examples(columns.for_model(model, x)), calibration.kinds_of(model, outputs)
    state = calibration.of(model, kinds)
    if not passes.traits(model).is_noisy:
        if not state.names:
            raise ValueError(
                f"Model '{model.name}' has no noise to draw. Convert it with nib_tfp.bottleneck and train that."
            )
        draws = 1
    results, places, layout = [], [], None
    for inputs, _, _ in examples.batches(size):
        rest, inputs = passes.past_trunk(model, inputs)
        layout, moments = passes.moments(rest, inputs, kinds, draws, seed_word)
        results.append(moments)
        places.append(place_of(rest, inputs, kinds, state))
    if not results:
        raise ValueError("The data set is empty.")
    joined, place = batches.join(results), batches.join(places)
    pairs = enumerate(zip(joined, likelihoods.for_each(kinds, len(joined)), strict=True))
    return keras.tree.pack_sequence_as(layout, [calibrated(state, draws, i, *pair, place) for i, pair in pairs])


def at_mean_weights(model: keras.Model, x: Any, kind: Likelihood) -> Prediction:
    """Returns the calibrated prediction of one pass without noise, for a model with one output."""
    state, ([outputs], features) = calibration.of(model), passes.at_means(model, x, [kind])
    place = state.reference and state.reference.place(features)
    return calibrated(state, 0, 0, Moments(outputs, 0 * outputs, kind.entropy(outputs, np)), kind, place)


def place_of(model: keras.Model, x: Any, kinds: list[Likelihood], state: Calibration) -> Place | None:
    """Returns where these inputs lie, as seen from the training data. `model` is past any frozen trunk."""
    return state.reference and state.reference.place(passes.at_means(model, x, kinds)[1])


def calibrated(
    state: Calibration, predictor: int | str, output: int, moments: Moments, kind: Likelihood, place: Place | None
) -> Prediction:
    """Returns the prediction for one output, whose `moments` are those of this predictor."""
    mean, variance, entropy = moments
    noise = state.noises[output] if state.noises else None
    if state.kinds and state.kinds[output] != kind.name:
        refusal = f"were calibrated for outputs={state.kinds[output]!r}, so pass that to `predict`, or calibrate again"
        return Prediction(mean, variance, kind.name, entropy, place=place, refusal=refusal)
    if (answer := state.answer(predictor, output)) is None:
        return Prediction(mean, variance, kind.name, entropy, noise, place=place, refusal=state.refusal)
    averaged: Any = kind.sized(mean.shape).averaged()
    if answer.spread:
        squares = np.square(answer.spread.at(averaged, mean, place)).astype(mean.dtype)
        noise = {"variance": squares, "share": 0, "least": answer.least}
    elif answer.temperature != 1:
        information, mean = averaged.entropy(mean, np) - entropy, answers.tempered(averaged, mean, answer.temperature)
        entropy = np.maximum(averaged.entropy(mean, np) - information, 0)
    return Prediction(mean, variance, kind.name, entropy, noise, answer.scores, place)


def _checked(coverage: float) -> float:
    if not (isinstance(coverage, float | np.floating) and 0 < coverage < 1):
        raise ValueError(f"`coverage` must lie between 0 and 1, such as 0.9. Received: coverage={coverage!r}")
    return round(float(coverage), 6)
