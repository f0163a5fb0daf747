"""The few things that depend on Keras' backend. TensorFlow gets the tuned path; others run the same functions as is."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras

#: A tensor of whichever backend Keras runs on.
Tensor = Any

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf

_graphs: "weakref.WeakKeyDictionary[keras.Model, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def kernel(function: Callable[..., Any], tensors: dict[str, Any], **settings: Any) -> Any:
    """Returns `function(**tensors, **settings)`, as one XLA kernel even in a graph that XLA does not compile.

    `tensors` may be nested, and `settings` must be hashable. Where a gradient is needed, use `fused`.
    """
    if not _in_plain_graph():
        return function(**tensors, **settings)
    return _kernels(function, tuple(settings.items()))[0](tensors)


def fused(function: Callable[..., Any], tensors: dict[str, Any], **settings: Any) -> Any:
    """Returns `kernel(...)` with a gradient: a second kernel that computes the function again, so nothing is kept."""
    if not _in_plain_graph():
        return function(**tensors, **settings)
    forward, backward = _kernels(function, tuple(settings.items()))

    @tf.custom_gradient
    def run(*flat: Tensor) -> tuple[Any, Callable[..., list[Tensor]]]:
        packed = tf.nest.pack_sequence_as(tensors, flat)
        return forward(packed), lambda *upstream: backward(packed, [*map(tf.convert_to_tensor, upstream)])

    return run(*[tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)])


def with_gradient(function: Callable[..., Tensor], gradient: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """Returns `function(*tensors)`. TensorFlow's graphs differentiate it by `gradient(upstream, outputs, *tensors)`."""
    if not ON_TENSORFLOW or tf.executing_eagerly():
        return function(*tensors)

    @tf.custom_gradient
    def run(*flat: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
        outputs = function(*flat)
        return outputs, lambda upstream: gradient(tf.convert_to_tensor(upstream), outputs, *flat)

    return run(*tensors)


def _in_plain_graph() -> bool:
    return ON_TENSORFLOW and not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is None


@functools.cache
def _kernels(function: Callable[..., Any], settings: tuple[tuple[str, Any], ...]) -> list[Callable[..., Any]]:
    def forward(tensors: dict[str, Any]) -> Any:
        return function(**tensors, **dict(settings))

    def backward(tensors: dict[str, Any], upstream: list[Tensor]) -> list[Tensor]:
        flat = tf.nest.flatten(tensors)
        floats = [tensor for tensor in flat if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = tf.nest.flatten(forward(tensors))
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
    return tf.function(function, [tf.TensorSpec([None] * rank, dtype) for rank, dtype in kinds], autograph=False)


def compiled(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """Returns `function` as a graph that reads variables afresh at each call."""
    if not ON_TENSORFLOW:
        return function
    return tf.function(function, jit_compile=xla, autograph=False, reduce_retracing=True)


def compiled_for(model: keras.Model, key: Any, function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """Returns `function` with `model` as its first argument, compiled once for each model and `key`."""
    cache, reference = _graphs.setdefault(model, {}), weakref.ref(model)
    key = (key, *map(id, model.weights))
    if key not in cache:
        cache[key] = compiled(lambda *tensors: function(reference(), *tensors), xla)
    return cache[key]


def loop(start: int, stop: Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """Returns `state` after `state = body(i, state)` for each i in range, with one pass in memory at a time."""
    if not ON_TENSORFLOW:
        return functools.reduce(lambda carried, i: body(i, carried), range(start, int(stop)), state)
    step = lambda i, carried: (i + 1, body(i, carried))  # noqa: E731
    return tf.while_loop(lambda i, _: i < stop, step, (tf.constant(start), state), parallel_iterations=1)[1]


def replica_id() -> Tensor:
    """Returns the number of the replica that is running, which is 0 without a distribution strategy."""
    context = tf.distribute.get_replica_context() if ON_TENSORFLOW and tf.distribute.has_strategy() else None
    return 0 if context is None else context.replica_id_in_sync_group


def as_loss(nats: Tensor) -> Tensor:
    """Returns a term in the precision in which Keras adds up losses, which is not the layers' own."""
    return keras.ops.cast(nats, keras.config.floatx())


def float_bits(values: Tensor) -> Tensor:
    """Returns the bits of float32 values as int32. On TensorFlow, Keras' `view` needs a static shape."""
    return tf.bitcast(values, tf.int32) if ON_TENSORFLOW else keras.ops.view(values, "int32")


def has_gpu() -> bool:
    """Returns whether TensorFlow sees a GPU."""
    return ON_TENSORFLOW and bool(tf.config.list_logical_devices("GPU"))


def is_dataset(data: Any) -> bool:
    """Returns whether `data` is a `tf.data.Dataset`."""
    return hasattr(data, "element_spec") and hasattr(data, "cardinality")
