"""The largest inputs that are read into memory."""

import math
from pathlib import Path

MAX_PIXEL_BYTES = 4 * 10**9
MAX_CSV_BYTES = 10**9

_STREAM = "stream the data with tf.data into a model from nib_tfp.bottleneck"
FEWER_PIXELS = f"Pass a smaller --image-size or --train-size, or {_STREAM}."


def check_pixels(origin: str, count: int, shape: tuple[int, ...], remedy: str = FEWER_PIXELS) -> None:
    """Refuses `count` images of `shape` if they exceed the limit as float32."""
    needed = 4 * count * math.prod(shape)
    if needed > MAX_PIXEL_BYTES:
        raise ValueError(
            f"{origin}: {count:,} images of {' x '.join(map(str, shape))} need {needed / 1e9:,.1f} GB of memory, "
            f"and the limit is {MAX_PIXEL_BYTES / 1e9:g} GB. {remedy}"
        )


def check_table(path: Path, size: int) -> None:
    """Refuses a table that takes more bytes than the limit, as it is or unpacked."""
    if size > MAX_CSV_BYTES:
        raise ValueError(
            f"{path}: the file holds {size / 1e9:,.1f} GB or more, and the limit is {MAX_CSV_BYTES / 1e9:g} GB. "
            f"Cut it into smaller files, or {_STREAM}."
        )
