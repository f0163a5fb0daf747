"""The `nib` command: `nib NAME ...` runs `python -m train.NAME ...`, also beside a user's own train.py or models/."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

COMMANDS = tuple(sorted(file.stem for file in Path(__file__).with_name("train").glob("[!_]*.py")))


def main() -> None:
    name = sys.argv[1].replace("-", "_").removeprefix("train.") if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        print(f"usage: nib {{{','.join(COMMANDS)}}} [--help] ...")
        print("Each runs `python -m train.NAME`. `nib NAME --help` says what it does.")
        sys.exit(0 if name in ("_h", "__help") else 2)
    # A module or regular package anywhere on the path would hide our namespace packages, so we name their folders.
    for package in ("train", "models"):
        specification = importlib.machinery.ModuleSpec(package, None, is_package=True)
        specification.submodule_search_locations = [str(Path(__file__).with_name(package))]
        sys.modules[package] = importlib.util.module_from_spec(specification)
    importlib.import_module(f"train.{name}").main(sys.argv[2:])
