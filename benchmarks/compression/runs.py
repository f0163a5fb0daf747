"""One measurement each: a code of ours, a plain network through the peers, and the coder alone."""

import argparse
import resource
import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

import nib_tfp
from benchmarks import common
from benchmarks.compression import peers
from models.mlp import build_mlp
from models.tiny import build_tiny
from nib_tfp import loop
from nib_tfp.coding.trellis import Trellis
from train.data.dataset import Data

_LOSS = "sparse_categorical_crossentropy"


def network(name: str | Sequence[int], data: Data) -> keras.Model:
    keras.utils.set_random_seed(0)
    shape = data.train.x.shape[1:]
    if name == "784-300-100-10":
        return build_mlp(shape, 10, (300, 100), output_activation="softmax")
    if not isinstance(name, str):
        return build_tiny(shape, 10, name)
    # LeNet-5 in Caffe's form, with 431,080 weights, as in the published results.
    body = [part for n in (20, 50) for part in (layers.Conv2D(n, 5), layers.MaxPooling2D(), layers.ReLU())]
    return keras.Sequential(
        [keras.Input(shape), *body, layers.Flatten(), layers.Dense(500, "relu"), layers.Dense(10, "softmax")]
    )


def training_rows(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Returns all images outside the test set, and a copy of each that is shifted by a pixel."""
    x, y = (np.concatenate([getattr(split, name) for split in (data.train, data.validation)]) for name in "xy")
    padded, shifted = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), np.empty_like(x)
    moves = np.random.default_rng(0).integers(4, size=len(x))
    for move, (top, left) in enumerate([(0, 1), (1, 0), (1, 2), (2, 1)]):
        shifted[moves == move] = padded[moves == move, top : top + x.shape[1], left : left + x.shape[2]]
    return np.concatenate([x, shifted]), np.concatenate([y, y])


def ours(options: argparse.Namespace, task: str, name: Any, size: int, steps: int) -> dict[str, Any]:
    data = common.images(common.source(options, task), None)
    (model := network(name, data)).compile(loss=_LOSS)
    start = time.perf_counter()
    code = nib_tfp.compress(model, *training_rows(data), size=size, steps=steps, seed=0, verbose=False)
    seconds = time.perf_counter() - start
    content = code.file({"classes": data.classes, "image_shape": data.test.x.shape[1:], "settings": {}})
    if options.files:
        (options.files / f"{task}_{model.count_params()}_{size}.nib").write_bytes(content)
    return {"bytes": len(code.data), "file": len(content), "error": peers.error(code.model, data), "seconds": seconds}


def others(options: argparse.Namespace, task: str, name: Any, steps: int) -> dict[str, Any]:
    data = common.images(common.source(options, task), None)
    model, schedule = network(name, data), loop.Schedule(steps, 64, 5e-3)
    loop.compile_for(model, _LOSS, schedule)
    loop.fit(model, *training_rows(data), schedule)
    coded = {"NNCodec": peers.nncodec(model, data, options.nncodec), "TensorFlow Lite": peers.lite(model, data)}
    return {"error": peers.error(model, data), **coded}


def vae(size: int | None, rows: str) -> dict[str, Any]:
    """Codes the zoo's VAE with "no data", with its own "images", or with those and "samples" that it draws itself."""
    noisy, data = nib_tfp.load("saved_models/vae_2bit"), common.images(None, 200, labelled=False)
    random = np.random.default_rng(0)
    chances = nib_tfp.strip(noisy).get_layer("decoder")(random.normal(size=(5000, 2)))
    samples = np.concatenate([data.train.x, random.random(chances.shape) < chances.numpy()], dtype="float32")
    x = {"no data": None, "images": data.train.x, "samples": samples}[rows]
    code = nib_tfp.compress(noisy, x, size=size, seed=0, verbose=False)
    elbo = nib_tfp.VAE.from_stock(code.model, noisy.settings()).elbo(data.test.x).mean()
    return {"bytes": len(code.data), "file": len(code.file()), "elbo": elbo}


def coder(rate: float) -> dict[str, Any]:
    values = np.random.default_rng(0).normal(size=10**6)
    trellis = Trellis(len(values), int(rate * len(values)))
    start = time.perf_counter()
    bits = trellis.encode(values / trellis.scale_for(1))
    middle = time.perf_counter()
    decoded = trellis.decode(bits).astype(float)
    speeds = {"encoded a second": 1e6 / (middle - start), "decoded a second": 1e6 / (time.perf_counter() - middle)}
    return {"share of the limit": -np.log2(1 - np.corrcoef(values, decoded)[0, 1] ** 2) / 2 / rate, **speeds}


def large() -> dict[str, Any]:
    """11 million weights at 2 bits, from a noisy model to its code and back. Run it alone, for the memory's sake."""
    noisy = nib_tfp.bottleneck(build_mlp((1024,), 10, (2048, 2048, 2300)), bits=2)
    start = time.perf_counter()
    code = nib_tfp.compress(noisy, verbose=False)
    middle = time.perf_counter()
    weights = code.model.count_params()
    seconds = {"seconds to compress": middle - start, "seconds to decompress": time.perf_counter() - middle}
    return {"weights": weights, **seconds, "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}
