"""One training run of the quality benchmark, scored under each predictor that its methods use."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import nib_tfp
from nib_tfp import batches, loop
from nib_tfp.fitting.rounds import Verdict
from train.jobs.supervised import first_score, run_model, scores

_DRAWS = 32
_VALIDATION, _ROUND_VALIDATION = 2000, 1000


def train_and_score(
    job: Any, seed: int, rate: float = 1, decay: float | None = None, dropout: Any = (0, 0), bits: str = ""
) -> dict[str, Any]:
    """Returns validation and test scores of the "best" round, and where they apply the "last" and "sampled" ones."""
    job.choosing = job.data.validation  # No method keeps rows for conformal scores, so each chooses on them all.
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = _with_input_dropout(job.plain(dropout[0]), dropout[1])
    if bits:
        model = nib_tfp.bottleneck(model, {"learned": None, "fixed": {}}[bits])
    schedule = job.schedule()
    schedule = dataclasses.replace(schedule, seed=seed, learning_rate=rate * schedule.learning_rate, weight_decay=decay)
    loop.compile_for(model, job.loss, schedule)
    x, y = batches.rows(job.arrays(job.data.validation), slice(_ROUND_VALIDATION))
    last: list[np.ndarray] = []

    def validate() -> Verdict:
        if bits == "learned":
            return job.judge(model)
        last[:] = model.get_weights()
        if y is None:
            return Verdict(-float(model.elbo(x, weight_noise=False, samples=1).mean()))
        sampled = 0 if not bits else 4 if _is_costly(x) else _DRAWS
        return Verdict(min(first_score(run_model(model, x, draws), y) for draws in {0, sampled}))

    inputs, targets = job.arrays(job.data.train)
    loop.fit(model, inputs, targets, schedule, validate=validate)
    results = {"best": _score(job, model, "plain")}
    if bits and y is not None:  # As the commands do, keep the better of the mean weights and the draws.
        results["sampled"] = _score(job, model, "noise")
        results["best"] = min(results.values(), key=lambda result: result["validation"]["nll"])
    elif any(dropout) and y is not None:
        results["sampled"] = _score(job, model, "dropout")
    elif not (any(dropout) or decay or bits):
        model.set_weights(last)
        results["last"] = _score(job, model, "plain")
    return results


def _is_costly(x: np.ndarray) -> bool:
    return bool(x[0].size > 1000)


def _with_input_dropout(model: keras.Model, rate: float) -> keras.Model:
    if not rate:
        return model
    if isinstance(model, nib_tfp.VAE):
        return model.with_halves(_with_input_dropout(model.encoder, rate), model.decoder)
    return keras.Sequential([keras.Input(model.input_shape[1:]), keras.layers.Dropout(rate), *model.layers])


def sample_dropout(model: keras.Model, x: np.ndarray, draws: int = _DRAWS) -> np.ndarray:
    """Returns the outputs of `draws` passes with dropout on, stacked."""
    call = tf.function(lambda batch: model(batch, training=True), autograph=False, reduce_retracing=True)
    return np.stack([np.concatenate([call(x[i : i + 250]) for i in range(0, len(x), 250)]) for _ in range(draws)])


def _score(job: Any, model: keras.Model, sampling: str) -> dict[str, Any]:
    results, noise = {}, None
    for name, limit in (("validation", _VALIDATION), ("test", None)):
        x, y = batches.rows(job.arrays(getattr(job.data, name)), slice(limit))
        if y is None:  # Every VAE is scored as it would be exported: the negative ELBO at its mean weights.
            results[name] = {"nll": -model.elbo(x, weight_noise=False, samples=4).mean()}
            continue
        draws = 16 if _is_costly(x) else _DRAWS
        if sampling == "noise":
            prediction = nib_tfp.predict(model, x, draws, seed=0, batch_size=250)
            mean, variance = prediction.mean, prediction.variance
        else:
            outputs = sample_dropout(model, x, draws) if sampling == "dropout" else run_model(model, x)[None]
            mean, variance = outputs.mean(0), outputs.var(0)
        results[name] = scores(mean, y)
        if "rmse" in results[name]:
            # Every method gets the observation noise that fits its validation errors.
            squares = (y - mean) ** 2
            share = min(1, 0.5 * squares.mean() / (variance.mean() + 1e-30))
            noise = noise or (share, squares.mean() - share * variance.mean())
            total = noise[0] * variance + noise[1]
            nll = np.mean(np.log(2 * np.pi * total) + squares / total) / 2 + np.log(job.spread)
            covered = np.mean(squares <= 1.6449**2 * total)
            results[name] = {"nll": nll, "rmse": results[name]["rmse"] * job.spread, "coverage_90": covered}
    return results
