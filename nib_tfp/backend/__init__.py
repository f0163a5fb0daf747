"""The few things that depend on Keras' backend. TensorFlow gets the tuned path; others run the same functions as is."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

#: A tensor of whichever backend Keras runs on.
Tensor = Any

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
ON_TORCH = keras.backend.backend() == "torch"
if ON_TENSORFLOW:
    import tensorflow as tf

_graphs: "weakref.WeakKeyDictionary[keras.Model, dict[Any, Any]]" = weakref.WeakKeyDictionary()
_inlining = contextvars.ContextVar("inlining", default=False)
#: Whether this is inside `compiled`, whose graphs nothing differentiates from outside.
IS_FINAL = contextvars.ContextVar("is_final", default=False)
#: These stay graphs inside `inlining`. Keras needs XLA for its own: on a CPU, grouped convolutions fail without it.
_KEPT_GRAPHS = ("keras.src.backend.", "nib_tfp.")


def compiled(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """Returns `function`, which must change nothing, as a graph that reads variables afresh at each call."""
    if not ON_TENSORFLOW:
        return function
    graphs = [
        tf.function(function, jit_compile=jit, autograph=False, reduce_retracing=True)
        for jit in (True, False)[not xla :]
    ]

    def run(*tensors: Any) -> Any:
        token = IS_FINAL.set(True)
        try:
            return graphs[0](*tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if len(graphs) == 1:
                raise
        finally:
            IS_FINAL.reset(token)
        del graphs[0]  # Layers can claim to support XLA and not do so.
        return run(*tensors)

    return run


def compiled_for(model: keras.Model, key: Any, function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """Returns `function` with `model` as its first argument, compiled once for each model and `key`."""
    cache, reference = _graphs.setdefault(model, {}), weakref.ref(model)
    key = (key, *map(id, model.weights))
    if key not in cache:
        # A partial, or TensorFlow counts the traces of all models together and warns of retracing.
        cache[key] = compiled(functools.partial(lambda *tensors: function(reference(), *tensors)), xla)
    return cache[key]


def fold(stop: Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """Returns `state` after `state = body(i, state)` for each i below `stop`, with one pass in memory at a time."""
    if not ON_TENSORFLOW:
        return functools.reduce(lambda carried, i: body(i, carried), range(int(stop)), state)
    step = lambda i, carried: (i + 1, body(i, carried))  # noqa: E731
    return tf.while_loop(lambda i, _: i < stop, step, (tf.constant(0), state), parallel_iterations=1)[1]


@contextlib.contextmanager
def inlining() -> Iterator[None]:
    """Runs a user's `tf.function` as plain code. A graph that it traced earlier would have no noise."""
    token = _inlining.set(True)
    try:
        yield
    finally:
        _inlining.reset(token)


def _runs_as_code(function: Any) -> bool:
    is_inlined = _inlining.get() and not str(getattr(function.python_function, "__module__", "")).startswith(
        _KEPT_GRAPHS
    )
    return is_inlined or tf.config.functions_run_eagerly()


if ON_TENSORFLOW:  # The public switch is for all functions and threads at once.
    type(tf.function(_runs_as_code))._run_functions_eagerly = property(_runs_as_code)


@contextlib.contextmanager
def dtype_policy(policy: Any) -> Iterator[None]:
    """Sets Keras' global dtype policy for the layers that are created in this block."""
    earlier = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(earlier)


def forget_compiled(model: keras.Model) -> None:
    """Drops every graph that was traced for `model`, after a change that no variable holds."""
    _graphs.pop(model, None)
    model.train_function = model.test_function = model.predict_function = None


def strategy_scope(model: keras.Model) -> Any:
    """Returns the context in which `model` creates its variables."""
    return model.distribute_strategy.scope() if ON_TENSORFLOW else contextlib.nullcontext()


def stays_finite(model: keras.Model, loss: Callable[[], Tensor]) -> bool:
    """Returns whether `loss()` is finite, and on TensorFlow its gradient, since a ReLU there can swallow a NaN."""
    if not ON_TENSORFLOW:
        return bool(np.isfinite(loss()))
    with tf.GradientTape() as tape:
        value = loss()
    gradients = tape.gradient(value, [weight.value for weight in model.trainable_weights])
    return all(np.isfinite(getattr(part, "values", part)).all() for part in (value, *gradients) if part is not None)


def replica_id() -> Tensor:
    """Returns the number of the replica that is running, which is 0 without a distribution strategy."""
    context = tf.distribute.get_replica_context() if has_strategy() else None
    return 0 if context is None else context.replica_id_in_sync_group


def replicas() -> int:
    """Returns the number of replicas whose gradients are added up."""
    return tf.distribute.get_strategy().num_replicas_in_sync if ON_TENSORFLOW else 1


def read(variable: Any) -> np.ndarray:
    """Returns a Keras variable's value, on TensorFlow several times faster than Keras does."""
    if ON_TENSORFLOW and tf.executing_eagerly() and hasattr(value := variable.value, "_handle"):
        return tf.raw_ops.ReadVariableOp(resource=value.handle, dtype=value.dtype).numpy()
    return keras.ops.convert_to_numpy(variable)


def as_loss(nats: Tensor) -> Tensor:
    """Returns a term in the precision in which Keras adds up losses, which is not the layers' own."""
    return keras.ops.cast(nats, keras.config.floatx())


def float_bits(values: Tensor) -> Tensor:
    """Returns the bits of float32 values as int32. On TensorFlow, Keras' `view` needs a static shape."""
    return tf.bitcast(values, tf.int32) if ON_TENSORFLOW else keras.ops.view(values, "int32")


def log_gamma(values: Tensor) -> Tensor:
    """Returns the log of the gamma function, which Keras lacks."""
    if ON_TENSORFLOW:
        return tf.math.lgamma(values)
    from scipy.special import gammaln

    return keras.ops.convert_to_tensor(gammaln(keras.ops.convert_to_numpy(values)))


def is_in_reach(tensor: Tensor) -> bool:
    """Returns whether the code that is running can use `tensor`, which one from inside a compiled loop it cannot."""
    return not ON_TENSORFLOW or getattr(tensor, "graph", None) in (None, tf.compat.v1.get_default_graph())


def has_gpu() -> bool:
    """Returns whether TensorFlow sees a GPU."""
    return ON_TENSORFLOW and bool(tf.config.list_logical_devices("GPU"))


def has_strategy() -> bool:
    """Returns whether this runs in the scope of one of TensorFlow's distribution strategies."""
    return ON_TENSORFLOW and tf.distribute.has_strategy()


def is_constrained(model: keras.Model) -> bool:
    """Returns whether TensorFlow runs `model` under a strategy or with op determinism, for which Keras avoids XLA."""
    if not ON_TENSORFLOW:
        return False
    from tensorflow.python.framework.config import is_op_determinism_enabled

    return (
        has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy() or is_op_determinism_enabled()
    )


def all_gpus() -> Any:
    """Returns TensorFlow's strategy that uses all local GPUs. Several run without XLA, and are made repeatable."""
    if len(tf.config.list_logical_devices("GPU")) <= 1:
        return tf.distribute.get_strategy()
    tf.config.experimental.enable_op_determinism()
    return tf.distribute.MirroredStrategy()
