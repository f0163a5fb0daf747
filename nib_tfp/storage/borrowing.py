"""Leaving out of a `.keras` archive the frozen weights that another file holds."""

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import keras

from nib_tfp.graph.fingerprints import digest

_WEIGHTS, _BORROWED = "model.weights.h5", "borrowed.json"
#: Smaller tensors stay, and so do all of a model that has fewer frozen weights than this.
_LEAST_TENSOR, _LEAST_TOTAL = 4096, 250_000


def leave_out(archive: Path, model: keras.Model, lender: Path) -> bool:
    """Rewrites the archive of `model` without its frozen tensors that are in `lender`. Returns whether it did."""
    large = [weight for weight in model.non_trainable_weights if keras.ops.size(weight) >= _LEAST_TENSOR]
    if sum(int(keras.ops.size(weight)) for weight in large) < _LEAST_TOTAL:
        return False
    frozen = set(map(digest, large))
    with h5py.File(lender) as other:
        places = {key: name for name, key in _digests(other).items() if key in frozen}
    with _unpacked(archive) as folder:
        (folder / _WEIGHTS).rename(whole := folder / "whole.h5")
        with h5py.File(whole, "r+") as file, h5py.File(folder / _WEIGHTS, "w") as lean:
            borrowed = {name: places[key] for name, key in _digests(file).items() if key in places}
            for name in borrowed:
                del file[name]
            for name in file:  # A file does not shrink, so what is left goes into a new one.
                file.copy(name, lean)
        whole.unlink()
        (folder / _BORROWED).write_text(json.dumps(borrowed), "utf-8")
        Path(shutil.make_archive(str(archive), "zip", folder)).replace(archive)
    return True


@contextlib.contextmanager
def made_whole(archive: Path, lender: Callable[[], Path]) -> Iterator[Path]:
    """Yields what Keras can load: the archive, or a temporary folder with all of its weights."""
    with zipfile.ZipFile(archive) as contents:
        borrowed = json.loads(contents.read(_BORROWED)) if _BORROWED in contents.namelist() else None
    if borrowed is None:
        yield archive
        return
    with _unpacked(archive) as folder:
        with h5py.File(lender()) as other, h5py.File(folder / _WEIGHTS, "r+") as file:
            for name, place in borrowed.items():
                other.copy(place, file, name)
        yield folder


@contextlib.contextmanager
def _unpacked(archive: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive) as contents:
        contents.extractall(folder)
        yield Path(folder)


def _digests(file: h5py.File) -> dict[str, str]:
    names: list[str] = []
    file.visit(names.append)
    return {name: digest(file[name][()]) for name in names if getattr(file[name], "size", 0) >= _LEAST_TENSOR}
