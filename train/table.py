"""Trains an MLP to classify or regress on a column of a CSV file, and exports it with its preprocessing."""

import argparse
from collections.abc import Sequence
from typing import Any

from train.run import command, flags


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.table", description=__doc__)
    found.add_argument("--data", required=True, metavar="FILE", help="a CSV file with a header")
    flags.add_columns(found)
    flags.add_noise(found, capacity="by fan-in", prior="capped")
    flags.add_run(found, steps=3000, batch_size=64, learning_rate=2e-3)
    flags.add_draws(found, 16)
    found.add_argument("--width", type=flags.count, default=128, help="units per hidden layer")
    found.add_argument("--hidden-layers", type=flags.whole, default=2, help="how many hidden layers")
    return found


def job(options: argparse.Namespace, data: Any = None) -> Any:
    from train.jobs.table import TableJob

    return TableJob(options, data)


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), lambda options: job(options).run(), argv)


if __name__ == "__main__":
    main()
