"""A command's claim on its output directory."""

import argparse
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from nib_tfp import cards, directories
from train.data.dataset import Data
from train.run.results import digest

_NOT_SETTINGS = ("output", "overwrite", "tensorboard", "data", "directory")


def describe(command: str, flags: argparse.Namespace, data: Data) -> dict[str, Any]:
    """Returns the entries of the card that tell one run from another."""
    settings = {name: value for name, value in vars(flags).items() if name not in _NOT_SETTINGS}
    sizes = {name: len(getattr(data, name)) for name in ("train", "validation", "test")}
    about_data = {"name": data.name, "fingerprint": data.fingerprint, **sizes}
    return cards.plain({"command": command, "settings": settings, "data": about_data, "classes": data.classes})


@contextlib.contextmanager
def claim(output: Path, description: dict[str, Any], overwrite: bool) -> Iterator[Path]:
    """Checks that the run may write `output`, keeps other runs out, and yields a folder for its checkpoints.

    The folder outlasts a stop or a crash, and goes once the run has ended.
    """
    output = output.expanduser()
    earlier = cards.check_replaceable(output, overwrite=True)
    if earlier and not overwrite and any(earlier.get(key) != value for key, value in description.items()):
        raise FileExistsError(f"{output} holds a model with other settings or data. Pass --output or --overwrite.")
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        raise OSError(f"{output} cannot be written ({error.strerror}). Pass another --output.") from None
    folder = output.resolve().with_name(f".{output.resolve().name}.checkpoints-{digest(description)}")
    try:
        held = directories.lock(output, "run", timeout=0).acquire()
    except filelock.Timeout:
        raise OSError(f"Another run is writing {output}. Wait for it, or pass another --output.") from None
    with held:
        try:
            yield folder
        except FloatingPointError:
            shutil.rmtree(folder, ignore_errors=True)  # It would only diverge again.
            raise
        shutil.rmtree(folder, ignore_errors=True)
