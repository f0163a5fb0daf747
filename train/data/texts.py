"""A column of texts in a table, and its classes."""

import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from nib_tfp.tables.columns import match_key
from train.data import relations, splits
from train.data.dataset import Data, Split, fingerprint
from train.data.messages import listing
from train.data.sheet import UNNAMED, Sheet
from train.data.summaries import read_examples
from train.data.tables import contents, encode_target, present_targets

_FEWEST_LETTERS = 2


def load_texts(
    path: str, *, target: str, text: str | None, group: str | None, train_size: int | None, seed: int, independent: bool
) -> Data:
    """Returns the texts split three ways, each `x` as a DataFrame of one column.

    Texts that differ only in letter case and spaces are copies, and stay on one side.
    """
    sheet = read_examples(path, [target, *filter(None, [text])])
    target, group = sheet.column(target), group and sheet.column(group)
    text = (
        sheet.column(text)
        if text
        else _wordiest(sheet, [name for name in sheet.cells if name not in (target, group, UNNAMED)])
    )
    if text == target:
        raise ValueError(f"{path}: {text!r} cannot be both the text and the target. Name another column.")
    labels = present_targets(sheet, target, sheet.cells[target].astype(object))
    if (is_empty := sheet.cells[text][labels.index] == "").any():
        print(f"{path}: left out {is_empty.sum()} rows that have no {text!r}.", file=sys.stderr)
    labels = labels[~is_empty]
    # Classes are names here, and people type them with and without capitals or a full stop.
    y, classes = encode_target(sheet, target, labels.groupby(labels.map(_class_key)).transform("first"), "classify")
    x = sheet.cells.loc[labels.index, [text]].astype(object)
    plain = pd.DataFrame({text: x[text].map(match_key).astype(object)})
    groups, doubt = relations.at_random(sheet, plain, group, independent, seed)
    chosen = splits.split_three_ways(y, groups, train_size, seed, str(path))
    if len(np.unique(y[chosen[0]])) < 2:
        raise ValueError(f"{path}: all training rows have the same {target!r}. Add rows, or raise --train-size.")
    train, validation, test = (Split(x, y, groups).take(rows) for rows in chosen)
    return Data(Path(path).name, fingerprint(contents(x, y, chosen)), train, validation, test, classes, doubt)


def _class_key(name: str) -> str:
    return match_key(unicodedata.normalize("NFKC", name)).rstrip(".")


def _wordiest(sheet: Sheet, columns: list[str]) -> str:
    if not columns:
        raise ValueError(f"{sheet.origin}: there is no column of texts beside the target. Add one.")
    # Letters, since not every script has spaces.
    letters = pd.Series(
        {name: sheet.cells[name].map(lambda cell: sum(map(str.isalpha, cell))).mean() for name in columns}
    )
    if letters.max() < _FEWEST_LETTERS:
        raise ValueError(
            f"{sheet.origin}: none of {listing(columns)} holds texts. Add a column, or name one with --text."
        )
    if len(rivals := letters.index[letters >= letters.max() / 2]) > 1:
        raise ValueError(f"{sheet.origin}: the texts could be in any of {listing(rivals)}. Name one with --text.")
    return rivals[0]
