"""Running one traced graph on the variables of any model of the same form.

TensorFlow takes seconds to trace and compile a step, and never frees it. A search would pay both for each trial.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from nib_tfp import backend

_MOST_GRAPHS = 32


class _Graph(NamedTuple):
    function: Any
    #: For each tensor that it captured, the place of its variable, or None for a constant.
    places: list[int | None]
    variables: list[Any]


_graphs: "collections.OrderedDict[Hashable, _Graph]" = collections.OrderedDict()


def shared(
    form: Hashable,
    step: Callable[[Any], Any],
    variables: Callable[[], list[Any]],
    build: Callable[[Any], Any],
    xla: bool,
) -> Callable[[Any], Any]:
    """Returns `step` for batches of any size, as a graph that all steps of this `form` share.

    `variables` lists all that it reads and writes. `build` makes any that only a first call would.
    """
    tf = backend.tf

    def run(data: Any) -> Any:
        flat = [part for part in tf.nest.flatten(data) if part is not None]
        if not all(isinstance(part, tf.Tensor) and part.shape.rank for part in flat):
            return tf.function(step, jit_compile=xla, autograph=False)(data)
        specs = tf.nest.map_structure(lambda t: t if t is None else tf.TensorSpec([None, *t.shape[1:]], t.dtype), data)
        graph = _graphs.get(key := (form, xla, repr(specs)))
        if graph and len(graph.variables) != len(variables()):
            build(data)
        if not graph or _layout(graph.variables) != _layout(variables()):
            function = tf.function(lambda part: step(part), jit_compile=xla, autograph=False).get_concrete_function(
                specs
            )
            places = {id(variable.value.handle): place for place, variable in enumerate(variables())}
            graph = _Graph(function, [places.get(id(tensor)) for tensor in function.captured_inputs], variables())
            pairs = zip(graph.places, function.captured_inputs, strict=True)
            if not any(place is None and tensor.dtype == tf.resource for place, tensor in pairs):
                _graphs[key] = graph
            if len(_graphs) > _MOST_GRAPHS:
                _graphs.popitem(last=False)
        own, pairs = variables(), zip(graph.places, graph.function.captured_inputs, strict=True)
        return graph.function._call_flat(flat, [t if place is None else own[place].value.handle for place, t in pairs])

    return run


def _layout(variables: list[Any]) -> list[Any]:
    return [(tuple(variable.shape), variable.dtype, variable.trainable) for variable in variables]
