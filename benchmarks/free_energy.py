"""Measures the free-energy theory and pruning."""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import optimize

from benchmarks import common
from models.mlp import build_mlp
from nib_tfp import free_energy
from train.plots.free_energy import teacher_data

#: The true widths of the final teachers, with seeds from 100. Settings were chosen on seeds below 100.
TEACHERS = [
    (3, 2, 1),
    (4, 3, 1),
    (5, 4, 1),
    (6, 5, 1),
    (4, 3, 2),
    (8, 4, 3),
    (2, 2, 1),
    (10, 3, 1),
    (4, 3, 2, 1),
    (5, 3, 3, 2),
]


def connected_graph(widths: Sequence[int], true: Sequence[int], bias: bool) -> tuple[list[Any], list[Any]]:
    """Returns the edges of a fully connected network, in the order of its kernels, and the true ones."""
    edges = [
        ((i, a) if a < widths[i] else ("one", i), (i + 1, b))
        for i in range(len(widths) - 1)
        for a, b in itertools.product(range(widths[i] + bias), range(widths[i + 1]))
    ]
    return edges, [edge for edge in edges if all(i == "one" or unit < true[int(i)] for i, unit in edge)]


def all_paths_program(edges: list[Any], true: list[Any]) -> tuple[np.ndarray, float]:
    """Returns the paper's constraints, a row for each path with a redundant weight, and their least Σα."""

    def onward(node: Any) -> list[list[Any]]:
        return [[edge, *rest] for edge in edges if edge[0] == node for rest in onward(edge[1])] or [[]]

    inputs = {tail for tail, _ in edges} - {head for _, head in edges}
    paths = {frozenset(path).difference(true) for node in inputs for path in onward(node)} - {frozenset()}
    rows = np.array([[edge in path for edge in edges] for path in paths], float).reshape(-1, len(edges))
    bounds = [(int(edge in true), 1) for edge in edges]
    return rows, optimize.linprog(np.ones(len(edges)), -rows, -np.ones(len(rows)), bounds=bounds).fun


def theory(_: argparse.Namespace) -> dict[str, Any]:
    random, equal, tried = np.random.default_rng(100), 0, 500
    for _trial in range(tried):
        widths = random.integers(1, 6, random.integers(2, 6)).tolist()
        layout = (widths, [*random.integers(1, np.add(widths[:-1], 1)).tolist(), widths[-1]], bool(random.integers(2)))
        graph = connected_graph(*layout)
        ours = [free_energy.learning_coefficient(*layout), free_energy.graph_exponents(*graph).learning_coefficient]
        equal += np.allclose(ours, all_paths_program(*graph)[1])
    timed: dict[str, tuple[list[int], list[int]]] = {
        "784-300-100-10": ([784, 300, 100, 10], [400, 50, 20, 10]),
        "50 x 1000, half true": ([1000] * 50, [500] * 49 + [1000]),
        "50 x 1000, random true widths": ([1000] * 50, [*random.integers(1, 1001, 49).tolist(), 1000]),
    }
    seconds = {}
    for (name, sizes), bias in itertools.product(timed.items(), (False, True)):
        start = time.perf_counter()
        total = sum(kernel.sum() for kernel in free_energy.variance_exponents(*sizes, bias=bias))
        assert np.isclose(total, free_energy.learning_coefficient(*sizes, bias=bias))
        seconds[name + ", biases" * bias] = time.perf_counter() - start
    return {"architectures": tried, "equal": equal, "seconds": seconds}


def recovery(_: argparse.Namespace, first_seed: int = 100) -> list[dict[str, Any]]:
    runs = []
    for seed, true in enumerate(TEACHERS, first_seed):
        x, y, _noise = teacher_data(true, 5000, seed)
        # Two inputs that the teacher ignores, and units far from standard.
        x = 20 * np.hstack([x, np.random.default_rng(seed).normal(size=(len(x), 2))]) + 50
        student = build_mlp(x.shape[1:], true[-1], [4 * width for width in true[1:-1]], "tanh")
        start = time.perf_counter()
        widths = free_energy.prune(student, x, 30 * y + 150).widths
        runs.append(
            {"true": true, "found": widths, "recovered": widths == true, "seconds": time.perf_counter() - start}
        )
        print(runs[-1], flush=True)
    return runs


