"""The one standardizer: the mean and spread of each entry of the last axis. Values that are not finite are skipped."""

import math
from collections.abc import Callable

import numpy as np

#: A choice of `furthest` that keeps a rarely lit pixel from being blown up.
FURTHEST = 4.0
_VALUES_AT_ONCE = 2**22


def column_means(
    values: np.ndarray, weights: np.ndarray | None = None, of: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> np.ndarray:
    """Returns the mean of `of(values)` in each column. `weights` are for the rows, or for their steps too."""
    values = values[:, None] if values.ndim == 1 else values
    weights = np.ones(1) if weights is None else weights.reshape(weights.shape[: values.ndim])
    weights = np.broadcast_to(weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim)), values.shape)
    others, totals = tuple(range(values.ndim - 1)), np.zeros((2, values.shape[-1]))
    for part, weight in zip(
        *(np.array_split(a, 1 + values.size // _VALUES_AT_ONCE) for a in (values, weights)), strict=True
    ):
        counts = np.isfinite(part) & (weight != 0)
        totals += [
            np.sum(weight * of(part.astype(np.float64)), others, where=counts),
            np.sum(weight, others, where=counts),
        ]
    return totals[0] / np.where(totals[1], totals[1], np.nan)


def standard_units(
    values: np.ndarray, weights: np.ndarray | None = None, furthest: float = math.inf, shifts: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's shift and scale, which leave no value beyond `furthest`. A constant column's scale is 0.

    >>> standard_units(np.array([[1.0, 5.0], [3.0, 5.0], [np.nan, 5.0]]))
    (array([2., 5.]), array([1., 0.]))
    """
    mean = column_means(values, weights)
    shift = mean * shifts
    scale = np.sqrt(column_means(values, weights, lambda part: np.square(part - shift)))
    if furthest < math.inf:
        rows = values.reshape(-1, len(mean))
        scale = np.fmax(scale, np.fmax(np.nanmax(rows, 0) - shift, shift - np.nanmin(rows, 0)) / furthest)
    return shift, np.where(scale > 1e-12 * np.abs(mean), scale, 0.0)
