"""What held-out rows tell about one output of one predictor: a temperature or a spread, and conformal scores."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from nib_tfp import batches, likelihoods, moments
from nib_tfp.likelihoods import Classifier, Likelihood, Regression
from nib_tfp.uncertainty.conformal import Scores
from nib_tfp.uncertainty.novelty import Place
from nib_tfp.uncertainty.spread import Errors, Spread

#: The prior's standard deviation on ln(temperature), which keeps a few rows without an error from driving it to 0.
_TEMPERATURE_PRIOR = 0.3
_MOST_TARGETS = 20_000


class Sample(NamedTuple):
    """A predictor's outputs for some rows, as `Likelihood.expectation` gives them. Steps are folded into the rows."""

    outputs: np.ndarray
    y: np.ndarray
    #: For each row of `outputs`, and the example that it belongs to.
    weights: np.ndarray
    examples: np.ndarray
    place: Place | None

    @classmethod
    def join(cls, kind: Likelihood, parts: list["Sample"]) -> "Sample | None":
        """Returns several samples as one, with its targets checked and in the likelihood's form."""
        firsts = np.cumsum([0, *(part.examples.max(initial=0) + 1 for part in parts)])
        parts = [
            part._replace(examples=part.examples + i) for part, i in zip(parts, firsts, strict=False) if len(part.y)
        ]
        if not parts:
            return None
        whole = batches.join(parts)
        if not np.isfinite(whole.outputs).all() or np.isinf(whole.y).any():
            raise ValueError("Some are NaN or infinite. Leave out such rows, or train again if the model has diverged")
        return whole._replace(y=kind.targets(whole.y, whole.outputs.shape))


@dataclasses.dataclass(frozen=True)
class Answer:
    scores: Scores
    temperature: float = 1.0
    spread: Spread | None = None
    #: No target is below this.
    least: float = -np.inf

    @classmethod
    def unpack(cls, scores: dict[str, Any], spread: list[Any] | None, **rest: float) -> "Answer":
        return cls(Scores(**scores), spread=spread and Spread(*spread), **rest)  # type: ignore[arg-type]


def of_classifier(kind: Classifier, fitting: Sample | None, scoring: Sample) -> Answer:
    """A set holds the classes above one probability. With several labels, it is to hold all that are true."""
    temperature = _temperature(kind, fitting) if fitting else 1.0
    table = kind.table(tempered(kind, scoring.outputs, temperature))
    scores = np.where(kind.truth(scoring.y, scoring.outputs.shape), -table, -np.inf).max(-1, keepdims=True)
    return Answer(Scores.of(scores, scoring.weights[:, None], _count(scoring)), temperature)


def of_regression(kind: Regression, training: Sample | None, fitting: Sample | None, scoring: Sample) -> Answer:
    """The score is the error over the spread."""

    def errors(sample: Sample) -> Errors:
        misses = np.abs(sample.y - kind.decide(sample.outputs))
        return Errors(sample.outputs, sample.place, misses, sample.weights[:, None] * ~np.isnan(sample.y))

    spread, scored = Spread.fit(kind, training and errors(training), fitting and errors(fitting)), errors(scoring)
    ratios = scored.misses / spread.at(kind, scoring.outputs, scoring.place)
    unit = np.sqrt(np.nan_to_num(moments.column_means(np.square(ratios), scored.weights))) + 1e-30
    targets = np.concatenate([part.y[~np.isnan(part.y)] for part in (training, fitting, scoring) if part])
    are_counts = isinstance(kind, likelihoods.Poisson) or np.all((targets >= 0) & (targets == np.round(targets)))
    scores = Scores.of(ratios / unit, scored.weights, _count(scoring))
    return Answer(scores, spread=spread._replace(unit=spread.unit * unit), least=0.0 if are_counts else -np.inf)


def tempered(kind: Likelihood, probabilities: np.ndarray, temperature: float) -> np.ndarray:
    if not isinstance(kind, Classifier) or temperature == 1:
        return probabilities
    return ops.convert_to_numpy(kind.tempered(ops.convert_to_tensor(probabilities), temperature))


def _count(sample: Sample) -> int:
    return len(np.unique(sample.examples))


def _temperature(kind: Classifier, sample: Sample) -> float:
    from scipy import optimize

    rows = np.random.default_rng(0).permutation(len(sample.y))[:_MOST_TARGETS]
    logits, truth = kind.logits(sample.outputs[rows], np).astype(np.float64), sample.y[rows]
    if isinstance(kind, likelihoods.Bernoulli):
        logits = np.stack([0 * logits, logits], -1)
    chosen = np.take_along_axis(logits, truth.astype(int)[..., None], -1)
    gaps = (logits - chosen).reshape(len(rows), -1, logits.shape[-1])

    def cost(log: float) -> float:
        nats = np.average(np.logaddexp.reduce(gaps * np.exp(-log), -1).mean(1), weights=sample.weights[rows])
        return _count(sample) * nats + (log / _TEMPERATURE_PRIOR) ** 2 / 2

    return float(np.exp(optimize.minimize_scalar(cost, bounds=(-3, 4), options={"xatol": 1e-3}).x))
