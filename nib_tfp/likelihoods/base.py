"""What a likelihood decides. The defaults are for outputs that are their own expected value."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from nib_tfp.backend import Tensor

#: Each type of likelihood, by each of its names.
TYPES: dict[str, type["Likelihood"]] = {}
_NO_INTERVALS = "Intervals are for regression. For a classifier, use `sets` or `entropy`."


class Head(NamedTuple):
    """What a model shows about one of its outputs."""

    #: The last activation's name, such as "softmax" or "linear".
    activation: str
    #: The name of one of Keras' own losses, in lower case and without underscores; empty for any other.
    loss: str
    from_logits: bool
    #: Whether the loss, Keras' or the user's, measures the distance from outputs to targets.
    is_regression: bool
    #: The user's own loss, if it is none of Keras', and the shape of some outputs to try it on.
    own_loss: Any = None
    shape: tuple[int, ...] = (2, 1)


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """Subclasses are registered under their `names`, which `outputs=` takes. One name is one form of the outputs."""

    name: str | None
    names: ClassVar[tuple[str, ...]] = ()
    #: Whether observations have a noise of unknown size, which the free energy measures.
    has_noise: ClassVar[bool] = False
    #: Whether the outputs are in the targets' units, so that `adapt` starts them at the targets' mean and spread.
    in_target_units: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        TYPES.update(dict.fromkeys(vars(cls).get("names", ()), cls))

    @classmethod
    def recognize(cls, head: Head) -> str | None:
        """Returns one of `names` if `head` is of this kind."""
        return None

    def sized(self, shape: tuple[int | None, ...]) -> "Likelihood":
        """Returns the likelihood for a batch of outputs of this shape."""
        return self

    def count(self, shape: tuple[int | None, ...]) -> int:
        """Returns how many targets an example has, in a batch of outputs of this shape."""
        return math.prod(size or 1 for size in shape[1:])

    def output_units(self, mean: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each output should start and how far it should move, for targets with this mean and spread."""
        return mean, spread

    def expectation(self, outputs: Tensor) -> Tensor:
        """Returns what is averaged over draws: probabilities, or the expected value."""
        return outputs

    def averaged(self) -> "Likelihood":
        """Returns the likelihood whose outputs are this one's `expectation`."""
        return self

    def average(self, draws: Tensor) -> Tensor:
        """Returns the outputs whose `expectation` is the mean of those of `draws`, which lie along axis 1."""
        return ops.mean(draws, axis=1)

    def decide(self, outputs: Tensor) -> Tensor:
        """Returns the best guess at the targets."""
        return self.expectation(outputs)

    def targets(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a user's targets as `nll` takes them, for outputs of this shape."""
        if y.shape != shape and (*y.shape, 1) != shape:
            raise ValueError(f"`y` must have the shape of the model's outputs, {shape}. Received shape {y.shape}")
        return y.astype(np.float64).reshape(shape)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the negative log-likelihood of each target, in nats."""
        raise NotImplementedError

    def entropy(self, expectation: Any, library: Any) -> Any:
        """Returns each example's entropy in nats, or None if that has no meaning. `library` is NumPy or `keras.ops`."""
        return None

    def total_variance(self, prediction: Any) -> np.ndarray:
        """Returns the variance of a new observation, for a `Prediction`."""
        raise ValueError(_NO_INTERVALS)

    def interval(self, prediction: Any, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two ends of an interval that holds a new observation with this probability."""
        raise ValueError(_NO_INTERVALS)


def named(name: str, given: Any = None) -> Likelihood:
    """Returns the likelihood that a value of `outputs=` stands for. `given` is all that the user passed."""
    if not isinstance(name, str) or name not in TYPES:
        raise ValueError(
            f"`outputs` must be one of {tuple(TYPES)}, or one for each output. Received: {given or name!r}"
        )
    return TYPES[name](name)
