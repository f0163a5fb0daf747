"""From a table's rows to a model that has one input for each column."""

import collections
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from nib_tfp import batches
from nib_tfp.graph import structure
from nib_tfp.messages import some
from nib_tfp.tables import dates

#: For each column, as on a card: its "name" in the table, its "kind" (number, date or category), its
#: "input"; a date's "format"; and any "unit" of a number, the ends of its "usual" range, and an
#: "origin" where it varies too little beside its size for float32.
Columns = list[dict[str, Any]]
#: What pandas reads as a missing value.
_READ_AS_MISSING = ("", "na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "null", "none")


def for_model(model: keras.Model, x: Any) -> Any:
    """Returns rows as the inputs of a table's model from `load`, strings as an array, and anything else as it is."""
    if isinstance(x, list | tuple | np.ndarray) and len(x) and isinstance(x[0], str):
        return np.array(x, object)  # The one form of strings that Keras takes.
    columns = of(model)
    is_rows = hasattr(x, "iloc") or (isinstance(x, Mapping) and not all(map(keras.ops.is_tensor, x.values())))
    return batches.as_tensors(to_inputs(x, columns)) if columns and is_rows else x


def of(model: keras.Model) -> Columns:
    """Returns what `attach` told of `model`."""
    return getattr(model, "_columns", None) or []


def attach(model: keras.Model, columns: Columns | None) -> None:
    """Tells `for_model` the columns of `model`, with the categories that it knows."""
    lookups = structure.find(model, keras.layers.StringLookup) if columns else ()
    known = {layer.name.removeprefix("prepare_"): [*map(str, layer.get_vocabulary(False))] for layer in lookups}
    found = columns and [column | {"categories": known.get(column["input"], [])} for column in columns]
    object.__setattr__(model, "_columns", found)  # Past Keras' tracking, which would take the list for state.


def to_inputs(rows: Any, columns: Columns) -> dict[str, np.ndarray]:
    """Returns for each column an array of shape (rows, 1): floats with NaN for an empty cell, or strings."""
    if not (hasattr(rows, "iloc") or isinstance(rows, Mapping)):
        raise ValueError(f"`rows` must be a DataFrame or a dict of columns. Received: {type(rows).__name__}")
    return {column["input"]: values_of(rows[_key(rows, column, columns)], column)[:, None] for column in columns}


def values_of(given: Any, column: dict[str, Any]) -> np.ndarray:
    """Returns one column's cells as floats, or as the categories that they stand for."""
    import pandas as pd

    dtype = "float64" if "origin" in column else "float32"
    if column["kind"] != "category" and (array := np.asarray(given)).dtype.kind in "biufm":
        return (array / np.timedelta64(1, "D") if array.dtype.kind == "m" else array).astype(dtype).ravel()
    cells = pd.Series(np.asarray(given, object).ravel(), dtype=object)
    if column["kind"] == "category":
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        spellings = collections.defaultdict(list)
        for word in column.get("categories", ()):
            spellings[_meaning(word)].append(word)
        return np.array([_category(cell, column["name"], spellings) for cell in distinct], object)[codes]
    is_filled = cells.notna() & cells.ne("").fillna(False)
    values = pd.to_numeric(cells.where(is_filled), errors="coerce")
    if column["kind"] == "date" and not all(isinstance(cell, float) for cell in cells):
        values = pd.Series(dates.days(cells, column["format"]))
        # A spreadsheet writes dates in its own way when it saves a file again.
        if values[is_filled].isna().any() and len(forms := dates.formats_of(cells[is_filled].astype(str))) == 1:
            values = pd.Series(dates.days(cells, forms[0]))
    if len(wrong := np.flatnonzero(values.isna() & is_filled)):
        row = (given if hasattr(given, "iloc") else cells).index[wrong[0]]
        raise ValueError(
            f"Column {column['name']!r} must hold {column['kind']}s, but row {row} has "
            f"{cells[wrong[0]]!r}. Convert it, or empty the cell."
        )
    return values.to_numpy(dtype)


def unfamiliar(inputs: dict[str, np.ndarray], columns: Columns) -> list[str]:
    """Returns for each row of `to_inputs` its columns with a new category or a far-out number, in words."""
    notes: list[list[str]] = [[] for _ in next(iter(inputs.values()))]
    for column in columns:
        values, (low, high) = inputs[column["input"]][:, 0], column.get("usual", (-np.inf, np.inf))
        if column["kind"] == "category":
            known, what = set(column["categories"]), "new category"
            is_odd = [value not in known for value in values]
        else:
            is_odd, what = (values < low) | (values > high), "far out"
        for row in np.flatnonzero(is_odd):
            notes[row].append(f"{column['name']}: {what}")
    return ["; ".join(note) for note in notes]


def match_key(text: str) -> str:
    """Returns what two spellings of one name have in common."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _meaning(text: str) -> Any:
    """Returns what stays of a cell when a spreadsheet or pandas has read and written it."""
    if re.fullmatch(r"[-+]?[0-9]{1,15}(,00?|\.[0-9]*)?", key := match_key(text)):
        return float(key.replace(",", "."))
    return "" if key in _READ_AS_MISSING else {"true": 1.0, "false": 0.0}.get(key, key)


def _category(cell: Any, name: str, spellings: Mapping[Any, list[str]]) -> str:
    """Returns a cell as the text that the model knows, of which pandas may have made a number, a truth value or NaN."""
    import pandas as pd

    is_text = isinstance(cell, str | bytes)
    text = cell.decode().strip() if isinstance(cell, bytes) else "" if pd.isna(cell) is True else str(cell).strip()
    words = spellings.get(_meaning(text), [])
    if is_text and len(alike := [word for word in words if match_key(word) == match_key(text)]) == 1:
        return alike[0]
    if len(words) > 1 and not is_text:
        raise ValueError(
            f"Column {name!r} has {cell}, which could be any of the categories {some([*map(repr, words)])}. "
            "Read the file with pd.read_csv(..., dtype=str, keep_default_na=False)."
        )
    # An empty cell of a file is no word such as "None".
    return words[0] if len(words) == 1 and (text or not is_text) else text


def _key(rows: Any, column: dict[str, str], columns: Columns) -> Any:
    """Returns the name under which `rows` has `column`: exactly as an input or in the file, or in any letter case."""
    keys = list(rows.keys())
    by_input = isinstance(rows, Mapping) and all(other["input"] in keys for other in columns)
    name = column["input" if by_input else "name"]
    free = [key for key in keys if key not in [other["name"] for other in columns]]
    found = [name] if name in keys else [key for key in free if str(key).strip().casefold() == name.casefold()]
    found = found or [key for key in free if key == column["input"]]
    if len(found) != 1:
        raise ValueError(f"The model needs exactly one column named {name!r}. Received the columns {keys[:40]}")
    return found[0]
