"""The priors of the two papers, and the cap."""

import math
from typing import Any

from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.layers.noise.priors.base import Prior


class Capped(Prior):
    name, caps = "capped", True

    def shrinkage(self, deviation: Tensor, scale: Tensor) -> Tensor:
        return ops.rsqrt(ops.maximum(ops.mean(ops.square(deviation)) / ops.square(scale), 1.0))


class Gaussian(Prior):
    name, is_penalized = "gaussian", True


class Improper(Prior):
    name, is_proper = "improper", False

    def distribution(self, centre: Tensor, scale: Tensor) -> None:
        return None


class Learned(Prior):
    name, is_penalized, learns_scale = "learned", True, True
    doubt = "a learned scale can shrink"

    def bits(self, weight: Any, spread: float) -> float:
        return weight.kl_nats() / math.log(2)
