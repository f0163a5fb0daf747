"""Measuring a regression's observation noise, which its intervals need."""

from typing import Any

import keras
import numpy as np

from nib_tfp import batches, likelihoods, moments
from nib_tfp.accounting import reports
from nib_tfp.batches import Batch
from nib_tfp.fitting import masks
from nib_tfp.graph import structure
from nib_tfp.tables import columns
from nib_tfp.uncertainty import observations
from nib_tfp.uncertainty.prediction import predict

_VALUES = 500_000


def calibrate(model: keras.Model, x: Any, y: Any = None, held_out: bool = True, sample_weight: Any = None) -> None:
    """Measures a regression model's observation noise, which `Prediction.interval` needs, and keeps it in the model.

    A model from `bottleneck` does this at the end of `fit`: on the validation data if there is any, else on the
    training data, whose errors are too small and are corrected for that (`held_out=False`). The measurement lasts
    until the weights or the capacity change. The data and `sample_weight` are as in `fit`.

    >>> from nib_tfp.layers import NoisyDense
    >>> model = keras.Sequential([keras.Input((2,)), NoisyDense(1)])
    >>> calibrate(model, np.ones((20, 2)), np.arange(20.0))
    >>> lower, upper = predict(model, np.ones((5, 2))).interval(0.9)
    """
    measure(model, batches.Examples(columns.for_model(model, x), y, sample_weight).start(batches.SAMPLE_SIZE), held_out)


def measure(model: keras.Model, parts: list[Batch], held_out: bool) -> None:
    """Calibrates `model` on a sample of these batches."""
    if (first := batches.sample(parts[:16], 1) or batches.sample(parts, 1)) is None or first.y is None:
        raise ValueError("`calibrate` needs targets with weight. Pass `y`, or a data set of (x, y) batches.")
    # Large examples hold many values each, so fewer of them will do.
    values = sum(np.prod([size or 1 for size in array.shape[1:]], dtype=int) for array in batches.leaves(first[:2]))
    sample = batches.sample(parts, int(np.clip(_VALUES // values, 64, batches.SAMPLE_SIZE))) or first
    if fixed := structure.fixed_batch_size(model):
        sample = batches.rows(
            sample, np.resize(np.arange(batches.size(sample)), -(-batches.size(sample) // fixed) * fixed)
        )
    predictions = keras.tree.flatten(predict(model, sample.x, seed=0, batch_size=fixed or 128))
    # A model cannot have fitted the noise in its examples by more than it has learned about each.
    count = sum(batches.size(batches.with_weight(part)) for part in parts)
    overfit = 0 if held_out else min(1, 2 * reports.realized_bits(model) * np.log(2) / count)
    noises: list[Any] = []
    for prediction, (targets, weight) in zip(predictions, masks.targets_and_weights(model, sample), strict=True):
        if (
            not (prediction.kind is None or likelihoods.named(prediction.kind).has_noise)
            or targets is None
            or targets.size != prediction.mean.size
        ):
            noises.append(None)
            continue
        shape = prediction.mean.shape
        error = moments.column_means((targets.reshape(shape) - prediction.mean) ** 2, weight)
        spread = moments.column_means(prediction.variance, weight) + 1e-30
        if not np.isfinite(error).all():
            raise ValueError(
                "The errors on these rows are NaN or infinite, so they give no intervals. Leave out rows that hold "
                "such values, or train again if the model has diverged."
            )
        # For a Gaussian posterior, the error on new data exceeds that on training data by twice its variance.
        error = error + np.minimum(2 * spread, error * overfit)
        # A fixed noise can exceed the real error. Then only a share of it counts.
        share = np.minimum(1, 0.5 * error / spread)
        noises.append({"variance": (error - share * spread).tolist(), "share": share.tolist()})
    observations.keep(model, noises)
