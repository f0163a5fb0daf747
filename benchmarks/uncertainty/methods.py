"""Each method's training and its answers. The peers stop early, and fit a temperature or a noise on validation data."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from scipy import optimize, special

import nib_tfp
from benchmarks.quality_run import sample_dropout
from benchmarks.uncertainty.tasks import Task
from nib_tfp.uncertainty import calibration
from nib_tfp.uncertainty.heldout import for_scores
from train.jobs.supervised import run_model

_DRAWS, _MEMBERS, _DROPOUT, _PATIENCE, _BATCH = 32, 5, 0.3, 10, 50


@dataclasses.dataclass
class Guess:
    """Probabilities, or means and variances."""

    mean: np.ndarray
    variance: np.ndarray | None = None
    #: Each score that the method offers for unfamiliar inputs.
    doubts: list[np.ndarray] = dataclasses.field(default_factory=list)
    #: The method's own 90% sets, or the ends of its intervals.
    regions: Any = None


@dataclasses.dataclass
class Method:
    name: str
    seconds: float
    guess: Callable[[np.ndarray], Guess]


def trained(task: Task) -> Iterator[Method]:
    _fit(task.network(0), dataclasses.replace(task, epochs=1))  # No method pays for TensorFlow's own start.
    start = time.perf_counter()
    noisy = _fit(
        nib_tfp.bottleneck(task.network(0)),
        task,
        validation_data=task.validation,
        validation_freq=-(-task.epochs // 25),
    )
    calibration.of(noisy)  # Or the first prediction would do this.
    yield (ours := Method("nib_tfp", time.perf_counter() - start, lambda x: _ours(noisy, x, task)))
    if task.unfamiliar is None:
        start, student = time.perf_counter(), nib_tfp.strip(noisy, distill=task.train[0])
        spent = ours.seconds + time.perf_counter() - start
        yield Method("nib_tfp, distilled", spent, lambda x: Guess(run_model(student, x)))
    members, seconds = zip(*(_plain(task, 0) for _ in range(_MEMBERS)), strict=True)
    yield Method("MAPIE", seconds[0], _mapie(members[0], task))
    yield Method("ensemble", sum(seconds), _pooled(lambda x: np.stack([run_model(m, x) for m in members]), task))
    start, laplace = time.perf_counter(), _laplace(members[0], task)
    yield Method("Laplace", seconds[0] + time.perf_counter() - start, laplace)
    dropped, spent = _plain(task, _DROPOUT)
    yield Method("MC dropout", spent, _pooled(lambda x: sample_dropout(dropped, x, _DRAWS), task))


def _fit(model: keras.Model, task: Task, **arguments: Any) -> keras.Model:
    rate = keras.optimizers.schedules.CosineDecay(3e-3, task.epochs * len(task.train[0]) // _BATCH)
    loss = "mse" if task.is_regression else "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(*task.train, _BATCH, task.epochs, verbose=0, **arguments)
    return model


def _plain(task: Task, dropout: float) -> tuple[keras.Model, float]:
    start, stop = time.perf_counter(), keras.callbacks.EarlyStopping(patience=_PATIENCE, restore_best_weights=True)
    choosing = [part[~for_scores(len(part))] for part in task.validation]
    model = _fit(task.network(dropout), task, validation_data=choosing, callbacks=[stop])
    return model, time.perf_counter() - start


def _ours(noisy: keras.Model, x: np.ndarray, task: Task) -> Guess:
    found = nib_tfp.predict(noisy, x)
    if task.is_regression:
        return Guess(found.mean, found.total_variance, [found.novelty], found.interval(0.9))
    return Guess(found.mean, None, [found.novelty], found.sets(0.9))


def _mapie(model: keras.Model, task: Task) -> Callable[[np.ndarray], Guess]:
    """MAPIE's defaults around one plain network, on the rows that did not choose its epoch."""
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor
    from sklearn.base import BaseEstimator

    plain, (x, y) = _pooled(lambda x: run_model(model, x)[None], task), task.validation

    class Fitted(BaseEstimator):
        def fit(self, *_: Any) -> "Fitted":
            self.classes_, self.n_features_in_ = np.arange(model.output_shape[-1]), x[0].size
            return self

        def predict_proba(self, rows: np.ndarray) -> np.ndarray:
            return plain(rows.reshape(-1, *x.shape[1:])).mean.astype(np.float64)

        def predict(self, rows: np.ndarray) -> np.ndarray:
            return self.predict_proba(rows)[:, 0] if task.is_regression else self.predict_proba(rows).argmax(1)

    peer = (SplitConformalRegressor if task.is_regression else SplitConformalClassifier)(Fitted().fit(), 0.9)
    peer.conformalize(x[for_scores(len(x))].reshape(-1, x[0].size), y[for_scores(len(x))])

    def guess(new: np.ndarray) -> Guess:
        found = (peer.predict_interval if task.is_regression else peer.predict_set)(new.reshape(len(new), -1))[1]
        return dataclasses.replace(plain(new), regions=found.swapaxes(0, 1) if task.is_regression else found[..., 0])

    return guess


