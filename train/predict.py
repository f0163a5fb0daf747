"""Scores new images or table rows with an export, and writes one CSV row for each."""

import argparse
from collections.abc import Sequence

from train.jobs.settings import PredictSettings
from train.run import command, flags


def parser() -> flags.Parser:
    return flags.parser("predict", __doc__, PredictSettings)


def _run(options: argparse.Namespace) -> None:
    from train.jobs.scoring import score_file

    score_file(flags.settings(PredictSettings, options))


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _run, argv)


if __name__ == "__main__":
    main()
