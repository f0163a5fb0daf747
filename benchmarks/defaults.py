"""What `bottleneck(model)` gives with nothing tuned, beside the plain model trained equally long by plain `fit`."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import common
from train.run import command

Scores = dict[str, float]


def _pair(
    options: argparse.Namespace,
    build: Callable[[], Any],
    loss: str,
    x: Any,
    y: Any,
    epochs: int,
    seed: int,
    batch_size: int = 32,
) -> list[Any]:
    """Returns the plain model and its converted copy, each trained with Adam's defaults."""
    import keras

    import nib_tfp
    from nib_tfp.fitting.xla import suits_xla

    keras.utils.set_random_seed(seed)
    models = [plain := build(), nib_tfp.bottleneck(plain, options.bits)]
    for model in models:
        model.compile("adam", loss, jit_compile=suits_xla(model), steps_per_execution=16)
        model.fit(x, y, batch_size, epochs, verbose=0)
    return models


def _classify(
    options: argparse.Namespace,
    build: Callable[[], Any],
    arrays: list[np.ndarray],
    epochs: int,
    seed: int,
    batch_size: int = 32,
) -> Scores:
    from train.jobs.supervised import run_model, scores

    plain, noisy = _pair(
        options, build, "sparse_categorical_crossentropy", arrays[0], arrays[1], epochs, seed, batch_size
    )
    predictors = {"plain": (plain, 0), "mean weights": (noisy, 0), "16 draws": (noisy, 16)}
    found = {name: scores(run_model(model, arrays[2], draws), arrays[3]) for name, (model, draws) in predictors.items()}
    return {f"{key}, {name}": found[name][key] for key in ("nll", "accuracy") for name in found}


def _arrays(options: argparse.Namespace, name: str, train_size: int, scale: float = 1) -> list[Any]:
    data = common.images(common.source(options, name), train_size)
    return [scale * data.train.x, data.train.y, scale * data.test.x, data.test.y]


def mlp(options: argparse.Namespace, seed: int, scale: float = 1) -> Scores:
    return _classify(options, common.image_mlp, _arrays(options, "fashion_mnist", 1000, scale), 60, seed)


def convnet(options: argparse.Namespace, seed: int) -> Scores:
    from models.convnet import build_convnet

    return _classify(
        options,
        lambda: build_convnet(width=32, output_activation="softmax"),
        _arrays(options, "cifar10", 5000),
        40,
        seed,
        64,
    )


def recurrent(options: argparse.Namespace, seed: int) -> Scores:
    import keras

    def build() -> keras.Model:
        return keras.Sequential([keras.Input((30, 5)), keras.layers.GRU(64), keras.layers.Dense(2, "softmax")])

    return _classify(options, build, common.gunpoint(), 400, seed, 16)


def regression(options: argparse.Namespace, seed: int) -> Scores:
    """Diabetes progression, with its targets near 150 left as they are. Neither model sees held-out rows."""
    import nib_tfp
    from models.mlp import build_mlp

    data = common.table("diabetes", seed)
    standard = lambda rows: ((rows - data.train.x.mean()) / data.train.x.std()).to_numpy("float32")  # noqa: E731
    x, y = standard(data.train.x), np.asarray(data.train.y)
    new_x = np.concatenate([standard(split.x) for split in (data.validation, data.test)])
    new_y = np.concatenate([np.asarray(split.y) for split in (data.validation, data.test)])[:, None]
    plain, noisy = _pair(options, lambda: build_mlp((10,), 1), "mse", x, y, 200, seed)
    guesses = {"plain": plain(new_x).numpy(), "32 draws": nib_tfp.predict(noisy, new_x, seed=0).mean}
    return {f"rmse, {name}": np.sqrt(np.mean((new_y - mean) ** 2)) for name, mean in guesses.items()}


