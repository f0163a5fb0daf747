"""One image at a time: from a file or an array to float32 pixels of shape (height, width, 1 or 3) in [0, 1]."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from train.data.messages import cause

# These stay closed whatever a file is called: one starts an outside program, and Pillow only recognizes the others.
_CLOSED = ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
SUFFIXES = {
    suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in {*Image.OPEN} - {*_CLOSED}
}
_FORMATS = [kind for kind in Image.ID if kind in SUFFIXES.values()]
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_ROUNDING = 1e-5


def count_channels(file: Path) -> int:
    """Returns 1 for a grey image file and 3 for a coloured one."""
    with _opened(file, str(file)) as image:
        return 1 if _is_grey(image) else 3


def decode(file: Path | IO[bytes], origin: str, shrink_to: int | None = None) -> np.ndarray:
    """Returns the upright pixels of an image file. A JPEG comes out smaller if it will be shrunk to `shrink_to`."""
    with _opened(file, origin) as image:
        if shrink_to:
            image.draft(None, (2 * shrink_to, 2 * shrink_to))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            # Pillow's conversions would clip these deep modes to 8 bits.
            array = np.asarray(image)
        else:
            mode = "L" if _is_grey(image) else "RGB"
            array = np.asarray(image.convert(mode + "A" if image.has_transparency_data else mode))
    return scale(array, origin, white=65535 if array.dtype.itemsize > 1 else 255)


def scale(array: np.ndarray, origin: str, white: int) -> np.ndarray:
    """Maps whole numbers from 0 to `white`, or floats in [0, 1], to pixels. Transparent parts become white."""
    top = white if array.dtype.kind in "iu" else 1
    pixels = np.atleast_3d(array).astype(np.float32) / np.float32(top)
    if array.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        if np.isnan(low):
            raise ValueError(f"{origin}: the image holds NaN. Fill in those pixels, or remove the image.")
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            raise ValueError(
                f"{origin}: the {array.dtype} pixels range from {array.min():g} to {array.max():g}, "
                f"outside [0, {top}]. Save them as uint8, as uint16, or as floats in [0, 1]."
            )
        pixels = pixels.clip(0, 1)
    if pixels.shape[2] in (2, 4):
        alpha = pixels[..., -1:]
        pixels = np.minimum(pixels[..., :-1] * alpha + (1 - alpha), 1)
    return pixels


def conform(pixels: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Stretches pixels to the height and width of `shape`, and gives them its channels."""
    if pixels.shape == shape:
        return pixels
    height, width, channels = shape
    if pixels.shape[2] > channels:
        # Weighing the differences from green leaves a grey pixel exactly as it was.
        green = pixels[..., 1:2]
        pixels = green + (pixels - green) @ _LUMA[:, None]
    if pixels.shape[:2] != (height, width):
        planes = [Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[2])]
        pixels = np.dstack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes])
    return np.broadcast_to(pixels.clip(0, 1), shape)


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


@contextlib.contextmanager
def _opened(file: Path | IO[bytes], origin: str) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata and of large images that it still reads correctly.
        with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
            # Given a path, Pillow maps a plain TIFF into memory, which scrambles a rotated one.
            stream = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
            yield stack.enter_context(Image.open(stream, formats=_FORMATS))
    except Image.DecompressionBombError as error:
        raise ValueError(f"{origin}: the image is too large ({cause(error)}). Save a smaller copy.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = "not an image in a known format" if isinstance(error, UnidentifiedImageError) else cause(error)
        raise ValueError(
            f"{origin}: the image cannot be read ({reason}). Remove it, or save it again as PNG, JPEG or TIFF."
        ) from None
