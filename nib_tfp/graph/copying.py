"""Independent copies of a user's layers and graphs."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
from keras import ops

from nib_tfp import backend
from nib_tfp.graph import fingerprints, hub, scope, structure
from nib_tfp.messages import raise_if_full


class Borrowed(keras.Model):
    """A copy of a layer that Keras cannot construct again: it owns new variables and runs the original on them."""

    def __init__(self, original: keras.Layer, cause: str) -> None:
        super().__init__(name=original.name, dtype=original.variable_dtype, autocast=False)
        self.original = lambda: original  # A function, so that Keras does not track the original's variables.
        self.cause = cause
        self.supports_masking = original.supports_masking
        for variable in scope.all_state(original):
            self.add_weight(
                shape=variable.shape,
                initializer="zeros",
                dtype=variable.dtype,
                trainable=variable.trainable,
                regularizer=variable.regularizer,
                constraint=variable.constraint,
                aggregation=variable.aggregation,
                name=variable.name,
            ).assign(ops.convert_to_numpy(variable))
        sources = sorted(scope.all_state(original), key=lambda variable: not variable.trainable)
        pairs = list(zip(sources, self.weights, strict=True))
        self.pairs = lambda: pairs
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        bindings = [(source, own.value, own) for source, own in self.pairs()]
        return scope.run_on(self, bindings, lambda: self.original()(inputs, training=training))

    def inner_model(self) -> keras.Layer:
        return self.original()

    def stand_ins(self) -> Iterator[tuple[keras.Layer, list[keras.Variable]]]:
        own = {id(source): copy for source, copy in self.pairs()}
        for owner, weights in structure.owners(self.original()):
            yield owner, [own[id(weight)] for weight in weights]

    def get_config(self) -> dict[str, Any]:
        raise ValueError(
            f"Keras cannot construct '{self.name}' again from its configuration, so it cannot be saved whole. Give "
            f"{type(self.original()).__name__} and its layers a complete `get_config`, and `build_from_config` "
            "if its inputs are not floats; or use `save_weights`. "
            f"Keras said: {self.cause}"
        )


def copy_layer(layer: keras.Layer) -> keras.Layer:
    """Returns a layer that computes what `layer` does and shares no variable with it."""
    if isinstance(layer, Borrowed):
        copy = Borrowed(layer.original(), layer.cause)
    elif isinstance(layer, keras.layers.Lambda) or (not layer.variables and fingerprints.vocabularies(layer)):
        return layer  # Nothing here trains, and its configuration would lose the function's globals or the vocabulary.
    else:
        try:
            copy = _constructed_again(layer)
        except MemoryError:
            raise
        except Exception as error:  # A user's constructor can raise anything.
            raise_if_full(error, Path(tempfile.gettempdir()))
            return Borrowed(layer, str(error)[-400:]) if layer.variables else layer
        # Layers that a constructor creates take the global policy, which may have changed since.
        for source, target in zip(structure.walk(layer), structure.walk(copy), strict=False):
            is_mixed = source.variable_dtype == target.variable_dtype and source.compute_dtype != target.compute_dtype
            if type(source) is type(target) and is_mixed:
                target.dtype_policy = source.dtype_policy
    for source, target in zip(layer.weights, copy.weights, strict=True):
        target.assign(ops.convert_to_numpy(source))  # Through NumPy, or JAX would share the buffer.
        target.trainable = source.trainable
    for normalization in structure.find(copy, keras.layers.Normalization):
        normalization.finalize_state()
    return copy


def _constructed_again(layer: keras.Layer) -> keras.Layer:
    with keras.saving.custom_object_scope(structure.custom_objects(layer)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(layer, keras.Model) and (structure.is_graph(layer) or not structure.is_from_hub(layer)):
            hub.keep_words(layer)
            # Only a file keeps tied layers tied and vocabularies whole. We wrote this one, so it is safe to run.
            with tempfile.TemporaryDirectory() as folder:
                layer.save(path := Path(folder, "copy.keras"))
                copy = keras.saving.load_model(path, compile=False, safe_mode=False)
        else:
            copy = type(layer).from_config(layer.get_config())
            if not copy.built:
                copy.build_from_config(layer.get_build_config())
    if _outline(hub.set_up(copy, hub.setup(layer))) != _outline(layer):
        raise ValueError("The configuration is incomplete.")
    return copy


def _outline(layer: keras.Layer) -> list[Any]:
    """Returns what a faithful copy has in common with `layer`, short of the weights' values."""
    settings = [
        {
            key: value
            for key, value in vars(inner).items()
            if isinstance(value, int | float | str) and key not in _RUN_STATE
        }
        for inner in structure.walk(layer)
        if not type(inner).__module__.startswith(("keras.", "nib_tfp."))
    ]
    public = [{key: value for key, value in found.items() if not key.startswith("_")} for found in settings]
    return [public, [tuple(weight.shape) for weight in layer.weights], list(fingerprints.vocabularies(layer).values())]


