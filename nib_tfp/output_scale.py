"""Setting a converted model's output gain and offset, which let capped weights serve data of any scale."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, structure, tasks
from nib_tfp.layers.noisy import Noisy, output_scales
from nib_tfp.layers.scope import all_state
from nib_tfp.layers.weight import OutputScale
from nib_tfp.prediction import targets_by_output

_TARGET_EXAMPLES, _PROBE_EXAMPLES = 2048, 16
#: A start is too loud if its loss is this many times that of an output that ignores the inputs.
_TOO_LOUD = 2.5


def adapt(model: keras.Model, x: Any, y: Any = None) -> None:
    """Fits the output gain and offset of a compiled model from `bottleneck` to the scale of the data.

    The first `fit` does this, so only a custom training loop needs to. Targets far from unit scale set
    the offset and gain to their mean and standard deviation. Inputs so large that the noise drowns the outputs
    lower the gain. Training then moves both, and `report` counts them at their 32 stored bits.

    >>> import nib_tfp
    >>> model = nib_tfp.bottleneck(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    >>> model.compile("adam", "mse")
    >>> adapt(model, np.zeros((4, 2)), np.array([149.0, 151.0, 149.0, 151.0]))
    >>> round(float(model(np.zeros((1, 2)))[0, 0]))
    150
    """
    heads = output_scales(model)
    if not heads:
        return
    if not model.compiled:
        raise ValueError("`adapt` needs the loss. Compile the model first.")
    x, y = batches.sample(x, y, _TARGET_EXAMPLES)
    if y is None:
        return
    fixed_size = model.inputs[0].shape[0] if getattr(model, "inputs", None) else None
    probe = batches.rows((x, y), slice(fixed_size)) if fixed_size else batches.sample(x, y, _PROBE_EXAMPLES)
    probe = batches.as_tensors(probe)

    def quietened(head: OutputScale, gain: np.ndarray) -> float:
        """Sets the largest gain, up to `gain`, that is not too loud, and returns the loss there."""
        head.gain.assign(0 * gain)
        silent = _loss(model, *probe)
        for step in range(40):
            head.gain.assign(gain / 2**step)
            if (loss := _loss(model, *probe)) <= _TOO_LOUD * abs(silent) or not np.isfinite(silent):
                return loss
        head.gain.assign(gain)
        return np.inf

    for head in heads:
        loss = quietened(head, ops.convert_to_numpy(head.gain))
        targets = _regression_targets(model, head, y)
        if head.offset is None or targets is None:
            continue
        mean, spread = targets.mean(0), targets.std(0)
        if np.any((np.abs(mean) > 3) | (spread > 3) | (spread < 0.3)):
            before = ops.convert_to_numpy(head.gain), ops.convert_to_numpy(head.offset)
            head.offset.assign(mean)
            # A model that has learned these targets already, or whose output is not this layer's, stays as it was.
            if not quietened(head, np.where(spread > 0, spread, 1)) <= _TOO_LOUD * loss:
                head.gain.assign(before[0])
                head.offset.assign(before[1])


def is_untrained(model: keras.Model) -> bool:
    """Returns whether no step has moved the output scales yet, so that `adapt` would undo nothing."""
    return not any(ops.convert_to_numpy(scale.change).any() for scale in output_scales(model))


def _regression_targets(model: keras.Model, head: OutputScale, y: Any) -> np.ndarray | None:
    """Returns the targets of the output that `head` makes, with a column for each of its gains."""
    layers, targets = structure.output_layers(model), targets_by_output(model, y)
    for layer, kind, values in zip(layers, tasks.output_kinds(model), targets, strict=False):
        is_own = len(targets) == 1 or (isinstance(layer, Noisy) and head in output_scales(layer))
        is_squashed = tasks.activation_name(layer) in ("sigmoid", "softmax", "tanh")
        if is_own and not is_squashed and kind in ("values", None) and values is not None:
            columns = head.gain.shape[0]
            if columns == 1 or (values.ndim > 1 and values.shape[-1] == columns):
                return np.asarray(values, np.float64).reshape(-1, columns)
    return None


def _loss(model: keras.Model, x: Any, y: Any) -> float:
    """Returns the loss under noise, without regularizers, and leaves the model's state as it was."""
    saved = [(variable, ops.convert_to_numpy(variable)) for variable in all_state(model) if not variable.trainable]
    loss = float(model.compute_loss(x, y, model(x, training=True))) - sum(float(ops.sum(term)) for term in model.losses)
    for variable, value in saved:
        variable.assign(value)
    return loss
