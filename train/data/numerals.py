"""Numbers as people and spreadsheets write them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from train.data.sheet import Sheet

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "–", "—", "."]
_INFINITE = r"(?i)[-+]?inf(?:inity)?"
_OTHER_MARK = {".": ",", ",": "."}
# For each decimal mark, a number whose thousands may be grouped by the other mark.
_NUMBER = {
    mark: rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"(?:[eE][-+]?[0-9]+)?%?"
    for mark, other in _OTHER_MARK.items()
}
_SPACE = " \u00a0\u2009\u202f"
# A column of codes, such as 1, 2 and 3+, has few distinct numbers, and text that recurs too often to be a slip.
_MAX_CODES = 12
_MIN_REPEATS = 3


def is_numeric(cells: pd.Series) -> bool:
    """Tells whether a column is meant to hold numbers, even if some of its cells do not."""
    counts = cells[~_is_missing(cells)].value_counts()
    text = _undecorated(counts.index.to_series())
    number = text.str.fullmatch(_NUMBER["."]) | text.str.fullmatch(_NUMBER[","]) | text.str.fullmatch(_INFINITE)
    numbers, words = counts[number], counts[~number]
    if numbers.empty:
        return False
    if len(numbers) > _MAX_CODES:
        return bool(numbers.sum() >= words.sum() or len(words) <= 3)
    recurs = not words.empty and words.max() >= max(_MIN_REPEATS, 0.02 * counts.sum())
    return bool(numbers.sum() >= words.sum() and not recurs)


def parse_numbers(sheet: Sheet, columns: Sequence[str]) -> dict[str, pd.Series]:
    """Returns the columns as float64, with NaN where a value is missing. Any other text is an error."""
    texts = {name: _undecorated(sheet.cells[name][~_is_missing(sheet.cells[name])]) for name in columns}
    marks = {name: _evident_mark(sheet, name, text) for name, text in texts.items()}
    evident = set(marks.values()) - {None}
    file_mark = evident.pop() if len(evident) == 1 else None
    return {name: _parse(sheet, name, text, marks[name] or file_mark) for name, text in texts.items()}


def _is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def _undecorated(cells: pd.Series) -> pd.Series:
    """Removes currency signs and the spaces between thousands, and writes negative numbers with a plain minus."""
    odd = cells[cells.str.contains(r"[^-+.,0-9]")]
    if odd.empty:
        return cells
    odd = odd.str.replace(f"[{_SPACE}]*[$€£¥][{_SPACE}]*", "", regex=True).str.replace("−", "-")
    odd = odd.str.replace(f"[{_SPACE}]%", "%", regex=True).str.replace(r"^\(([0-9].*)\)$", r"-\1", regex=True)
    grouped = odd.str.fullmatch(f"[-+]?[0-9]{{1,3}}(?:[{_SPACE}'’][0-9]{{3}})+(?:[.,][0-9]*)?")
    odd = odd.mask(grouped, odd.str.replace(f"[{_SPACE}'’]", "", regex=True))
    return cells.mask(cells.index.isin(odd.index), odd)


def _evident_mark(sheet: Sheet, column: str, text: pd.Series) -> str | None:
    """Returns the decimal mark that some cell of the column proves, and refuses cells that are not numbers."""
    point, comma = text.str.fullmatch(_NUMBER["."]), text.str.fullmatch(_NUMBER[","])
    if not (point | comma).all():
        raise sheet.fault((point | comma).idxmin(), column, "is not a finite number. Correct it, or empty the cell.")
    only_point, only_comma = point & ~comma, comma & ~point
    if only_point.any() and only_comma.any():
        rarer = only_comma if only_comma.sum() <= only_point.sum() else only_point
        raise sheet.fault(rarer.idxmax(), column, "has another decimal mark than the rest of its column. Correct it.")
    return "." if only_point.any() else "," if only_comma.any() else None


def _parse(sheet: Sheet, column: str, text: pd.Series, evident_mark: str | None) -> pd.Series:
    usual_mark = "," if sheet.delimiter == ";" else "."
    mark = evident_mark or "."
    # 1.234 and 1,234 read either way. They count as thousands only if the other cells and the delimiter agree on it.
    doubtful = text[text.str.fullmatch(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}%?")]
    if evident_mark != usual_mark:
        if evident_mark or usual_mark == ".":
            doubtful = doubtful[~doubtful.str.contains(mark, regex=False)]
        if len(doubtful):
            raise sheet.fault(
                doubtful.index[0],
                column,
                "could be a decimal or thousands. Save the column without thousands separators, or with 4 decimals.",
            )
    plain = text.str.replace(_OTHER_MARK[mark], "").str.replace(",", ".")
    values = plain.str.rstrip("%").astype(np.float64) / np.where(plain.str.endswith("%"), 100, 1)
    too_large = values.abs() > float(np.finfo(np.float32).max)
    if too_large.any():
        raise sheet.fault(too_large.idxmax(), column, "is too large to train on. Correct it, or empty the cell.")
    return values.reindex(sheet.cells.index)
