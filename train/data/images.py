"""Images for training and for scoring, from an .npz file, a folder, TFDS or the embedded MNIST."""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from train.data import limits, splits
from train.data.dataset import FEW_POSSIBLE_ROWS, Data, Split, fingerprint
from train.data.folders import open_files, open_folder
from train.data.image_set import ImageSet, image_key, rounded
from train.data.labels import check_two_classes, class_indices, find_classes
from train.data.messages import listing
from train.data.npz import open_npz
from train.data.tfds import could_be_name, open_tfds

MNIST_FILE = Path(__file__).with_name("mnist.npz")
_RESIZE = "Pass --image-size to bring all images to one size."

# The images chosen for the training, validation and test splits, in that order.
Choice = list[tuple[ImageSet, np.ndarray]]


def load_images(
    source: str | None,
    *,
    labelled: bool,
    train_size: int | None,
    image_size: int | None,
    seed: int,
    independent: bool = False,
) -> Data:
    """Returns images as float32 of shape (N, height, width, 1 or 3) in [0, 1], split three ways.

    Args:
        source: An .npz file, a folder, a TFDS name, or None for the embedded MNIST.
        labelled: Whether classes are needed. If not, `y` and `classes` are None.
        train_size: How many images to train on, or None for all that are not held out.
        image_size: The side, in pixels, of the square that all images are stretched to, or None to keep their size.
        seed: Fixes the splits.
        independent: Declares that equal images are chance, so that they need not stay on one side of a split.

    >>> load_images(None, labelled=True, train_size=200, image_size=None, seed=0).train.x.shape
    (200, 28, 28, 1)
    """
    if image_size is not None and image_size < 1:
        raise ValueError(f"--image-size must be at least 1 pixel. Received: {image_size}")
    if source is None:
        choice = _choose_mnist(train_size)
        return _decode("mnist", "mnist", choice, labelled, image_size, independent)
    path = Path(source).expanduser()
    if source and path.exists():
        name, parts = path.resolve().name, _open_path(path, labelled)
    elif could_be_name(source):
        name, parts = source, open_tfds(source, labelled, train_size, image_size)
    else:
        raise _not_found(source)
    choice = _choose(parts, train_size, seed, image_size, independent)
    return _decode(name, source, choice, labelled, image_size, independent)


def read_images(source: str, shape: tuple[int, int, int], resize: bool) -> tuple[list[str], np.ndarray]:
    """Returns the names and pixels of an image file, of all those under a folder, or of all in an .npz file.

    The pixels get the channels of `shape`. Another height or width is stretched if `resize`, and an error otherwise.
    """
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise _not_found(source)
    parts = list(open_npz(path, labelled=False).values()) if _is_npz(path) else [open_files(path)]
    height, width, channels = shape
    limits.check_pixels(source, sum(map(len, parts)), shape, "Score them in several smaller lots.")
    remedy = "Resize the image, or train with --image-size so that the model takes any size."
    images = [part.load(np.arange(len(part)), (height, width, channels), resize, remedy) for part in parts]
    _refuse_black(source, max(part.max() for part in images))
    return [name for part in parts for name in part.names], images[0] if len(images) == 1 else np.concatenate(images)


def usual_side(source: str) -> int | None:
    """Returns the median of the longer side of some images in a file or folder, or None for any other source."""
    if not (path := Path(source).expanduser()).exists():
        return None
    part = _open_path(path, labelled=True)["train"]
    some = set(np.linspace(0, len(part) - 1, 15, dtype=int).tolist())
    return int(np.median([max(pixels.shape[:2]) for _, pixels in part.read(some, None)]))


def _open_path(path: Path, labelled: bool) -> dict[str, ImageSet]:
    if not path.is_dir() and not _is_npz(path):
        raise ValueError(f"{path}: this is not a set of images. Pass an .npz file, or a folder (unpack any archive).")
    parts = open_folder(path, labelled) if path.is_dir() else open_npz(path, labelled)
    if "train" not in parts:
        raise ValueError(f"{path}: there are no training images. Save them under the key x_train.")
    if labelled:
        known = find_classes(_labels(parts["train"]))
        check_two_classes(known, str(path))
        for role, part in parts.items():
            if unknown := [name for name in find_classes(_labels(part)) if name not in known]:
                raise ValueError(
                    f"{path}: the {role} images have classes that the training images lack: {listing(unknown)}. "
                    "Name the classes alike in both."
                )
    return parts


def _choose_mnist(train_size: int | None) -> Choice:
    parts = open_npz(MNIST_FILE, labelled=True)
    train, test = parts["train"], parts["test"]
    most = len(train) - splits.MIN_VALIDATION
    size = most if train_size is None else train_size
    if not 1 <= size <= most:
        raise ValueError(
            f"--train-size is {size}, but the embedded MNIST has {len(train)} images and keeps "
            f"{splits.MIN_VALIDATION} for validation. Pass 1 to {most}, or --data mnist for all 60000."
        )
    return [(train, np.arange(size)), (train, np.arange(size, len(train))), (test, np.arange(len(test)))]


