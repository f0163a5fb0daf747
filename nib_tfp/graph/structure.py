"""Finding the layers inside a model, and who owns which weight."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras

T = TypeVar("T")
_PATCHING = threading.RLock()


def attributes(holder: object) -> list[Any]:
    """Returns the values that an object holds, also inside lists, tuples and dictionaries."""

    def flat(value: Any) -> list[Any]:
        if isinstance(value, dict | list | tuple):
            return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in flat(item)]
        return [value]

    # TensorFlow's own records repeat the attributes, and in a shallow copy are those of the original.
    return flat([value for name, value in vars(holder).items() if not name.startswith("_self_")])


def children(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that `layer` holds directly."""
    held = layer.layers if isinstance(layer, keras.Model) else attributes(layer)
    return list({id(child): child for child in held if isinstance(child, keras.Layer)}.values())


def walk(layer: keras.Layer, stop: Callable[[keras.Layer], bool] = lambda _: False) -> Iterator[keras.Layer]:
    """Yields `layer` and every layer inside it once, parents first, without entering those for which `stop` holds."""
    seen, pending = set(), [layer]
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            if not stop(current):
                pending.extend(reversed(children(current)))


def walk_originals(layer: keras.Layer, stop: Callable[[keras.Layer], bool] = lambda _: False) -> Iterator[keras.Layer]:
    """Yields what `walk` does, and the layers that one with `stand_ins()` runs."""
    for current in walk(layer, stop):
        yield from walk_originals(current.original(), stop) if hasattr(current, "stand_ins") else [current]


def find(layer: keras.Layer, kind: type[T]) -> list[T]:
    """Returns every layer of class `kind` in `layer`, itself included."""
    return [found for found in walk(layer) if isinstance(found, kind)]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights of `layer` that belong to none of its children."""
    inherited = {id(weight) for child in children(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inherited]


def owners(layer: keras.Layer) -> Iterator[tuple[keras.Layer, list[keras.Variable]]]:
    """Yields each layer that has weights of its own, with those weights.

    A layer that runs another on copies of its weights says so in `stand_ins()`; the copies are then listed under the
    layers that use them.
    """
    for current in walk(layer):
        if hasattr(current, "stand_ins"):
            yield from current.stand_ins()
        elif weights := own_weights(current):
            yield current, weights


def is_graph(layer: keras.Layer) -> bool:
    """Returns whether `layer` is a Sequential or functional model that does no more than run its layers."""
    is_kind = isinstance(layer, keras.Sequential) or (isinstance(layer, keras.Model) and hasattr(layer, "operations"))
    # A keras-hub backbone is one too, but it stays whole, so that it keeps its class.
    is_backbone = is_kind and is_from_hub(layer) and not hasattr(layer, "preprocessor")
    return is_kind and type(layer).call.__module__.startswith("keras.") and not is_backbone


def is_from_hub(layer: Any) -> bool:
    return any(kind.__module__.startswith("keras_hub.") for kind in type(layer).__mro__)


def leaves(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers of a graph and of the graphs nested in it."""
    return [layer for layer in walk(model, stop=lambda inner: not is_graph(inner)) if not is_graph(layer)]


def input_specs(model: keras.Layer, dtype: str = "float32", free_batch: bool = True) -> Any:
    """Returns symbolic inputs for `model`. `dtype` is for one that keeps only its inputs' shapes.

    A layer that passes its inputs straight to another says so in `inner_model()`.
    """
    if getattr(model, "inputs", None) and (is_graph(model) or hasattr(model, "operations")):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) and len(model.inputs) == 1 else model.input

        def like(x: keras.KerasTensor) -> keras.KerasTensor:
            forms = {} if free_batch else {"batch_size": x.shape[0], "sparse": x.sparse, "ragged": x.ragged}
            return keras.Input(x.shape[1:], dtype=x.dtype, name=x.name, **forms)

        return keras.tree.map_structure(like, inputs)
    if hasattr(model, "inner_model"):
        return input_specs(model.inner_model(), dtype, free_batch)
    if "input_shape" not in (config := model.get_build_config() or {}):
        raise ValueError(f"The input shape of '{model.name}' is unknown. Call it once on a single batch argument.")
    names = (f"input_{i}" for i in itertools.count())

    def of_shape(shape: Any) -> keras.KerasTensor:
        return keras.Input(shape[1:], None if free_batch else shape[0], dtype=dtype, name=next(names))

    return keras.tree.map_shape_structure(of_shape, config["input_shape"])


