"""Prints λ and α for given widths, or prunes a network on your data to the size that it supports and exports it.

With --true-widths, --widths lists every layer, from the inputs to the outputs. With --data it lists the hidden layers.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train.run import command, flags


def _widths(text: str) -> list[int]:
    return [flags.count(part) for part in text.split(",")]


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.free_energy", description=__doc__)
    add = found.add_argument
    sizes = {"nargs": "+", "type": _widths, "metavar": "N"}
    add("--widths", **sizes, help="units per layer (default: 300 100; 32 64 for a convnet; 32 32 for a table)")
    add("--true-widths", **sizes, help="how many of them the true network uses")
    add("--bias", action="store_true", help="count biases in λ and α")
    add("--data", help="a CSV file with --target; or an .npz file, a folder of images or a TFDS name")
    add("--image-size", type=flags.count, help="stretch all images to a square of this many pixels")
    flags.add_columns(found, required=False)
    add("--activation", choices=("tanh", "relu"), help="(default: relu for images, tanh for a table)")
    add("--convnet", action="store_true", help="for images, make each hidden layer a 3x3 convolution with stride 2")
    add("--train-size", type=flags.count, help="how many examples to train on")
    add("--steps", type=flags.count, help="training steps after each removal (default: 2000, or 300 for a convnet)")
    add("--seed", type=flags.whole, default=0, help="fixes the splits, the initial weights and the noise")
    add("--output", help="the directory to export to; by default under saved_models/")
    add("--overwrite", action="store_true", help="replace an export that was made with other settings")
    return found


def _run(options: argparse.Namespace) -> None:
    for name in ("widths", "true_widths"):
        setattr(options, name, [width for part in getattr(options, name) or () for width in part])
    if bool(options.data) == bool(options.true_widths):
        raise ValueError("Pass either --widths with --true-widths, for the theory, or --data, to prune a network.")
    from nib_tfp.free_energy import learning_coefficient, variance_exponents

    if options.data:
        return _prune(options)
    layout = (options.widths, options.true_widths, options.bias)
    coefficient, widths = learning_coefficient(*layout), options.widths
    parameters = learning_coefficient(widths, widths, options.bias)
    print(f"λ = {coefficient:.0f} of {parameters:.0f} parameters: F = nS + {coefficient / 2:.1f} ln n + O(1) nats")
    print(f"{'layers':10}{'from':11}{'to':11}α")
    for i, classes in enumerate(variance_exponents(*layout).classes):
        for (tail, head), alpha in classes.items():
            print(f"{f'{i} to {i + 1}':10}{tail:11}{head:11}{alpha:.4g}")


def _prune(options: argparse.Namespace) -> None:
    """Borrows the data, the scores and the way back to the user's units from the job that would train on them."""
    import keras

    import nib_tfp
    from models.mlp import build_mlp
    from train.run import output

    job = _job(options)
    keras.utils.set_random_seed(options.seed)
    (x, y), classes, is_table = job.arrays(job.data.train), job.data.classes, bool(options.target)
    widths = options.widths or ((32, 32) if is_table else (32, 64) if options.convnet else (300, 100))
    activation = options.activation or ("tanh" if is_table else "relu")
    units, head = (len(classes), "softmax") if classes else (1, None)
    if options.convnet:
        hidden = [keras.layers.Conv2D(width, 3, 2, "same", activation=activation) for width in widths]
        last = keras.layers.Dense(units, head, name="outputs")
        model = keras.Sequential(
            [keras.Input(x.shape[1:], name="images"), *hidden, keras.layers.Flatten(), last], name="convnet"
        )
    else:
        model = build_mlp(x.shape[1:], units, widths, activation, head)
    path = Path(options.output or Path("saved_models", f"{Path(job.data.name).stem}_pruned"))
    description = output.describe("free_energy", options, job.data)
    with output.claim(path, description, options.overwrite) as folder:
        output.rehearse(path, lambda: job.deployed(model))
        pruned = nib_tfp.free_energy.prune(
            model, x, y, steps=options.steps, seed=options.seed, verbose=True, checkpoints=folder
        )
        outcome = job.outcome(pruned.model)
        found = {
            name: value for name, value in vars(pruned).items() if name not in ("model", "scores", "scores_before")
        }
        found |= {name: vars(found[name]) for name in ("free_energy", "free_energy_before")}
        output.publish(path, outcome.shipment, {**description, **outcome.card, "pruning": found})
    print("", pruned, "", *outcome.summary, f"Saved to {path}", sep="\n")


def _job(options: argparse.Namespace) -> Any:
    from train import cifar10_convnet, table

    if options.target and (options.convnet or options.image_size):
        raise ValueError("--convnet and --image-size are for images, and --target is for a table. Leave one out.")
    if not options.target and options.data.lower().endswith((".csv", ".tsv")):
        raise ValueError(f"{options.data} is a table. Name the column to predict with --target.")
    source = table if options.target else cifar10_convnet
    settings = source.parser().parse_args(
        [f"--data={options.data}", *[f"--target={options.target}"] * bool(options.target)]
    )
    vars(settings).update(vars(options), draws=0)
    return source.job(settings)


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _run, argv)


if __name__ == "__main__":
    main()
