"""Judging a round of training on the validation rows that may choose it."""

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, likelihoods
from nib_tfp.backend import Tensor
from nib_tfp.batches import Batch
from nib_tfp.fitting.rounds import Verdict
from nib_tfp.uncertainty import passes

_DRAWS = 8
#: A round is judged on about this many rows, at most.
ROWS = 1000


def of(model: keras.Model, parts: list[Batch], logs: dict[str, float]) -> Verdict | None:
    """Returns a classifier's verdict, or else the loss on these rows, in the rounds that Keras validates."""
    if verdict := (rows := batches.sample(parts, ROWS)) and of_draws(model, rows):
        return verdict
    if "val_loss" not in logs or not parts:
        return None
    run = backend.compiled_for(model, "loss", _loss, xla=False)

    def for_each_row(batch: Batch) -> np.ndarray:
        return np.full(batches.size(batch), float(run(*batches.as_tensors(batch))))

    return Verdict(np.concatenate([passes.in_batches(model, part, for_each_row) for part in parts]).mean())


def _loss(model: keras.Model, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    with keras.StatelessScope(collect_losses=True):
        return model.compute_loss(x, y, model(x, training=False), weights, training=False)


def of_draws(model: keras.Model, rows: Batch) -> Verdict | None:
    """Judges a classifier by its average of draws, which Keras' validation at the mean weights cannot see.

    Returns None for any model but a classifier with one output and whole labels.
    """
    kinds, y = likelihoods.of(model), rows.y
    if len(kinds) > 1 or not isinstance(kinds[0], likelihoods.Classifier) or not isinstance(y, np.ndarray):
        return None
    model, x = passes.past_trunk(model, rows.x)
    first, *others = passes.one_draw(model, x, kinds, 0)
    if others or first.ndim > 2 or np.any(np.abs(first - 0.5) > 0.51):  # Logits that the loss takes for probabilities.
        return None
    kind = kinds[0].sized(first.shape).averaged()
    mean = np.mean([first, *(passes.one_draw(model, x, kinds, i)[0] for i in range(1, _DRAWS))], 0)
    try:
        targets, entropy = kind.targets(y, mean.shape), kind.entropy(mean, np)
    except ValueError:  # Soft labels, for one.
        return None
    losses = ops.convert_to_numpy(kind.nll(ops.convert_to_tensor(mean), targets)).reshape(len(y), -1)
    weights = None if rows.weights is None else np.reshape(batches.leaves(rows.weights)[0], (len(y), -1)).mean(1)
    gaps = (losses.sum(1) - entropy) / losses.shape[1]
    chance = gaps.std() / np.sqrt(len(y))
    return Verdict(np.average(losses.mean(1), weights=weights), np.average(gaps, weights=weights) - chance)
