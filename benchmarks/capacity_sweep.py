"""The first paper's convnet at full size against capacity, by plain `fit` on any backend. It needs a GPU."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os

import numpy as np

from benchmarks import common

BITS = (1, 2, 2.5, 3, 3.5, 4, 5, 6, 8)
_IMAGES, _SCORED, _BATCH = 5000, 2000, 64


def train_and_score(source: str, bits: float, seed: int, steps: int) -> dict[str, float]:
    """Returns the log-likelihood and accuracy of one draw, averaged over four, after training under Eq. 7."""
    import keras

    import nib_tfp
    from models.convnet import build_convnet

    with np.load(source) as file:
        x, y = file["x_train"][:_IMAGES] / np.float32(255), file["y_train"][:_IMAGES].astype("int32")
        test = file["x_test"][:_SCORED] / np.float32(255), file["y_test"][:_SCORED]
    keras.utils.set_random_seed(seed)
    plain = build_convnet(output_activation="softmax")
    model = nib_tfp.bottleneck(plain, bits, prior="gaussian", prior_scale=0.35, train_size=_IMAGES)
    rate = keras.optimizers.schedules.CosineDecay(1e-3, steps)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    on_device, random = keras.ops.convert_to_tensor(x), np.random.default_rng(seed)
    order = np.concatenate([random.permutation(_IMAGES) for _ in range(steps * _BATCH // _IMAGES + 1)])
    batches = order[: steps * _BATCH].reshape(steps, _BATCH)
    model.fit(((keras.ops.take(on_device, rows, axis=0), y[rows]) for rows in batches), shuffle=False, verbose=0)
    scores = {}
    for name, (images, labels) in {"train": (x[:_SCORED], y[:_SCORED]), "test": test}.items():
        draws = [nib_tfp.predict(model, images, 1, draw, 250).mean for draw in range(4)]
        scores[name] = -float(np.mean([nib_tfp.metrics.negative_log_likelihood(labels, p) for p in draws]))
        scores[f"{name}_accuracy"] = float(np.mean([nib_tfp.metrics.accuracy(labels, p) for p in draws]))
    return scores


def _stored_run(options: argparse.Namespace, bits: float, seed: int) -> dict[str, float]:
    from train.run.results import Results

    settings = {"bits": bits, "seed": seed, "steps": options.steps}
    run = functools.partial(train_and_score, common.source(options, "cifar10"), **settings)
    return Results(options.results / "capacity_sweep.json").get(settings, run)


def main() -> None:
    parser = common.parser(__doc__, map(str, BITS))
    parser.add_argument("--seeds", type=int, default=3, help="runs at each capacity")
    parser.add_argument("--steps", type=int, default=20_000, help="training steps of each run")
    parser.add_argument("--workers", type=int, default=9, help="runs that share the device at a time")
    options = parser.parse_args()
    if not options.data_dir:
        parser.error("pass --data-dir, a folder with cifar10.npz")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with concurrent.futures.ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        seeds = [
            {bits: pool.submit(_stored_run, options, float(bits), seed) for bits in options.only}
            for seed in range(options.seeds)
        ]
    runs = {bits: [seed[bits].result() for seed in seeds] for bits in options.only}
    names = list(next(iter(runs.values()))[0])
    rows = [[bits, *(common.spread([run[name] for run in found]) for name in names)] for bits, found in runs.items()]
    common.print_table(["Bits", *names], rows)


if __name__ == "__main__":
    main()
