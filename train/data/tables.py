"""Tables for training and for scoring."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from nib_tfp.tables import dates
from nib_tfp.tables.columns import match_key
from train.data import relations, splits
from train.data.dataset import Data, Split, as_seen, fingerprint
from train.data.labels import check_two_classes, class_indices, find_classes
from train.data.messages import listing
from train.data.numerals import are_versions, is_numeric, parse_numbers
from train.data.sheet import UNNAMED, Sheet
from train.data.summaries import read_examples

Task = Literal["auto", "classify", "regress"]

# A target of whole numbers with no more distinct values than this is taken for classes.
MAX_AUTO_CLASSES = 10
_NO_TARGET = ("na", "n/a", "#n/a", "<na>", "nan", "null", "?")


def load_table(
    path: str | Path,
    *,
    target: str,
    ignore: Sequence[str],
    task: Task,
    train_size: int | None,
    seed: int,
    group: str | None = None,
    time: str | None = None,
    keep: Sequence[str] = (),
    independent: bool = False,
) -> Data:
    """Returns a table, split three ways.

    Each `x` is a DataFrame indexed by row number: numbers, and dates as days, are float64 with NaN for empty cells,
    and categories are `str` objects with "" for empty cells. `y` holds int32 indices into `classes`, or float32 values
    to regress on.

    Args:
        path: A CSV, Excel or Parquet file.
        target: The column to predict.
        ignore: Columns to leave out, such as identifiers.
        task: "classify", "regress", or "auto" to tell from the target's values.
        train_size: How many rows to train on, or None for about 70%.
        seed: Fixes the splits.
        group: A column whose equal values mark related rows, which stay on one side of each split.
        time: A column of dates or numbers; the latest rows are the test. By default the first of dates; or "none".
        keep: Columns that are features although they look like identifiers.
        independent: Declares that equal rows are chance, and that the dates do not order the rows.
    """
    if task not in ("auto", "classify", "regress"):
        raise ValueError(f'`task` must be "auto", "classify" or "regress". Received: task={task!r}')
    sheet = read_examples(path, [target, *ignore])
    target, kept, has_order = sheet.column(target), {*map(sheet.column, keep)}, time != "none" or time in sheet.cells
    group, time = group and sheet.column(group), sheet.column(time) if time and has_order else None
    features = _features(sheet, left_out={target, UNNAMED, group or target, *map(sheet.column, ignore)})
    columns = list(dict.fromkeys([*features, time or target, target]))
    numeric = [name for name in columns if is_numeric(sheet.cells[name])]
    numbers = dict(parse_numbers(sheet, [*numeric, target] if task == "regress" else numeric))
    found = relations.identifiers(
        sheet, {name: numbers[name] for name in features if name in numbers and name not in (time, *kept)}
    )
    if 0 < len(found) < len(features):
        relations.note_left_out(sheet, found)
        features = [name for name in features if name not in found]
    formats = _date_formats(sheet, [name for name in columns if name not in (target, *numbers)])
    days = {name: pd.Series(dates.days(sheet.cells[name], form), sheet.cells.index) for name, form in formats.items()}
    numbers |= days
    if not (group or time or independent):
        time = relations.default_time(sheet, days) if has_order else None
        if not time and len(features) > 1:
            group = relations.default_group(sheet, [name for name in features if name not in kept])
            features = [name for name in features if name != group]
    distinct = sheet.cells.drop_duplicates()
    if found := [name for name in features if name not in (*numbers, *kept) and _nearly_all_distinct(distinct[name])]:
        if found == features:
            raise ValueError(
                f"{path}: {listing(found)} has another text in nearly every row. For texts, use train.text."
            )
        relations.note_left_out(sheet, found)
        features = [name for name in features if name not in found]
    _note_spellings(sheet, [name for name in [*features, target] if name not in numbers])
    x = pd.DataFrame({name: numbers[name] if name in numbers else _text(sheet, name) for name in features})

    values = present_targets(sheet, target, numbers[target] if target in numbers else _text(sheet, target))
    y, classes = encode_target(sheet, target, values, task)
    strata = y if classes else splits.quantile_strata(y)
    x = x.loc[values.index]
    x.attrs = {"dates": formats, "units": {name: numbers[name].attrs.get("unit") for name in numbers}, "time": time}
    doubt: str | None
    if time:
        groups, doubt = relations.in_time(sheet, time, numbers.get(time), x.index)
    else:
        groups, doubt = relations.at_random(sheet, x, group, independent, seed)
    chosen = splits.split_three_ways(strata, groups, train_size, seed, str(path), in_time=bool(time))
    train, validation, test = (Split(x, y, groups).take(rows) for rows in chosen)
    if len(np.unique(y[chosen[0]])) < 2:
        raise ValueError(f"{path}: all training rows have the same {target!r}. Add rows, or raise --train-size.")
    return Data(Path(path).name, fingerprint(contents(x, y, chosen)), train, validation, test, classes, doubt)


def read_rows(
    path: str | Path, *, numeric: Sequence[str], categorical: Sequence[str], units: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """Returns the rows to score, indexed by their numbers in the file.

    The `numeric` and then the `categorical` columns come under the given names, typed as `load_table` types them.
    The file's other columns follow as text. A number may not have another unit than its column's in `units`.
    """
    sheet = read_examples(path, [*numeric, *categorical])
    spelling = {name: sheet.column(name) for name in [*numeric, *categorical]}
    if len(set(spelling.values())) < len(spelling):
        missing = [name for name in spelling if name not in sheet.cells]
        raise ValueError(f"{path}: one column stands for two of the model's. Spell {listing(missing)} exactly.")
    numbers = parse_numbers(
        sheet, [spelling[name] for name in numeric], {spelling[name]: unit for name, unit in (units or {}).items()}
    )
    return pd.DataFrame(
        {name: numbers[spelling[name]] for name in numeric}
        | {name: _text(sheet, spelling[name]) for name in categorical}
        | {name: _text(sheet, name) for name in sheet.cells if name not in spelling.values()}
    )


def _features(sheet: Sheet, left_out: set[str]) -> list[str]:
    names = [name for name in sheet.cells if name not in left_out]
    empty = [name for name in names if (sheet.cells[name] == "").all()]
    if len(empty) == len(names):
        raise ValueError(f"{sheet.origin}: no column is left to predict from. Add one, or ignore fewer.")
    if empty:
        print(f"{sheet.origin}: left out the empty column(s) {listing(empty)}.", file=sys.stderr)
    return [name for name in names if name not in empty]


def _date_formats(sheet: Sheet, columns: list[str]) -> dict[str, str]:
    found = {name: forms for name in columns if (forms := dates.formats_of(sheet.cells[name]))}
    for name, forms in found.items():
        if len(forms) > 1:
            raise ValueError(
                f"{sheet.origin}: the dates in column {name!r} can be read with the day or the month first. "
                f"Write them as 2024-12-31, or pass --ignore {name!r}."
            )
        if (wrong := (sheet.cells[name] != "") & np.isnan(dates.days(sheet.cells[name], forms[0]))).any():
            raise sheet.fault(wrong.idxmax(), name, "is not a date like the others. Correct it, or empty the cell.")
    return {name: forms[0] for name, forms in found.items()}


def _note_spellings(sheet: Sheet, columns: list[str]) -> None:
    """Points out categories such as Yes and yes. They stay apart, because a and A can be different things."""
    for name in columns:
        spellings = pd.Series(sheet.cells[name].unique())
        alike = spellings[spellings.map(match_key).duplicated(keep=False)]
        if len(alike):
            print(f"{sheet.origin}: column {name!r} counts {listing(alike)} as different values.", file=sys.stderr)


def present_targets(sheet: Sheet, target: str, values: pd.Series) -> pd.Series:
    cells = sheet.cells[target]
    is_marked = cells.str.casefold().isin(_NO_TARGET)
    # Among codes such as EU and APAC, NA is one more.
    if (others := pd.Series(cells[~is_marked & (cells != "")].unique())).str.fullmatch("[A-Z]{2,5}").all() and len(
        others
    ) > 2:
        is_marked &= cells != "NA"
    missing = values.isna() | (cells == "") | is_marked
    if missing.all():
        raise ValueError(f"{sheet.origin}: column {target!r} is empty. Fill it in, or name another --target.")
    if missing.any():
        print(
            f"{sheet.origin}: left out {missing.sum()} of {len(missing)} rows that have no {target!r}; "
            f"the first is row {missing.idxmax()}.",
            file=sys.stderr,
        )
    return values[~missing]


def encode_target(sheet: Sheet, target: str, values: pd.Series, task: Task) -> tuple[np.ndarray, list[str] | None]:
    origin = f"{sheet.origin}, column {target!r}"
    if values.dtype == np.float64:
        distinct = values.nunique()
        few_codes = distinct <= min(MAX_AUTO_CLASSES, len(values) / 2) and (values % 1 == 0).all()
        if task == "regress" or (task == "auto" and not few_codes):
            if 0 < values.std() < 1e-6 * abs(values.mean()):
                raise ValueError(
                    f"{origin}: float32 would lose the differences between these. Subtract {values.min()}."
                )
            return values.to_numpy(np.float32), None
        spelled = sheet.cells[target][values.index]
        # Codes keep their leading zeros; otherwise 1 and 1.0 are one class.
        is_code = (spelled.str.isdigit().all() and spelled.nunique() == distinct) or are_versions(spelled)
        values = spelled if is_code else values.map(lambda value: np.format_float_positional(value + 0.0, trim="-"))
    if _nearly_all_distinct(values):
        raise ValueError(
            f"{origin}: nearly every row is a class of its own. Name another --target, or regress on numbers."
        )
    names = values.to_numpy(object)
    classes = find_classes(names)
    check_two_classes(classes, origin)
    return class_indices(names, classes), classes


def _nearly_all_distinct(cells: pd.Series) -> bool:
    filled = cells[cells != ""]
    return len(filled) >= 10 and filled.nunique() > 0.9 * len(filled)


def _text(sheet: Sheet, column: str) -> pd.Series:
    return sheet.cells[column].astype(object)


def contents(x: pd.DataFrame, y: np.ndarray, chosen: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    columns = as_seen(x)
    for rows in chosen:
        yield from (column[rows] for column in columns)
        yield y[rows]
