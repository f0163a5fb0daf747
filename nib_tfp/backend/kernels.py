"""Running small functions as XLA kernels inside TensorFlow's graphs. Anywhere else they run as they are."""

import functools
from collections.abc import Callable
from typing import Any

from nib_tfp.backend import IS_FINAL, ON_TENSORFLOW, Tensor

if ON_TENSORFLOW:
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.python.eager import record


def kernel(function: Callable[..., Any], tensors: dict[str, Any], **settings: Any) -> Any:
    """Returns `function(**tensors, **settings)`, as one XLA kernel even in a graph that XLA does not compile.

    `tensors` may be nested, and `settings` must be hashable. Where a gradient is needed, use `fused`.
    """
    if not _is_own_kernel(tensors):
        return apart(function(**tensors, **settings))
    return _kernels(function, tuple(settings.items()))[0](tensors)


def fused(function: Callable[..., Any], tensors: dict[str, Any], **settings: Any) -> Any:
    """Returns `kernel(...)` with a gradient: a second kernel that computes the function again, so nothing is kept."""
    if not _is_own_kernel(tensors):
        return kernel(function, tensors, **settings)
    forward, backward = _kernels(function, tuple(settings.items()))
    packed = functools.partial(tf.nest.pack_sequence_as, tensors)

    def gradient(upstream: Any, _: Any, *flat: Tensor) -> list[Tensor]:
        return backward(packed(flat), upstream)

    flat = map(tf.convert_to_tensor, tf.nest.flatten(tensors))
    return with_gradient(lambda *flat: forward(packed(flat)), gradient, *flat)


def with_gradient(function: Callable[..., Any], gradient: Callable[..., Any], *tensors: Tensor) -> Any:
    """Returns `function(*tensors)`. TensorFlow's graphs differentiate it by `gradient(upstream, outputs, *tensors)`."""
    # TensorFlow keeps each custom gradient for ever, and with it the graph. A pass that only predicts needs none.
    if not _in_graph() or (IS_FINAL.get() and not record.could_possibly_record()):
        return function(*tensors)

    @tf.custom_gradient
    def run(*flat: Tensor) -> tuple[Any, Callable[..., Any]]:
        outputs = function(*flat)

        def backward(*upstream: Tensor) -> Any:
            return gradient(tf.nest.pack_sequence_as(outputs, [*map(tf.convert_to_tensor, upstream)]), outputs, *flat)

        return outputs, backward

    return run(*tensors)


def _is_own_kernel(tensors: dict[str, Any]) -> bool:
    """XLA compiles again for each shape, which takes far longer than it saves on sequences whose length varies."""
    if not _in_graph() or _in_xla():
        return False
    return all(None not in tuple(getattr(tensor, "shape", ()))[1:] for tensor in tf.nest.flatten(tensors))


def _in_graph() -> bool:
    return ON_TENSORFLOW and not tf.executing_eagerly()


def _in_xla() -> bool:
    return _in_graph() and tf.__internal__.get_enclosing_xla_context() is not None


def apart(outputs: Any) -> Any:
    """Makes XLA compute `outputs` whole. Merged into the products that use them, noise would be drawn many times."""
    if not _in_xla():
        return outputs
    barrier = functools.partial(with_gradient, lambda x: xla.optimization_barrier(x)[0], lambda upstream, *_: upstream)
    return tf.nest.map_structure(barrier, outputs)


@functools.cache
def _kernels(function: Callable[..., Any], settings: tuple[tuple[str, Any], ...]) -> list[Callable[..., Any]]:
    def forward(tensors: dict[str, Any]) -> Any:
        return function(**tensors, **dict(settings))

    def backward(tensors: dict[str, Any], upstream: Any) -> list[Tensor]:
        flat = tf.nest.flatten(tensors)
        floats = [tensor for tensor in flat if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = forward(tensors)
        gradients = iter(tape.gradient(outputs, floats, upstream))
        return [next(gradients) if tensor.dtype.is_floating else None for tensor in flat]

    return [tf.function(each, jit_compile=True, autograph=False) for each in (forward, backward)]


def traced_once(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Returns `function(*tensors)` from a graph that all shapes of these ranks share, which saves tracing it anew."""
    if not ON_TENSORFLOW:
        return function(*tensors)
    return _shared_graph(function, tuple((len(tensor.shape), tensor.dtype) for tensor in tensors))(*tensors)


@functools.cache
def _shared_graph(function: Callable[..., Tensor], kinds: tuple[tuple[int, Any], ...]) -> Callable[..., Tensor]:
    signature = [tf.TensorSpec([None] * rank, dtype) for rank, dtype in kinds]
    return tf.function(function, signature, autograph=False)
