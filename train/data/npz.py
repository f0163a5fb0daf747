"""Images in NumPy's .npz files, read one by one so that a file may be larger than memory. Nothing is unpickled."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from train.data import limits
from train.data.image_set import ImageSet
from train.data.labels import label_names
from train.data.messages import cause, listing
from train.data.pixels import scale

# The keys of the images and of their labels, for each part.
_KEYS = {
    "train": [("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"), ("images", "labels")],
    "validation": [("x_val", "y_val"), ("x_valid", "y_valid"), ("val_images", "val_labels")],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}


def open_npz(path: Path, labelled: bool) -> dict[str, ImageSet]:
    """Returns the file's images by part: any of "train", "validation" and "test"."""
    with _archive(path) as archive:
        keys = {name[:-4].casefold(): name[:-4] for name in archive.namelist() if name.endswith(".npy")}
    parts = {}
    for part, pairs in _KEYS.items():
        for images, labels in [pair for pair in pairs if pair[0] in keys][:1]:
            if labelled and labels not in keys:
                raise ValueError(f"{path}: {keys[images]} has no labels. Save them under the key {labels}.")
            parts[part] = _image_set(path, keys[images], keys.get(labels), labelled)
    if len(keys) == 1 and not parts and not labelled:
        parts["train"] = _image_set(path, next(iter(keys.values())), None, labelled)
    if not parts:
        raise ValueError(
            f"{path}: no key names images; the file has {listing(keys.values())}. "
            "Save x_train and y_train, x and y, or images and labels."
        )
    return parts


def _image_set(path: Path, key: str, labels_key: str | None, labelled: bool) -> ImageSet:
    with _array(path, key) as (_, shape, fortran_order, dtype):
        channels_first = len(shape) == 4 and shape[3] not in (1, 3, 4) and shape[1] in (1, 3)
    layout = (shape[0], *shape[2:], shape[1]) if channels_first else (*shape, 1) if len(shape) == 3 else shape
    if len(layout) != 4 or layout[3] not in (1, 3, 4) or min(layout) < 1 or dtype.kind not in "biuf":
        raise ValueError(
            f"{path}: {key} is {dtype} of shape {shape}. Save one or more images as numbers of shape "
            "(N, height, width), with or without a last axis of 1 or 3 channels."
        )
    count, height, width, channels = layout
    # In Fortran order each image is spread over the whole array.
    at_once = count if fortran_order else 1
    limits.check_pixels(str(path), at_once, layout[1:], "Save smaller images, with np.ascontiguousarray.")
    white = 65535 if dtype.kind == "u" and dtype.itemsize == 2 else 255

    def read(wanted: set[int], shrink_to: int | None) -> Iterator[tuple[int, np.ndarray]]:
        with _array(path, key) as (stream, *_):
            for start in range(0, max(wanted) + 1, at_once):
                block = _read(stream, (at_once, *shape[1:]), fortran_order, dtype)
                for index, image in enumerate(block, start):
                    if index in wanted:
                        image = np.moveaxis(image, 0, -1) if channels_first else image
                        yield index, scale(image, f"{path}, {key}[{index}]", white)

    try:
        labels = _labels(path, labels_key, key, count) if labels_key else None
    except ValueError:
        # Unlabelled training uses labels only to stratify, so it does without those that are not classes.
        if labelled:
            raise
        labels = None
    names = [f"{key}[{index}]" for index in range(count)]
    return ImageSet(str(path), names, labels, (height, width), min(channels, 3), read)


def _labels(path: Path, key: str, images_key: str, count: int) -> np.ndarray:
    with _array(path, key) as (stream, shape, fortran_order, dtype):
        if shape[:1] != (count,):
            raise ValueError(
                f"{path}: {images_key} has {count} images, but {key} has shape {shape}. Give each image one label."
            )
        if not 0 < math.prod(shape) * dtype.itemsize <= limits.MAX_PIXEL_BYTES:
            raise ValueError(f"{path}: {key} has shape {shape}. Save one whole number or string for each image.")
        return label_names(_read(stream, shape, fortran_order, dtype), f"{path}, {key}")


def _read(stream: IO[bytes], shape: tuple[int, ...], fortran_order: bool, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = stream.read(size)
    if len(buffer) < size:
        raise EOFError("an array ends early")
    return np.frombuffer(buffer, dtype).reshape(shape, order="F" if fortran_order else "C")


@contextlib.contextmanager
def _array(path: Path, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
    """Yields a stream at the first value of an array, and the array's shape, order and type."""
    with _archive(path) as archive, archive.open(f"{key}.npy") as stream:
        try:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
        except ValueError:
            raise zipfile.BadZipFile(f"{key} is not an array") from None
        if dtype.hasobject:
            raise ValueError(
                f"{path}: {key} holds pickled Python objects, which are unsafe to load. "
                "Save images as one array of numbers, and labels with .astype(str) or .astype(int)."
            )
        yield stream, shape, fortran_order, dtype


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: cannot be read as an .npz file ({cause(error)}). Save it with np.savez.") from None
