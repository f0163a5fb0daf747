"""Finds the capacity with keras-tuner, plots the validation score against the bits, and exports the best model."""

import argparse
from collections.abc import Sequence

from train.jobs.settings import ConvnetSettings, Noise, SearchSettings, TableSettings, VaeSearchSettings, VaeSettings
from train.run import command, flags

KINDS: dict[str, tuple[type[Noise], type[SearchSettings]]] = {
    "vae": (VaeSettings, VaeSearchSettings),
    "convnet": (ConvnetSettings, SearchSettings),
    "table": (TableSettings, SearchSettings),
}


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.tune", description=__doc__)
    kinds = found.add_subparsers(dest="kind", required=True)
    for kind, (job, search) in KINDS.items():
        flags.add_flags(
            flags.add_flags(kinds.add_parser(kind, help=f"takes the flags of the {kind}'s own command"), job), search
        )
    return found


def _run(options: argparse.Namespace) -> None:
    from train.jobs.search import SearchJob

    job, search = KINDS[options.kind]
    SearchJob(flags.settings(job, options), flags.settings(search, options)).run()


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _run, argv)


if __name__ == "__main__":
    main()
