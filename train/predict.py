"""Scores new images or table rows with an export, and writes one CSV row for each."""

import argparse
from collections.abc import Sequence

from train.run import command, flags


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.predict", description=__doc__)
    add = found.add_argument
    add("export", help="a directory that a training command wrote")
    add("input", help="a CSV file, or an image, a folder of images or an .npz file")
    add("--output", default="predictions.csv", help="the CSV file to write")
    add("--overwrite", action="store_true", help="replace a file that holds something other than predictions")
    add("--draws", type=flags.count, default=32, help="draws of the weights behind the uncertainty")
    add("--seed", type=flags.whole, default=0, help="fixes the draws")
    return found


def _score(options: argparse.Namespace) -> None:
    from train.jobs.scoring import score_file

    score_file(options)


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _score, argv)


if __name__ == "__main__":
    main()
