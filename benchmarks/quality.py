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


@dataclasses.dataclass(frozen=True)
class Task:
    """A job, and the values that each baseline may try: all lists are equally long."""

    job: Callable[[argparse.Namespace], Any]
    rates: tuple[float, ...] = (0.05, 0.15, 0.5, 1, 2)  # As factors on the job's learning rate.
    decays: tuple[float, ...] = (0.1, 0.5, 1.5, 5, 15)
    #: On the hidden units, and on the inputs.
    dropouts: tuple[tuple[float, float], ...] = ((0.2, 0), (0.5, 0), (0.7, 0), (0.3, 0.2), (0.5, 0.2))


def _vae(options: argparse.Namespace) -> Any:
    data = common.images(None, 200, labelled=False)
    return common.job("mnist_vae", data, prior="capped", width=256, steps=2000, learning_rate=2e-3)


def _convnet(options: argparse.Namespace) -> Any:
    data = common.images(common.source(options, "cifar10"), 5000)
    sizes = {"width": 32, "steps": 6000, "batch_size": 64, "learning_rate": 2e-3}
    return common.job("cifar10_convnet", data, prior="capped", mixed_precision=True, **sizes)


def _images(name: str, rows: int, network: Callable[[float], Any], steps: int, options: argparse.Namespace) -> Any:
    job = common.job("cifar10_convnet", common.images(common.source(options, name), rows), steps=steps, batch_size=64)
    job.plain = network
    return job


def _gru(dropout: float) -> Any:
    """Reads an image row by row."""
    from keras import Input, Sequential, layers

    body = [layers.Reshape((28, 28)), layers.GRU(64, recurrent_dropout=dropout / 2), layers.Dropout(dropout)]
    return Sequential([Input((28, 28, 1)), *body, layers.Dense(10, "softmax")])


def _lenet(dropout: float) -> Any:
    from keras import Input, Sequential, layers

    body = [part for n in (8, 16) for part in (layers.Conv2D(n, 5, activation="relu"), layers.MaxPooling2D())]
    head = [layers.Dropout(dropout / 2), layers.Dense(128, "relu"), layers.Dropout(dropout)]
    return Sequential([Input((28, 28, 1)), *body, layers.Flatten(), *head, layers.Dense(10, "softmax")])


#: With little noise or much data, the baselines do best with little regularization.
_GENTLE: dict[str, Any] = {
    "decays": (0.003, 0.02, 0.1, 0.5, 1.5),
    "dropouts": ((0.02, 0), (0.1, 0), (0.2, 0), (0.4, 0), (0.2, 0.2)),
}
TASKS = {
    "vae": Task(_vae),
    "convnet": Task(_convnet, (0.15, 0.3, 1), (0.3, 0.7, 1.5), ((0.3, 0), (0.45, 0), (0.6, 0))),
    "mlp": Task(functools.partial(_images, "fashion_mnist", 1000, common.image_mlp, 3000)),
    "diabetes": Task(lambda _: common.job("table", common.table("diabetes"))),
    "breast_cancer": Task(lambda _: common.job("table", common.table("breast_cancer"))),
    # No default was chosen on these.
    "gru": Task(functools.partial(_images, "mnist", 1000, _gru, 2000), rates=(0.25, 0.5, 1, 2, 4)),
    "lenet": Task(functools.partial(_images, "fashion_mnist", 2000, _lenet, 2500)),
    "co2": Task(lambda _: common.job("table", common.table("co2", train_size=500)), (0.25, 0.5, 1, 2, 4), **_GENTLE),
    "votes": Task(lambda _: common.job("table", common.table("anes96"))),
    "mnist_30000": Task(functools.partial(_images, "mnist", 30_000, common.image_mlp, 6000), **_GENTLE),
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
        "nib_tfp, fixed bits": ([{"bits": "fixed"}], "best"),
        "nib_tfp": ([{"bits": "learned"}], "best"),
        "nib_tfp, draws only": ([{"bits": "learned"}], "sampled"),
    }


def compare(options: argparse.Namespace) -> None:
    from benchmarks.quality_run import train_and_score
    from train.run.results import Results

    for name in options.only:
        store, job, rows = Results(options.results / f"quality_{name}.json"), TASKS[name].job(options), []

        def result(setting: dict[str, Any], seed: int, store: Results = store, job: Any = job) -> dict[str, Any]:
            return store.get({**setting, "seed": seed}, functools.partial(train_and_score, job, seed, **setting))

        for method, (settings, predictor) in methods(TASKS[name]).items():
            if predictor not in result(settings[0], SEEDS[0]):
                continue
            winner = settings[np.argmin([result(s, SEEDS[0])[predictor]["validation"]["nll"] for s in settings])]
            tests = [result(winner, seed)[predictor]["test"] for seed in SEEDS]
            cells = [common.spread([test[key] for test in tests], 1 if name == "vae" else 3) for key in tests[0]]
            rows.append([method, "{} {}".format(*next(iter(winner.items()))), *cells])
        print(f"### {name}\n")
        common.print_table(["Method", "Chosen", *(key.replace("_", " ") for key in tests[0])], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, TASKS), compare, None)
