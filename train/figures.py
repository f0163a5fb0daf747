"""Reproduces the papers' figures and tables. Each writes a plot and its raw results, and resumes run by run."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path

from train.run import command, flags

#: The module in train.plots that draws each figure.
NAMES = {
    **dict.fromkeys(("3", "4a", "4b", "5a", "5b", "6", "8", "table1", "latent_capacity"), "bottleneck"),
    **dict.fromkeys(("free_energy_1", "free_energy_2", "free_energy_simple", "free_energy_training"), "free_energy"),
}


def _name(text: str) -> str:
    name = text.lower().removeprefix("figure").removeprefix("fig").strip("_- ")
    if name not in NAMES:
        raise argparse.ArgumentTypeError(f"no figure is named {text!r}; choose from {', '.join(NAMES)}")
    return name


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.figures", description=__doc__)
    add = found.add_argument
    add("names", nargs="*", type=_name, metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    add("--output", default="figures", help="the folder to write to (default: figures)")
    add("--full", action="store_true", help="the paper's sizes and seeds, which take days on a CPU")
    add("--data-dir", help="a folder with mnist.npz, fashion_mnist.npz and cifar10.npz, in place of TFDS")
    add("--steps", type=flags.count, help="training steps per run of the first paper's figures, for a quick look")
    return found


def _draw(options: argparse.Namespace) -> None:
    folder = Path(options.output)
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or NAMES:
        figure = importlib.import_module(f"train.plots.{NAMES[name]}").FIGURES[name]
        extras = (options.data_dir, options.steps) if NAMES[name] == "bottleneck" else ()
        figure(folder, options.full, *extras)
        print(f"Wrote {name} to {folder}")


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _draw, argv)


if __name__ == "__main__":
    main()
