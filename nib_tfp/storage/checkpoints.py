"""Named arrays in one file, from which a run resumes exactly."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp.storage import atomic


def write(path: Path, arrays: dict[str, Any]) -> None:
    with atomic.writing(path) as file:
        np.savez(file, **arrays)


def read(path: Path, variables: Sequence[keras.Variable] = ()) -> dict[str, np.ndarray]:
    """Returns the file's arrays, if there is one, less those that `of` named, which go into `variables`."""
    if not path.exists():
        return {}
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
        for i, variable in enumerate(variables):
            variable.assign(arrays.pop(f"arr_{i}"))
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"The checkpoint {path} is damaged or from another version. Delete it to start again."
        ) from None
    return arrays


def of(variables: Sequence[keras.Variable]) -> dict[str, np.ndarray]:
    return {f"arr_{i}": variable.numpy() for i, variable in enumerate(variables)}


def state(model: keras.Model) -> list[keras.Variable]:
    """Returns all that a step reads: unlike Keras' own files, it includes every seed."""
    return [*model.variables, *model.optimizer.variables]
