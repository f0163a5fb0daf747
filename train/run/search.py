"""A search over a job's capacity, on one machine or on keras-tuner's chief and workers."""

import argparse
import contextlib
import copy
import io
import math
import os
from collections.abc import Callable
from typing import Any

import keras
import keras_tuner
from matplotlib.figure import Figure

import nib_tfp
from nib_tfp import structure
from nib_tfp.tuning import CapacityHyperModel
from train.jobs.job import Job
from train.run import checkpoints, output
from train.run.results import digest


class JobHyperModel(CapacityHyperModel):
    """Builds each trial as the job's own command would, and scores it on validation data."""

    def __init__(self, job: Job) -> None:
        flags = job.flags
        scales = {"prior_scales": flags.prior_scales} if flags.prior_scales else {"prior_scale": flags.prior_scale}
        super().__init__(
            job.plain, flags.min_bits, flags.max_bits, **{**_without(job.noise_options(), "prior_scale"), **scales}
        )
        self.job = job
        self.trial_model: keras.Model | None = None
        self.size = nib_tfp.report(job.build()) if self.share_bits else None

    def job_at(self, hp: keras_tuner.HyperParameters) -> Job:
        job, values = copy.copy(self.job), self.sample(hp)
        job.flags = argparse.Namespace(**{**vars(job.flags), "capacity": values.pop("bits"), **values})
        if self.size is not None:
            job.flags.total_capacity = job.flags.capacity * self.size.parameters + self.size.stored_bits
            job.flags.capacity = None
        return job

    def declare_hyperparameters(self, hp: keras_tuner.HyperParameters) -> None:
        self.sample(hp)

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        fresh = self.job_at(hp).build()
        if self.trial_model is None:
            self.trial_model = fresh
            return fresh
        # TensorFlow never frees a compiled step, so all trials run in the first one's. They differ only in variables.
        for target, source in zip(checkpoints.state(self.trial_model), checkpoints.state(fresh), strict=True):
            target.assign(source.numpy())
        return self.trial_model

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> float:
        job = self.job_at(hp)
        try:
            score = job.validation_loss(job.train(model))
        except FloatingPointError:
            score = math.nan
        print(
            f"{hp['bits']:8.3f} bits per parameter: {score:.4f}"
            if math.isfinite(score)
            else f"{hp['bits']:8.3f} bits diverged",
            flush=True,
        )
        return score  # keras-tuner records NaN as a failed trial.


class _StopsOnErrors:
    """keras-tuner would record any error as a trial that failed for good, and go on."""

    def run_trial(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run_trial(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            raise keras_tuner.errors.FatalValueError(
                f"A trial failed, and the same command will try it again. "
                f"{type(error).__name__}: {structure.cause(error)}"
            ) from error


class _Random(_StopsOnErrors, keras_tuner.RandomSearch):
    pass


class _Bayesian(_StopsOnErrors, keras_tuner.BayesianOptimization):
    pass


def make_tuner(job: Job, directory: str, name: str) -> keras_tuner.Tuner:
    flags = job.flags
    kind: type[keras_tuner.Tuner] = _Random
    extra = {}
    if flags.tuner == "bayesian":
        kind, extra = _Bayesian, {"num_initial_points": 3, "beta": 1.5}
    limits = {"max_trials": flags.trials, "max_consecutive_failed_trials": flags.trials + 1}
    return kind(JobHyperModel(job), seed=flags.seed + 1, directory=directory, project_name=name, **limits, **extra)


def search(make_job: Callable[[argparse.Namespace], Job], flags: argparse.Namespace) -> None:
    """Runs or resumes the search, and then trains and exports its best setting. A worker only runs trials."""
    job = make_job(flags)
    flags.output = flags.output or f"saved_models/{job.command}_tuned"
    description = job.description()
    # The name holds all settings and the data's fingerprint, so another search never meets these trials.
    name = digest({**description, "settings": _without(description["settings"], "trials")})
    is_worker = "KERASTUNER_ORACLE_IP" in os.environ and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")
    claim = contextlib.nullcontext() if is_worker else output.claim(job.output_path(), description, flags.overwrite)
    with claim as folder:
        if folder is not None:
            job.rehearse(job.build())
        print(f"Searching for the lowest {job.loss_name}:", flush=True)
        tuner = make_tuner(job, flags.directory, f"{job.command}-{name}")
        tuner.search(verbose=0)
        if folder is None:
            return
        trials = [trial for trial in tuner.oracle.trials.values() if trial.status == "COMPLETED"]
        if not trials:
            raise FloatingPointError("Every trial diverged. Try a lower --learning-rate, or more bits.")
        best = min(trials, key=lambda trial: trial.score).hyperparameters
        winner = tuner.hypermodel.job_at(best)
        outcome = winner.outcome(winner.train(winner.build(), folder / "run.npz", progress=True))
        points = [{**trial.hyperparameters.values, "score": trial.score} for trial in trials]
        outcome.card["search"] = {
            "best": best.values,
            "trials": points,
            "failed": len(tuner.oracle.trials) - len(trials),
        }
        outcome.files["search.png"] = _plot(points, job.loss_name)
        outcome.summary.append(
            f"Best of {len(trials)} trials: {best['bits']:.3g} bits. Plot: {job.output_path() / 'search.png'}"
        )
        winner.publish(outcome, description)


def _without(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != name}


def _plot(points: list[dict[str, float]], loss_name: str) -> bytes:
    figure = Figure(figsize=(6.5, 4.5), layout="constrained")
    axes, best = figure.subplots(), min(points, key=lambda point: point["score"])
    axes.scatter([point["bits"] for point in points], [point["score"] for point in points], label="trials")
    axes.scatter(best["bits"], best["score"], s=160, facecolors="none", edgecolors="red", label="exported")
    axes.set(xscale="log", xlabel="bits per parameter", title=loss_name)
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