_RUN_STATE = (
    "built",
    "compiled",
    "stop_training",
    "stop_evaluating",
    "stop_predicting",
    "steps_per_execution",
    "name",
    "loss",
)


def copy_compilation(source: keras.Model, target: keras.Model) -> None:
    """Compiles `target` as `source` was, with a new optimizer and metrics, where Keras can construct them again."""
    if not source.compiled:
        return
    try:
        with keras.saving.custom_object_scope(structure.custom_objects(source)):
            config = keras.saving.deserialize_keras_object({**source.get_compile_config(), "loss": None})
        # A loss holds no state, and its configuration would lose a closure's values.
        target.compile(**{**config, "loss": source.loss})
    except (TypeError, ValueError, NotImplementedError):
        warnings.warn("Keras cannot copy this optimizer or these metrics. Compile the new model.", stacklevel=3)


def rebuild(
    model: keras.Model,
    replace: Callable[[keras.Layer], keras.Layer],
    kinds: tuple[Any, Any] | None = None,
    policy: str | None = None,
) -> keras.Model:
    """Returns an uncompiled graph like `model` in which `replace(layer)` stands for each layer, in nested graphs too.

    `kinds` are the Sequential and functional classes for the outermost graph. Each graph keeps its dtype policy,
    unless `policy` gives one.
    """
    replacements: dict[int, Any] = {}

    def replaced(node: Any) -> Any:
        if id(node) not in replacements:
            new = graph(node) if structure.is_graph(node) else replace(node) if isinstance(node, keras.Layer) else node
            replacements[id(node)] = unconnected(node) if new is node else new
        return replacements[id(node)]

    def graph(source: keras.Model, sequential: Any = keras.Sequential, functional: Any = keras.Model) -> keras.Model:
        with backend.dtype_policy(policy or source.dtype_policy):
            return graph_now(source, sequential, functional)

    def graph_now(source: keras.Model, sequential: Any, functional: Any) -> keras.Model:
        if isinstance(source, keras.Sequential):
            return sequential(
                [*map(new_input, getattr(source, "inputs", [])), *map(replaced, source.layers)], name=source.name
            )
        plain = keras.Model(source.input, source.output)
        clone = keras.models.clone_model(
            plain, clone_function=replaced, input_tensors=keras.tree.map_structure(new_input, plain.input)
        )
        return functional(clone.input, clone.output, name=source.name)

    def new_input(old: keras.KerasTensor) -> keras.KerasTensor:
        """Keras' own clone would forget that an input is optional."""
        dtype = policy if policy and old.dtype in ("float16", "bfloat16") else old.dtype
        forms = {
            "sparse": old.sparse,
            "ragged": old.ragged,
            "optional": getattr(old._keras_history.operation, "optional", False),
        }
        return keras.Input(batch_shape=old.shape, dtype=dtype, name=old.name, **forms)

    return graph(model, *(kinds or ()))


def unconnected(operation: Any) -> Any:
    """Returns a shallow copy that is in no graph. Keras cannot load two nested graphs that share an operation."""
    twin = object.__new__(type(operation))
    twins = {id(part): unconnected(part) for part in vars(operation).values() if isinstance(part, keras.Layer)}
    vars(twin).update({key: twins.get(id(value), value) for key, value in vars(operation).items()})
    vars(twin).update(_inbound_nodes=[], _outbound_nodes=[])
    if twins:
        vars(twin)["_layers"] = [twins.get(id(layer), layer) for layer in operation._layers]
    return twin
