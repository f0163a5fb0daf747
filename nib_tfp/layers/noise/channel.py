"""The Gaussian channel of one tensor, as pure functions of its state.

A state maps "variable" and "scales" (prior, noise) to tensors, and where they apply "centre" and "log_scale".
A state that holds only some rows of a table also has the whole table's "shrinkage". While its bits are learned, it
has "moving": the scales again, with a gradient.
"""

from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.layers.noise import generator
from nib_tfp.layers.noise.priors.base import Prior
from nib_tfp.layers.noise.stochastic import strength

State = dict[str, Tensor]


def deviation(state: State) -> Tensor:
    """Returns the variable's distance from the prior's centre."""
    return state["variable"] - state["centre"] if "centre" in state else state["variable"]


def scales(state: State) -> Tensor:
    """Returns the prior's scale and the noise's."""
    return state["moving"] if "moving" in state else ops.stop_gradient(state["scales"])


def shrinkage(state: State, prior: Prior) -> Tensor:
    """Returns the factor that brings the deviation within the prior."""
    if not prior.caps:
        return 1.0
    return state["shrinkage"] if "shrinkage" in state else prior.shrinkage(deviation(state), scales(state)[0])


def mean(state: State, prior: Prior) -> Tensor:
    """Returns the mean of the weights that the network uses."""
    if not prior.caps:
        return state["variable"]
    shrunk = deviation(state) * shrinkage(state, prior)
    return state["centre"] + shrunk if "centre" in state else shrunk


def noise_scale(state: State) -> Tensor:
    """Returns the noise's standard deviation: one number, or one per weight if it is learned."""
    return ops.exp(state["log_scale"]) if "log_scale" in state else scales(state)[1]


def draw(state: State, key: Tensor, prior: Prior, stream: int, rows: Tensor = None) -> Tensor:
    """Returns noisy weights. If `state` holds only some rows of a table, `rows` has their numbers."""
    variable = state["variable"]
    if rows is None:
        noise = generator.normal(key, variable, stream)
    else:
        noise = generator.normal_rows(key, ops.expand_dims(rows, -1) * variable.shape[-1], variable.shape[-1], stream)
    return mean(state, prior) + noise_scale(state) * strength(key, variable.dtype) * ops.cast(noise, variable.dtype)
