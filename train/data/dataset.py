"""What every reader returns."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from train.data.image_set import rounded


@dataclass(frozen=True, eq=False)
class Split:
    """Examples `x` (an array of images or a DataFrame) and their targets `y`, if they have any."""

    x: Any
    y: np.ndarray | None
    #: A number for each example, which copies and related ones share. None if each stands alone.
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> "Split":
        parts = (self.x, self.y, self.groups)
        return Split(*(None if part is None else part.take(rows, axis=0) for part in parts))

    def joined(self, other: "Split") -> "Split":
        import pandas as pd

        join = pd.concat if hasattr(self.x, "iloc") else np.concatenate
        pairs: Any = (self.y, other.y), (self.groups, other.groups)
        y, groups = (None if pair[0] is None or pair[1] is None else np.concatenate(pair) for pair in pairs)
        return Split(join([self.x, other.x]), y, groups)

    def is_first(self) -> np.ndarray:
        """Returns which examples are the first of their group."""
        groups = np.arange(len(self)) if self.groups is None else self.groups
        return np.isin(np.arange(len(self)), np.unique(groups, return_index=True)[1])


@dataclass(frozen=True, eq=False)
class Data:
    """A data set, split three ways.

    Attributes:
        name: The base name of the file or folder, or the TFDS name.
        fingerprint: A hash of the examples and targets in each split, whatever form they were stored in.
        classes: The names that the int32 labels index, or None for regression and for unlabelled images.
        doubt: Why the test examples give no bound, if they do not.
    """

    name: str
    fingerprint: str
    train: Split
    validation: Split
    test: Split
    classes: list[str] | None
    doubt: str | None = None

    @property
    def test_fingerprint(self) -> str:
        """A hash of the test split alone."""
        x = self.test.x
        parts = as_seen(x) if hasattr(x, "iloc") else [rounded(x)]
        return fingerprint([*parts, np.asarray(self.test.y)])


FEW_POSSIBLE_ROWS = (
    "few different rows repeat many times. If that is chance, and they are no copies, pass --independent"
)


def as_seen(rows: Any) -> list[np.ndarray]:
    """Returns a table's columns. Models see float32, and a spreadsheet rewrites the last digits of a float64."""
    return [rows[name].to_numpy(object if rows[name].dtype == object else np.float32) for name in rows]


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """Returns 16 hexadecimal digits that change with the shape or the values of any of the arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:16]
