"""Images that are counted and labelled but not yet decoded, so that only the chosen ones take up memory."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from train.data.pixels import conform


@dataclass(frozen=True, eq=False)
class ImageSet:
    """One part of a source, such as the training images of an .npz file.

    Attributes:
        origin: The file or folder, for messages.
        names: A name for each image.
        labels: A class name for each image, if known.
        size: The height and width of the first image, or None if the source declares that they vary.
        channels: 3 if any image is in colour, else 1.
        read: Takes a set of indices, and the side that the images will be shrunk to, if any. Yields each of those
            indices with its pixels, in any order.
    """

    origin: str
    names: Sequence[str]
    labels: np.ndarray | None
    size: tuple[int, int] | None
    channels: int
    read: Callable[[set[int], int | None], Iterator[tuple[int, np.ndarray]]]

    def __len__(self) -> int:
        return len(self.names)

    def load(self, indices: np.ndarray, shape: tuple[int, int, int], resize: bool, remedy: str) -> np.ndarray:
        """Decodes the chosen images to `shape`. Without `resize`, another size is an error that ends in `remedy`."""
        slots = {index: slot for slot, index in enumerate(indices.tolist())}
        images = np.zeros((len(slots), *shape), dtype=np.float32)
        for index, image in self._decoded(set(slots), shape, resize, remedy):
            images[slots[index]] = image
        return images

    def keys(self, shape: tuple[int, int, int], resize: bool, remedy: str) -> list[bytes]:
        """Returns the `image_key` of each image, with one in memory at a time."""
        found = {
            index: image_key(image) for index, image in self._decoded(set(range(len(self))), shape, resize, remedy)
        }
        return [found[index] for index in range(len(self))]

    def _decoded(
        self, indices: set[int], shape: tuple[int, int, int], resize: bool, remedy: str
    ) -> Iterator[tuple[int, np.ndarray]]:
        for index, pixels in self.read(indices, max(shape[:2]) if resize else None):
            if not resize and pixels.shape[:2] != shape[:2]:
                raise ValueError(
                    f"{self.origin}: {self.names[index]} is {pixels.shape[0]} high and {pixels.shape[1]} wide, "
                    f"where {shape[0]} and {shape[1]} are expected. {remedy}"
                )
            yield index, np.broadcast_to(conform(pixels, shape), shape)


def rounded(images: np.ndarray) -> np.ndarray:
    """Rounding to 16 bits hides the last digit, in which floats saved by different programs differ."""
    return np.rint(images * 65535).astype("<u2")


def image_key(image: np.ndarray) -> bytes:
    return hashlib.sha1(rounded(image).tobytes()).digest()
