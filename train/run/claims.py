"""A command's claim on its output directory."""

import contextlib
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import keras

from nib_tfp import Report
from nib_tfp.messages import cause
from nib_tfp.storage import atomic, exports
from train.run.results import digest


@contextlib.contextmanager
def claim(output: Path, description: dict[str, Any], overwrite: bool) -> Iterator[Path]:
    """Checks that the run may write `output`, keeps other runs out, and yields a folder for its checkpoints.

    The folder outlasts a stop or a crash, and goes once the run has ended.
    """
    output = output.expanduser()
    earlier = exports.check_place(output, overwrite=True)
    if earlier and not overwrite and any(earlier.get(key) != value for key, value in description.items()):
        raise FileExistsError(f"{output} holds a model with other settings or data. Pass --output or --overwrite.")
    folder = atomic.workspace(output.resolve(), f"checkpoints-{digest(description)}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        for place in {folder.parent, *[output] * output.is_dir()}:
            tempfile.TemporaryFile(dir=place).close()
    except OSError as error:
        raise OSError(f"{output} cannot be written ({error.strerror}). Pass another --output.") from None
    try:
        held = atomic.lock(output, "run", timeout=0).acquire()
    except filelock.Timeout:
        raise OSError(f"Another run is writing {output}. Wait for it, or pass another --output.") from None
    with held:
        try:
            yield folder
        except FloatingPointError:
            shutil.rmtree(folder, ignore_errors=True)  # It would only diverge again.
            raise
        shutil.rmtree(folder, ignore_errors=True)


def rehearse(output: Path, untrained: Callable[[], keras.Model], draws: int = 0) -> None:
    """Exports an untrained model and removes it again, so that what would fail after training fails before."""
    state, tried = random.getstate(), min(draws, 2)  # Keras takes its seeds from this generator.
    try:
        with _naming("This model cannot be exported there, so it was not trained"):
            size = exports.Shipment.of(untrained(), tried).rehearse(output) * max(draws, 1) // max(tried, 1)
    finally:
        random.setstate(state)
    if (free := shutil.disk_usage(atomic.workspace(output.expanduser().resolve(), "").parent).free) < size:
        raise OSError(
            f"The disk is too full: {output} needs about {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free."
        )


def publish(
    output: Path, shipment: exports.Shipment, card: Mapping[str, Any], files: Mapping[str, bytes] | None = None
) -> Report:
    """Exports the model of a run that holds its `claim`."""
    with _naming("The export failed. The run's checkpoint is kept, so the same command finishes the job"):
        return shipment.write(output, True, card, files)


@contextlib.contextmanager
def _naming(situation: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorFlow's and Keras' errors are of many kinds.
        raise OSError(f"{situation}. {type(error).__name__}: {cause(error)}") from error
