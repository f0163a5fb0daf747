"""From probabilities to classes, with a threshold for a rare one."""

from typing import NamedTuple

import numpy as np

#: A class is rare with under this part of an even share: a fifth of the rows, where there are two classes.
_RARE = 0.4
#: With fewer held-out examples of it, any threshold would be chance.
_FEWEST = 3


class Rule(NamedTuple):
    """The `rare` class is chosen from this probability on. Otherwise, and without one, it is the likeliest other."""

    rare: int | None = None
    threshold: float = 0.5

    @classmethod
    def fit(
        cls, probabilities: np.ndarray, y: np.ndarray, shares: np.ndarray, weights: np.ndarray | None = None
    ) -> "Rule":
        """Takes the threshold with the best F1 score on held-out rows. `shares` are those of the training rows."""
        from sklearn.metrics import precision_recall_curve

        if (rare := rare_class(shares)) is None or np.sum(y == rare) < _FEWEST:
            return cls()
        precision, recall, cuts = precision_recall_curve(y == rare, probabilities[:, rare], sample_weight=weights)
        best = np.argmax((precision * recall / (precision + recall + 1e-30))[:-1])
        return cls(rare, float(cuts[max(0, best - 1)] + cuts[best]) / 2)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        if self.rare is None:
            return probabilities.argmax(1)
        others = np.where(np.arange(probabilities.shape[1]) == self.rare, -1, probabilities).argmax(1)
        return np.where(probabilities[:, self.rare] >= self.threshold, self.rare, others)


def rare_class(shares: np.ndarray) -> int | None:
    """Returns the class with the least share, if that is rare."""
    return int(shares.argmin()) if shares.min() < _RARE / len(shares) else None
