"""From a table's columns to a network's features, by stock layers that are fitted on the training rows.

Rows are held compactly, as one float for each column: its number, or the number of its category. The network widens
them one batch at a time.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

from nib_tfp import moments
from nib_tfp.folds import members
from nib_tfp.graph import edges
from nib_tfp.tables.columns import Columns

#: Rarer categories count as unseen ones, which keeps the network's input small.
MOST_CATEGORIES = 500
#: A number is cut into this many pieces with equal shares of the rows, or fewer where that would give more than this.
_PIECES, _MOST_PIECES = 16, 1500
#: A piece runs from 0 to this, beside a standard deviation of 1 for the number itself.
_PIECE_SIZE = 2.0
#: In days. A cycle needs to have come round twice, and gets this many harmonics.
_CYCLES, _HARMONICS = (1.0, 7.0, 365.25), 3


def categories_of(cells: np.ndarray) -> list[str]:
    return sorted(set(pd.Series(cells, dtype=object).value_counts().index[:MOST_CATEGORIES]) - {"[UNK]"})


def compact(inputs: dict[str, np.ndarray], columns: Columns) -> np.ndarray:
    """Returns `to_inputs` as one matrix. Category 0 is any that training has not seen."""

    def of(column: dict[str, Any]) -> np.ndarray:
        values = inputs[column["input"]][:, 0]
        if column["kind"] == "category":
            return pd.Index(column["categories"], dtype=object).get_indexer(values) + 1
        return values - column.get("origin", 0)

    return np.stack([of(column) for column in columns], 1, dtype="float32")


def look_up(columns: Columns) -> keras.Model:
    """Returns the stock model that does what `compact` does."""
    inputs, parts = {}, []
    for column in columns:
        key, is_category = column["input"], column["kind"] == "category"
        dtype = "string" if is_category else "float64" if "origin" in column else "float32"
        inputs[key] = part = keras.Input((1,), dtype=dtype, name=key)
        if "origin" in column:
            part = ops.cast(
                layers.Rescaling(1.0, -column["origin"], dtype=dtype, name=f"prepare_{key}")(part), "float32"
            )
        if is_category:
            part = ops.cast(
                layers.StringLookup(vocabulary=column["categories"], name=f"prepare_{key}")(part), "float32"
            )
        parts.append(part)
    edges.free_input_names(inputs, matrix := ops.concatenate(parts, axis=1))
    return keras.Model(inputs, matrix, name="prepare_columns")


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """`x` is the compact training rows."""

    columns: Columns
    x: np.ndarray
    #: Whether numbers also come in pieces, and all features are centred. A network that must be small does without.
    is_rich: bool = True
    #: Whether numbers stop at their outer percentiles, for a target whose exponential would blow up beyond them.
    is_clipped: bool = False
    #: The names of numbers that stand for time. Like dates they have no pieces, which would end at the last day.
    trends: Collection[str] = ()

    def model(self) -> keras.Model:
        """Returns a new model from compact rows to features, of which the numbers come first."""
        inputs = keras.Input((len(self.columns),), name="inputs")
        parts = [part for part in (*self._numbers(inputs), self._categories(inputs)) if part]
        features = keras.Model(
            inputs, ops.concatenate([tensor for tensor, _ in parts], axis=1), name="prepare_features"
        )
        sizes = np.concatenate([np.full(tensor.shape[1], size) for tensor, size in parts])
        return members.centred(features, self.x, sizes) if self.is_rich else features

    def _numbers(self, inputs: Any) -> list[tuple[Any, float] | None]:
        """Returns each kind of feature with its size: numbers, their pieces, the seasons, and flags for empty cells."""
        if not (places := [i for i, column in enumerate(self.columns) if column["kind"] != "category"]):
            return []
        columns, values = [self.columns[i] for i in places], self.x[:, places].astype(float)
        mean, spread = map(np.nan_to_num, moments.standard_units(values))
        given, values = ops.take(inputs, np.array(places, "int32"), axis=1), values - mean
        centred = layers.Normalization(mean=mean.tolist(), variance=[1.0] * len(mean), name="prepare_numbers")(given)
        filled = ops.where(is_missing := ops.isnan(given), 0.0, centred)
        # Each feature is a function of factor · number + offset, and goes by these three.
        lines, pieces, seasons = [], [], []
        count = min(_PIECES, _MOST_PIECES // len(columns))
        for i, column in enumerate(columns):
            known = values[~np.isnan(values[:, i]), i]
            is_time = column["kind"] == "date" or column["name"] in self.trends
            # A column that never varied says nothing.
            lines.append((i, 1 / spread[i] if spread[i] else 0.0, 0.0))
            if spread[i] and column["kind"] == "date":
                seasons += [(i, *wave) for wave in _waves(known)]
            ends = np.unique(np.quantile(known, np.linspace(0, 1, count + 1))) if spread[i] and not is_time else ()
            if self.is_rich and len(ends) > 2:
                pieces += [(i, 1 / (high - low), low / (low - high)) for low, high in itertools.pairwise(ends)]
        numbers = _mapped(filled, lines)
        if self.is_clipped:
            ends = np.quantile(np.nan_to_num(values) / np.where(spread, spread, np.inf), [0.01, 0.99], axis=0)
            is_free = [column["kind"] == "date" or column["name"] in self.trends for column in columns]
            low, high = np.where(is_free, [[-1e30], [1e30]], ends).astype("float32")
            numbers = ops.minimum(ops.maximum(numbers, low), high)
        gaps = np.flatnonzero(np.isnan(values).any(0) & ~np.isnan(values).all(0)).astype("int32")
        return [
            (numbers, 1.0),
            (ops.clip(_mapped(filled, pieces), 0.0, 1.0), _PIECE_SIZE) if pieces else None,
            (ops.sin(_mapped(filled, seasons)), 0.5) if seasons else None,
            (ops.take(ops.cast(is_missing, "float32"), gaps, axis=1), 1.0) if len(gaps) else None,
        ]

    def _categories(self, inputs: Any) -> tuple[Any, float] | None:
        """Returns them one-hot. An unseen one has no feature, whose weights would never train."""
        counts = [len(column.get("categories", ())) for column in self.columns]
        codes = [(i, 1.0, -1.0 - code) for i, count in enumerate(counts) for code in range(count)]
        return (ops.cast(ops.equal(_mapped(inputs, codes), 0.0), "float32"), 1.0) if codes else None


def _mapped(values: Any, terms: list[tuple[int, float, float]]) -> Any:
    places, factors, offsets = np.transpose(terms)
    return layers.Rescaling(factors.tolist(), offsets.tolist())(ops.take(values, places.astype("int32"), axis=1))


def _waves(days: np.ndarray) -> list[tuple[float, float]]:
    """Returns the frequencies and phases of the cycles that these times can show."""
    gap = np.median(np.diff(np.unique(days)))
    periods = [cycle / (i + 1) for cycle in _CYCLES if np.ptp(days) >= 2 * cycle for i in range(_HARMONICS)]
    return [(2 * math.pi / period, phase) for period in periods if period > 2 * gap for phase in (0, math.pi / 2)]
