"""What ties a table's rows together: identifiers, copies, groups and time."""

import re
import sys

import numpy as np
import pandas as pd

from nib_tfp.tables.columns import match_key
from train.data import splits
from train.data.dataset import FEW_POSSIBLE_ROWS
from train.data.messages import listing
from train.data.sheet import Sheet

# In fewer rows than this, any column of whole numbers may differ in every row.
_LEAST_IDENTIFIED = 20
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|key|no|number)|^index)$|[a-z]I[dD]$")
_NAMES_A_SUBJECT = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
_BIRTH = re.compile(r"birth|born|\bdob\b", re.IGNORECASE)
# Each split needs times of its own.
_LEAST_TIMES = 7
# Rows that differ in one column are copies if they agree in this many, and chance gives fewer such rows than this.
_LEAST_AGREEING, _CHANCE = 3, 1e-3


def identifiers(sheet: Sheet, numbers: dict[str, pd.Series]) -> list[str]:
    """Returns the columns of whole numbers that differ in nearly every row, and count the rows or are named so."""

    def is_identifier(name: str) -> bool:
        values = numbers[name][originals].dropna()
        if len(values) < _LEAST_IDENTIFIED or values.nunique() < 0.95 * originals.sum() or (values % 1).any():
            return False
        is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
        return np.ptp(values) < (10 if is_sorted else 1.25) * len(values) or bool(_IDENTIFIER.search(name))

    originals = ~sheet.cells.duplicated()
    return [*filter(is_identifier, numbers)]


def default_group(sheet: Sheet, columns: list[str]) -> str | None:
    """Returns the first column that is named as an identifier is, and has many values that repeat."""
    for name in filter(_NAMES_A_SUBJECT.search, columns):
        cells = sheet.cells[name]
        if splits.FEW_ROWS <= cells.nunique() < 0.9 * len(cells) and (cells != "").all():
            _notice(sheet, f"rows with the same {name!r} count as one group. To use it as a feature, pass --keep.")
            return name
    return None


def default_time(sheet: Sheet, dates: dict[str, pd.Series]) -> str | None:
    """Returns the first column of dates that can order the rows."""
    for name, days in dates.items():
        if days.notna().all() and days.nunique() >= _LEAST_TIMES and not _BIRTH.search(name):
            _notice(sheet, f"the test rows are the latest by {name!r}. If that is not their order, pass --time none.")
            return name
    return None


def note_left_out(sheet: Sheet, names: list[str]) -> None:
    _notice(
        sheet,
        f"left out {listing(names)}, which differs in nearly every row, as an identifier does. To use it, pass --keep.",
    )


def in_time(sheet: Sheet, time: str, values: pd.Series | None, rows: pd.Index) -> tuple[np.ndarray, str]:
    """Returns each row's place among the different times, and why they give no bound."""
    if values is None:
        raise ValueError(f"{sheet.origin}: --time needs dates or numbers, and column {time!r} has other text.")
    if (missing := values[rows].isna()).any():
        raise sheet.fault(missing.idxmax(), time, "is no time. Fill it in.")
    places = _enough(sheet, time, np.unique(values[rows], return_inverse=True)[1])
    return places, f"they are the latest by {time!r}, and rows in time order are not independent"


def at_random(
    sheet: Sheet, x: pd.DataFrame, group: str | None, independent: bool, seed: int
) -> tuple[np.ndarray, str | None]:
    """Returns a shuffled number for each row, which copies and the rows of a `group` share; and any doubt."""
    # Models see float32, and a spreadsheet rewrites the last digits of a float64.
    seen = [x[name] if x[name].dtype == object else x[name].astype(np.float32) + 0 for name in x]
    keys = [key.tobytes() for key in pd.util.hash_pandas_object(pd.concat(seen, axis=1), index=False).to_numpy()]
    is_chance = independent or splits.has_few_possible_rows(keys)
    related = [] if is_chance else _near_copies(seen)
    if group:
        if (missing := sheet.cells[group][x.index] == "").any():
            raise sheet.fault(missing.idxmax(), group, "names no group. Fill it in.")
        related.append(_enough(sheet, group, pd.factorize(sheet.cells[group][x.index].map(match_key))[0]))
    doubt = FEW_POSSIBLE_ROWS if is_chance and not (independent or group) else None
    return splits.groups_of(keys, related, is_chance, seed), doubt


def _near_copies(columns: list[pd.Series]) -> list[np.ndarray]:
    """Returns for each column numbers that rows share if they differ only there, as copies with a serial number do."""
    if len(columns) <= _LEAST_AGREEING:
        return []
    codes = np.array([pd.factorize(column, use_na_sentinel=False)[0] for column in columns])
    alike, count = np.array([np.bincount(code)[code] for code in codes]), codes.shape[1]
    hashes = np.array([pd.util.hash_array(code + i * count) for i, code in enumerate(codes)])
    found, whole = [], hashes.sum(0)
    for i, own in enumerate(hashes):
        groups = pd.factorize(whole - own)[0]
        sizes = np.bincount(groups)[groups]
        rows = np.flatnonzero(sizes > 1)
        # How many rows outside the group would match it, if the columns were independent.
        expected = count * np.prod((np.delete(alike[:, rows], i, 0) - sizes[rows] + 0.5) / count, 0)
        if groups.max() >= splits.FEW_ROWS and len(rows := rows[expected < _CHANCE]):
            found.append(np.arange(count))
            found[-1][rows] = count + groups[rows]
    return found


def _enough(sheet: Sheet, column: str, numbers: np.ndarray) -> np.ndarray:
    if numbers.max() + 1 < _LEAST_TIMES:
        raise ValueError(
            f"{sheet.origin}: column {column!r} has {numbers.max() + 1} different values, and splitting by it needs "
            f"{_LEAST_TIMES}. Name a finer column, or leave out --group and --time."
        )
    return numbers


def _notice(sheet: Sheet, text: str) -> None:
    print(f"{sheet.origin}: {text}", file=sys.stderr)
