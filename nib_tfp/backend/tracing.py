"""What a function really reads, from the graph that the backend traces for it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from nib_tfp import backend


class Read(NamedTuple):
    """Something other than its arguments on which a function's outputs depend."""

    #: The names of the layers around the read, outermost first.
    scope: str
    #: None for what has no value to show: a call back into Python, or a resource such as a lookup table.
    value: np.ndarray | None
    #: The `id` of the backend's own object, which `identities` gives for a Keras variable.
    identity: int | None = None
    #: The name of a variable, where the backend tells variables from constants.
    variable: str | None = None


def reads(function: Callable[..., Any], specs: list[Any]) -> list[Read]:
    """Returns the reads of `function`, for arguments with the shapes and types of `specs`."""
    tracers = {"tensorflow": _in_tensorflow, "jax": _in_jax, "torch": _in_torch}
    return list(tracers[keras.backend.backend()](function, specs))


def identities(variable: keras.Variable) -> set[int]:
    """Returns what `Read.identity` can be when `variable` is read."""
    value = variable.value
    return {id(part.handle) for part in getattr(value, "values", [value])} if backend.ON_TENSORFLOW else {id(value)}


def _in_tensorflow(function: Callable[..., Any], specs: list[Any]) -> Iterator[Read]:
    tf = backend.tf

    def signature(spec: Any) -> Any:
        kind = tf.SparseTensorSpec if spec.sparse else tf.RaggedTensorSpec if spec.ragged else tf.TensorSpec
        return kind(spec.shape, spec.dtype)

    # A new function each time, or TensorFlow would warn of retracing.
    traced = tf.function(lambda *tensors: function(*tensors), autograph=False).get_concrete_function(
        *map(signature, specs)
    )
    captures = {inner.name: outer for outer, inner in traced.graph.captures}
    variables = {id(part.handle): part for whole in traced.variables for part in getattr(whole, "values", [whole])}
    library = {body.signature.name: body for body in traced.graph.as_graph_def().library.function}

    def inside(node: Any, scope: str) -> Iterator[Read]:
        if node.op == "Const":
            yield Read(scope, tf.make_ndarray(node.attr["value"].tensor))
        for values in (attribute.list.f for attribute in node.attr.values() if attribute.list.f):
            yield Read(scope, np.array(values, "float32"))
        if "PyFunc" in node.op or node.op.startswith("ReadFile"):
            yield Read(scope, None)
        called = [
            node.op,
            *(f.name for attribute in node.attr.values() for f in (attribute.func, *attribute.list.func)),
        ]
        for body in filter(None, (library.pop(name, None) for name in called)):
            for inner in body.node_def:
                yield from inside(inner, f"{scope}/{inner.name}")

    seen, pending = set(), [(tensor, "") for tensor in traced.outputs]
    while pending:
        tensor, reader = pending.pop()
        if tensor.op.name in seen:
            continue
        seen.add(tensor.op.name)
        pending += [(source, tensor.op.name) for source in tensor.op.inputs]
        if (outer := captures.get(tensor.name)) is None:
            yield from inside(tensor.op.node_def, tensor.op.name)
        elif (variable := variables.get(id(outer))) is not None:
            yield Read(reader, np.asarray(variable.numpy()), id(outer), variable.name.removesuffix(":0"))
        else:
            yield Read(reader, None if outer.dtype in (tf.resource, tf.variant) else np.asarray(outer), id(outer))


def _in_jax(function: Callable[..., Any], specs: list[Any]) -> Iterator[Read]:
    import jax

    def search(program: Any, constants: Any, outer: str) -> Iterator[Read]:
        held = dict(zip(map(id, program.constvars), constants, strict=False))
        needed = {id(output) for output in program.outvars}
        for step in reversed(program.eqns):
            if needed.isdisjoint(map(id, step.outvars)):
                continue
            needed.update(map(id, step.invars))
            scope = f"{outer}/{step.source_info.name_stack}"
            if "callback" in step.primitive.name:
                yield Read(scope, None)
            for value in (held.get(id(source), getattr(source, "val", None)) for source in step.invars):
                if value is not None and not jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
                    yield Read(scope, np.asarray(value), id(value))
            for inner in jax.tree.leaves(step.params):
                if hasattr(inner, "eqns"):
                    yield from search(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), scope)

    traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(_whole(spec), spec.dtype) for spec in specs))
    yield from search(traced.jaxpr, traced.consts, "")


def _in_torch(function: Callable[..., Any], specs: list[Any]) -> Iterator[Read]:
    from torch.fx.experimental.proxy_tensor import make_fx

    # The inputs have no values, so code that leaves PyTorch with them fails, and is not taken for a constant.
    tracer = make_fx(lambda tensors: function(*tensors), tracing_mode="fake", _allow_non_fake_inputs=True)
    traced = tracer([keras.ops.zeros(_whole(spec), spec.dtype) for spec in specs])
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if node.op == "get_attr" and node.users:
            yield Read("", keras.ops.convert_to_numpy(value := getattr(traced, node.target)), id(value))
        yield from (Read("", np.array(part)) for part in node.args if isinstance(part, float))


def _whole(spec: Any) -> list[int]:
    """Any size shows the same reads, if it is large enough for a network's strides."""
    return [size or (224 if axis else 2) for axis, size in enumerate(spec.shape)]
