"""How a VAE reads its data, and what its decoder's outputs say about that."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, likelihoods, moments
from nib_tfp.backend import Tensor
from nib_tfp.batches import Batch
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.planning import origin

#: How far outside [0, 1] rounding takes a pixel, and how far resizing or augmentation may.
_ROUNDING, _OVERSHOOT = 0.01, 0.25
_DEFAULT_SPREAD, _SAMPLE = 0.1, 100_000
#: The scale of a column that never varied, as a share of its size; and the furthest value that the encoder reads.
_CONSTANT_SCALE, _REACH = 0.01, 10.0
_REMEDY = 'Scale the data to that range, or use likelihood="gaussian".'


@dataclasses.dataclass(frozen=True)
class Observed:
    """Pixels from 0 to 1, whose logits the decoder gives; or, with `units`, standardized columns of any size."""

    pixel_scale: float | None
    #: The "shift" and "scale" of each entry of the data's last axis, and their "dtype".
    units: dict[str, Any] | None

    @property
    def numbers(self) -> list[np.ndarray]:
        return [np.array(self.units[name], self.units["dtype"]) for name in ("shift", "scale")] if self.units else []

    def read(self, values: Tensor) -> Tensor:
        """Returns the observations in a user's data."""
        return values

    def standardized(self, observations: Tensor) -> Tensor:
        """Returns what the encoder takes."""
        if not self.units:
            return observations
        return ops.clip(ops.divide(ops.subtract(observations, self.numbers[0]), self.numbers[1]), -_REACH, _REACH)

    def means(self, decoded: Tensor) -> Tensor:
        return _by_column(decoded, *self.numbers) if self.units else ops.sigmoid(decoded)

    def check(self, parts: list[Batch], first_row: int = 0) -> None:
        """Refuses data that would be misread."""


class Binary(Observed):
    """The Bernoulli likelihood, which asks only whether a value is above 0.5."""

    def read(self, values: Tensor) -> Tensor:
        return ops.cast(ops.greater(values, 0.5), values.dtype)

    def nll(self, decoded: Tensor, observations: Tensor) -> Tensor:
        return likelihoods.named("binary_logits").nll(decoded, observations)

    def distribution(self, decoded: Tensor) -> Any:
        from nib_tfp.distributions import tfd

        return tfd.Bernoulli(decoded, dtype=decoded.dtype)

    def check(self, parts: list[Batch], first_row: int = 0) -> None:
        if found := _outside(parts, _OVERSHOOT, first_row):
            raise ValueError(f"The Bernoulli likelihood takes values from 0 to 1, and {found}. {_REMEDY}")

    def for_training(self, parts: list[Batch], model: keras.Model) -> "Binary":
        self.check(parts)
        if parts and 0 < (most := max(part.x.max() for part in parts)) <= 0.5:
            raise ValueError(
                f"The Bernoulli likelihood would read all of these as 0: the largest is {most:.3g}. {_REMEDY}"
            )
        return self


class Real(Observed):
    """The Gaussian likelihood."""

    def nll(self, decoded: Tensor, observations: Tensor) -> Tensor:
        spread = self._spread(decoded)
        misfit = likelihoods.named("values").nll(self.means(decoded) / spread, observations / spread)
        return misfit + ops.log(spread * math.sqrt(2 * math.pi))

    def distribution(self, decoded: Tensor) -> Any:
        from nib_tfp.distributions import tfd

        return tfd.Normal(self.means(decoded), self._spread(decoded))

    def for_training(self, parts: list[Batch], model: keras.Model) -> "Real":
        """Returns this likelihood, in the units of these batches if they are no pixels and `model` is untrained."""
        if self.units or (sample := batches.sample(parts, _SAMPLE)) is None or not _outside(parts, _ROUNDING):
            return self
        owners = [(owner, own) for owner, own in structure.owners(model) if not isinstance(owner, Noisy)]
        if any(origin.examine(o, own, origin.initial_values(o)) is origin.Evidence.TRAINED for o, own in owners):
            if found := _outside(parts, _OVERSHOOT):
                raise ValueError(
                    f"This VAE was trained on values from 0 to 1, and {found}. Scale them, or use a new VAE."
                )
            return self
        shift, scale = moments.standard_units(batches.dense(sample.x), furthest=moments.FURTHEST)
        scale = np.where(scale > 0, scale, _CONSTANT_SCALE * np.maximum(np.abs(shift), 1))
        return Real(self.pixel_scale, {"shift": shift.tolist(), "scale": scale.tolist(), "dtype": model.dtype})

    def _spread(self, decoded: Tensor) -> Tensor:
        if self.pixel_scale or not self.units:
            return ops.convert_to_tensor(self.pixel_scale or _DEFAULT_SPREAD, decoded.dtype)
        return _by_column(ops.ones_like(decoded[:1]), 0.0, _DEFAULT_SPREAD * self.numbers[1])


#: By the name that `VAE(likelihood=...)` takes.
KINDS: dict[str, type[Binary | Real]] = {"bernoulli": Binary, "gaussian": Real}


def _by_column(values: Tensor, shift: Any, scale: np.ndarray) -> Tensor:
    """A decoder may give its images flat."""
    columns = ops.add(ops.multiply(ops.reshape(values, (-1, len(scale))), scale), shift)
    return ops.reshape(columns, (-1, *values.shape[1:]))


def _outside(parts: list[Batch], margin: float, first_row: int = 0) -> str | None:
    """Returns where the first value lies that is further than `margin` from [0, 1]."""
    for part in parts:
        if not (part.x.min() >= -margin and part.x.max() <= 1 + margin):
            x = batches.dense(part.x)
            row, *rest = map(int, np.unravel_index(np.argmin((x >= -margin) & (x <= 1 + margin)), x.shape))
            return f"the data has {x[(row, *rest)]:g} in {batches.place(first_row + row, rest)}"
        first_row += batches.size(part)
    return None
