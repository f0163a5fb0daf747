"""Judging a classifier in training by its average of draws, which Keras' validation at the mean weights cannot see."""

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, likelihoods
from nib_tfp.batches import Batch
from nib_tfp.fitting.rounds import Verdict
from nib_tfp.graph import structure
from nib_tfp.uncertainty.prediction import predict

_DRAWS, _BATCH = 8, 250
#: A round is judged on about this many rows, at most.
ROWS = 1000


def of_draws(model: keras.Model, rows: Batch) -> Verdict | None:
    """Returns the verdict on a classifier with one output and whole labels, or None for any other model."""
    kinds, y = likelihoods.of(model), rows.y
    if len(kinds) > 1 or not isinstance(kinds[0], likelihoods.Classifier) or not isinstance(y, np.ndarray):
        return None
    prediction = predict(model, rows.x, _DRAWS, 0, structure.fixed_batch_size(model) or _BATCH)
    if keras.tree.is_nested(prediction) or prediction.mean.ndim > 2:
        return None
    kind = likelihoods.named(kinds[0].sized(prediction.mean.shape).names[0])  # Its form for probabilities.
    try:
        targets, entropy = kind.targets(y, prediction.mean.shape), prediction.entropy
    except ValueError:  # Soft labels, for one.
        return None
    losses = ops.convert_to_numpy(kind.nll(ops.convert_to_tensor(prediction.mean), targets)).reshape(len(y), -1)
    weights = None if rows.weights is None else np.reshape(batches.leaves(rows.weights)[0], (len(y), -1)).mean(1)
    gaps = (losses.sum(1) - entropy) / losses.shape[1]
    chance = gaps.std() / np.sqrt(len(y))
    return Verdict(np.average(losses.mean(1), weights=weights), np.average(gaps, weights=weights) - chance)
