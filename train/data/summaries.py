"""Rows that hold the totals or averages of other rows. They are found by their values, whatever they are called."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from train.data import numerals
from train.data.messages import listing
from train.data.sheet import Sheet, read_sheet

#: A row is left out if chance would give one like it in fewer files than this.
_CHANCE = 1e-3
#: A row stands out if its words and gaps are this rare. Half of its numbers may then be something else.
_ODD = 0.1
_WINDOW, _FOOTER = 256, 8


def read_examples(path: str | Path, expected: Sequence[str]) -> Sheet:
    """Returns `read_sheet` without its summary rows, and says which those are."""
    sheet = read_sheet(path, expected)
    numbers = _numbers(sheet)
    if not len(numbers.columns):
        return sheet
    oddness, values = _oddness(sheet, numbers), numbers.to_numpy(float)
    found = _summaries(values, oddness)
    # The few odd rows below a total at the end are the rest of a footer, such as the least and the largest.
    footer = np.logical_and.accumulate((found | (oddness <= _FOOTER / len(found)))[: -_FOOTER - 1 : -1])[::-1]
    found[-_FOOTER:] |= footer & (footer & found[-_FOOTER:]).cumsum().astype(bool)
    rest = np.flatnonzero(~found)[::-1]  # A total can also stand above its rows.
    found[rest] = _summaries(values[rest], oddness[rest])
    if found.any():
        rows = listing(sheet.cells.index[found]).replace("'", "")
        print(f"{sheet.origin}: left out row(s) {rows}, with totals or averages of other rows.", file=sys.stderr)
    return dataclasses.replace(sheet, cells=sheet.cells[~found])


def _numbers(sheet: Sheet) -> pd.DataFrame:
    """Returns the columns of numbers, with NaN for a label among them. Their faults are for the reader to name."""
    names = [name for name in sheet.cells if numerals.is_numeric(sheet.cells[name])]
    bare = dataclasses.replace(sheet, cells=sheet.cells[names].apply(numerals.only_numbers)) if names else sheet
    with contextlib.suppress(ValueError):
        return pd.DataFrame(numerals.parse_numbers(bare, names))
    found: dict[str, pd.Series] = {}
    for name in names:
        with contextlib.suppress(ValueError):
            found |= numerals.parse_numbers(bare, [name])
    return pd.DataFrame(found)


def _oddness(sheet: Sheet, numbers: pd.DataFrame) -> np.ndarray:
    """Returns for each row the share of rows with words as rare as its own, or with its gaps, in its oddest column."""
    shares = []
    for name, cells in sheet.cells.items():
        is_gap = (numbers[name].isna() if name in numbers else cells == "").to_numpy()
        rarity = 1.0 if name in numbers else cells.map(cells.value_counts()).rank(method="max", pct=True).to_numpy()
        shares.append(np.where(is_gap, is_gap.mean(), rarity))
    return np.min(shares, 0)


def _summaries(values: np.ndarray, oddness: np.ndarray) -> np.ndarray:
    """Returns which rows sum up or average all rows above them, or the stretch that the last such row ended."""
    count, found = len(values), np.zeros(len(values), bool)
    units, filled = _last_digits(values), ~np.isnan(values)
    frame = pd.DataFrame(values)
    repeats = frame.apply(lambda column: column.map(column.value_counts()) - 1).to_numpy() / count
    widths = np.fmax(frame.std().to_numpy(), np.abs(frame - frame.mean()).to_numpy()) + 1e-300
    # A number that only repeats the row above, as a year does, says nothing.
    telling = filled & (values != 0) & (values != frame.shift().to_numpy())
    # Few rows are at the end, where summaries usually stand, so chance has fewer tries there.
    tries = np.where(np.arange(count) >= count - 3, min(count, 10), count)
    terms = np.stack([np.nan_to_num(values), filled], 1)
    start, (whole, stretch, earlier) = 0, np.zeros((3, *terms.shape[1:]))
    while start < count:
        rows = slice(start, start + _WINDOW)
        above, hits = np.cumsum(terms[rows], 0) - terms[rows], np.zeros(len(terms[rows]), bool)
        for totals in (whole + above, stretch + above, earlier * (np.arange(len(above)) == 0)[:, None, None]):
            sums, sizes = totals[:, 0], np.maximum(totals[:, 1], 1)
            chances = np.ones_like(sums)
            for wanted, slack in ((sums, units * np.sqrt(sizes)), (sums / sizes, 0.51 * units)):
                slack = slack + 1e-12 * np.abs(wanted)
                fits = telling[rows] & (sizes > 1) & (np.abs(values[rows] - wanted) <= slack)
                chances = np.minimum(
                    chances, np.where(fits, np.fmax(repeats[rows], slack / widths[rows]).clip(max=0.999), 1)
                )
            share = (chances < 1).sum(1) / np.maximum(telling[rows].sum(1), 1)
            is_likely = chances.prod(1) * oddness[rows] * tries[rows] < _CHANCE
            hits |= is_likely & (share >= np.where(oddness[rows] <= _ODD, 0.5, 1))
        taken = int(hits.argmax()) if hits.any() else len(hits)
        added = terms[start : start + taken].sum(0)
        whole, stretch, start = whole + added, stretch + added, start + taken
        if hits.any():
            found[start], start = True, start + 1
            earlier, stretch = stretch if stretch.any() else earlier, 0 * stretch
    return found


def _last_digits(values: np.ndarray) -> np.ndarray:
    """Returns for each column the place value of the last digit that nine in ten of its numbers need."""
    sizes = np.nan_to_num(np.abs(values))
    first = np.floor(np.log10(np.where(sizes.any(0), sizes.max(0), 1)))
    units = 10.0 ** (first - 12)
    for digits in range(11, -1, -1):
        steps = values / (unit := 10.0 ** np.minimum(first - digits, 0))
        units = np.where(np.mean(np.abs(steps - np.round(steps)) > 1e-3, 0) <= 0.1, unit, units)
    return units
