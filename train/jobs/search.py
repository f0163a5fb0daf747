"""A search over a job's capacity, on one machine or on keras-tuner's chief and workers."""

import copy
import dataclasses
import functools
import io
import math
import os
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from matplotlib.figure import Figure

import nib_tfp
from nib_tfp.messages import cause
from nib_tfp.storage import checkpoints
from nib_tfp.tuning import CapacityHyperModel
from train.jobs.job import Job, Outcome
from train.jobs.kinds import job_for
from train.jobs.noisy import NoisyJob
from train.jobs.settings import Noise, SearchSettings
from train.run import flags
from train.run.results import digest


class JobHyperModel(CapacityHyperModel):
    """Builds each trial as the job's own command would, and scores it on validation data."""

    def __init__(self, job: NoisyJob, search: SearchSettings) -> None:
        scales = (
            {"prior_scales": search.prior_scales} if search.prior_scales else {"prior_scale": job.settings.prior_scale}
        )
        super().__init__(
            job.plain, search.min_bits, search.max_bits, **_without(job.noise_options(), "prior_scale"), **scales
        )  # type: ignore[arg-type]
        self.job = job
        self.trial_model: keras.Model | None = None
        self.size = nib_tfp.report(job.build()) if self.share_bits else None

    def job_at(self, hp: keras_tuner.HyperParameters) -> NoisyJob:
        job, values = copy.copy(self.job), self.sample(hp)
        values["capacity"] = bits = values.pop("bits")
        if self.size is not None:
            values |= {"capacity": None, "total_capacity": bits * self.size.parameters + self.size.stored_bits}
        job.settings = dataclasses.replace(job.settings, **values)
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
            f"{hp['bits']:8.3f} bits " + (f"per parameter: {score:.4f}" if math.isfinite(score) else "diverged"),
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
                f"A trial failed, and the same command will try it again. {type(error).__name__}: {cause(error)}"
            ) from error


class _Random(_StopsOnErrors, keras_tuner.RandomSearch):
    pass


class _Bayesian(_StopsOnErrors, keras_tuner.BayesianOptimization):
    pass


class SearchJob(Job):
    """Runs or resumes the search, and then trains and exports its best setting. A worker only runs trials."""

    shows_report = True

    def __init__(self, settings: Noise, search: SearchSettings) -> None:
        if settings.capacity or settings.total_capacity:
            raise ValueError("The search sets the capacity. Give its range with --min-bits and --max-bits.")
        for name, ends in (
            ("--min-bits and --max-bits", (search.min_bits, search.max_bits)),
            ("--prior-scales", search.prior_scales),
        ):
            if ends and not ends[0] < ends[1]:
                raise ValueError(f"The range of {name} is empty or reversed: {ends[0]:g} to {ends[1]:g}")
        self.job, self.search = job_for(settings), search
        self.command, self.data, self.draws = self.job.command, self.job.data, self.job.draws
        self.settings = self.job.settings
        self.settings = self.job.settings = dataclasses.replace(self.job.settings, output=str(self.output_path()))

    def default_name(self) -> str:
        return f"{self.command}_tuned"

    def description(self) -> dict[str, Any]:
        found = super().description()
        return found | {"settings": found["settings"] | {"kind": self.command} | flags.recorded(self.search)}

    def untrained(self) -> keras.Model:
        return self.job.untrained()

    def run(self) -> None:
        if "KERASTUNER_ORACLE_IP" in os.environ and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", ""):
            self.tuner().search(verbose=0)
        else:
            super().run()

    def tuner(self) -> keras_tuner.Tuner:
        print(f"Searching for the lowest {self.job.loss_name}:", flush=True)
        description, search = self.description(), self.search
        # The name holds all settings and the data's fingerprint, so another search never meets these trials.
        name = digest(description | {"settings": _without(description["settings"], "trials")})
        kind = functools.partial(_Bayesian, num_initial_points=3, beta=1.5) if search.tuner == "bayesian" else _Random
        place = {"directory": search.directory, "project_name": f"{self.command}-{name}"}
        limits = {"max_trials": search.trials, "max_consecutive_failed_trials": search.trials + 1}
        return kind(JobHyperModel(self.job, search), seed=self.settings.seed + 1, **place, **limits)

    def produce(self, folder: Path | None) -> Outcome:
        (tuner := self.tuner()).search(verbose=0)
        trials = [trial for trial in tuner.oracle.trials.values() if trial.status == "COMPLETED"]
        if not trials:
            raise FloatingPointError("Every trial diverged. Try a lower --learning-rate, or more bits.")
        best = min(trials, key=lambda trial: trial.score).hyperparameters
        outcome = tuner.hypermodel.job_at(best).produce(folder)
        points = [{**trial.hyperparameters.values, "score": trial.score} for trial in trials]
        outcome.card["search"] = {
            "best": best.values,
            "trials": points,
            "failed": len(tuner.oracle.trials) - len(trials),
        }
        outcome.files["search.png"] = _plot(points, self.job.loss_name)
        plot = self.output_path() / "search.png"
        outcome.summary.append(f"Best of {len(trials)} trials: {best['bits']:.3g} bits. Plot: {plot}")
        return outcome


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
