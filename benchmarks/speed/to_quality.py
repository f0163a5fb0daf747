"""The time from data to the test NLL of tuned dropout, with tuning and compiling. Run it on an idle machine.

Each method trains in a new process, after its imports. Its clock stops while the test examples are scored, and all get
a temperature from the validation examples. Dropout's time is that of its whole grid.
"""

import argparse
import importlib
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import nib_tfp
from benchmarks import common
from benchmarks.speed.workloads import Workload
from benchmarks.uncertainty.methods import temperature
from models.mlp import build_mlp
from nib_tfp.fitting.rounds import SAFE_PRICE
from train.jobs.supervised import run_model
from train.run import command

#: Training examples, and the width of the two hidden layers. A fifth as many examples validate.
TASKS = {"mnist": (3000, 300), "fashion_mnist": (10_000, 300), "cifar10": (2000, 200)}
_RATES, _EPOCHS, _PATIENCE, _BATCH, _DRAWS = (0.1, 0.2, 0.3, 0.4, 0.5), 40, 5, 100, 16
_LOSS = "sparse_categorical_crossentropy"


class Run:
    def __init__(self, source: str, task: str, target: float) -> None:
        (count, self.width), self.target, self.best = TASKS[task], target, np.inf
        data = common.images(source, count + count // 5)
        x, y = data.train.x.reshape(len(data.train), -1), np.asarray(data.train.y)
        x, test = (part - x[:count].mean(0) for part in (x, data.test.x[:3000].reshape(-1, x.shape[1])))
        self.train, self.validation = (x[:count], y[:count]), (x[count:], y[count:])
        self.test = test, np.asarray(data.test.y)[:3000]
        self.workload = Workload(x.shape[1:], _BATCH, (*[("dense", self.width, "relu")] * 2, ("dense", 10, None)))
        self.start = time.perf_counter()

    def network(self, dropout: float = 0) -> keras.Model:
        return build_mlp(self.workload.input_shape, 10, [self.width] * 2, "relu", "softmax", dropout)

    def batches(self, epoch: int) -> np.ndarray:
        return np.random.default_rng(epoch).permutation(len(self.train[1])).reshape(-1, _BATCH)

    def has_arrived(self, predict: Callable[[np.ndarray], np.ndarray]) -> bool:
        paused = time.perf_counter()
        held, test = (np.log(np.asarray(predict(x)) + 1e-30) for x, _ in (self.validation, self.test))
        loss = nib_tfp.metrics.negative_log_likelihood(self.test[1], temperature(held, self.validation[1])(test))
        self.best, self.start = min(self.best, loss), self.start + time.perf_counter() - paused
        return self.best <= self.target


def dropout(run: Run) -> None:
    tried = []
    for rate in _RATES:
        (model := run.network(rate)).compile("adam", _LOSS, jit_compile=True, steps_per_execution=len(run.batches(0)))
        stop = keras.callbacks.EarlyStopping(patience=_PATIENCE, restore_best_weights=True)
        model.fit(*run.train, _BATCH, _EPOCHS, 0, [stop], validation_data=run.validation)
        tried.append((stop.best, model))
    run.has_arrived(min(tried, key=lambda pair: pair[0])[1])


def ours(run: Run) -> None:
    (model := nib_tfp.bottleneck(run.network())).compile("adam", _LOSS, steps_per_execution=len(run.batches(0)))

    def check(epoch: int, logs: Any) -> None:
        model.stop_training = run.has_arrived(lambda x: run_model(model, x, _DRAWS))

    model.fit(
        *run.train,
        _BATCH,
        _EPOCHS,
        0,
        [keras.callbacks.LambdaCallback(on_epoch_end=check)],
        validation_data=run.validation,
    )


def tfp(run: Run) -> None:
    """Its fastest layers for a dense network, with the KL at our price, since the whole KL underfits."""
    import tensorflow as tf
    import tf_keras

    from benchmarks.speed.in_keras import tfp_network

    forward, layers = tfp_network(run.workload, "LocalReparameterization", learned=False)
    variables, optimizer = [v for layer in layers for v in layer.trainable_variables], tf_keras.optimizers.legacy.Adam()

    @tf.function(jit_compile=True, autograph=False)
    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, forward(x)[0]))
            loss += SAFE_PRICE * sum(term for layer in layers for term in layer.losses) / len(run.train[1])
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    draw = tf.function(lambda x: tf.nn.softmax(forward(x)[0]), autograph=False)
    for epoch in range(_EPOCHS):
        for rows in run.batches(epoch):
            step(run.train[0][rows], run.train[1][rows])
        if run.has_arrived(lambda x: np.mean([draw(x) for _ in range(_DRAWS)], 0)):
            return


def bayesian_torch(run: Run) -> None:
    import torch

    from benchmarks.speed.in_torch import network

    forward, layers = network(run.workload, "Reparameterization")
    optimizer, (x, y) = torch.optim.Adam(layers.parameters(), fused=True), map(torch.from_numpy, run.train)
    draw = torch.no_grad()(lambda x: forward(torch.from_numpy(x))[0].softmax(-1).numpy())
    for epoch in range(_EPOCHS):
        for rows in run.batches(epoch):
            optimizer.zero_grad()
            kl = sum(layer.kl_loss() for layer in layers) / _BATCH  # As its own examples weight it.
            (torch.nn.functional.cross_entropy(forward(x[rows])[0], y[rows].long()) + kl).backward()
            optimizer.step()
        if run.has_arrived(lambda x: np.mean([draw(x) for _ in range(_DRAWS)], 0)):
            return


#: Each method, and what it imports before its clock starts.
METHODS = {
    "dropout": (dropout, ()),
    "nib_tfp": (ours, ()),
    "TFP": (tfp, ("tf_keras", "tensorflow_probability.python.layers")),
    "bayesian-torch": (bayesian_torch, ("bayesian_torch.layers", "torch._dynamo")),
}


def _timed(method: str, source: str, task: str, target: float) -> dict[str, Any]:
    train, modules = METHODS[method]
    for module in modules:
        importlib.import_module(module)
    keras.utils.set_random_seed(0)
    train(run := Run(source, task, target))
    return {"seconds": time.perf_counter() - run.start, "nll": run.best, "arrived": bool(run.best <= target)}


def measure(options: argparse.Namespace) -> None:
    for task in options.only:
        found: dict[str, dict[str, Any]] = {}
        for method in METHODS:
            target = found["dropout"]["nll"] if found else np.inf
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found[method] = pool.apply(_timed, (method, common.source(options, task), task, target))
        common.store(options.results / "speed.json", f"to_quality_{task}", found)
        rows = [[name, f"{r['seconds']:.1f}", f"{r['nll']:.3f}", r["arrived"]] for name, r in found.items()]
        common.print_table([task, "Seconds", "Best test NLL", "Arrived"], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, TASKS), measure, None)
