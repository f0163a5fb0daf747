"""Checks an export's claims against its data: decodes its code, counts the errors, and works out each bound again."""

import argparse
from collections.abc import Sequence

from train.jobs.settings import AuditSettings
from train.run import command, flags


def parser() -> flags.Parser:
    return flags.parser("audit", __doc__, AuditSettings)


def _run(options: argparse.Namespace) -> None:
    from train.jobs.auditing import audit

    audit(flags.settings(AuditSettings, options))


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), _run, argv)


if __name__ == "__main__":
    main()