def _train(model: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, rate: float) -> keras.Model:
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * len(x) // 125)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=True, steps_per_execution=40)
    model.fit(x, y, batch_size=125, epochs=epochs, verbose=0)
    return model


def _largest_units(model: keras.Model, widths: Sequence[int]) -> tuple[keras.Model, np.ndarray]:
    """Returns the MLP of the units with the largest norm in times norm out, and the inputs that it reads."""
    kernels, biases = model.get_weights()[::2], model.get_weights()[1::2]
    into = [1, *(np.linalg.norm(kernel, axis=0) for kernel in kernels)]
    kept = [np.argsort(-into[i] * np.linalg.norm(kernel, axis=1))[: widths[i]] for i, kernel in enumerate(kernels)]
    kept.append(np.arange(widths[-1]))
    small = build_mlp(widths[:1], widths[-1], widths[1:-1], "relu", "softmax")
    for i, layer in enumerate(small.layers):
        layer.set_weights([kernels[i][np.ix_(kept[i], kept[i + 1])], biases[i][kept[i + 1]]])
    return small, kept[0]


def by_magnitude(
    model: keras.Model, widths: Sequence[int], x: np.ndarray, y: np.ndarray, rounds: int
) -> tuple[keras.Model, np.ndarray]:
    """Prunes units by magnitude to `widths` in equal ratios, training after each round. Returns the inputs too."""
    inputs, whole = np.arange(x.shape[1]), [x.shape[1], *(layer.units for layer in model.layers)]
    for i, sizes in enumerate(np.geomspace(whole, widths, rounds + 1)[1:].round().astype(int), 1):
        model, kept = _largest_units(model, sizes.tolist())
        inputs = inputs[kept]
        _train(model, np.take(x, inputs, axis=1), y, 30 if i == rounds else 5, 1e-2)
    return model, inputs


def mnist(flags: argparse.Namespace) -> list[dict[str, Any]]:
    with np.load(Path(flags.data_dir, "mnist.npz")) as data:
        x, test_x = (data[name].reshape(-1, 784).astype("float32") / 255 for name in ("x_train", "x_test"))
        y, test_y = data["y_train"], data["y_test"]

    def error(model: keras.Model, inputs: Any = slice(None)) -> float:
        return float(np.mean(np.argmax(model(test_x[:, inputs]), axis=1) != test_y))

    runs = []
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        full = _train(build_mlp((784,), 10, (300, 100), "relu", "softmax"), x, y, 10, 3e-3)
        start = time.perf_counter()
        pruned = free_energy.prune(full, x, y, seed=seed)
        run = {
            "seconds": time.perf_counter() - start,
            "widths": pruned.widths,
            "parameters": pruned.model.count_params(),
        }
        run |= {
            "beta": pruned.beta,
            "free_energy_before": pruned.free_energy_before.nats,
            "free_energy": pruned.free_energy.nats,
        }
        run |= {"full_error": error(full), "error": error(pruned.model)}
        for name, rounds in (("magnitude_error_at_once", 1), ("magnitude_error_gradual", 4)):
            run[name] = error(*by_magnitude(full, pruned.widths, x, y, rounds))
        if seed == 0:
            least = free_energy.prune(full, x, y, beta=1, seed=seed)
            run["beta_1"] = {"widths": least.widths, "parameters": least.parameters, "error": error(least.model)}
            run["beta_1"]["free_energy"] = least.free_energy.nats
            run["beta_1"]["magnitude_error_gradual"] = error(*by_magnitude(full, least.widths, x, y, 4))
        runs.append(run)
        print(run, flush=True)
    return runs


BENCHMARKS: dict[str, Callable[[argparse.Namespace], Any]] = {"theory": theory, "recovery": recovery, "mnist": mnist}


def main() -> None:
    parser = common.parser(__doc__, BENCHMARKS)
    options = parser.parse_args()
    if "mnist" in options.only and not options.data_dir:
        parser.error("mnist trains on all 60,000 images, and needs --data-dir with mnist.npz")
    for name in options.only:
        results = BENCHMARKS[name](options)
        print(json.dumps({name: results}, indent=1))
        common.store(options.results / "free_energy.json", name, results)


if __name__ == "__main__":
    main()
