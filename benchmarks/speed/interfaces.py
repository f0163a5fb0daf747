"""The other calls that users make, each as a function to time."""

import dataclasses
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import nib_tfp
from benchmarks.speed.networks import compile_model, network
from benchmarks.speed.workloads import Workload
from nib_tfp.convert import distillation


def fit(workload: Workload, noise: str, steps: int, **settings: Any) -> Callable[[], Any]:
    model, (x, y) = compile_model(network(workload, noise), **settings), workload.data(steps * workload.batch_size)
    return lambda: model.fit(x, None if workload.is_vae else y, workload.batch_size, verbose=0)


def served(workload: Workload, noise: str) -> Callable[[], Any]:
    x = tf.constant(workload.data(256)[0])
    with tempfile.TemporaryDirectory() as folder:
        if noise == "plain":
            network(workload).export(folder, verbose=False)
        else:
            nib_tfp.export(network(workload, noise), folder)
        loaded = tf.saved_model.load(folder)
    return lambda: loaded.serve(x).numpy()


def library_call(workload: Workload, name: str) -> Callable[[], Any]:
    plain, folder = network(workload), tempfile.TemporaryDirectory()
    nib_tfp.export(noisy := nib_tfp.bottleneck(plain), folder.name)
    return {
        "bottleneck": lambda: nib_tfp.bottleneck(plain),
        "export": lambda: nib_tfp.export(noisy, folder.name, overwrite=True),
        "load": lambda: nib_tfp.load(folder.name),
    }[name]


def scaled_prediction(workload: Workload, examples: int = 512, draws: int = 16, width: int = 128) -> Callable[[], Any]:
    layers = (("dense", width, "relu"), ("dense", 10, None))
    model: keras.Model = compile_model(network(dataclasses.replace(workload, layers=layers), "ours"))
    x = workload.data(examples)[0]
    return lambda: nib_tfp.predict(model, x, draws)


def new_rows(workload: Workload) -> Callable[[], Any]:
    """`predict` with its calibration, for another number of rows up to 200 at each call."""
    model, (x, y) = compile_model(network(workload, "priced")), workload.data(400)
    model.fit(x, y, validation_split=0.3, verbose=0)
    counts = itertools.cycle(range(1, 201))
    return lambda: nib_tfp.predict(model, x[: next(counts)])


def new_lengths(middle: str, noise: str) -> Callable[[], Any]:
    """A step without XLA on 32 sequences, with another length from 20 to 99 at each call."""
    layer = keras.layers.LSTM(64) if middle == "lstm" else keras.layers.GlobalAveragePooling1D()
    parts = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(5000, 32), layer, keras.layers.Dense(2)]
    model = keras.Sequential(parts) if noise == "plain" else nib_tfp.bottleneck(keras.Sequential(parts))
    compile_model(model, jit_compile=False)
    ids, lengths = np.random.default_rng(0).integers(5000, size=(32, 99), dtype="int32"), itertools.count(0, 37)
    return lambda: model.train_on_batch(ids[:, : 20 + next(lengths) % 80], ids[:, 0] % 2)


def distilled(workload: Workload, examples: int) -> Callable[[], Any]:
    x = workload.data(examples)[0]
    stock = nib_tfp.strip(compile_model(network(workload, "ours")), distill=distillation.Request(x, 1000))
    run = tf.function(lambda x: tf.nn.softmax(stock(x)), autograph=False)
    return lambda: run(x).numpy()


def estimator(rows: int) -> Callable[[], Any]:
    x = np.random.default_rng(0).normal(size=(rows, 31))
    return lambda: nib_tfp.NIBRegressor().fit(x[:, 1:], x[:, 0] + x[:, 1] * x[:, 2])


def trained_call(workload: Workload, name: str, examples: int) -> Callable[[], Any]:
    model, (x, y) = compile_model(network(workload, "priced")), workload.data(2 * examples)
    model.fit(x[:examples], y[:examples], validation_data=(x[-500:], y[-500:]), verbose=0)
    code = nib_tfp.compress(model, size=2000, verbose=False)
    return {
        "sets and novelty": lambda: (found := nib_tfp.predict(model, x[:examples])).sets(0.9) & found.novelty.any(),
        "calibrate": lambda: nib_tfp.calibrate(model, x[examples:], y[examples:]),
        "compress": lambda: nib_tfp.compress(model, size=2000, verbose=False),
        "certify": lambda: nib_tfp.certify(code, x[:examples], y[:examples]),
    }[name]
