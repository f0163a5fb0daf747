"""Plots error against bytes, beside NNCodec, TensorFlow Lite's int8 with gzip, and the published points."""

import argparse
import functools
from pathlib import Path
from typing import Any

from benchmarks import common
from train.run import command

SMALL, MEDIUM, WIDE = (8, 16, 16), (16, 16, 32), (16, 32, 64)
#: For each part: the data, and each run's network, size and steps.
OURS: dict[str, tuple[str, list[tuple[Any, int, int]]]] = {
    "tiny": ("mnist", [(SMALL, 760, 38_400), (MEDIUM, 1500, 38_400)]),
    "mlp": ("mnist", [("784-300-100-10", 4300, 38_400)]),
    "lenet": ("mnist", [("LeNet-5", 1500, 6400)]),
    "fashion_mnist": ("fashion_mnist", [(SMALL, 1000, 6400), (MEDIUM, 2500, 6400), (WIDE, 6000, 6400)]),
    "cifar10": ("cifar10", [(SMALL, 1000, 6400), (MEDIUM, 2500, 6400), (WIDE, 6000, 6400)]),
}
#: The peers code the same networks, trained plainly on the same rows for as many steps.
COMPARED = ("fashion_mnist", "cifar10")
Curve = list[tuple[float, float]]
PUBLISHED: dict[str, Curve] = {
    "MIRACLE, LeNet-5": [(1520, 0.96), (3030, 0.69)],
    "Oktay et al., 784-300-100-10": [(8560, 1.9)],
}


def frontier(points: list[dict[str, float]]) -> Curve:
    """Returns the bytes and the error in percent of each point that no smaller one matches."""
    found: Curve = []
    for size, error in sorted((point["bytes"], 100 * point["error"]) for point in points):
        found += [(size, error)] * (not found or error < found[-1][1])
    return found


def measure(options: argparse.Namespace) -> None:
    from benchmarks.compression import runs
    from train.run.results import Results

    store = Results(options.results / "compression.json")

    def stored(run: Any, *settings: Any, needs_data: bool = True) -> Any:
        return store.get({run.__name__: settings}, functools.partial(run, *[options] * needs_data, *settings))

    curves: dict[str, dict[str, Curve]] = {"mnist": dict(PUBLISHED)}
    for part in (part for part in OURS if part in options.only):
        task, settings = OURS[part]
        points = [stored(runs.ours, task, *setting) for setting in settings]
        theirs: dict[str, Curve] = {}
        if part in COMPARED:
            plain = [stored(runs.others, task, name, steps) for name, _, steps in settings]
            theirs = {
                peer: frontier([p for run in plain for p in run[peer]]) for peer in ("NNCodec", "TensorFlow Lite")
            }
        label = "nib_tfp" + (f", {settings[0][0]}" if isinstance(settings[0][0], str) else "")
        curves.setdefault(task, {}).update(theirs, **{label: [(p["bytes"], 100 * p["error"]) for p in points]})
        rows = [
            [name, p["bytes"], p["file"], f"{p['error']:.2%}", round(p["seconds"])]
            + [next((size for size, error in curve if error <= 100 * p["error"]), "none") for curve in theirs.values()]
            for (name, _, _), p in zip(settings, points, strict=True)
        ]
        common.print_table([task, "bytes", "file", "error", "seconds", *theirs], rows)
    tables: dict[str, list[Any]] = {
        "vae": [(None, "no data"), *((20_000, rows) for rows in ("no data", "images", "samples"))],
        "large": [()],
    }
    for part, cases in (tables | {"coder": [(rate,) for rate in (0.07, 0.25, 1, 2, 4)]}).items():
        if part in options.only:
            found = [stored(getattr(runs, part), *case, needs_data=False) for case in cases]
            cells = [
                [case, *(f"{value:.5g}" for value in run.values())] for case, run in zip(cases, found, strict=True)
            ]
            common.print_table([part, *found[0]], cells)
    if set(OURS) <= set(options.only):
        plot(curves, options.plot)


def plot(curves: dict[str, dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    titles = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10, 10,000 images"}
    for axes, (task, lines) in zip(figure.subplots(1, 3), curves.items(), strict=True):
        ours = [error for name, line in lines.items() for _, error in line if "nib_tfp" in name]
        for name, line in sorted(lines.items(), key=lambda item: "nib_tfp" not in item[0]):
            axes.plot(*zip(*line, strict=True), "o-" if "nib_tfp" in name else "s--", markersize=4, label=name)
        axes.set(xscale="log", xlabel="bytes", ylabel="test error (%)", title=titles[task])
        axes.set_ylim(0.85 * min(ours), 1.5 * max(ours))
        axes.set_xticks(
            ticks := [n for n in (1000, 2000, 5000, 10_000, 20_000) if n < axes.get_xlim()[1]],
            [f"{n:,}" for n in ticks],
        )
        axes.minorticks_off()
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = common.parser(__doc__, [*OURS, "vae", "large", "coder"])
    parser.add_argument("--nncodec", default="python", help="the Python of an environment that has NNCodec")
    parser.add_argument("--files", type=Path, help="a folder in which to keep the classifiers' .nib files")
    parser.add_argument("--plot", type=Path, default=Path("docs/figures/compression.png"), help="where the plot goes")
    command.execute(parser, measure, None)
