"""Results as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nib_tfp.storage import atomic
from train.data.messages import cause

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_csv(path: str | Path, columns: Mapping[str, Sequence[Any] | np.ndarray]) -> None:
    """Writes columns of equal length to a file that appears whole or not at all.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. None and NaN become empty cells.
    """
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{path}: the columns must be equally long. Received: {lengths}")
    rows = [[_cell(value) for value in row] for row in (columns.keys(), *zip(*columns.values(), strict=True))]
    # Excel needs a byte-order mark to read other letters than ASCII, but the mark trips simpler readers.
    encoding = "utf-8" if all(cell.isascii() for row in rows for cell in row) else "utf-8-sig"
    final = Path(path).expanduser().resolve()
    if final.exists() and not final.is_file():
        raise ValueError(f"{path}: this is not a regular file. Pass a file name to --output.")
    csv.writer(text := io.StringIO()).writerows(rows)
    try:
        with atomic.writing(final) as file:
            file.write(text.getvalue().encode(encoding, "backslashreplace"))
    except OSError as error:
        raise ValueError(f"{path}: the file cannot be written ({cause(error)}). Pass another --output.") from None


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
        return ""
    text = str(value)
    is_number = isinstance(value, int | float | np.number) or _NUMBER.fullmatch(text)
    return f"'{text}" if _FORMULA.match(text) and not is_number else text
