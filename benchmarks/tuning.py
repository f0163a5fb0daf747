"""How near 8 trials of `python -m train.tune` come to the best of a 20-point grid, and whether memory grows."""

import argparse
import functools
import resource
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks import common
from train.jobs.kinds import job_for
from train.jobs.settings import VaeSearchSettings, VaeSettings
from train.run import command
from train.run.results import Results


def against_a_grid(options: argparse.Namespace) -> None:
    import keras
    import keras_tuner

    from train.jobs import search

    flags, job = VaeSearchSettings(), job_for(VaeSettings())
    peaks = []

    def tuned() -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            tuner = search.SearchJob(VaeSettings(), VaeSearchSettings(directory=folder)).tuner()
            finish = tuner.on_trial_end

            def on_trial_end(trial: Any) -> None:
                finish(trial)
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)

            tuner.on_trial_end = on_trial_end
            tuner.search(verbose=0)
            best = tuner.oracle.get_best_trials()[0]
        return {"bits": best.hyperparameters["bits"], "score": best.score, "peak_megabytes": peaks}

    def at(bits: float) -> float:
        keras.backend.clear_session()
        hypermodel, hp = search.JobHyperModel(job, flags), keras_tuner.HyperParameters()
        hypermodel.sample(hp)
        hp.values["bits"] = bits
        return hypermodel.fit(hp, hypermodel.build(hp))

    store = Results(options.results / "tuning.json")
    found = store.get({"trials": flags.trials}, tuned)
    points = np.geomspace(flags.min_bits, flags.max_bits, 20).round(4).tolist()
    grid = {bits: store.get({"bits": bits}, functools.partial(at, bits)) for bits in points}
    best = min(grid, key=grid.__getitem__)
    rows = [
        ["20-point grid", f"{best:.2f}", f"{grid[best]:.2f}"],
        ["8 trials", f"{found['bits']:.2f}", f"{found['score']:.2f}"],
    ]
    common.print_table(["Search", "Bits", job.loss_name], rows)
    print("Peak memory after each trial, MB:", found["peak_megabytes"])


def thirty_trials() -> dict[str, Any]:
    """A search in a user's own code, where each trial has a new model."""
    import keras_tuner

    from nib_tfp.tuning import CapacityHyperModel

    data, marks = common.images(None, 600).train, []

    def build() -> Any:
        marks.append((time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))
        (model := common.image_mlp()).compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    with tempfile.TemporaryDirectory() as folder:
        tuner = keras_tuner.RandomSearch(CapacityHyperModel(build), "val_loss", 31, directory=folder)
        tuner.search(data.x, data.y, epochs=2, validation_split=0.2, verbose=0)
    times, peaks = np.transpose(marks[1:])
    return {"seconds": np.diff(times).round(1), "peak_megabytes": peaks}


def measure(options: argparse.Namespace) -> None:
    if "memory" in options.only:
        print(Results(options.results / "tuning.json").get({"trials": 30, "own_code": True}, thirty_trials))
    if "vae" in options.only:
        against_a_grid(options)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, ["memory", "vae"]), measure, None)
