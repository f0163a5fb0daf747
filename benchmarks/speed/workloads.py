"""The networks that are timed, described once for every library."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    """A chain of layers, each a kind and its sizes. A chain with a "latent" is a VAE; the others classify."""

    input_shape: tuple[int, ...]
    batch_size: int
    layers: tuple[tuple[Any, ...], ...]
    #: Whether the peers can build it: they have dense layers and convolutions.
    for_peers: bool = True

    @property
    def is_vae(self) -> bool:
        return ("latent",) in self.layers

    def data(self, examples: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        random, shape = np.random.default_rng(0), (examples or self.batch_size, *self.input_shape)
        labels = random.integers(2, size=shape[0], dtype="int32")
        if self.layers[0][0] == "embedding":
            return random.integers(self.layers[0][1], size=shape, dtype="int32"), labels
        return (random.random(shape).round() if self.is_vae else random.random(shape)).astype("float32"), labels


def _dense(*widths: int) -> tuple[tuple[Any, ...], ...]:
    return (*(("dense", width, "relu") for width in widths[:-1]), ("dense", widths[-1], None))


def _convnet(width: int) -> tuple[tuple[Any, ...], ...]:
    return (*(("conv", width, 1 + i % 2) for i in range(6)), ("flatten",), *_dense(10))


WORKLOADS = {
    "vae": Workload((784,), 100, (*_dense(256, 256, 4), ("latent",), *_dense(256, 256, 784))),
    "convnet": Workload((32, 32, 3), 64, _convnet(128)),
    "table_mlp": Workload((20,), 32, _dense(64, 64, 2)),
    "wide_mlp": Workload((784,), 64, _dense(4096, 4096, 10)),
    "recurrent": Workload((50, 16), 32, (("lstm", 128), *_dense(2)), False),
    "attention": Workload((64, 128), 32, (("attention", 4, 32), ("flatten",), *_dense(2)), False),
    "embedding": Workload((32,), 256, (("embedding", 100_000, 64), ("flatten",), *_dense(2)), False),
    "mlp_batch_8": Workload((300,), 8, _dense(700, 700, 7), False),
    "mlp_batch_1024": Workload((300,), 1024, _dense(700, 700, 7), False),
    "convnet_48px": Workload((48, 48, 1), 16, _convnet(48), False),
    # These shapes played no part in tuning.
    "mlp_batch_200": Workload((1000,), 200, _dense(384, 384, 384, 20), False),
    "convnet_64px": Workload((64, 64, 3), 24, _convnet(96), False),
}
