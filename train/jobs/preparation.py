"""Preparing a table's columns with stock Keras layers, so that an export carries its own preprocessing."""

import re
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from nib_tfp import moments
from nib_tfp.convert.noisy_models import NoisyFunctional
from nib_tfp.graph import edges
from nib_tfp.storage.saved_model import identifiers

#: Rarer categories share the code of unseen ones, which keeps the network's input small.
MAX_CATEGORIES = 500


def describe_columns(rows: pd.DataFrame) -> list[dict[str, str]]:
    """Returns each column's name, its kind, and the name of its input: lower-case letters, digits and underscores."""
    columns: list[dict[str, str]] = []
    for name in rows:
        key = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        key = key if key[:1].isalpha() else f"column_{key}".strip("_")
        taken = (*(column["input"] for column in columns), "mlp", "prediction")
        while key in taken or key.startswith("prepare_") or identifiers([key]) != [key]:
            key = f"column_{key}"
        columns.append({"name": name, "kind": "number" if rows[name].dtype == np.float64 else "category", "input": key})
        if form := rows.attrs.get("dates", {}).get(name):
            columns[-1] |= {"kind": "date", "format": form}
    return columns


def fit_preparation(rows: pd.DataFrame, columns: list[dict[str, str]]) -> keras.Model:
    """Returns the layers from `to_inputs` to one matrix, fitted on these training rows."""
    inputs = {
        c["input"]: keras.Input((1,), dtype="float32" if c["kind"] != "category" else "string", name=c["input"])
        for c in columns
    }
    numbers = [column for column in columns if column["kind"] != "category"]
    parts = _numbers([inputs[c["input"]] for c in numbers], rows[[c["name"] for c in numbers]]) if numbers else []
    for column in columns:
        if column["kind"] == "category":
            common = rows[column["name"]].value_counts().index[:MAX_CATEGORIES]
            name = f"prepare_{column['input']}"
            lookup = keras.layers.StringLookup(
                vocabulary=sorted(set(common) - {"[UNK]"}), output_mode="one_hot", name=name
            )
            # Code 0 is for unseen categories. Its weights would never train, so they get all zeros instead.
            parts.append(ops.cast(lookup(inputs[column["input"]]), "float32")[:, 1:])
    edges.free_input_names(inputs, matrix := ops.concatenate(parts, axis=1))
    return keras.Model(inputs, matrix, name="prepare_columns")


def table_model(preparation: keras.Model, outputs: Any) -> keras.Model:
    """Returns the model from a table's columns to `outputs`, which come from those of `preparation`."""
    edges.free_input_names(preparation.input, outputs)
    return NoisyFunctional(preparation.input, outputs, name="table")


def _numbers(inputs: list[Any], rows: pd.DataFrame) -> list[Any]:
    """Returns standardized numbers with the mean for empty cells, and a flag for each column that had any."""
    values = ops.concatenate(inputs, axis=1)
    mean, spread = moments.standard_units(rows.to_numpy())
    # A column that never varied says nothing, so a huge variance silences it.
    variance = np.where(spread > 0, spread**2, 1e30).tolist()
    scaling = keras.layers.Normalization(mean=np.nan_to_num(mean).tolist(), variance=variance, name="prepare_numbers")
    missing = ops.isnan(values)
    parts = [ops.where(missing, 0.0, scaling(values))]
    if gaps := np.flatnonzero(rows.isna().any()).tolist():
        parts.append(ops.concatenate([ops.cast(missing[:, i : i + 1], "float32") for i in gaps], axis=1))
    return parts
