"""Compares `train.images` and `train.text` with a tuned linear probe, fine-tuning and LoRA, and measures patches."""

import argparse
import functools
from pathlib import Path

from benchmarks import common
from benchmarks.transfer.tasks import TASKS
from train.run import command

OTHERS = ("one_draw", "patch", "step", "certificate")


def measure(options: argparse.Namespace) -> None:
    from benchmarks.transfer import parts
    from train.run.results import Results

    for name in options.only:
        found: dict[str, dict[str, float]] = {}
        for part in ("peers", "command") if name in TASKS else (name,):
            run = functools.partial(getattr(parts, part), options, name)
            found |= Results(options.results / "transfer.json").get({"part": part, "name": name}, run)
        keys = list(dict.fromkeys(key for scores in found.values() for key in scores))
        rows = [[row, *(f"{scores[k]:.3f}" if k in scores else "" for k in keys)] for row, scores in found.items()]
        common.print_table([name, *keys], rows)


if __name__ == "__main__":
    parser = common.parser(__doc__, [*TASKS, *OTHERS])
    parser.add_argument("--vader", type=Path, help="vaderSentiment's source archive, which has the texts")
    parser.add_argument("--cache", type=Path, default=Path("runs"), help="a folder for the certificate's features")
    command.execute(parser, measure, None)
