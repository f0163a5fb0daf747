"""Class labels: from any stored form to names, and from names to indices."""

import re

import numpy as np

from train.data.messages import listing


def natural_key(name: str) -> tuple[int, float, list[str | int], str]:
    """Orders numbers by value, and then text as people do.

    >>> sorted(["b10", "B2", "3", "-1"], key=natural_key)
    ['-1', '3', 'B2', 'b10']
    """
    if re.fullmatch(r"-?\d+(\.\d+)?", name):
        return 0, float(name), [], name
    parts = re.split(r"(\d+)", name.casefold())
    return 1, 0.0, [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def label_names(labels: np.ndarray, origin: str) -> np.ndarray:
    """Returns one class name per example, from whole numbers, strings or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        one_hot = np.isin(labels, (0, 1)).all(axis=1) & ((labels == 1).sum(axis=1) == 1)
        if not one_hot.all():
            raise ValueError(f"{origin}: row {one_hot.argmin()} is not one-hot. Give each image exactly one class.")
        labels = labels.argmax(axis=1)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise ValueError(
            f"{origin}: the labels are {labels.dtype} of shape {labels.shape}. "
            "Save whole numbers or strings of shape (N,) or (N, 1), or one-hot rows."
        )
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == np.round(labels))
        if not whole.all():
            index = whole.argmin()
            raise ValueError(f"{origin}: label {index} is {labels[index]}. Use whole numbers or strings for classes.")
        labels = labels.astype(np.int64)
    try:
        names = np.char.strip(np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels.astype(str))
    except UnicodeDecodeError:
        raise ValueError(f"{origin}: the labels are not UTF-8 text. Save them as strings.") from None
    if (names == "").any():
        raise ValueError(f"{origin}: label {(names == '').argmax()} is empty. Give each image a class.")
    return names


def find_classes(names: np.ndarray) -> list[str]:
    """Returns the distinct names in natural order."""
    return sorted(set(names.tolist()), key=natural_key)


def class_indices(names: np.ndarray, classes: list[str]) -> np.ndarray:
    """Returns the position of each name in `classes`, as int32."""
    position = {name: index for index, name in enumerate(classes)}
    return np.array([position[name] for name in names.tolist()], dtype=np.int32)


def check_two_classes(classes: list[str], origin: str) -> None:
    """Refuses data that leaves a classifier nothing to tell apart."""
    if len(classes) < 2:
        raise ValueError(f"{origin}: there is a single class, {listing(classes)}. Add examples of a second class.")
