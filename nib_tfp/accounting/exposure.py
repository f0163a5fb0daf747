"""The one check of what may have seen the data without noise in between.

It takes the state that Keras lists, and adds whatever else a traced call reads while the noisy values are held fixed.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp import batches
from nib_tfp.backend import tracing
from nib_tfp.graph import hub, structure
from nib_tfp.graph.fingerprints import ADAPTED, digest, vocabularies
from nib_tfp.layers.noise import stochastic
from nib_tfp.layers.noise.rates import Rates
from nib_tfp.layers.noise.weight import TRAINED
from nib_tfp.layers.noisy import Noisy, noisy_weights
from nib_tfp.messages import cause, some

TRAINABLE, FROZEN, MOVING, PREPROCESSING = "trainable", "frozen", "moving statistic", "adapted preprocessing"
BYPASSED, OUTSIDE, CONSTANT, UNSEEN = "read without its noise", "outside the model", "constant", "cannot be traced"
#: What a user can declare to come from other data.
DECLARABLE = (FROZEN, MOVING, PREPROCESSING, OUTSIDE, CONSTANT)
#: A constant with no more entries than these is a setting, such as the means of the colours, a shape or a padding.
_MOST_FRACTIONS, _MOST_INTEGERS = 4, 16
#: More different fractions than this, among all such settings, are a model that was written out in code.
_MOST_SETTINGS = 32


class Item(NamedTuple):
    """Something that the outputs can depend on and that no noise covers."""

    name: str
    kind: str
    #: Changes with the values. None for what has no values to show, which can therefore not be declared.
    fingerprint: str | None
    identity: int | None = None


@dataclasses.dataclass(frozen=True)
class Exposure:
    """What stands between a model and a guarantee."""

    unprotected: list[Item]
    #: What has no noise either, but came from other data by the user's word, and has not changed since.
    declared: list[Item]
    #: The noisy tensors whose prior is centred on trained values, of which nobody said that they came from other data.
    trained_centres: list[str]

    def require_none(self, allowed: Collection[str] = ()) -> None:
        """Raises an error that names what may have seen the examples, other than items of the `allowed` kinds."""
        if self.trained_centres:
            raise ValueError(
                f"The prior of {some(self.trained_centres)} is centred on trained weights, which may have seen these "
                "examples. If they came from other data, convert the plain model (or nib_tfp.strip of a noisy one) "
                "with pretrained=True. Otherwise start from fresh weights."
            )
        if items := [item for item in self.unprotected if item.kind not in allowed]:
            remedies = dict.fromkeys(_REMEDIES[item.kind] for item in items)
            raise ValueError(
                f"No noise covers {some([f'{item.name} ({item.kind})' for item in items])}, which may have learned "
                f"from these examples. {' '.join(remedies)}"
            )


_REMEDIES = {
    TRAINABLE: "Make every trained layer noisy.",
    MOVING: "Use LayerNormalization for BatchNormalization.",
    BYPASSED: "To share weights, build the plain model and convert all of it with nib_tfp.bottleneck.",
    UNSEEN: "Write the call in keras.ops, without calls back into Python.",
    **dict.fromkeys(
        (FROZEN, PREPROCESSING, OUTSIDE, CONSTANT),
        "What came from other data, or from none, must be frozen, and declared with pretrained=True.",
    ),
}


def check(model: keras.Layer, inputs: Any = None, known: Collection[np.ndarray] = ()) -> Exposure:
    """Returns the exposure of `model`, on a batch like `inputs`. The constants in `known` are accounted for."""
    declared = {fingerprint for layer in structure.find(model, Noisy) for fingerprint in layer.declared}
    items = [*_listed(model), *read(model, inputs, known)]
    stands = [item.fingerprint in declared and item.kind in DECLARABLE for item in items]
    return Exposure(
        [item for item, is_declared in zip(items, stands, strict=True) if not is_declared],
        [item for item, is_declared in zip(items, stands, strict=True) if is_declared],
        [weight.name for weight in noisy_weights(model) if weight.origin == TRAINED],
    )


def read(model: keras.Layer, inputs: Any = None, known: Collection[np.ndarray] = ()) -> list[Item]:
    """Returns what a call reads other than noisy values and the state that Keras lists as having no noise."""
    try:
        found = _trace(model, inputs)
    except Exception as error:  # A user's call can raise anything.
        return [Item(f"{model.name}: {cause(error)}", UNSEEN, None)]
    layers = list(structure.walk(model))
    noisy = {id(weight.variable): weight.name for weight in noisy_weights(model)}
    for wrapper in structure.find(model, Noisy):
        noisy |= {id(weight): f"{wrapper.name}/{weight.name}" for weight in structure.own_weights(wrapper)}
    bypassed = {key: noisy[id(v)] for v in model.weights if id(v) in noisy for key in tracing.identities(v)}
    # Weights without noise are listed already, and seeds hold no data.
    plain = {key for variable in model.variables for key in tracing.identities(variable)} - set(bypassed)
    adapted = [part for layer in layers if isinstance(layer, ADAPTED) for part in _held(layer)]
    plain |= {id(part.resource_handle) for part in adapted if hasattr(part, "resource_handle")}
    known = [*known, *(part for part in adapted if isinstance(part, np.ndarray))]
    known += [values for layer in layers for values in getattr(layer, "stored_numbers", ())]
    accounted, names = {_rounded(values) for values in known}, {layer.name for layer in layers}
    items: dict[tuple[str, str | None], Item] = {}
    settings: set[float] = set()
    tokenizing = {layer.name for layer in hub.preprocessors(model) if hub.words(layer)}  # Listed by their words.
    for scope, value, identity, variable in found:
        if identity in plain or _innermost(scope, tokenizing):
            continue
        reader = _innermost(scope, names) or model.name
        if value is None:
            item = Item(f"{reader}/Python code or a table", UNSEEN, None)
        elif identity in bypassed:
            item = Item(bypassed[identity], BYPASSED, digest(value))
        elif variable:
            item = Item(f"{reader}/{variable}", OUTSIDE, digest(value), identity)
        elif _rounded(value) in accounted:
            continue
        elif _is_setting(value):
            settings.update([v for v in np.unique(value).tolist() if v % 1 > 0] if value.dtype.kind == "f" else ())
            continue
        else:
            item = Item(f"{reader}/array of shape {value.shape}", CONSTANT, digest(value), identity)
        items[item.name, item.fingerprint] = item
    many = Item(f"{model.name}/{len(settings)} single numbers", CONSTANT, digest(np.array(sorted(settings), "float32")))
    return [*items.values(), *[many] * (len(settings) > _MOST_SETTINGS)]


def _listed(model: keras.Layer) -> Iterator[Item]:
    covered = {id(weight.variable) for weight in noisy_weights(model)}
    yield from (Item(name, PREPROCESSING, fingerprint) for name, fingerprint in vocabularies(model).items())
    for owner, weights in structure.owners(model):
        if isinstance(owner, keras.layers.Normalization):
            yield Item(owner.name, PREPROCESSING, digest([owner.mean, owner.variance]))
        elif not isinstance(owner, Noisy | Rates):
            for weight in (weight for weight in weights if id(weight) not in covered):
                kind = MOVING if weight.name.startswith("moving_") else TRAINABLE if weight.trainable else FROZEN
                yield Item(f"{owner.name}/{weight.name}", kind, digest(weight))


def _trace(model: keras.Layer, inputs: Any) -> list[tracing.Read]:
    def attempt(nest: Any) -> list[tracing.Read]:
        def call(*tensors: Any) -> Any:
            given = iter(tensors)
            filled = [None if spec is None else next(given) for spec in keras.tree.flatten(nest)]
            # The scope keeps the trace from changing the model's state.
            with keras.StatelessScope(), stochastic.pinned(structure.find(model, Noisy)):
                return batches.leaves(model(keras.tree.pack_sequence_as(nest, filled), training=False))

        return tracing.reads(call, batches.leaves(nest))

    if inputs is not None:
        return attempt(structure.symbolic(batches.as_tensors(inputs)))
    if (last := getattr(model, "_last_inputs", None)) is not None:
        return attempt(last)
    errors = []
    for dtype in ("float32", "int32", "string"):  # A subclassed model keeps only the shapes of its inputs.
        try:
            return attempt(structure.input_specs(model, dtype, free_batch=False))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _rounded(values: np.ndarray) -> bytes:
    return values.astype("float32").tobytes() if values.dtype.kind not in "OSU" else b"text"


def _is_setting(values: np.ndarray) -> bool:
    if values.size <= (_MOST_INTEGERS if values.dtype.kind in "biu" else _MOST_FRACTIONS):
        return True
    return bool(np.all(values == values.flat[0])) or np.array_equal(values.ravel(), np.arange(values.size))


def _innermost(scope: str, names: set[str]) -> str | None:
    """Returns the last of a scope's parts that names one of the model's layers. TensorFlow numbers repeated parts."""
    parts = [name for part in scope.split("/") for name in (part, re.sub(r"_\d+$", "", part))]
    return next((name for name in reversed(parts) if name in names), None)


def _held(layer: keras.Layer) -> Iterator[Any]:
    """Yields the tables and arrays of a preprocessing layer, whose state is listed already."""
    for value in (getattr(layer, name, None) for name in ("lookup_table", "idf_weights_const", "mean", "variance")):
        yield ops.convert_to_numpy(value) if ops.is_tensor(value) else value
    yield np.array(getattr(layer, "bin_boundaries", None) or [])
