"""The rows behind a calibration: which of them fit something, and which are kept for the scores alone."""

import dataclasses

import keras
import numpy as np

from nib_tfp import batches
from nib_tfp.accounting import seen
from nib_tfp.batches import Batch

#: Nine scores are the fewest that give a coverage of 90%.
FEWEST_SCORES = 9
NONE_HELD_OUT = "need rows that the model has not trained on, and it has had none"


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each part has a batch for each shape of inputs."""

    training: list[Batch]
    #: These may choose a round, and fit a temperature or a spread.
    fitting: list[Batch]
    scoring: list[Batch]
    #: Why there are no rows for the scores.
    refusal: str = NONE_HELD_OUT

    @classmethod
    def of(cls, model: keras.Model, training: list[Batch], others: list[Batch], fewest: int = 0) -> "Rows":
        """Halves the `others`. If there are under `fewest`, they all give scores."""
        count = sum(map(batches.size, others))
        if count and seen.trained_on(model, others):
            return cls(
                training, others, [], "need rows that the model has not trained on, and it had seen these: pass others"
            )
        if count < fewest:
            return cls(training, [], others)
        if 0 < count < 2 * FEWEST_SCORES - 1:
            return cls(training, others, [], f"need {2 * FEWEST_SCORES - 1} validation rows or more, not {count}")
        halves = np.split(for_scores(count), np.cumsum([batches.size(part) for part in others]))
        fitting, scoring = (
            [
                batches.rows(part, rows)
                for part, half in zip(others, halves, strict=False)
                if len(rows := np.flatnonzero(half == side))
            ]
            for side in (False, True)
        )
        return cls(training, fitting, scoring)

    @property
    def names(self) -> list[str]:
        """What a report says will be measured on these rows."""
        return [
            "feature statistics for novelty",
            *["held-out scores, and a temperature or a spread"] * bool(self.scoring),
        ]


def for_scores(count: int) -> np.ndarray:
    """Returns which of so many rows are for the scores. Each run of the same rows gets the same half."""
    return np.random.default_rng(0).permutation(count) % 2 == 0
