"""Setting a converted model's output gain and offset, which let capped weights serve data of any scale."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, likelihoods, moments
from nib_tfp.batches import Batch
from nib_tfp.fitting import checks, masks
from nib_tfp.graph import edges, structure
from nib_tfp.layers.noise.weight import OutputScale
from nib_tfp.layers.noisy import Noisy, noisy_weights, output_scales
from nib_tfp.vae import VAE

#: A start is too loud if its loss is this many times that of an output that ignores the inputs.
_TOO_LOUD = 2.5


def adapt(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> None:
    """Fits the output gain and offset of a compiled model from `bottleneck` to the scale of the data.

    The first `fit` or `train_on_batch` does this, so only a custom training loop needs to. Targets far from unit scale
    set the offset and gain, through any last activation, to their mean and standard deviation. Inputs so large that
    the noise drowns the outputs lower the gain. Training then moves both, and `report` counts them at their 32 stored
    bits. A `VAE` takes its units from `x`. The data and `sample_weight` are as in `fit`.

    >>> import nib_tfp
    >>> model = nib_tfp.bottleneck(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    >>> model.compile("adam", "mse")
    >>> adapt(model, np.zeros((4, 2)), np.array([149.0, 151.0, 149.0, 151.0]))
    >>> round(float(model(np.zeros((1, 2)))[0, 0]))
    150
    """
    parts = batches.Examples(x, y, sample_weight).start(batches.SAMPLE_SIZE)
    if isinstance(model, VAE):
        model.adapt_units(parts)
    elif output_scales(model) and not model.compiled:
        raise ValueError("`adapt` needs the loss. Compile the model first.")
    else:
        set_scales(model, parts)


def set_scales(model: keras.Model, parts: list[Batch]) -> None:
    """Adapts a compiled model to a sample of these batches."""
    heads, sample = output_scales(model), batches.sample(parts, batches.SAMPLE_SIZE)
    if not heads or sample is None or sample.y is None:
        return
    probe = checks.probe(model, sample)

    def quietened(head: OutputScale, gain: np.ndarray) -> float:
        """Sets the largest gain, up to `gain`, that is not too loud, and returns the loss there."""
        head.gain.assign(0 * gain)
        silent = _loss(model, probe)
        for step in range(40):
            head.gain.assign(gain / 2**step)
            if (loss := _loss(model, probe)) <= _TOO_LOUD * abs(silent) or not np.isfinite(silent):
                return loss
        head.gain.assign(gain)
        return np.inf

    for head in heads:
        loss = quietened(head, ops.convert_to_numpy(head.gain))
        if head.offset is None or (units := _target_units(model, head, sample)) is None:
            continue
        mean, spread = _before_the_link(model, head, probe, *units)
        if np.any((np.abs(mean) > 3) | (spread > 3) | (spread < 0.3)):
            before = ops.convert_to_numpy(head.gain), ops.convert_to_numpy(head.offset)
            head.offset.assign(mean)
            # A model that has learned these targets already, or whose output is not this layer's, stays as it was.
            if not quietened(head, np.where(spread > 0, spread, 1)) <= loss + (_TOO_LOUD - 1) * abs(loss):
                head.gain.assign(before[0])
                head.offset.assign(before[1])


def is_untrained(model: keras.Model) -> bool:
    """Returns whether no step has moved the output scales yet, so that `adapt` would undo nothing."""
    return not any(ops.convert_to_numpy(scale.change).any() for scale in output_scales(model))


def _target_units(model: keras.Model, head: OutputScale, sample: Batch) -> tuple[int, np.ndarray, np.ndarray] | None:
    """Returns which output `head` makes, if that is a regression, and the mean and spread for each of its gains."""
    targets = masks.targets_and_weights(model, sample)
    units = next(weight.variable.shape[-1] for weight in noisy_weights(model) if weight.output_scale is head)
    outputs = zip(edges.output_layers(model), likelihoods.of(model), targets, strict=False)
    for index, (layer, kind, (y, weights)) in enumerate(outputs):
        is_own = len(targets) == 1 or (isinstance(layer, Noisy) and head in output_scales(layer))
        is_squashed = structure.activation_name(layer) in ("sigmoid", "softmax", "tanh")
        if not is_own or is_squashed or not kind.in_target_units or y is None or not batches.is_dense(y):
            continue
        fits = y.ndim > 1 and y.shape[-1] == kind.count((1, units))
        # A loss that we cannot read may still be a classifier's, with labels for targets.
        if kind is likelihoods.UNKNOWN and (np.isin(y, (0, 1)).all() or not (fits or units == 1)):
            continue
        columns = y if fits and head.gain.shape[0] > 1 else y[..., None]
        mean, spread = kind.output_units(*moments.standard_units(columns, weights))
        if mean.shape == tuple(head.gain.shape):
            return (index, mean, spread) if np.isfinite(mean).all() else None
    return None


def _before_the_link(
    model: keras.Model, head: OutputScale, probe: Batch, index: int, mean: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offset and gain that give an output this mean and spread, after a function such as exp."""
    assert head.offset is not None
    settings = [head.gain, head.offset]

    def answer(offset: np.ndarray) -> np.ndarray:
        values = zip(settings, (0 * offset, offset), strict=True)
        outputs = checks.outputs_on(model, probe.x, [(v, ops.convert_to_tensor(new, v.dtype)) for v, new in values])
        return ops.convert_to_numpy(ops.cast(outputs[index], "float32")).reshape(-1, len(offset)).mean(0)

    def inverse(wanted: np.ndarray) -> np.ndarray:
        found = np.zeros(len(wanted))
        for step in 32 / 2.0 ** np.arange(1, 22):
            found += np.where(answer(np.sinh(found)) < wanted, step, -step)
        return np.sinh(found)

    if all(np.allclose(answer(value), value, 0.01, 1e-4 * spread) for value in (mean, mean + spread)):
        return mean, spread
    offset = inverse(mean)
    return offset, inverse(mean + spread) - offset


def _loss(model: keras.Model, batch: Batch) -> float:
    """Returns the loss under noise, without regularizers."""
    loss, regularizers = checks.loss_on(model, batch)
    return float(loss) - regularizers
