"""A table's file as a grid of text, found under whatever a spreadsheet put around it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pandas as pd

from nib_tfp.tables.columns import match_key
from train.data.messages import cause, listing
from train.data.table_files import text_of

# The comma is last, so that a file of one column keeps its decimal commas.
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS = 100
#: The name of a first column that has none, as the row index that pandas and R write.
UNNAMED = "(unnamed)"


@dataclass(frozen=True, eq=False)
class Sheet:
    """Trimmed text `cells` under the header's names, indexed by the row numbers that a spreadsheet shows."""

    origin: str
    cells: pd.DataFrame
    delimiter: str

    def column(self, name: str) -> str:
        """Returns the header's spelling of `name`, forgiving letter case and surrounding spaces."""
        if name in self.cells:
            return name
        matches = [column for column in self.cells if match_key(column) == match_key(name)]
        if len(matches) > 1:
            raise ValueError(f"{self.origin}: {name!r} could be any of {listing(matches)}. Spell it exactly.")
        if not matches:
            raise ValueError(
                f"{self.origin}: there is no column {name!r}; the header has {listing(self.cells, 30)}. "
                "Check the name, or add the column."
            )
        return matches[0]

    def fault(self, row: int, column: str, problem: str) -> ValueError:
        """Returns the error for one cell. `problem` continues a sentence that starts with the cell's text."""
        return ValueError(f"{self.origin}, row {row}, column {column!r}: {self.cells[column][row][:60]!r} {problem}")


def read_sheet(path: str | Path, expected: Sequence[str]) -> Sheet:
    """Reads a table's file. The `expected` column names tell its header from a title above it."""
    path = Path(path).expanduser()
    file = io.TextIOWrapper(io.BytesIO(text_of(path, expected).encode()), "utf-8-sig", newline="")
    try:
        delimiter, header_row, width = _find_header(file, expected)
        header = list(itertools.islice(_records(file, delimiter), header_row))[-1] if header_row else []
        cells = pd.read_csv(
            file,
            sep=delimiter,
            names=range(width + 1),
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except csv.Error as error:
        raise ValueError(f"{path}: this is not a valid CSV file ({cause(error)}). Check its quotes.") from None
    except pd.errors.ParserError as error:
        raise _parser_fault(path, error, header_row) from None
    cells = cells.fillna("")
    cells.index += header_row + 1
    _refuse_swallowed_rows(path, cells, delimiter, len(header))
    cells = cells.apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)].rename_axis("row")
    if cells.empty:
        raise ValueError(f"{path}: the file has no rows of data. Save a header, and one row for each example.")
    return Sheet(str(path), _named_columns(path, cells, header), delimiter)


def _refuse_swallowed_rows(path: Path, cells: pd.DataFrame, delimiter: str, width: int) -> None:
    """A cell that starts with a stray quote runs on to the next one. Its lines then have the separators of rows."""
    for _, column in cells.items() if width > 1 else ():
        for row, cell in column[column.str.contains("[\r\n]")].items():
            first, *inner, last = (line.count(delimiter) for line in re.split(r"[\r\n]+", cell))
            # Prose has commas of its own, so there it takes more of them.
            least = 4 if delimiter == "," else 1
            is_whole = first + last == width - 1 and {*inner} <= {width - 1} and first + last + sum(inner) >= least
            if is_whole or (len(inner) * (width - 1) >= 2 * least and inner.count(width - 1) >= 0.9 * len(inner)):
                raise ValueError(
                    f"{path}, row {row}: a quote opens before {cell[:30]!r}, and takes in the next {len(inner) + 1} "
                    "lines, which look like rows. Remove that quote, or save the file again from a spreadsheet."
                )


def _records(file: TextIO, delimiter: str) -> Iterator[list[str]]:
    file.seek(0)
    return csv.reader(iter(file.readline, ""), delimiter=delimiter, skipinitialspace=True)


def _find_header(file: TextIO, expected: Sequence[str]) -> tuple[str, int, int]:
    """Returns the delimiter, the header's row number, and the most cells in any of the first rows."""
    wanted = set(map(match_key, expected))
    best, best_score = (",", 0, 1), (0, False, False, -_SAMPLE_ROWS, 0)
    for delimiter in _DELIMITERS:
        rows = list(itertools.islice(_records(file, delimiter), _SAMPLE_ROWS))
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        for number, (row, count) in enumerate(zip(rows, filled, strict=True), start=1):
            # The header is the first row with the expected names and, unlike a title, about as full as any other.
            score = (len(wanted & set(map(match_key, row))), count > 1, count >= max(filled) - 1, -number, count)
            if count and score > best_score:
                best, best_score = (delimiter, number, max(map(len, rows))), score
    return best


def _named_columns(path: Path, cells: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    names = {position: name.strip() for position, name in enumerate(header) if name.strip()}
    if 0 not in names and (cells[0] != "").any():
        names = {0: UNNAMED} | names
    for position in cells.columns[1:].difference(list(names)):
        filled = cells[position][cells[position] != ""]
        if len(filled):
            raise ValueError(
                f"{path}, row {filled.index[0]}, column {position + 1}: {filled.iloc[0][:60]!r} is under no name in "
                "the header. Name the column, or put quotes around cells that hold the separator."
            )
    columns = pd.Index(list(names.values()))
    if columns.has_duplicates:
        raise ValueError(f"{path}: the header repeats {listing(columns[columns.duplicated()])}. Rename one of each.")
    return cells[list(names)].set_axis(columns, axis=1)


def _parser_fault(path: Path, error: Exception, header_row: int) -> ValueError:
    # pandas counts from below the header: lines from 1, and rows from 0.
    if line := re.search(r"fields in line (\d+)", str(error)):
        return ValueError(
            f"{path}, row {header_row + int(line[1])}: there are more cells than in the header. "
            "Put quotes around cells that hold the separator."
        )
    if row := re.search(r"starting at row (\d+)", str(error)):
        return ValueError(f"{path}, row {header_row + int(row[1]) + 1}: a quote is never closed. Close or remove it.")
    return ValueError(f"{path}: this is not a valid CSV file ({cause(error)}). Save it again as CSV UTF-8.")