def without_validation(options: argparse.Namespace, seed: int) -> Scores:
    """The MLP on Fashion-MNIST at each size, for about as long as suits the plain network, and for longer."""
    found: Scores = {}
    for rows, lengths in {100: (10, 100), 1000: (10, 50), 10_000: (5, 20), 60_000: (3, 10)}.items():
        data = common.images(common.source(options, "fashion_mnist"), rows)
        # Of all 60,000 images, the reader would keep some for validation.
        x, y = (np.concatenate([getattr(split, name) for split in (data.train, data.validation)]) for name in "xy")
        for epochs in lengths:
            scores = _classify(
                options, common.image_mlp, [x[:rows], y[:rows], data.test.x, np.asarray(data.test.y)], epochs, seed
            )
            found |= {f"{rows} rows, {epochs} epochs, {name}": scores[name] for name in scores if "nll" in name}
    return found


def parabola(options: argparse.Namespace, seed: int) -> Scores:
    """y = 2x² + 2 + N(0, 1) at 256 points with 1 < |x| < 4: the RMSE against the curve without noise."""
    import nib_tfp
    from models.mlp import build_mlp

    random = np.random.default_rng(seed)
    x, grid = (random.uniform(1, 4, (n, 1)) * random.choice([-1, 1], (n, 1)) for n in (256, 2000))
    y = 2 * x**2 + 2 + random.normal(size=x.shape)
    plain, noisy = _pair(options, lambda: build_mlp((1,), 1, (64, 64)), "mse", x, y, 300, seed)
    guesses = {"plain": plain(grid), "mean weights": noisy(grid), "32 draws": nib_tfp.predict(noisy, grid, seed=0).mean}
    return {f"rmse, {name}": np.sqrt(np.mean((np.array(g) - 2 * grid**2 - 2) ** 2)) for name, g in guesses.items()}


def fine_tuning(options: argparse.Namespace, seed: int) -> Scores:
    """A backbone trained on MNIST's digits 0 to 4, with a fresh head trained on 200 of the digits 5 to 9."""
    import keras

    x, y, test_x, test_y = _arrays(options, "mnist", 10_000)
    backbone = common.image_mlp()
    backbone.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
    backbone.fit(x[y < 5], y[y < 5], 64, 5, verbose=0)

    def build() -> keras.Model:
        return keras.Sequential([keras.Input((28, 28, 1)), *backbone.layers[:-1], keras.layers.Dense(5, "softmax")])

    return _classify(
        options, build, [x[y > 4][:200], y[y > 4][:200] - 5, test_x[test_y > 4], test_y[test_y > 4] - 5], 100, seed
    )


def resnet(options: argparse.Namespace, seed: int) -> Scores:
    """The time to convert ResNet50, and its loss as it then learns 4 images by heart."""
    import keras

    import nib_tfp

    model = keras.applications.ResNet50(weights=None)
    start = time.perf_counter()
    noisy = nib_tfp.bottleneck(model, options.bits)
    seconds = time.perf_counter() - start
    x, y = _arrays(options, "cifar10", 5000)[:2]
    noisy.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy")
    losses = noisy.fit(keras.ops.image.resize(x[:4], (224, 224)).numpy(), y[:4], epochs=10, verbose=0).history["loss"]
    return {"seconds to convert": seconds, "first loss": losses[0], "loss at step 10": losses[-1]}


#: Each part, and how many seeds it gets.
PARTS: dict[str, tuple[Callable[[argparse.Namespace, int], Scores], int]] = {
    "mlp": (mlp, 3),
    "mlp_0_to_255": (functools.partial(mlp, scale=255), 3),
    "convnet": (convnet, 1),
    "recurrent": (recurrent, 3),
    "regression": (regression, 5),
    "parabola": (parabola, 3),
    "without_validation": (without_validation, 1),
    "fine_tuning": (fine_tuning, 3),
    "resnet": (resnet, 1),
}


def measure(options: argparse.Namespace) -> None:
    from train.run.results import Results

    store = Results(options.results / "defaults.json")
    for name in options.only:
        part, seeds = PARTS[name]
        key = {"part": name, "bits": "learned" if options.bits is None else "fixed"}
        runs = [store.get({**key, "seed": seed}, functools.partial(part, options, seed)) for seed in range(seeds)]
        common.print_table(
            [name, f"{seeds} seeds"], [[key, common.spread([run[key] for run in runs])] for key in runs[0]]
        )


if __name__ == "__main__":
    parser = common.parser(__doc__, PARTS)
    parser.add_argument("--fixed-bits", dest="bits", action="store_const", const={}, help="convert with bits={}")
    command.execute(parser, measure, None)
