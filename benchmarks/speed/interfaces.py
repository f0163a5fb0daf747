"""The other calls that users make, each as a function to time."""

import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import nib_tfp
from benchmarks.speed.networks import compile_model, network
from benchmarks.speed.workloads import Workload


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