def custom_objects(model: keras.Layer) -> dict[str, Any]:
    """Returns the user's own classes and functions that `model` holds, by the names that Keras saves them under."""
    found, seen, pending = {}, set(), [model]
    while pending:
        value = pending.pop()
        if id(value) in seen or not (callable(value) or isinstance(value, keras.Optimizer)):
            continue
        seen.add(id(value))
        named = value if hasattr(value, "__name__") else type(value)
        if not (getattr(named, "__module__", None) or "").startswith(("keras.", "nib_tfp.")):
            found[named.__name__] = named
        if hasattr(value, "get_config") and not isinstance(value, type):
            pending.extend(attributes(value))
    return found


def deserialize_built(config: dict[str, Any]) -> keras.Layer:
    """Returns a layer from its serialized form with its weights in place, which Keras would otherwise put off."""
    layer = keras.saving.deserialize_keras_object(config)
    if not layer.built and config.get("build_config"):
        layer.build_from_config(config["build_config"])
    return layer


@contextlib.contextmanager
def at_most_weights(count: int) -> Iterator[None]:
    """Stops this thread's layers before they allocate more weights, which a short configuration can ask for."""
    thread = threading.current_thread()

    def add_weight(layer: keras.Layer, *args: Any, **kwargs: Any) -> keras.Variable:
        nonlocal count
        shape = kwargs.get("shape", next((arg for arg in args if not isinstance(arg, str)), None))
        count -= math.prod(shape or ()) * (threading.current_thread() is thread)
        if count < 0 and threading.current_thread() is thread:
            raise ValueError("It has more weights than the code")
        return original(layer, *args, **kwargs)

    with _PATCHING:
        original, keras.Layer.add_weight = keras.Layer.add_weight, add_weight
        try:
            yield
        finally:
            keras.Layer.add_weight = original


def activation_name(layer: Any) -> str:
    """Returns the name of a layer's activation, or else of its class, in lower case."""
    layer = layer.inner_model() if hasattr(layer, "inner_model") else layer
    return str(getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__)).lower()


def track_once(archive: keras.export.ExportArchive, model: keras.Model) -> None:
    """Tracks `model` in an export. Keras would store each weight twice: as its own variable, and as TensorFlow's."""
    archive.track(model)
    for name in ("variables", "trainable_variables", "non_trainable_variables"):
        setattr(archive._tf_trackable, name, [variable.value for variable in getattr(model, name)])


def loss_weights(model: keras.Model) -> Any:
    """Returns those of a compiled model. Its public configuration would serialize the loss, and warn of a lambda."""
    return model._compile_config.config.get("loss_weights")


def fixed_batch_size(model: keras.Layer) -> int | None:
    """Returns the only batch size that `model` takes, as a stateful network does, if there is one."""
    return model.inputs[0].shape[0] if getattr(model, "inputs", None) else None


def symbolic(nest: Any) -> Any:
    """Returns `nest` with a symbolic tensor like each of its tensors."""

    def like(value: Any) -> Any:
        if isinstance(value, keras.KerasTensor) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
            return value
        forms = {"sparse": hasattr(value, "dense_shape"), "ragged": hasattr(value, "ragged_rank")}
        return keras.KerasTensor(tuple(value.shape), keras.backend.standardize_dtype(value.dtype), **forms)

    return keras.tree.map_structure(like, nest)
