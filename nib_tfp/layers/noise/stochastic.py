"""When our layers are noisy, and where their randomness comes from."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from nib_tfp import backend
from nib_tfp.backend import Tensor


class Noise(NamedTuple):
    """The noise for one call of a layer."""

    key: Tensor
    per_example: bool


_held: contextvars.ContextVar[dict[int, Noise] | None] = contextvars.ContextVar("held_noise", default=None)
_pinned: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("pinned", default=frozenset())
_training = contextvars.ContextVar("training", default=False)


class Stochastic(keras.Layer):
    """A layer that is noisy in training and inside `drawing`, and deterministic otherwise."""

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = seed
        self.supports_jit = not backend.ON_TORCH  # Its compiler cannot follow our context variables.
        self.seed_generator = keras.random.SeedGenerator(seed)

    def next_noise(self, training: bool | None, warmup_steps: int = 0) -> Noise | None:
        """Returns the noise for this call, or None if it runs on the means."""
        held = _held.get()
        if held is not None:
            return held.get(id(self))
        if not (training or _training.get()):
            return None
        # Replicas share the generator's state, so their number is the key's third word.
        rest = ops.convert_to_tensor([backend.replica_id(), *[warmup_steps] * bool(warmup_steps)], "int32")
        # It keeps the generator's type. TensorFlow holds int32 on the host, so a GPU would wait here in each layer.
        words = self.seed_generator.next()
        return Noise(ops.concatenate([words, ops.cast(rest, words.dtype)]), per_example=True)

    @property
    def is_drawing(self) -> bool:
        """Whether this call is inside `drawing`."""
        return _held.get() is not None

    @property
    def is_pinned(self) -> bool:
        """Whether this call is inside `pinned`."""
        return id(self) in _pinned.get()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


def strength(key: Tensor, dtype: str) -> Tensor:
    """Returns the share of its scale that the noise has. A fourth word in `key` is the length of a warm-up."""
    return 1.0 if key.shape[0] < 4 else ops.minimum(ops.cast(key[1] + 1, dtype) / ops.cast(key[3], dtype), 1.0)


def layer_key(draw: Tensor, position: int) -> Tensor:
    """Returns the key of a model's layer number `position` for `draw`, two int32 words: a seed and a count."""
    return ops.concatenate([ops.cast(draw, "int32"), ops.convert_to_tensor([-1 - position], "int32")])


@contextlib.contextmanager
def training(flag: bool | None) -> Iterator[None]:
    """Keeps the noise on while a model trains, also in a backbone that it calls with `training=False`."""
    token = _training.set(flag is True or _training.get())
    try:
        yield
    finally:
        _training.reset(token)


@contextlib.contextmanager
def drawing(layers: Sequence[Stochastic], draw: Tensor, per_example: Collection[Stochastic] = ()) -> Iterator[None]:
    """Runs `layers` on one real draw of their weights, whatever `training` says, and all others on their means.

    Those in `per_example` give each example a draw of its own, which is exact for a dense layer used once.
    """
    separate = {id(layer) for layer in per_example}
    token = _held.set({id(layer): Noise(layer_key(draw, i), id(layer) in separate) for i, layer in enumerate(layers)})
    try:
        with backend.inlining():
            yield
    finally:
        _held.reset(token)


@contextlib.contextmanager
def pinned(layers: Sequence[Stochastic]) -> Iterator[None]:
    """Runs `layers` as `drawing` does, but on zeros. Whatever then reads one of their variables gets past the noise."""
    token = _pinned.set(frozenset(map(id, layers)))
    try:
        with backend.inlining():
            yield
    finally:
        _pinned.reset(token)
