"""The whole state of a run in one file, from which it resumes exactly."""

import os
import zipfile
from pathlib import Path

import keras
import numpy as np


def state(model: keras.Model) -> list[keras.Variable]:
    """Returns all that a step reads: unlike Keras' own files, it includes the noise's seeds."""
    return [*model.variables, *model.optimizer.variables]


def save(path: Path, model: keras.Model, extras: dict[str, np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.savez(file, *[variable.numpy() for variable in state(model)], **extras)  # type: ignore[arg-type]
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def restore(path: Path, model: keras.Model) -> dict[str, np.ndarray]:
    """Loads the checkpoint into `model`, if there is one, and returns its extras."""
    if not path.exists():
        return {}
    try:
        with np.load(path) as stored:
            extras = dict(stored)
        for i, variable in enumerate(state(model)):
            variable.assign(extras.pop(f"arr_{i}"))
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"The checkpoint {path} is damaged or from another version. Delete it to start again."
        ) from None
    return extras
