"""Compares the noise with other regularizers: the same tuning budget on validation data, then three seeds each."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import common
from train.run import command

SEEDS = (0, 1, 2)
_BOTH = "nib_tfp with dropout 0.1"


@dataclasses.dataclass(frozen=True)
class Task:
    """A job, and the values that each method may try: all lists are equally long."""

    job: Callable[[argparse.Namespace], Any]
    rates: tuple[float, ...]  # As factors on the job's learning rate.
    decays: tuple[float, ...]
    dropouts: tuple[tuple[float, float], ...]  # On the hidden units, and on the inputs.
    capacities: tuple[float, ...]  # As factors on the default total.
    skipped: tuple[str, ...] = ()


def _small(job: Callable[[argparse.Namespace], Any]) -> Task:
    dropouts = ((0.2, 0), (0.5, 0), (0.7, 0), (0.3, 0.2), (0.5, 0.2))
    return Task(job, (0.05, 0.15, 0.5, 1, 2), (0.1, 0.5, 1.5, 5, 15), dropouts, (0.5, 0.7, 0.85, 1, 1.5))


def _vae(options: argparse.Namespace) -> Any:
    data = common.images(None, 200, labelled=False)
    return common.job("mnist_vae", data, prior="capped", width=256, steps=2000, learning_rate=2e-3)


def _mlp(options: argparse.Namespace) -> Any:
    from models.mlp import build_mlp

    job = common.job(
        "cifar10_convnet", common.images(common.source(options, "fashion_mnist"), 1000), steps=3000, batch_size=64
    )
    job.plain = lambda dropout=0.0: build_mlp((28, 28, 1), 10, output_activation="softmax", dropout=dropout)
    return job


def _convnet(options: argparse.Namespace) -> Any:
    data = common.images(common.source(options, "cifar10"), 5000)
    sizes = {"width": 32, "steps": 6000, "batch_size": 64, "learning_rate": 2e-3}
    return common.job("cifar10_convnet", data, prior="capped", mixed_precision=True, **sizes)


TASKS = {
    "vae": _small(_vae),
    "convnet": Task(
        _convnet, (0.15, 0.3, 1), (0.3, 0.7, 1.5), ((0.3, 0), (0.45, 0), (0.6, 0)), (0.75, 1, 1.25), (_BOTH,)
    ),
    "mlp": _small(_mlp),
    "diabetes": _small(lambda _: common.job("table", common.table("diabetes"))),
    "breast_cancer": _small(lambda _: common.job("table", common.table("breast_cancer"))),
}


def methods(task: Task) -> dict[str, tuple[list[dict[str, Any]], str]]:
    """Returns each method's candidate settings, and which of a run's predictors it uses."""
    rates, dropouts = [{"rate": rate} for rate in task.rates], [{"dropout": pair} for pair in task.dropouts]
    return {
        "no regularizer": (rates, "last"),
        "early stopping": (rates, "best"),
        "weight decay": ([{"decay": decay} for decay in task.decays], "best"),
        "dropout": (dropouts, "best"),
        "Monte Carlo dropout": (dropouts, "sampled"),
        "nib_tfp, tuned": ([{"capacity": factor} for factor in task.capacities], "best"),
        "nib_tfp, default": ([{"capacity": 1}], "best"),
        "nib_tfp, default, draws only": ([{"capacity": 1}], "sampled"),
        _BOTH: ([{"capacity": 1, "dropout": (0.1, 0)}], "best"),
    }


def compare(options: argparse.Namespace) -> None:
    from benchmarks.quality_run import train_and_score
    from train.run.results import Results

    for name in options.only:
        store, job, rows = Results(options.results / f"quality_{name}.json"), TASKS[name].job(options), []

        def result(setting: dict[str, Any], seed: int, store: Results = store, job: Any = job) -> dict[str, Any]:
            return store.get({**setting, "seed": seed}, functools.partial(train_and_score, job, seed, **setting))

        for method, (settings, predictor) in methods(TASKS[name]).items():
            if method in TASKS[name].skipped or predictor not in result(settings[0], SEEDS[0]):
                continue
            winner = settings[np.argmin([result(s, SEEDS[0])[predictor]["validation"]["nll"] for s in settings])]
            tests = [result(winner, seed)[predictor]["test"] for seed in SEEDS]
            cells = [common.spread([test[key] for test in tests], 1 if name == "vae" else 3) for key in tests[0]]
            rows.append([method, "{} {}".format(*next(iter(winner.items()))), *cells])
        print(f"### {name}\n")
        common.print_table(["Method", "Chosen", *(key.replace("_", " ") for key in tests[0])], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, TASKS), compare, None)
