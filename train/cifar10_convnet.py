"""Trains the paper's convnet on CIFAR-10, or on your labelled images, and exports it.

On CIFAR-10 the defaults are the paper's Gaussian prior, 5,000 images and 128 channels, with prior scale 0.35 and 3,000
steps of 64 at rate 0.001. On other --data they are the capped prior, all images, 32 channels, and 1,500 steps of 32 at
rate 0.002.
"""

import argparse
from collections.abc import Sequence
from typing import Any

from train.run import command, flags


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.cifar10_convnet", description=__doc__)
    flags.add_noise(found, capacity="by fan-in under the capped prior, else 4", prior="see above")
    flags.add_images(found, default="cifar10")
    flags.add_run(found, steps=None, batch_size=None, learning_rate=None)
    flags.add_draws(found, 8)
    found.add_argument("--width", type=flags.count, help="channels per convolution")
    found.add_argument(
        "--mixed-precision", action="store_true", help="compute in bfloat16, which recent chips do faster"
    )
    return found


def job(options: argparse.Namespace, data: Any = None) -> Any:
    from train.jobs.convnet import ConvnetJob

    return ConvnetJob(options, data)


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), lambda options: job(options).run(), argv)


if __name__ == "__main__":
    main()
