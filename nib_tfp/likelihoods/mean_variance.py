"""A head that gives means in the first half of its last axis, and their spreads in the second."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.likelihoods.base import Head
from nib_tfp.likelihoods.gaussian import Regression

#: For each form of the second half: the log of the variance that it stands for. `library` is NumPy or `keras.ops`.
_LOG_VARIANCE: dict[str, Callable[[Any, Any], Any]] = {
    "mean_log_variance": lambda part, library: part,
    "mean_log_std": lambda part, library: 2 * part,
    "mean_variance": lambda part, library: library.log(library.maximum(part, 1e-30)),
    "mean_std": lambda part, library: 2 * library.log(library.maximum(part, 1e-15)),
    "mean_softplus_variance": lambda part, library: library.log(library.logaddexp(part, 0 * part) + 1e-30),
    "mean_softplus_std": lambda part, library: 2 * library.log(library.logaddexp(part, 0 * part) + 1e-15),
}
#: Where a loss is tried, and by how much its log variance may differ there from a form's, as through a small floor.
_TRIED, _TOLERANCE = np.array([0.3, 1.0, 3.0]), 0.15


class MeanVariance(Regression):
    names = tuple(_LOG_VARIANCE)

    @classmethod
    def recognize(cls, head: Head) -> str | None:
        """A Gaussian's loss is a parabola around the mean, whose curvature gives the variance away."""
        if head.own_loss is None or head.is_regression or head.shape[-1] % 2:
            return None
        half = (*head.shape[:-1], head.shape[-1] // 2)
        for shape in (half, half[:-1]):
            try:
                found = np.array([_implied_log_variance(head.own_loss, half, shape, part) for part in _TRIED])
            except Exception:  # It expects something else.
                continue
            misfits = {name: np.ptp(found - form(_TRIED, np)) for name, form in _LOG_VARIANCE.items()}
            if misfits[best := min(misfits, key=misfits.__getitem__)] < _TOLERANCE:
                return best
        return None

    def sized(self, shape: tuple[int | None, ...]) -> "MeanVariance":
        if len(shape) < 2 or (shape[-1] or 0) % 2:
            raise ValueError(f"outputs={self.name!r} needs a mean and a spread for each target. Received shape {shape}")
        return self

    def count(self, shape: tuple[int | None, ...]) -> int:
        return super().count(shape) // 2

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs[..., : outputs.shape[-1] // 2]

    def targets(self, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return super().targets(y, (*shape[:-1], shape[-1] // 2))

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        log_variance = self._log_variance(outputs, ops)
        squares = ops.square(self.decide(outputs) - ops.cast(targets, outputs.dtype))
        return (squares * ops.exp(-log_variance) + log_variance + math.log(2 * math.pi)) / 2

    def own_spread(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(self._log_variance(outputs.astype(np.float64), np), -100, 100) / 2)

    def output_units(self, mean: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tried = np.sinh(np.linspace(-40, 40, 8001))
        form = _LOG_VARIANCE[str(self.name)](tried, np)
        start = np.interp(2 * np.log(np.where(spread > 0, spread, 1)), form, tried)
        # A spread that must stay above 0 moves in small steps.
        step = np.ones_like(start) if "log" in str(self.name) else np.maximum(start / 4, start < 0)
        return np.concatenate([mean, start]), np.concatenate([spread, step])

    def _log_variance(self, outputs: Any, library: Any) -> Any:
        return _LOG_VARIANCE[str(self.name)](outputs[..., outputs.shape[-1] // 2 :], library)


def _implied_log_variance(loss: Any, half: tuple[int, ...], targets: tuple[int, ...], part: float) -> float:
    """Returns NaN unless `loss` is a parabola in the target, around the outputs' first half."""
    outputs = ops.convert_to_tensor(np.concatenate([np.full(half, 0.5), np.full(half, part)], -1), "float32")
    least, below, above, far = (
        float(ops.mean(loss(ops.full(targets, 0.5 + miss, "float32"), outputs))) for miss in (0, -2, 2, 4)
    )
    is_parabola = above > least and np.allclose([below - least, (far - least) / 4], above - least, 0.01, 0)
    return -math.log(above - least) if is_parabola else math.nan
