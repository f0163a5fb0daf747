"""Split conformal prediction: how large a new row's score can be, from those of held-out rows."""

import dataclasses
import math

import numpy as np

#: The coverages whose limits are kept. Any other takes the limit of the next one up.
_COVERAGES = np.r_[np.arange(1, 200) / 200, 0.997, 0.998, 0.999]
#: More columns than this share one limit.
MOST_COLUMNS = 16


@dataclasses.dataclass(frozen=True)
class Scores:
    #: A row for each of the coverages, and a column for each target. NaN where the rows were too few.
    limits: np.ndarray
    rows: int

    @classmethod
    def of(cls, scores: np.ndarray, weights: np.ndarray, rows: int) -> "Scores":
        """`scores` and their `weights` have a column for each target. They are of `rows` examples, or their steps."""
        columns = scores.shape[-1] if scores.shape[-1] <= MOST_COLUMNS else 1
        limits = []
        for values, shares in zip(scores.reshape(-1, columns).T, weights.reshape(-1, columns).T, strict=True):
            order = np.argsort(values[shares > 0])
            values, shares = values[shares > 0][order], shares[shares > 0][order].astype(np.float64)
            # The new row has a weight too, and may have the largest score.
            reached = np.cumsum(shares) / (shares.sum() * (1 + 1 / max(1, min(rows, len(values)))))
            limits.append(np.append(values, np.nan)[np.searchsorted(reached, _COVERAGES - 1e-9)])
        return cls(np.transpose(limits), rows)

    def limit(self, coverage: float) -> np.ndarray:
        """Returns the ⌈(rows + 1) · coverage⌉-th smallest score of each column."""
        if (index := np.searchsorted(_COVERAGES, coverage - 1e-9)) == len(_COVERAGES):
            raise ValueError(f"The highest `coverage` is {_COVERAGES[-1]}. Received: coverage={coverage}")
        if np.isnan(self.limits[index]).any():
            needed = math.ceil(_COVERAGES[index] / (1 - _COVERAGES[index]) - 1e-6)
            raise ValueError(
                f"A coverage of {coverage} needs the scores of {needed} held-out rows, and this model has {self.rows}. "
                f"Ask for less, or call nib_tfp.calibrate(model, x, y) on {2 * needed} held-out rows or more."
            )
        return self.limits[index]
