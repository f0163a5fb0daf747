"""Compares intervals, sets, likelihoods and novelty with MAPIE, an ensemble, Monte Carlo dropout and Laplace."""

import argparse
import dataclasses
import functools
import time
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.uncertainty import tasks
from train.run import command

SPLITS = 3
_COLUMNS = ("nll", "coverage", "fifths", "size", "auroc", "flagged", "training_seconds", "predicting_seconds")


def run(options: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    import keras
    from sklearn.metrics import roc_auc_score

    from benchmarks.uncertainty import methods

    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    task, found, first = tasks.task(options, name, seed), {}, None
    x, y = task.test
    for method in methods.trained(task):
        method.guess(x)
        start, guess = time.perf_counter(), method.guess(x)
        scores = {"training_seconds": method.seconds, "predicting_seconds": time.perf_counter() - start}
        first = first or guess
        if task.is_regression and guess.variance is None:  # A distilled network gives only the mean.
            guess = dataclasses.replace(guess, variance=first.variance)
        scores |= {"nll": methods.nll(guess, y), **_regions(guess, y)}
        if task.unfamiliar is not None:
            pairs = zip(guess.doubts, method.guess(task.unfamiliar).doubts, strict=True)
            is_new = np.arange(len(x) + len(task.unfamiliar)) >= len(x)
            scores["auroc"] = max(roc_auc_score(is_new, np.concatenate(pair)) for pair in pairs)
        found[method.name] = scores | ({"flagged": np.mean(guess.doubts[0] > 1)} if guess is first else {})
    return found


def _regions(guess: Any, y: np.ndarray) -> dict[str, Any]:
    """Returns the size that covers exactly 90% of the test rows, and the coverage of a method's own regions."""
    if guess.variance is None:
        size = np.mean(np.sum(guess.mean >= np.quantile(guess.mean[np.arange(len(y)), y], 0.1), 1))
        order = np.argsort(guess.mean.max(1))
    else:
        spread, order = np.sqrt(guess.variance), np.argsort(guess.mean[:, 0])
        size = 2 * spread.mean() * np.quantile(np.abs(y[:, None] - guess.mean) / spread, 0.9)
    if (regions := guess.regions) is None:
        return {"size": size}
    hits = (
        regions[np.arange(len(y)), y] if guess.variance is None else (regions[0][:, 0] <= y) & (y <= regions[1][:, 0])
    )
    return {"size": size, "coverage": hits.mean(), "fifths": [part.mean() for part in np.array_split(hits[order], 5)]}


def compare(options: argparse.Namespace) -> None:
    from train.run.results import Results

    for name in options.only:
        store, seeds = Results(options.results / "uncertainty.json"), range(1 if name in tasks.PAIRS else SPLITS)
        runs = [store.get({"data": name, "split": s}, functools.partial(run, options, name, s)) for s in seeds]
        keys = [key for key in _COLUMNS if key in runs[0]["nib_tfp"]]
        rows = [
            [method, *(f"{np.mean([r[method][k] for r in runs], 0).min():.3f}" if k in scores else "" for k in keys)]
            for method, scores in runs[0].items()
        ]
        print(f"### {name}\n")
        common.print_table(["Method", *(key.replace("fifths", "worst fifth").replace("_", " ") for key in keys)], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, [*tasks.NAMES, *tasks.PAIRS]), compare, None)
