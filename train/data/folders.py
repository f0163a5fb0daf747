"""Image files in folders."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np

from train.data.image_set import ImageSet
from train.data.labels import natural_key
from train.data.messages import cause
from train.data.pixels import SUFFIXES, count_channels, decode

_PARTS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
# Skipping these like stray files would lose a user's pictures without a word.
_UNREADABLE_SUFFIXES = frozenset({".heic", ".heif", ".avif", ".dcm"})


def open_folder(root: Path, labelled: bool) -> dict[str, ImageSet]:
    """Returns the images under `root` by part: "train", and "validation" and "test" if it has such folders."""
    files = _find_images(root)
    tops: dict[str, list[Path]] = {}
    for file in files:
        tops.setdefault(file.parts[0], []).append(file.relative_to(file.parts[0]))
    parts = {_part(top): top for top in tops}
    # "train" beside "bus" and "car" is a class, not a part, unless it has class folders of its own.
    is_flat = "train" in parts and any(len(file.parts) == 1 for file in tops[parts["train"]])
    if "train" not in parts or (is_flat and "" in parts):
        return {"train": _image_set(root, files, labelled)}
    found = {}
    for top, inside in tops.items():
        folder, part = root / top, _part(top)
        # An archive often unpacks into a folder of its own name.
        while all(len(file.parts) > 1 and file.parts[0] == top for file in inside):
            folder, inside = folder / top, [file.relative_to(top) for file in inside]
        has_classes = any(len(file.parts) > 1 for file in inside)
        if labelled and part != "train" and folder.is_dir() and not has_classes:
            print(f"{root}: left out the {len(inside):,} images in {top!r}, which have no classes.", file=sys.stderr)
        elif not part or part in found:
            raise ValueError(
                f"{root}: there are images beside the training and test folders, in {top!r}. "
                "Move them into one of those, or elsewhere."
            )
        else:
            found[part] = _image_set(folder, inside, labelled)
    return found


def _part(name: str) -> str:
    """Returns the part that a folder such as `seg_train` or `TestImages` is named for, if any."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {_PARTS.get(re.sub("(set|data|images)$", "", word.casefold())) for word in words} - {None}
    return str(found.pop()) if len(found) == 1 else ""


def open_files(path: Path) -> ImageSet:
    """Returns one image file, or all those under a folder."""
    if path.is_dir():
        return _image_set(path, _find_images(path), labelled=False)
    return _image_set(path.parent, [Path(path.name)], labelled=False)


def _find_images(root: Path) -> list[Path]:
    """Lists image files relative to `root`, in an order that does not depend on the file system."""
    files = []
    for folder, subfolders, names in os.walk(root, onerror=_refuse_folder, followlinks=True):
        here = Path(folder)
        # A link to a folder above would repeat its images.
        above = {parent.resolve() for parent in (here, *here.parents)}
        subfolders[:] = [name for name in subfolders if not _is_stray(name) and (here / name).resolve() not in above]
        for file in (here / name for name in names if not _is_stray(name)):
            if file.suffix.lower() in _UNREADABLE_SUFFIXES - SUFFIXES.keys():
                raise ValueError(f"{file}: {file.suffix} images cannot be read. Convert them to PNG, JPEG or TIFF.")
            if file.suffix.lower() in SUFFIXES:
                files.append(file.relative_to(root))
    if not files:
        raise ValueError(f"{root}: the folder holds no images. Pass a folder with PNG, JPEG or TIFF files.")
    return sorted(files, key=lambda file: [natural_key(part) for part in file.parts])


def _image_set(root: Path, files: list[Path], labelled: bool) -> ImageSet:
    loose = [file for file in files if len(file.parts) == 1]
    if labelled and loose:
        raise ValueError(
            f"{root / loose[0]}: the image has no class. Put each image in a subfolder named after its class."
        )

    def read(wanted: set[int], shrink_to: int | None) -> Iterator[tuple[int, np.ndarray]]:
        for index in sorted(wanted):
            yield index, decode(root / files[index], str(root / files[index]), shrink_to)

    # The size in a header is the one before rotation, so the first image is decoded to learn it.
    height, width, _ = next(read({0}, None))[1].shape
    return ImageSet(
        origin=str(root),
        names=[file.as_posix() for file in files],
        labels=None if loose else np.array([file.parts[0] for file in files]),
        size=(height, width),
        channels=max(count_channels(root / file) for file in files),
        read=read,
    )


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _refuse_folder(error: OSError) -> NoReturn:
    raise ValueError(f"{error.filename}: the folder cannot be read ({cause(error)}). Check its permissions.")
