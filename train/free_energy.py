"""Prints λ and α for given widths, or prunes a network on your data to the size that it supports and exports it.

With --true-widths, --widths lists every layer, from the inputs to the outputs. With --data it lists the hidden layers.
"""

import argparse
from collections.abc import Sequence

from train.jobs.settings import PruneSettings
from train.run import command, flags


def parser() -> flags.Parser:
    return flags.parser("free_energy", __doc__, PruneSettings)


def _run(options: argparse.Namespace) -> None:
    from nib_tfp.free_energy import learning_coefficient, variance_exponents
    from train.jobs.pruned import PruneJob

    settings = flags.settings(PruneSettings, options)
    if bool(settings.data) == bool(settings.true_widths):
        raise ValueError("Pass either --widths with --true-widths, for the theory, or --data, to prune a network.")
    if settings.data:
        return PruneJob(settings).run()
    layout = (settings.widths, settings.true_widths, settings.bias)
    coefficient, widths = learning_coefficient(*layout), settings.widths
    parameters = learning_coefficient(widths, widths, settings.bias)
    print(f"λ = {coefficient:.0f} of {parameters:.0f} parameters: F = nS + {coefficient / 2:.1f} ln n + O(1) nats")
    print(f"{'layers':10}{'from':11}{'to':11}α")
    for i, classes in enumerate(variance_exponents(*layout).classes):
        for (tail, head), alpha in classes.items():
            print(f"{f'{i} to {i + 1}':10}{tail:11}{head:11}{alpha:.4g}")


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _run, argv)


if __name__ == "__main__":
    main()
