"""From a table's rows to a model that has one input for each column."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from nib_tfp import batches
from nib_tfp.graph import edges
from nib_tfp.messages import some
from nib_tfp.tables import dates

#: For each column, as on a card: its "name" in the table, its "kind" (number, date or category), its
#: "input", and a date's "format".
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
    calls = edges.calls(model.inputs, model.outputs) if columns else ()
    known = {
        c.inputs[0].name: c.operation.get_vocabulary()
        for c in calls
        if isinstance(c.operation, keras.layers.StringLookup)
    }
    found = columns and [column | {"categories": known.get(column["input"], [])} for column in columns]
    object.__setattr__(model, "_columns", found)  # Past Keras' tracking, which would take the list for state.


def to_inputs(rows: Any, columns: Columns) -> dict[str, np.ndarray]:
    """Returns for each column an array of shape (rows, 1): floats with NaN for an empty cell, or strings."""
    import pandas as pd

    if not (hasattr(rows, "iloc") or isinstance(rows, Mapping)):
        raise ValueError(f"`rows` must be a DataFrame or a dict of columns. Received: {type(rows).__name__}")
    inputs = {}
    for column in columns:
        cells = pd.Series(np.asarray(rows[_key(rows, column, columns)], object).ravel(), dtype=object)
        if column["kind"] != "category":
            values = pd.to_numeric(cells, errors="coerce")
            if column["kind"] == "date" and not all(isinstance(cell, float) for cell in cells):
                values = pd.Series(dates.days(cells, column["format"]))
            if len(wrong := np.flatnonzero(values.isna() & cells.notna() & (cells != ""))):
                raise ValueError(
                    f"Column {column['name']!r} must hold {column['kind']}s, but row {wrong[0]} has "
                    f"{cells[wrong[0]]!r}. Convert it, or score the file with train.predict."
                )
            inputs[column["input"]] = values.to_numpy("float32")[:, None]
        else:
            codes, distinct = pd.factorize(cells, use_na_sentinel=False)
            inputs[column["input"]] = np.array([_category(cell, column) for cell in distinct], object)[codes, None]
    return inputs


def _category(cell: Any, column: dict[str, Any]) -> str:
    """Returns a cell as the text that the model knows, of which pandas may have made a number, a truth value or NaN."""
    import pandas as pd

    if isinstance(cell, str | bytes):
        return (cell.decode() if isinstance(cell, bytes) else cell).strip()
    known = [str(word) for word in column.get("categories", ())]
    if pd.isna(cell):
        text, words = "", [word for word in known if word.casefold() in _READ_AS_MISSING]
    elif isinstance(cell, bool | np.bool_):
        text, words = str(cell), [word for word in known if word.casefold() == str(cell).casefold()]
    else:
        text, words = str(cell), [word for word in known if word and pd.to_numeric(word, errors="coerce") == cell]
    if len(words) > 1:
        raise ValueError(
            f"Column {column['name']!r} has {cell}, which could be any of the categories {some([*map(repr, words)])}. "
            "Read the file with pd.read_csv(..., dtype=str, keep_default_na=False)."
        )
    return words[0] if words else text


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
