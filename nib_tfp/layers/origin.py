"""Telling fresh weights from trained ones."""

import warnings

import keras
import numpy as np
from keras import ops

from nib_tfp import structure
from nib_tfp.backend import Tensor

_SAMPLE = 20_000


def constant_part(values: Tensor) -> Tensor:
    """Returns freshly initialized `values` if they are constants, such as gains or an LSTM's bias, and else zeros."""
    return ops.where(_is_constant(values), values, ops.zeros_like(values))


def initial_values(owner: keras.Layer) -> list[np.ndarray] | None:
    """Returns new initial values for the own weights of `owner`, or None if it cannot be built again."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin = type(owner).from_config(owner.get_config())
            twin.build_from_config(owner.get_build_config())
    except Exception:  # A user's constructor can raise anything.
        return None
    values = [ops.convert_to_numpy(weight) for weight in structure.own_weights(twin)]
    return values if [v.shape for v in values] == [tuple(w.shape) for w in structure.own_weights(owner)] else None


def has_moved(weights: list[keras.Variable], initial: list[np.ndarray] | None) -> bool | None:
    """Returns whether a layer's weights were trained, or None if it has no constants that would have moved."""
    present = [ops.convert_to_numpy(weight) for weight in weights]
    if initial is None:
        return False if any(_is_constant(values) for values in present) else None
    verdict = None
    for now, start in zip(present, initial, strict=True):
        now_sample, start_sample = (v.ravel()[:: v.size // _SAMPLE + 1] for v in (now, start))
        if _is_constant(start_sample):
            if not np.array_equal(now, start):
                return True
            verdict = False
        elif _distributions_differ(now_sample, start_sample):
            return True
    return verdict


def settle(verdicts: list[bool | None]) -> list[bool]:
    """Counts each undecided layer as trained if the nearest decided layer on either side is."""

    def nearest(side: list[bool | None]) -> bool:
        return next((verdict for verdict in side if verdict is not None), False)

    return [nearest(verdicts[i:]) or nearest(verdicts[i::-1]) for i in range(len(verdicts))]


def _is_constant(values: Tensor) -> Tensor:
    two_valued = ops.all(ops.logical_or(ops.equal(values, ops.min(values)), ops.equal(values, ops.max(values))))
    if np.prod(values.shape) > 2:
        return two_valued
    # Any two numbers are two-valued, but a random one is almost never round.
    return ops.all(ops.isclose(values * 100, ops.round(values * 100), rtol=1e-6, atol=1e-7))


def _distributions_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """A Kolmogorov-Smirnov test that errs about once in 10^8 times."""
    points = np.concatenate([first, second])
    gap = np.abs(np.searchsorted(np.sort(first), points) - np.searchsorted(np.sort(second), points)).max()
    return bool(gap > 4.4 * np.sqrt(first.size))
