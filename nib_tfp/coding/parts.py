"""A model's tensors, in the order of a code, and how each is to be stored."""

import dataclasses
import math

import keras
import numpy as np
from keras import ops

from nib_tfp import likelihoods
from nib_tfp.coding import budget, stream
from nib_tfp.coding.stream import BASE, ONE, ZERO, Entry, Stream
from nib_tfp.coding.trellis import MOST_RATE
from nib_tfp.graph import edges, fingerprints, structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.affine import AFFINE
from nib_tfp.layers.noise.rates import Rates
from nib_tfp.layers.noise.weight import DECLARED, NoisyWeight
from nib_tfp.layers.noisy import noisy_weights

#: A float32's sign and exponent. The widths below add digits to these.
_NO_DIGITS = 9
#: A moving variance is kept to 3%, a moving mean to under 1% of its standard deviation, and an offset to 1 in 30,000.
_VARIANCE_WIDTH, _MEAN_DIGITS, _OFFSET_WIDTH = 13, 7, 24


@dataclasses.dataclass(eq=False)
class Part:
    """One tensor of a model."""

    owner: keras.Layer
    variable: keras.Variable
    #: As the network uses it: for a noisy tensor, the mean.
    values: np.ndarray
    noisy: NoisyWeight | None
    #: Its values in the declared base, if it has any there.
    base: np.ndarray | None = None
    #: Whether it belongs to a regression's last layer, and so is in the units of the targets.
    is_scaled: bool = False

    @property
    def name(self) -> str:
        return f"{self.owner.name}/{self.variable.name}"

    @property
    def is_moving(self) -> bool:
        return self.variable.name in ("moving_mean", "moving_variance")

    @property
    def trains(self) -> bool:
        return self.variable.trainable or (self.is_moving and self.owner.trainable)

    def centre(self, entry: Entry) -> np.ndarray:
        return self.base if self.base is not None and entry.centre == BASE else np.array(entry.centre, np.float32)

    def change(self, entry: Entry) -> np.ndarray:
        """Returns the flat values that a trellis code is to stand for."""
        return np.ravel((self.values - self.centre(entry)) / (1 if entry.gains is None else entry.gains))


def variables(model: keras.Layer) -> list[tuple[keras.Layer, keras.Variable]]:
    """Returns each tensor with its layer. A noisy model and its stock copy have the same order."""
    owners = [(owner, weights) for owner, weights in structure.owners(model) if not isinstance(owner, Noisy | Rates)]
    return list({id(weight): (owner, weight) for owner, weights in owners for weight in weights}.values())


def read(model: keras.Model, pretrained: bool) -> list[Part]:
    """Returns the tensors of `model`. With `pretrained`, its base is what a noisy one declared, or all of it."""
    noisy = {id(weight.variable): weight for weight in noisy_weights(model)}
    declared = {fingerprint for layer in structure.find(model, Noisy) for fingerprint in layer.declared}
    parts, scaled = [], _scaled(model)
    for owner, variable in variables(model):
        weight = noisy.get(id(variable))
        part = Part(owner, variable, _numpy(weight.value() if weight else variable), weight)
        part.is_scaled = id(variable) in scaled
        if pretrained and weight:
            part.base = _numpy(weight.centre) if weight.origin == DECLARED else None
        elif pretrained:
            state = [owner.mean, owner.variance] if isinstance(owner, keras.layers.Normalization) else variable
            part.base = part.values if not noisy or fingerprints.digest(state) in declared else None
        if not np.isfinite(part.values).all():
            raise ValueError(f"{part.name} holds NaN or an infinite value. Train the model again, at a lower rate.")
        parts.append(part)
    return parts


def entry_for(part: Part, moves: bool) -> Entry:
    """Returns how `part` is stored, with room for it; or only its centre, if it `moves` and is to share bits."""
    values, name = part.values, part.variable.name
    is_gain = values.size and np.mean(values, dtype=float) > 0.5 and np.mean(np.abs(values - 1.0)) < 0.5
    entry = Entry(values.shape, BASE if part.base is not None else ONE if is_gain else ZERO)
    if not values.size or not (moves or np.any(values != part.centre(entry))):
        return entry
    is_weight = part.variable.trainable or not (
        part.owner.trainable or isinstance(part.owner, keras.layers.Normalization)
    )
    if values.dtype.kind != "f":
        entry = Entry(
            values.shape, width=min(64, max(map(abs, values.ravel().tolist())).bit_length() + 1), is_whole=True
        )
    elif part.is_moving:
        entry = Entry(
            values.shape, width=_VARIANCE_WIDTH if name == "moving_variance" else 32 if moves else mean_width(part)
        )
    elif not is_weight or (part.is_scaled and name == "bias" and entry.centre != BASE):
        entry = Entry(values.shape, width=_OFFSET_WIDTH if is_weight else 32)
    elif part.is_scaled and stream.takes_gains(values.shape):
        sizes = column_sizes(values)
        entry.gains = stream.rounded_gains(sizes / sizes.max()) if sizes.max() > 3 * sizes.min() else None
    if entry.width:
        entry.set_numbers(values)
    elif not moves:
        budget.reserve(entry, MOST_RATE * values.size)
    return entry


def encode(code: Stream, entry: Entry, part: Part) -> None:
    """Fills the room of a trellis code with the tensor as it is."""
    trellis, change = code.trellis(entry), part.change(entry)
    entry.set_scale(trellis.scale_for(size_of(change)))
    entry.lanes(trellis)[:] = trellis.encode(change / entry.scale)


def size_of(values: np.ndarray) -> float:
    """Returns the root mean square."""
    return math.sqrt(np.mean(np.square(values), dtype=float))


def column_sizes(kernel: np.ndarray) -> np.ndarray:
    return np.array([size_of(column) + 1e-30 for column in np.moveaxis(kernel, -1, 0)])


def bases(tensors: list[Part]) -> list[np.ndarray]:
    """Returns each tensor's base, or zeros."""
    return [np.zeros_like(part.values) if part.base is None else part.base for part in tensors]


def mean_width(part: Part) -> int:
    """Returns the bits that each of a moving mean's values needs, beside the present variance."""
    variance = _numpy(part.owner.moving_variance) if hasattr(part.owner, "moving_variance") else 0
    ratio = np.max(np.abs(_numpy(part.variable)) / np.sqrt(variance + getattr(part.owner, "epsilon", 0) + 1e-30))
    return min(32, _NO_DIGITS + _MEAN_DIGITS + math.ceil(math.log2(max(ratio, 1))))


def _scaled(model: keras.Model) -> set[int]:
    """Returns the `id` of each tensor of a last layer with few units, unless the model is a classifier."""
    if all(isinstance(kind, likelihoods.Classifier) for kind in likelihoods.of(model)):
        return set()
    heads = [
        variables(head)
        for head in (edges.heads(model) if structure.is_graph(model) else [model])
        if hasattr(head, "weights")
    ]
    last = [v for head in heads for owner, v in head if owner is head[-1][0] and type(owner) in AFFINE]
    return {id(variable) for variable in last if variable.shape[-1] <= stream.MOST_GAINS}


def _numpy(tensor: object) -> np.ndarray:
    values = np.asarray(ops.convert_to_numpy(tensor))
    return values if values.dtype.kind in "biu" else values.astype(np.float32, copy=False)
