"""A keras-hub task as an ordinary graph that starts with its preprocessor, and back again."""

from typing import Any

import keras

from nib_tfp.graph import copying, hub, structure


def is_task(model: Any) -> bool:
    return isinstance(model, keras.Model) and structure.is_from_hub(model) and hasattr(model, "preprocessor")


def unfolded(model: Any) -> Any:
    """Returns a graph on the weights of a task, whose call takes what the task's `predict` does. Other models stay."""
    if not is_task(model):
        return model
    inputs = prepared = structure.input_specs(model)
    if model.preprocessor is not None:
        is_text = bool(hub.words(model.preprocessor))
        inputs = (
            keras.Input((), dtype="string", name="text") if is_text else keras.Input((None, None, 3), name="images")
        )
        if not model.preprocessor.built:  # A twin's `build` would set up the original.
            model.preprocessor.build(inputs.shape)
        hub.keep_words(preprocessor := copying.unconnected(model.preprocessor))
        try:
            prepared = preprocessor(inputs)
            keras.tree.assert_same_structure(keras.tree.flatten(prepared), keras.tree.flatten(model.input))
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"The preprocessor of {type(model).__name__} takes more than one text or image, or makes the targets "
                "too. Set `task.preprocessor = None`, and apply it to the data yourself."
            ) from error

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras' resizing layers default to training=True, which would hold for the rest of a call that states nothing.
        return operation(*args, **kwargs | ({"training": False} if isinstance(operation, keras.Model) else {}))

    graph = keras.Model(inputs, model._run_through_graph(prepared, call_fn=call), name=model.name)
    copying.copy_compilation(model, graph)
    return graph


def description(task: keras.Model) -> dict[str, Any]:
    """Returns what `folded` needs beside the graph."""
    config = {key: value for key, value in task.get_config().items() if key not in ("backbone", "preprocessor")}
    return {"kind": keras.saving.get_registered_name(type(task)), "config": keras.saving.serialize_keras_object(config)}


def part(graph: keras.Model, name: str) -> Any:
    """Returns the "backbone" or the "preprocessor" of an unfolded task, or its noisy wrapper."""
    layers = [layer for layer in graph.layers if structure.is_from_hub(getattr(layer, "layer", layer))]
    kind = "Backbone" if name == "backbone" else "Preprocessor"
    return next((one for one in layers if kind in [c.__name__ for c in type(getattr(one, "layer", one)).__mro__]), None)


def folded(graph: keras.Model, about: dict[str, Any]) -> keras.Model:
    """Returns the task that the stock `graph` is, with the class and the settings of its `description`."""
    kind, parts = keras.saving.get_registered_object(about["kind"]), ("backbone", "preprocessor")
    if kind is None or not all(map(structure.is_from_hub, filter(None, (part(graph, name) for name in parts)))):
        return graph
    config = keras.saving.deserialize_keras_object(about["config"])
    task = kind.from_config({**config, **{name: part(graph, name) for name in parts}})
    for source, target in zip(*([layer for layer in m.layers if layer.weights] for m in (graph, task)), strict=True):
        if source is not target:
            target.set_weights(source.get_weights())
            target.trainable = source.trainable
    return task
