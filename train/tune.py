"""Finds the capacity with keras-tuner, plots the validation score against the bits, and exports the best model."""

import argparse
import importlib
from collections.abc import Sequence

from train.run import command, flags

COMMANDS = {"vae": "mnist_vae", "convnet": "cifar10_convnet", "table": "table"}


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.tune", description=__doc__)
    kinds = found.add_subparsers(dest="kind", required=True)
    for kind, module in COMMANDS.items():
        parent = importlib.import_module(f"train.{module}").parser()
        add = kinds.add_parser(kind, parents=[parent], add_help=False, help=f"as train.{module}").add_argument
        add("--min-bits", type=flags.positive, default=0.25 if kind == "vae" else 0.05, help="the search's lower end")
        add("--max-bits", type=flags.positive, default=8.0 if kind == "vae" else 4.0, help="the search's upper end")
        add("--prior-scales", type=flags.positive, nargs=2, metavar=("LOW", "HIGH"), help="search the prior scale too")
        add("--trials", type=flags.count, default=8, help="how many models to train")
        add("--tuner", choices=("bayesian", "random"), default="bayesian", help="how to choose the next trial")
        add("--directory", default="runs/tune", help="where the trials are kept; all machines of a search share it")
    return found


def _search(options: argparse.Namespace) -> None:
    from train.run.search import search

    if options.capacity or options.total_capacity:
        raise ValueError("The search sets the capacity. Give its range with --min-bits and --max-bits.")
    search(importlib.import_module(f"train.{COMMANDS[options.kind]}").job, options)


def main(argv: Sequence[str] | None = None) -> None:
    found = parser()
    options = command.parse(found, argv)
    for name, ends in (
        ("--min-bits and --max-bits", (options.min_bits, options.max_bits)),
        ("--prior-scales", options.prior_scales),
    ):
        if ends and not ends[0] < ends[1]:
            found.error(f"the range of {name} is empty or reversed: {ends[0]:g} to {ends[1]:g}")
    command.execute(found, _search, argv)


if __name__ == "__main__":
    main()
