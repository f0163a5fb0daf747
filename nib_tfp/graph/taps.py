"""Watching what goes into a model's layers, whatever its style."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras

_TAPPING = threading.RLock()


@contextlib.contextmanager
def recording(layers: Sequence[keras.Layer]) -> Iterator[list[Any]]:
    """Yields a list that gets the first input of each call of `layers` in this thread, in the order of the calls."""
    seen: list[Any] = []
    thread = threading.current_thread()

    def tapped(call: Any) -> Any:
        @functools.wraps(call)
        def record(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread:
                seen.extend(keras.tree.flatten([*args, *kwargs.values()])[:1])
            return call(*args, **kwargs)

        return record

    with _TAPPING:
        own = [vars(layer).get("call") for layer in layers]
        for layer in layers:
            vars(layer)["call"] = tapped(layer.call)
        try:
            yield seen
        finally:
            for layer, call in zip(layers, own, strict=True):
                vars(layer).pop("call")
                vars(layer).update({"call": call} if call else {})
