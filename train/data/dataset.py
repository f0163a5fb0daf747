"""What every reader returns."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Split:
    """Examples `x` (an array of images or a DataFrame) and their targets `y`, if they have any."""

    x: Any
    y: np.ndarray | None

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True, eq=False)
class Data:
    """A data set, split three ways.

    Attributes:
        name: The base name of the file or folder, or the TFDS name.
        fingerprint: A hash of the examples and targets in each split, whatever form they were stored in.
        classes: The names that the int32 labels index, or None for regression and for unlabelled images.
        own_test: Whether the test split came with the data, or is ours.
    """

    name: str
    fingerprint: str
    train: Split
    validation: Split
    test: Split
    classes: list[str] | None
    own_test: bool = False


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """Returns 16 hexadecimal digits that change with the shape or the values of any of the arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:16]
