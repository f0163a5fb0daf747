"""The sets, intervals and novelty of the model that a command exports."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from nib_tfp import Prediction, batches, likelihoods
from nib_tfp.accounting import kept
from nib_tfp.batches import Batch
from nib_tfp.storage.exports import Shipment
from nib_tfp.uncertainty import calibration, heldout, passes, prediction
from nib_tfp.uncertainty.calibration import Calibrator
from nib_tfp.uncertainty.passes import Moments
from nib_tfp.uncertainty.state import STOCK, Calibration
from train.data.dataset import Data, Split

COVERAGE = 0.9
_MOST_ROWS, _FEWEST_DRAWS = 1000, 8


def halves(validation: Split) -> tuple[Split, Split | None]:
    """Returns the examples that may choose and fit, and those for the scores alone if there are enough."""
    groups = np.unique(np.arange(len(validation)) if validation.groups is None else validation.groups, False, True)[1]
    if (is_scored := heldout.for_scores(groups.max() + 1)).sum() < heldout.FEWEST_SCORES:
        return validation, None
    return validation.take(np.flatnonzero(~is_scored[groups])), validation.take(np.flatnonzero(is_scored[groups]))


def calibrate(
    model: keras.Model,
    inputs: Callable[[Split], Any],
    data: Data,
    fitting: Split | None,
    scoring: Split | None,
    draws: int = 0,
) -> Calibrator:
    """Calibrates `model` for about as many `draws` as it may ship. Without `scoring`, the test examples give scores."""

    def sample(split: Split | None) -> list[Batch]:
        if split is None:
            return []
        split = split.take(np.sort(np.random.default_rng(0).permutation(len(split))[:_MOST_ROWS]))
        return batches.Examples(inputs(split), split.y).drawn()

    rows = heldout.Rows(sample(data.train), sample(fitting), sample(scoring or data.test))
    calibrator = Calibrator(model, rows, likelihoods.of(model))
    kept.keep(model, calibrator.calibration(min(max(draws, _FEWEST_DRAWS), 32)))
    return calibrator


def of_stock(
    state: Calibration, noisy: keras.Model, outputs: np.ndarray, x: Any, drawn: Prediction | None = None
) -> Prediction:
    """Returns the stock model's `outputs` as a prediction. Only an export of the first format needs `drawn`."""
    kinds = calibration.kinds_of(noisy)
    place = drawn.place if drawn else prediction.place_of(*passes.past_trunk(noisy, x), kinds, state)
    moments = Moments(outputs, drawn.variance if drawn else 0 * outputs, kinds[0].entropy(outputs, np))
    return prediction.calibrated(state, STOCK, 0, moments, kinds[0], place)


def covers(shipped: Prediction) -> bool:
    """Returns whether there are sets or intervals at the usual coverage."""
    return shipped.scores.rows >= heldout.FEWEST_SCORES if shipped.scores else shipped.observation_noise is not None


def on_test(
    shipment: Shipment, outputs: np.ndarray, x: Any, data: Data, took_test: bool
) -> tuple[dict[str, float], str]:
    """Returns the card's entries on the test examples' coverage, and a sentence."""
    shipped = of_stock(calibration.of(shipment.model).with_stock(shipment.answers), shipment.model, outputs, x)
    what, y = "sets" if data.classes else "intervals", np.asarray(data.test.y)
    if not covers(shipped):
        return {}, f"There are no 90% {what}, which need {heldout.FEWEST_SCORES} held-out examples or more."
    if took_test:
        return {}, f"The validation examples are few, so the 90% {what} are calibrated on the test examples."
    if data.classes:
        sets = shipped.sets(COVERAGE)
        hits, size = sets[np.arange(len(y)), y], {"test_set_size_90": sets.sum(1).mean()}
    else:
        lower, upper = (end.ravel() for end in shipped.interval(COVERAGE))
        hits, size = (lower <= y) & (y <= upper), {"test_interval_width_90": np.mean(upper - lower)}
    return {"test_coverage_90": hits.mean(), **size}, f"The 90% {what} hold {hits.mean():.1%} of the test examples."