def _pooled(sample: Callable[[np.ndarray], np.ndarray], task: Task) -> Callable[[np.ndarray], Guess]:
    """Averages stacked outputs. A regression fits a noise and a factor on their variance."""
    outputs, y = sample(task.validation[0]), task.validation[1]
    if task.is_regression:
        noise = _noise(np.square(y[:, None] - outputs.mean(0)), outputs.var(0))
        return lambda x: Guess((drawn := sample(x)).mean(0), noise(drawn.var(0)))
    temper = temperature(np.log(outputs.mean(0) + 1e-30), y)

    def guess(x: np.ndarray) -> Guess:
        mean = temper(np.log((drawn := sample(x)).mean(0) + 1e-30))
        information = special.entr(drawn.mean(0)).sum(1) - special.entr(drawn).sum(2).mean(0)
        return Guess(mean, None, [special.entr(mean).sum(1), information])

    return guess


def _laplace(model: keras.Model, task: Task) -> Callable[[np.ndarray], Guess]:
    """A Kronecker-factored Gaussian over the last layer, with the prior that does best on validation data."""
    body = keras.Model(model.inputs[0], model.layers[-1].input)
    weights = np.vstack(model.layers[-1].get_weights())

    def features(x: np.ndarray) -> np.ndarray:
        return np.c_[run_model(body, x), np.ones(len(x))]

    seen, (x, y) = features(task.train[0]), task.validation
    p = special.softmax(seen @ weights, 1)
    curvature = np.eye(1) if task.is_regression else np.diag(p.mean(0)) - p.T @ p / len(p)
    (a, inputs), (b, outputs) = np.linalg.eigh(seen.T @ seen), np.linalg.eigh(curvature)

    def fitted(prior: float) -> Callable[[np.ndarray], Guess]:
        def moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            variance = np.square(rows @ inputs) @ (1 / (np.outer(a, b).clip(0) + prior)) @ np.square(outputs).T
            return rows @ weights / (1 if task.is_regression else np.sqrt(1 + np.pi / 8 * variance)), variance

        mean, variance = moments(features(x))
        finish = _noise(np.square(y[:, None] - mean), variance) if task.is_regression else temperature(mean, y)

        def guess(new: np.ndarray) -> Guess:
            mean, variance = moments(features(new))
            if task.is_regression:
                return Guess(mean, finish(variance))
            return Guess(finish(mean), None, [special.entr(finish(mean)).sum(1), variance.sum(1)])

        return guess

    return min(map(fitted, np.logspace(-2, 4, 7)), key=lambda guess: nll(guess(x), y))


def nll(guess: Guess, y: np.ndarray) -> float:
    if guess.variance is None:
        return nib_tfp.metrics.negative_log_likelihood(y, guess.mean)
    return float(np.mean(np.log(2 * np.pi * guess.variance) + np.square(y[:, None] - guess.mean) / guess.variance) / 2)


def temperature(logits: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    def loss(log: float) -> float:
        return -special.log_softmax(logits * np.exp(log), 1)[np.arange(len(y)), y].mean()

    factor = np.exp(optimize.minimize_scalar(loss, bounds=(-3, 3)).x)
    return lambda new: special.softmax(new.astype(np.float64) * factor, 1)


def _noise(squares: np.ndarray, variance: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    def total(logs: np.ndarray, spread: np.ndarray) -> np.ndarray:
        return squares.mean() * (np.exp(logs[0]) + np.exp(logs[1]) * spread / (variance.mean() + 1e-30))

    best = optimize.minimize(
        lambda logs: np.mean(np.log(t := total(logs, variance)) + squares / t),
        [-1, -1],
        method="Powell",
        bounds=[(-5, 1)] * 2,
    ).x
    return lambda spread: total(best, spread)
