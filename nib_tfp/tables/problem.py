"""A table's training rows, and the networks for them. The estimators and `train.table` both fit through this."""

import re
from typing import Any

import numpy as np
import pandas as pd

from nib_tfp import moments
from nib_tfp.folds import training
from nib_tfp.folds.members import Targets
from nib_tfp.folds.training import Folds
from nib_tfp.storage.saved_model import identifiers
from nib_tfp.tables import encoding
from nib_tfp.tables.columns import Columns
from nib_tfp.tables.encoding import Encoding

WIDTH, HIDDEN_LAYERS = 64, 2
#: Folds are stretches of time if each can have this many different times.
_TIMES_PER_FOLD = 4


def describe(rows: pd.DataFrame) -> Columns:
    """Returns the columns of typed rows: float64, or `str` objects. `attrs` has any "dates" and "units"."""
    columns: Columns = []
    taken = {"mlp", "prediction"}
    for name, cells in rows.items():
        key = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        key = key if key[:1].isalpha() else f"column_{key}".strip("_")
        while key in taken or key.startswith("prepare_") or identifiers([key]) != [key]:
            key = f"column_{key}"
        taken.add(key)
        columns.append(column := {"name": name, "kind": "number", "input": key})
        if cells.dtype != np.float64:
            column |= {"kind": "category", "categories": encoding.categories_of(cells.to_numpy())}
        elif form := rows.attrs.get("dates", {}).get(name):
            column |= {"kind": "date", "format": form}
        elif (span := cells.max() - cells.min()) > 0:
            column["usual"] = [cells.min() - span / 2, cells.max() + span / 2]
            column |= {"origin": origin} if (origin := origin_of(cells.to_numpy())) else {}
        if unit := rows.attrs.get("units", {}).get(name):
            column["unit"] = unit
    return columns


def origin_of(values: np.ndarray) -> float:
    """Returns what to take off numbers such as timestamps, whose differences float32 would lose; or else 0."""
    mean, spread = moments.standard_units(values)
    return float(mean[0]) if abs(mean[0]) > 1e4 * spread[0] > 0 else 0.0


def folds_of(
    columns: Columns,
    x: np.ndarray,
    y: np.ndarray,
    classes: int,
    groups: np.ndarray | None,
    *,
    time: str | None = None,
    weights: np.ndarray | None = None,
    count: int = training.COUNT,
    seed: int = 0,
) -> Folds:
    """`x` is compact rows. Those of a group stay in one fold. With a `time`, the groups are in its order."""
    is_number = [column["kind"] != "category" for column in columns]
    is_log = not classes and _suits_logarithm(x[:, is_number], y)
    held = training.assign(y, groups, count, seed)
    if time and groups is not None and len(times := np.unique(groups)) >= _TIMES_PER_FOLD * count:
        held = np.searchsorted(times, groups) * count // len(times)
    front = Encoding(columns, x, is_clipped=is_log, trends=[time or ""]).model()
    return Folds(x, y, front, Targets.of(y, classes, weights, is_log), held, count, weights, lines=sum(is_number))


def _suits_logarithm(numbers: np.ndarray, y: Any) -> bool:
    """Returns whether the target is positive and skewed, and a cross-validated line does no worse on its logarithm."""
    if len(y) < 30 or y.min() <= 0 or not max(0.5, 2 * abs(_skew(np.log(y)))) < _skew(y):
        return False
    if not numbers.shape[1]:
        return True
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import cross_val_predict

    rows = np.random.default_rng(0).permutation(len(y))[:2000]
    mean, spread = moments.standard_units(x := numbers[rows, :300])
    x, y = np.nan_to_num((x - mean) / np.where(spread > 0, spread, np.inf)), y[rows].astype(float) / y.mean()
    line = RidgeCV(np.logspace(-1, 3, 5))
    factors = np.exp(cross_val_predict(line, x.clip(*np.quantile(x, [0.01, 0.99], axis=0)), np.log(y), cv=3))
    return bool(np.std(factors / factors.mean() - y) < np.std(cross_val_predict(line, x, y, cv=3) - y))


def _skew(values: np.ndarray) -> float:
    deviations = values.astype(float) - values.mean(dtype=float)
    return float(np.mean((deviations / (deviations.std() or 1)) ** 3))
