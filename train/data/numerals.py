"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from train.data.sheet import Sheet

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "–", "—", "."]
_INFINITE = r"(?i)[-+]?inf(?:inity)?"
_OTHER_MARK = {".": ",", ",": "."}
_LAKHS = "[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
# For each decimal mark, a number whose thousands may be grouped by the other mark.
_NUMBER = {
    mark: rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}})+|{_LAKHS * (mark == '.') or '[0-9]'})"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"(?:[eE][-+]?[0-9]+)?%?"
    for mark, other in _OTHER_MARK.items()
}
_SPACE = " \u00a0\u2009\u202f"
# A column of codes, such as 1, 2 and 3+, has few distinct numbers, and text that recurs too often to be a slip.
_MAX_CODES = 12
_MIN_REPEATS = 3
_SIGNS = "".join(sign for sign in map(chr, range(0x10000)) if unicodedata.category(sign) == "Sc")
# A currency's sign, as in R$, anywhere; a word after the number; or a currency's code or short name before it.
_CURRENCY = rf"[A-Z]{{0,2}}[{_SIGNS}]"
_WORD = rf"(?<=[0-9])[{_SPACE}]?(?:°|[^\W\d_])(?:[^\W\d_]|[²³°/.]){{0,9}}$"
_CODE = rf"^(?:[A-Z]{{3}}[{_SPACE}]|Rs\.?[{_SPACE}]?)(?=[-0-9])"
_UNIT = re.compile(f"({_CURRENCY}|{_WORD}|{_CODE})")
# More different words than this after the numbers make a column text, as streets do.
_MOST_UNITS = 3


def is_numeric(cells: pd.Series) -> bool:
    """Tells whether a column is meant to hold numbers, even if some of its cells do not."""
    counts = cells[~_is_missing(cells)].value_counts()
    texts, units = _undecorated(counts.index.to_series())
    number = is_number(texts) | texts.str.fullmatch(_INFINITE)
    # A few values such as "36 months" or "2nd" are categories, unless they are money.
    if len(counts) <= _MAX_CODES or units[number].nunique() > _MOST_UNITS:
        number &= units.isna() | _is_money(units)
    numbers, words = counts[number], counts[~number]
    if numbers.empty:
        return False
    if len(numbers) > _MAX_CODES:
        return bool(numbers.sum() >= words.sum() or len(words) <= 3)
    recurs = not words.empty and words.max() >= max(_MIN_REPEATS, 0.02 * counts.sum())
    return bool(numbers.sum() >= words.sum() and not recurs and not are_versions(numbers.index.to_series()))


def are_versions(cells: pd.Series) -> bool:
    """Tells whether some differ only by zeros after their last decimal, as 1.1 and 1.10 do."""
    decimals = pd.Series(cells.unique())[lambda texts: texts.str.fullmatch(r"[0-9]+\.[0-9]*[1-9]0*")]
    return bool(decimals.str.rstrip("0").duplicated().any())


def is_number(texts: pd.Series) -> pd.Series:
    return texts.str.fullmatch(_NUMBER["."]) | texts.str.fullmatch(_NUMBER[","])


def only_numbers(cells: pd.Series) -> pd.Series:
    """Returns the cells with those that hold no number emptied."""
    return cells.where(is_number(_undecorated(cells)[0]), "")


def parse_numbers(sheet: Sheet, columns: Sequence[str], known: Mapping[str, str] | None = None) -> dict[str, pd.Series]:
    """Returns the columns as float64, with NaN where a value is missing, and any "unit" in their `attrs`.

    Any other text is an error, and so is another unit than the `known` one.
    """
    texts, units = {}, {}
    for name in columns:
        texts[name], found = _undecorated(cells := sheet.cells[name][~_is_missing(sheet.cells[name])])
        units[name] = unit = _one_unit(sheet, name, found, (known or {}).get(name))
        texts[name] = texts[name].where(found.eq(unit).fillna(False) | found.isna(), cells)
    marks = {name: _evident_mark(sheet, name, text) for name, text in texts.items()}
    evident = set(marks.values()) - {None}
    file_mark = evident.pop() if len(evident) == 1 else None
    numbers = {}
    for name, text in texts.items():
        # Money is written in the way of the file's delimiter, or with two decimals that prove another.
        is_money = _is_money(pd.Series([units[name]], dtype=object))[0]
        numbers[name] = _parse(
            sheet, name, text, marks[name] or file_mark or (_usual_mark(sheet) if is_money else None)
        )
        numbers[name].attrs["unit"] = units[name]
    return numbers


