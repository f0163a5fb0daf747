"""Command-line flags. Nothing slow is imported here, so that help and mistakes get an answer at once."""

import argparse
import math
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """A parser whose errors take one line, and whose help shows the defaults that are set."""

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        if options.get("default") not in (None, argparse.SUPPRESS, []) and "help" in options:
            options["help"] += " (default: %(default)s)"
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def bits(text: str) -> float:
    if not _number(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a number of bits above 0, or inf for no noise, not {text!r}")
    return float(text)


def probability(text: str) -> float:
    if not 0 < _number(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, not {text!r}")
    return float(text)


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to 2147483647, not {text!r}")
    return int(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def add_run(parser: Parser, steps: int | None, batch_size: int | None, learning_rate: float | None) -> None:
    """Adds the flags of every command that trains and exports."""
    add = parser.add_argument
    add("--train-size", type=count, help="how many examples to train on")
    add("--steps", type=count, default=steps, help="training steps")
    add("--batch-size", type=count, default=batch_size, help="examples per step")
    add("--learning-rate", type=positive, default=learning_rate, help="Adam's first rate, which decays to 0")
    add("--seed", type=whole, default=0, help="fixes the splits, the initial weights and the noise")
    add("--output", help="the directory to export to; by default under saved_models/")
    add("--overwrite", action="store_true", help="replace an export that was made with other settings")
    add("--tensorboard", metavar="DIR", help="write the loss and each layer's bits there, for TensorBoard")


def add_noise(parser: Parser, capacity: str, prior: str) -> None:
    """Adds the flags that set the noise. `capacity` and `prior` describe their defaults."""
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--capacity", type=bits, help=f"bits per parameter, or inf for a plain network (default: {capacity})")
    amount("--total-capacity", type=positive, help="bits for the whole model")
    choices = ("capped", "gaussian", "improper")
    parser.add_argument("--prior", choices=choices, help=f"only capped makes the bits a guarantee (default: {prior})")
    parser.add_argument("--prior-scale", type=positive, help="one standard deviation for the prior of all weights")


def add_images(parser: Parser, default: str) -> None:
    parser.add_argument("--data", help=f"an .npz file, a folder of images or a TFDS name (default: {default})")
    parser.add_argument("--image-size", type=count, help="stretch all images to a square of this many pixels")


def add_columns(parser: Parser, required: bool = True) -> None:
    add = parser.add_argument
    add("--target", required=required, metavar="COLUMN", help="the column to predict")
    add("--ignore", nargs="+", action="extend", default=[], metavar="COLUMN", help="columns to leave out")
    add("--task", choices=("auto", "classify", "regress"), default="auto", help="what to do with the target")


def add_draws(parser: Parser, draws: int) -> None:
    text = "export the average of this many draws if it beats the mean weights on validation data; 0 for never"
    parser.add_argument("--draws", type=whole, default=draws, help=text)