def _choose(
    parts: dict[str, ImageSet], train_size: int | None, seed: int, image_size: int | None, independent: bool
) -> Choice:
    pool = parts["train"]
    strata = class_indices(_labels(pool), find_classes(_labels(pool)))
    own = [(parts[role], np.arange(len(parts[role]))) for role in ("validation", "test") if role in parts]
    if len(own) == 2:
        return [(pool, splits.pick_training(strata, train_size, seed, pool.origin)[0]), *own]
    if len(own) == 1:
        train, validation = splits.split_two_ways(strata, train_size, seed, pool.origin)
        return [(pool, train), (pool, validation), *own]
    shape = _shape([pool], image_size, pool.origin)
    limits.check_pixels(pool.origin, train_size or len(pool), shape)
    keys = pool.keys(shape, image_size is not None, _RESIZE)
    groups = splits.groups_of(keys, [], independent or splits.has_few_possible_rows(keys), seed)
    train, validation, test = splits.split_three_ways(strata, groups, train_size, seed, pool.origin)
    if train_size is not None:
        # Otherwise --train-size could not bring a very large set within memory.
        validation, test = validation[: splits.MAX_VALIDATION], test[: splits.MAX_TEST]
    return [(pool, train), (pool, validation), (pool, test)]


def _shape(parts: list[ImageSet], image_size: int | None, origin: str) -> tuple[int, int, int]:
    size = (image_size, image_size) if image_size else parts[0].size
    if size is None:
        raise ValueError(f"{origin}: the images differ in size. {_RESIZE}")
    return (*size, max(part.channels for part in parts))


def _decode(name: str, origin: str, choice: Choice, labelled: bool, image_size: int | None, independent: bool) -> Data:
    shape = _shape([part for part, _ in choice], image_size, origin)
    limits.check_pixels(origin, sum(len(indices) for _, indices in choice), shape)
    classes = find_classes(np.concatenate([_labels(part) for part, _ in choice])) if labelled else None
    targets = [class_indices(_labels(part)[indices], classes) if classes else None for part, indices in choice]
    if targets[0] is not None and len(np.unique(targets[0])) < 2:
        raise ValueError(f"{origin}: the training images are of a single class. Pass a larger --train-size.")
    train, validation, test = (
        Split(part.load(indices, shape, image_size is not None, _RESIZE), y)
        for (part, indices), y in zip(choice, targets, strict=True)
    )
    if _is_npz(Path(origin)):
        _refuse_black(origin, train.x.max())
    parts, doubt = ([train, validation, test], None) if independent else _apart([train, validation, test], origin)
    return Data(name, fingerprint(_contents(parts)), parts[0], parts[1], parts[2], classes, doubt)


def _refuse_black(origin: str, brightest: float) -> None:
    if 0 < brightest < 1.01 / 255:
        raise ValueError(
            f"{origin}: the images are all but black, as they are when their type has a wider range than their values. "
            "Save pixels up to 255 as uint8, and those of 0 and 1 as floats or booleans."
        )


def _apart(parts: list[Split], origin: str) -> tuple[list[Split], str | None]:
    """Returns the splits with copies as groups, less each image that has a copy in an earlier split; and any doubt."""
    keys = [image_key(image) for split in parts for image in split.x]
    if splits.has_few_possible_rows(keys):
        return parts, FEW_POSSIBLE_ROWS
    numbers = np.unique([key.hex() for key in keys], return_inverse=True)[1]
    found, start = [], 0
    for role, split in zip(("training", "validation", "test"), parts, strict=True):
        split = dataclasses.replace(split, groups=numbers[start : start + len(split)])
        is_copy = np.isin(numbers[start : start + len(split)], numbers[:start])
        start += len(split)
        if is_copy.all():
            raise ValueError(f"{origin}: every {role} image is a copy of one that is trained on. Add other images.")
        if is_copy.any():
            print(
                f"{origin}: left out {is_copy.sum():,} {role} images that are copies of earlier ones.", file=sys.stderr
            )
        found.append(split.take(np.flatnonzero(~is_copy)) if is_copy.any() else split)
    return found, None


def _contents(parts: list[Split]) -> Iterator[np.ndarray]:
    for split in parts:
        for start in range(0, len(split), 256):
            yield rounded(split.x[start : start + 256])
        if split.y is not None:
            yield split.y


def _labels(part: ImageSet) -> np.ndarray:
    """Returns each image's class name; unlabelled images form one class."""
    return np.full(len(part), "") if part.labels is None else part.labels


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def _not_found(source: str) -> ValueError:
    return ValueError(f"{source or repr(source)}: there is no such file or folder. Check the path.")
