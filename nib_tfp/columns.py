"""From a table's rows to a model that has one input for each column."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp import batches, cards

#: For each column, as on a card: its "name" in the table, its "kind" (number or category) and its "input".
Columns = list[dict[str, str]]


def table_inputs(path: str | Path, rows: Any) -> dict[str, Any]:
    """Returns the inputs that the stock model or the SavedModel of a table's export takes for these rows.

    `rows` is a DataFrame or a dict of columns, under their names in the training file or those of the inputs. Other
    columns are left out. The model from `nib_tfp.load` takes such rows as they are.

    >>> inputs = table_inputs("tests/format_1/kinds/table_price", {"Size": [3, None], "Town": ["a", "b"]})
    >>> sorted(inputs), tuple(inputs["town"].shape)
    (['size', 'town'], (2, 1))
    """
    if not isinstance(columns := cards.read_card(path).get("columns"), list):
        raise ValueError(f"{path} was not trained on a table, so it has no columns. Pass it arrays.")
    return batches.as_tensors(to_inputs(rows, columns))


def for_model(model: keras.Model, x: Any) -> Any:
    """Returns rows as the inputs of a table's model from `load`, and anything else as it is."""
    columns = getattr(model, "_columns", None)
    is_rows = hasattr(x, "iloc") or (isinstance(x, Mapping) and not all(map(keras.ops.is_tensor, x.values())))
    return batches.as_tensors(to_inputs(x, columns)) if columns and is_rows else x


def attach(model: keras.Model, columns: Columns | None) -> None:
    """Tells `for_model` the columns of `model`."""
    object.__setattr__(model, "_columns", columns)  # Past Keras' tracking, which would take the list for state.


def to_inputs(rows: Any, columns: Columns) -> dict[str, np.ndarray]:
    """Returns for each column an array of shape (rows, 1): floats with NaN for an empty cell, or strings."""
    import pandas as pd

    if not (hasattr(rows, "iloc") or isinstance(rows, Mapping)):
        raise ValueError(f"`rows` must be a DataFrame or a dict of columns. Received: {type(rows).__name__}")
    inputs = {}
    for column in columns:
        cells = pd.Series(np.asarray(rows[_key(rows, column, columns)], object).ravel(), dtype=object)
        if column["kind"] == "number":
            values = pd.to_numeric(cells, errors="coerce")
            if len(wrong := np.flatnonzero(values.isna() & cells.notna() & (cells != ""))):
                raise ValueError(
                    f"Column {column['name']!r} must hold numbers, but row {wrong[0]} has {cells[wrong[0]]!r}. "
                    "Convert it, or score the file with train.predict."
                )
            inputs[column["input"]] = values.to_numpy("float32")[:, None]
        else:
            text = cells.fillna("").map(lambda cell: (cell.decode() if isinstance(cell, bytes) else str(cell)).strip())
            inputs[column["input"]] = text.to_numpy(object)[:, None]
    return inputs


def _key(rows: Any, column: dict[str, str], columns: Columns) -> Any:
    """Returns the name under which `rows` has `column`: exactly as an input or in the file, or in any letter case."""
    keys = list(rows.keys())
    by_input = isinstance(rows, Mapping) and all(other["input"] in keys for other in columns)
    name = column["input" if by_input else "name"]
    found = [name] if name in keys else [key for key in keys if str(key).strip().casefold() == name.casefold()]
    found = found or [key for key in keys if key == column["input"]]
    if len(found) != 1:
        raise ValueError(f"The model needs exactly one column named {name!r}. Received the columns {keys[:40]}")
    return found[0]
