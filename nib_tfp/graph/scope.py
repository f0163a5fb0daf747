"""Running any layer on other weights."""

from collections.abc import Callable, Iterable
from typing import Any

import keras

from nib_tfp.backend import Tensor, as_loss, inlining


def all_state(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights, seeds and metrics of `layer`."""
    return list({id(variable): variable for variable in (*layer.variables, *layer.metrics_variables)}.values())


def run_on(
    holder: keras.Layer, bindings: Iterable[tuple[keras.Variable, Tensor, keras.Variable]], call: Callable[[], Any]
) -> Any:
    """Returns `call()` with each `(variable, value, target)` bound: `variable` reads `value` and writes `target`.

    Every variable that the call reads must be bound, since a scope inherits nothing from the one around it. Losses
    that the call adds go to `holder`.
    """
    bindings = list(bindings)
    with keras.StatelessScope([(variable, value) for variable, value, _ in bindings], collect_losses=True) as scope:
        before = [scope.get_current_value(variable) for variable, _, _ in bindings]
        with inlining():
            outputs = call()
    for (variable, _, target), value in zip(bindings, before, strict=True):
        if (after := scope.get_current_value(variable)) is not value:
            target.assign(after)
    if scope.losses:
        # A new tensor, or JAX would count these both here and in the layer that added them.
        holder.add_loss(sum(as_loss(keras.ops.sum(loss)) for loss in scope.losses))
    return outputs
