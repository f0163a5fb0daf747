"""Any table's file as the text of a CSV file, so that one reader follows."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from nib_tfp.tables.columns import match_key
from train.data import limits
from train.data.messages import cause, listing

_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
_SAMPLE_ROWS = 100


def text_of(path: Path, expected: Sequence[str]) -> str:
    """Of a workbook, it takes the one sheet that has the most of the `expected` column names."""
    try:
        limits.check_table(path, path.stat().st_size)
        if path.suffix.lower() in _PARQUET:
            return _parquet(path)
        if path.suffix.lower() in _WORKBOOKS:
            return _workbook(path, expected)
        with pd.io.common.get_handle(path, "rb", compression="infer", is_text=False) as opened:
            content = bytearray()
            while chunk := opened.handle.read(2**24):
                content += chunk
                limits.check_table(path, len(content))
    except ImportError as error:
        raise ValueError(
            f"{path}: this needs a reader ({cause(error)}). For .xlsx, run: pip install openpyxl"
        ) from None
    except Exception as error:  # Each format's library has errors of its own.
        if str(error).startswith(f"{path}: "):
            raise
        raise ValueError(
            f"{path}: the file cannot be read ({cause(error)}). Pass the path of a CSV, Excel or Parquet file."
        ) from None
    text = UnicodeDammit(bytes(content), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(
            f"{path}: the file is no text. Give it its own ending, such as .xlsx, or save it as CSV UTF-8."
        )
    return text


def _parquet(path: Path) -> str:
    from pyarrow import parquet

    about = parquet.read_metadata(path)
    limits.check_table(path, 2 * about.num_rows * about.num_columns)
    rows = pd.read_parquet(path, dtype_backend="numpy_nullable")
    for name in rows.select_dtypes("timedelta"):
        rows[name] /= pd.Timedelta(days=1)
    return rows.to_csv(index=any(rows.index.names))


def _workbook(path: Path, expected: Sequence[str]) -> str:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            limits.check_table(path, sum(member.file_size for member in archive.infolist()))
    sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    wanted = set(map(match_key, expected))
    found = {
        name: len(wanted & {match_key(str(cell)) for cell in rows[:_SAMPLE_ROWS].to_numpy().ravel()}) - rows.empty
        for name, rows in sheets.items()
    }
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1 and found[best[0]] > 0:
        raise ValueError(f"{path}: the sheets {listing(best)} all have these columns. Save one in a file of its own.")
    return sheets[best[0]].to_csv(index=False, header=False)
