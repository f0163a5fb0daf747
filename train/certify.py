"""Trains a classifier for the tightest proven bound on its error, and exports it with the certificate on its card."""

import argparse
from collections.abc import Sequence

from train.run import command, flags


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.certify", description=__doc__)
    add = found.add_argument
    add("--data", default="mnist", help="an .npz file, a folder of images, a TFDS name, or with --target a CSV file")
    add("--image-size", type=flags.count, help="stretch all images to a square of this many pixels")
    flags.add_columns(found, required=False)
    add("--model", choices=("dense", "convnet"), default="dense", help="the network")
    add("--widths", type=flags.count, nargs="+", help="hidden units (default: 256 256), or channels (default: 32)")
    add("--prior", choices=("learned", "data_free"), default="learned", help="where the prior comes from")
    add(
        "--prior-share",
        type=flags.probability,
        default=0.7,
        help="the share of the examples that a learned prior takes",
    )
    add("--epochs", type=flags.count, default=30, help="passes over the data")
    add("--draws", type=flags.count, help="draws behind the certificate (default: 150000, for a convnet 10000)")
    add("--delta", type=flags.probability, default=0.025, help="the chance that the examples mislead")
    add("--delta-draws", type=flags.probability, default=0.01, help="the chance that the draws mislead")
    text = "declare that equal rows are chance and not copies, as in a table with few possible rows"
    add("--independent", action="store_true", default=argparse.SUPPRESS, help=text)
    flags.add_run(found, steps=None, batch_size=128, learning_rate=2e-3)
    return found


def _run(options: argparse.Namespace) -> None:
    from train.jobs.certified import run

    run(options)


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _run, argv)


if __name__ == "__main__":
    main()