def _is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def _is_money(units: pd.Series) -> pd.Series:
    return units.str.contains(f"[{_SIGNS}]", na=False).astype(bool)


def _usual_mark(sheet: Sheet) -> str:
    return "," if sheet.delimiter == ";" else "."


def _one_unit(sheet: Sheet, column: str, units: pd.Series, known: str | None) -> str | None:
    """Returns the column's unit. A word that follows only a few numbers is a slip, and no unit."""
    if (given := units.dropna()).empty:
        return None
    if not (known or _is_money(given).any() or 2 * len(given) > len(units)):
        return None
    if (others := given != (unit := known or given.mode()[0])).any():
        raise sheet.fault(others.idxmax(), column, f"is not in {unit!r}, as this column is elsewhere. Convert it.")
    return unit


def _undecorated(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Returns the cells without units and the spaces between thousands, and with a plain minus; and their units."""
    odd = cells[cells.str.contains(r"[^-+.,0-9]")].astype(object)
    units = (
        odd.str.extract(_UNIT)[0]
        .astype(object)
        .str.strip()
        .str.casefold()
        .str.replace(r"(?<=\w{3})s$", "", regex=True)
        .reindex(cells.index)
    )
    if odd.empty:
        return cells, units
    is_nought = odd.str.fullmatch(
        f"{_CURRENCY}[{_SPACE}]*[-–—]|[-–—][{_SPACE}]*{_CURRENCY}"
    )  # As accountants write it.
    odd = odd.str.replace(_UNIT, "", n=1, regex=True).str.replace("−", "-").mask(is_nought, "0")
    odd = odd.str.replace(f"^([-+(]?)[{_SPACE}]+|[{_SPACE}]+(?=[%)]?$)", r"\1", regex=True)
    odd = odd.str.replace(r"^\(([0-9].*)\)$", r"-\1", regex=True)
    grouped = odd.str.fullmatch(f"[-+]?[0-9]{{1,3}}(?:[{_SPACE}'’][0-9]{{3}})+(?:[.,][0-9]*)?")
    odd = odd.mask(grouped, odd.str.replace(f"[{_SPACE}'’]", "", regex=True))
    return cells.mask(cells.index.isin(odd.index), odd), units


def _evident_mark(sheet: Sheet, column: str, text: pd.Series) -> str | None:
    """Returns the decimal mark that some cell of the column proves, and refuses cells that are not numbers."""
    point, comma = text.str.fullmatch(_NUMBER["."]), text.str.fullmatch(_NUMBER[","])
    if not (point | comma).all():
        raise sheet.fault(
            (point | comma).idxmin(),
            column,
            "is not a finite number. Correct it, empty the cell, or --ignore the column.",
        )
    only_point, only_comma = point & ~comma, comma & ~point
    if only_point.any() and only_comma.any():
        rarer = only_comma if only_comma.sum() <= only_point.sum() else only_point
        raise sheet.fault(rarer.idxmax(), column, "has another decimal mark than the rest of its column. Correct it.")
    return "." if only_point.any() else "," if only_comma.any() else None


def _parse(sheet: Sheet, column: str, text: pd.Series, evident_mark: str | None) -> pd.Series:
    usual_mark = _usual_mark(sheet)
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
    is_percent = plain.str.endswith("%")
    values = plain.str.rstrip("%").astype(np.float64) / np.where(is_percent, 100, 1)
    if is_percent.mean() > 0.5 and (is_bare := ~is_percent & (values.abs() > 1)).any():
        raise sheet.fault(is_bare.idxmax(), column, "has no %, as the rest of its column does. Add it.")
    too_large = values.abs() > float(np.finfo(np.float32).max)
    if too_large.any():
        raise sheet.fault(too_large.idxmax(), column, "is too large to train on. Correct it, or empty the cell.")
    return values.reindex(sheet.cells.index)
