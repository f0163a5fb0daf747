"""The units of a VAE's data: pixels from 0 to 1, or columns of any size that it standardizes."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import batches, structure
from nib_tfp.backend import Tensor
from nib_tfp.batches import Batch
from nib_tfp.layers import Noisy, origin

#: How far outside [0, 1] rounding takes a pixel, and how far resizing or augmentation may.
_ROUNDING, _OVERSHOOT = 0.01, 0.25
_DEFAULT_SPREAD, _SAMPLE = 0.1, 100_000
#: No standardized value of the sample is further from 0 than this, so that a rarely lit pixel is not blown up.
_FURTHEST = 4.0


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """The shift and scale of each entry of the data's last axis. Without them, the decoder gives logits of pixels."""

    shift: np.ndarray | None = None
    scale: np.ndarray | None = None

    @classmethod
    def of(cls, parts: list[Batch], model: keras.Model) -> "Units":
        """Returns the units in which an untrained Gaussian `model` should read these batches."""
        if (sample := batches.sample(parts, _SAMPLE)) is None or _outside(parts, _ROUNDING) is None:
            return cls()
        owners = [(owner, own) for owner, own in structure.owners(model) if not isinstance(owner, Noisy)]
        if any(origin.examine(o, own, origin.initial_values(o)) is origin.Evidence.TRAINED for o, own in owners):
            if found := _outside(parts, _OVERSHOOT):
                raise ValueError(
                    f"This VAE was trained on values from 0 to 1, and {found}. Scale them, or use a new VAE."
                )
            return cls()
        rows = batches.dense(sample.x).reshape(-1, sample.x.shape[-1])
        shift = rows.mean(0, np.float64)
        scale = np.maximum(rows.std(0, np.float64), np.abs(rows - shift).max(0) / _FURTHEST)
        varies = scale > 1e-7 * np.abs(shift)
        scale = np.where(varies, scale, np.median(scale[varies]) if varies.any() else 1)
        return cls(shift.astype(model.dtype), scale.astype(model.dtype))

    @classmethod
    def from_config(cls, config: dict[str, Any] | None) -> "Units":
        return cls(*(np.array(config[name], config["dtype"]) for name in ("shift", "scale"))) if config else cls()

    def get_config(self) -> dict[str, Any] | None:
        if self.shift is None or self.scale is None:
            return None
        return {"shift": self.shift.tolist(), "scale": self.scale.tolist(), "dtype": self.shift.dtype.name}

    @property
    def is_default(self) -> bool:
        return self.shift is None

    @property
    def numbers(self) -> list[np.ndarray]:
        return [part for part in (self.shift, self.scale) if part is not None]

    def standardized(self, values: Tensor) -> Tensor:
        """Returns what the encoder reads."""
        return values if self.is_default else ops.divide(ops.subtract(values, self.shift), self.scale)

    def means(self, decoded: Tensor) -> Tensor:
        """Returns the likelihood's means for the decoder's outputs."""
        return ops.sigmoid(decoded) if self.is_default else self._by_column(decoded, self.scale, self.shift)

    def spread(self, decoded: Tensor, given: float | None) -> Tensor:
        """Returns the Gaussian likelihood's standard deviation for the decoder's outputs."""
        if given or self.scale is None:
            return ops.convert_to_tensor(given or _DEFAULT_SPREAD, decoded.dtype)
        return self._by_column(ops.ones_like(decoded[:1]), _DEFAULT_SPREAD * self.scale, 0.0)

    @staticmethod
    def _by_column(values: Tensor, factor: Any, shift: Any) -> Tensor:
        """A decoder may give its images flat."""
        columns = ops.add(ops.multiply(ops.reshape(values, (-1, len(factor))), factor), shift)
        return ops.reshape(columns, (-1, *values.shape[1:]))


def require_pixels(parts: list[Batch], to_train: bool = False, first_row: int = 0) -> None:
    """Refuses data that a Bernoulli likelihood, which only asks whether a value is above 0.5, would misread."""
    remedy = 'Scale the data to that range, or use likelihood="gaussian".'
    if found := _outside(parts, _OVERSHOOT, first_row):
        raise ValueError(f"The Bernoulli likelihood takes values from 0 to 1, and {found}. {remedy}")
    if to_train and parts and 0 < (most := max(part.x.max() for part in parts)) <= 0.5:
        raise ValueError(
            f"The Bernoulli likelihood takes values from 0 to 1, and would read all of these as 0: the largest is "
            f"{most:.3g}. {remedy}"
        )


def _outside(parts: list[Batch], margin: float, first_row: int = 0) -> str | None:
    """Returns where the first value lies that is further than `margin` from [0, 1]."""
    for part in parts:
        if not (part.x.min() >= -margin and part.x.max() <= 1 + margin):
            x = batches.dense(part.x)
            row, *rest = map(int, np.unravel_index(np.argmin((x >= -margin) & (x <= 1 + margin)), x.shape))
            return f"the data has {x[(row, *rest)]:g} in {batches.place(first_row + row, rest)}"
        first_row += batches.size(part)
    return None
