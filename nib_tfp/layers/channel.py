"""The Gaussian channel of one tensor, as pure functions of its state.

A state maps "variable" and "scales" (prior, noise) to tensors, and where they apply "centre" and "log_scale".
A state that holds only some rows of a table also has the whole table's "shrinkage".
"""

from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.layers import generator
from nib_tfp.layers.stochastic import strength

State = dict[str, Tensor]


def deviation(state: State) -> Tensor:
    """Returns the variable's distance from the prior's centre."""
    return state["variable"] - state["centre"] if "centre" in state else state["variable"]


def shrinkage(state: State, cap: bool) -> Tensor:
    """Returns the factor that brings the deviation within the prior."""
    if not cap:
        return 1.0
    if "shrinkage" in state:
        return state["shrinkage"]
    power = ops.mean(ops.square(deviation(state)))
    limit = ops.stop_gradient(ops.square(state["scales"][0]))
    return ops.rsqrt(ops.maximum(power / limit, 1.0))


def mean(state: State, cap: bool) -> Tensor:
    """Returns the mean of the weights that the network uses."""
    if not cap:
        return state["variable"]
    shrunk = deviation(state) * shrinkage(state, cap)
    return state["centre"] + shrunk if "centre" in state else shrunk


def noise_scale(state: State) -> Tensor:
    """Returns the noise's standard deviation: one number, or one per weight if it is learned."""
    return ops.exp(state["log_scale"]) if "log_scale" in state else ops.stop_gradient(state["scales"][1])


def draw(state: State, key: Tensor, cap: bool, stream: int, rows: Tensor = None) -> Tensor:
    """Returns noisy weights. If `state` holds only some rows of a table, `rows` has their numbers."""
    variable = state["variable"]
    if rows is None:
        noise = generator.normal(key, variable, stream)
    else:
        noise = generator.normal_rows(key, ops.expand_dims(rows, -1) * variable.shape[-1], variable.shape[-1], stream)
    return mean(state, cap) + noise_scale(state) * strength(key, variable.dtype) * ops.cast(noise, variable.dtype)
