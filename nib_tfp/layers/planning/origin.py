"""Telling fresh weights from trained ones."""

import enum
import warnings

import keras
import numpy as np
from keras import ops

from nib_tfp.backend import Tensor
from nib_tfp.graph import structure

_SAMPLE = 20_000


class Evidence(enum.Enum):
    """What one layer's weights show about its past."""

    #: Its random weights are exactly what its own initializers give.
    UNTOUCHED = enum.auto()
    #: Its constants have not moved.
    FRESH = enum.auto()
    TRAINED = enum.auto()
    #: It has no constants, and other random weights than its own initializers give: it was trained, or loaded.
    REPLACED = enum.auto()
    UNKNOWN = enum.auto()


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


def is_given(owner: keras.Layer, weight: keras.Variable) -> bool:
    """Returns whether `weight` starts from values that the user wrote into its initializer."""
    return isinstance(_initializer(owner, weight), keras.initializers.Constant)


def examine(owner: keras.Layer, weights: list[keras.Variable], initial: list[np.ndarray] | None) -> Evidence:
    """Returns what the own `weights` of a layer show, beside new `initial` values for them."""
    present = [ops.convert_to_numpy(weight) for weight in weights]
    if initial is None:
        return Evidence.FRESH if any(_is_constant(values) for values in present) else Evidence.UNKNOWN
    replays, moved = [], []
    for weight, now, start in zip(weights, present, initial, strict=True):
        if is_given(owner, weight) and now.ndim > 1 and np.ptp(start):
            return Evidence.TRAINED  # Such as embeddings from a file.
        now_sample, start_sample = (v.ravel()[:: v.size // _SAMPLE + 1] for v in (now, start))
        if is_given(owner, weight) or _is_constant(start_sample):
            moved.append(not np.array_equal(now, start))
            continue
        replays.append(_replays(_initializer(owner, weight), now))
        if not replays[-1] and _distributions_differ(now_sample, start_sample):
            return Evidence.TRAINED
    if replays and all(replays):
        return Evidence.UNTOUCHED
    if moved:
        return Evidence.TRAINED if any(moved) else Evidence.FRESH
    return Evidence.REPLACED if False in replays else Evidence.UNKNOWN


def settle(evidence: list[Evidence]) -> list[bool]:
    """Returns whether each layer was trained. One that does not show it follows its nearest neighbours."""

    def nearest(i: int, witnesses: tuple[Evidence, ...]) -> set[Evidence]:
        sides = (evidence[i:], evidence[i::-1])
        return {found for side in sides if (found := next((e for e in side if e in witnesses), None))}

    def is_trained(i: int) -> bool:
        if evidence[i] is Evidence.REPLACED:
            # A layer that was made just now says nothing about one that came from elsewhere.
            return nearest(i, (Evidence.TRAINED, Evidence.FRESH)) != {Evidence.FRESH}
        return Evidence.TRAINED in nearest(i, (Evidence.TRAINED, Evidence.FRESH, Evidence.UNTOUCHED))

    return [is_trained(i) for i in range(len(evidence))]


def _initializer(owner: keras.Layer, weight: keras.Variable) -> object:
    return getattr(owner, f"{weight.name.removesuffix('_kernel')}_initializer", None)


def _replays(initializer: object, values: np.ndarray) -> bool | None:
    """Each of Keras' random initializers keeps its seed, so it gives the same values again. None for any other."""
    if not (callable(initializer) and isinstance(getattr(initializer, "seed", None), int)):
        return None
    return np.array_equal(ops.convert_to_numpy(initializer(values.shape, dtype=values.dtype.name)), values)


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
