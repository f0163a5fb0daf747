"""The one reader of all that Keras' `fit` takes. It gives NumPy arrays; sparse and ragged data stay as they are."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from nib_tfp import backend
from nib_tfp.backend import datasets

_REPEATS_FOR_EVER = -1  # tf.data's INFINITE_CARDINALITY
#: A sample of a stream ends after this many batches, even if they hold few examples with weight.
_MOST_BATCHES = 256
#: How many rows of a stream are read, and how many of arrays are sampled, to scale and calibrate a model.
SAMPLE_SIZE = 2048
#: Of large examples, fewer are drawn: enough to hold about this many values, but no fewer than this.
_DRAWN_VALUES, _FEWEST_DRAWN = 2**22, 200
_MOST_BYTES = 4 * 2**30


class Batch(NamedTuple):
    """Inputs, targets and sample weights. Each is an array or a nest of arrays, and the last two may be None."""

    x: Any
    y: Any = None
    weights: Any = None


class Examples:
    """Arrays, DataFrames, tensors or sparse matrices; or a stream of batches, such as tf.data or a generator."""

    def __init__(self, x: Any, y: Any = None, weights: Any = None, class_weight: Any = None) -> None:
        self.source, self.class_weight = x, class_weight
        self.is_stream = is_stream(x)
        if x is None:
            raise ValueError("There are no inputs. Pass `x`: arrays, or a data set of batches.")
        if self.is_stream and (y is not None or weights is not None):
            raise ValueError("A data set holds its own targets and weights, as (x, y) batches. Pass only `x`.")
        self._held = None if self.is_stream else self._batch(x, y, weights)
        if self._held is not None:
            lengths = {a.shape[0] if len(a.shape) else 0 for a in leaves(self._held)}
            if len(lengths) != 1 or 0 in lengths:
                raise ValueError(
                    f"Inputs, targets and weights must have one length, above 0. Received lengths {sorted(lengths)}"
                )

    @property
    def is_endless(self) -> bool:
        if isinstance(self.source, keras.utils.PyDataset):
            return self.source.num_batches is None
        return datasets.is_dataset(self.source) and int(self.source.cardinality()) == _REPEATS_FOR_EVER

    @property
    def is_rereadable(self) -> bool:
        return not isinstance(self.source, Iterator)

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """Yields every row, in order. A stream keeps its own batch size."""
        if self.is_endless:
            raise ValueError(
                "This data set repeats for ever. Pass one that gives each example once: without `.repeat()`, "
                "or with a number of batches."
            )
        if self._held is None:
            return self._stream(self.source)
        return (rows(self._held, slice(i, i + batch_size)) for i in range(0, size(self._held), batch_size))

    def repeated(self) -> Iterator[Batch]:
        """Yields a stream's batches for ever. A generator can be read only once, so its batches are kept."""
        kept: list[Batch] = []
        held = 0
        while self.is_rereadable:
            yield from self._stream(self.source)
            getattr(self.source, "on_epoch_end", lambda: None)()
        for batch in self._stream(self.source):
            held += _bytes(batch)
            kept += [batch] * (held < _MOST_BYTES // 4)
            yield batch
        if held >= _MOST_BYTES // 4:
            raise ValueError("The generator ended, and is too long to keep for another pass. Make it repeat.")
        yield from itertools.cycle(kept)

    def counted(self, batch_size: int) -> Iterator[Batch]:
        """Yields `batches` without the rows that have no weight, which may hold any target."""
        return (batch for batch in map(with_weight, self.batches(batch_size)) if size(batch))

    def whole(self) -> Batch:
        """Returns all rows that have weight."""
        parts, held = [], 0
        for part in self.counted(sys.maxsize):
            parts.append(part)
            held += self.is_stream * _bytes(part)
            if held > _MOST_BYTES or len(parts) > 10**6:
                raise ValueError("This needs all examples in memory, and the data set is too long. Does it repeat?")
        if not parts:
            raise ValueError("The data has no examples, or none with a weight above 0.")
        return join(parts)

    def start(self, examples: int) -> list[Batch]:
        """Returns all rows of arrays, or a stream's first batches. After a generator's, `source` still has them."""
        if self._held is not None:
            return [self._held]
        stream, count = self._iterator(self.source), 0
        seen: list[Any] = []
        taken: list[Batch] = []
        while count < examples and len(seen) < _MOST_BATCHES and (raw := next(stream, None)) is not None:
            seen.append(raw)
            taken += self._stream([raw])
            count += size(with_weight(taken[-1]))
        if not self.is_rereadable:
            self.source = (batch for batch in itertools.chain(seen, stream))
        return taken

    def count(self, start: list[Batch]) -> int | None:
        """Returns the number of rows, given `start`'s batches, if the data tells it without being read."""
        if not self.is_stream:
            return size(start[0])
        try:
            length = None if datasets.is_repeated(self.source) else len(self.source)
        except TypeError:
            return None
        return round(length * np.mean([size(part) for part in start])) if length and start else None

    def sample(self, examples: int) -> Batch | None:
        """Returns about `examples` rows with weight, if there are any: spread over arrays, or a stream's first."""
        return sample(self.start(examples), examples)

    def drawn(self, most_batches: int | None = None) -> list[Batch]:
        """Returns `drawn` of all rows. Of a stream that cannot be read twice or to its end, only the start counts."""
        if not self.is_stream or not self.is_rereadable or (self.is_endless and not most_batches):
            return drawn(self.start(SAMPLE_SIZE)[:most_batches])
        return drawn(itertools.islice(self._stream(self.source), most_batches or 16 * _MOST_BATCHES))

    def _iterator(self, source: Any) -> Iterator[Any]:
        if not isinstance(source, keras.utils.PyDataset):
            return iter(source)
        return (source[i] for i in (itertools.count() if source.num_batches is None else range(source.num_batches)))

    def _stream(self, source: Any) -> Iterator[Batch]:
        for raw in self._iterator(source):
            batch = self._batch(*keras.utils.unpack_x_y_sample_weight(raw))
            if not all(len(array.shape) for array in leaves(batch)):
                raise ValueError("The data set gives single examples. Make it give batches, as with `.batch(32)`.")
            yield batch

    def _batch(self, x: Any, y: Any, weights: Any) -> Batch:
        x, y, weights = _arrays(x), _arrays(y), _arrays(weights)
        if weights is None and isinstance(self.class_weight, Mapping) and isinstance(y, np.ndarray):
            labels = y if y.ndim == 1 else y[..., 0] if y.shape[-1] == 1 else y.argmax(-1)
            weights = np.ones(labels.shape, keras.config.floatx())
            for label, weight in self.class_weight.items():
                weights[np.round(labels) == int(label)] = weight
        if weights is not None and keras.tree.is_nested(y) and not keras.tree.is_nested(weights):
            weights = keras.tree.map_structure(lambda _: weights, y)
        return Batch(x, y, weights)


def is_stream(x: Any) -> bool:
    """Returns whether `x` yields its own batches."""
    is_array = hasattr(x, "shape") or hasattr(x, "__array__") or isinstance(x, list | tuple | Mapping | str)
    return isinstance(x, keras.utils.PyDataset) or (isinstance(x, Iterable) and not is_array)


def leaves(nest: Any) -> list[Any]:
    """Returns the arrays in `nest`."""
    return [array for array in keras.tree.flatten(nest) if array is not None]


def size(nest: Any) -> int:
    """Returns the number of examples in a batch."""
    return int(leaves(nest)[0].shape[0])


def rows(nest: Any, index: Any) -> Any:
    """Returns `array[index]` for each array in `nest`."""

    def take(array: Any) -> Any:
        if _is_ragged(array) and not isinstance(index, slice):
            return backend.tf.gather(array, index)
        return None if array is None else array[index]

    return keras.tree.map_structure(take, nest)


def join(parts: list[Any]) -> Any:
    """Returns several batches as one."""

    def joined(*arrays: Any) -> Any:
        if _is_sparse(arrays[0]):
            return sys.modules["scipy.sparse"].vstack(arrays, "csr")
        if _is_ragged(arrays[0]):
            return backend.tf.concat(arrays, 0)
        return None if arrays[0] is None else np.concatenate(arrays)

    return parts[0] if len(parts) == 1 else keras.tree.map_structure(joined, *parts)


def with_weight(batch: Batch) -> Batch:
    """Returns the rows of `batch` that have weight for some output."""
    weights = keras.tree.flatten(batch.weights)
    if any(part is None for part in weights) or not size(batch):
        return batch
    counts = np.any([part.reshape(len(part), -1).any(1) for part in weights], axis=0)
    return batch if counts.all() else rows(batch, np.flatnonzero(counts))


def sample(parts: list[Batch], examples: int) -> Batch | None:
    """Returns about `examples` rows with weight, evenly spread over `parts`, or None if there are none."""
    parts = [part for part in map(with_weight, parts) if size(part)]
    # Batches that are padded to different lengths cannot be joined.
    shapes = [[array.shape[1:] for array in leaves(part)] for part in parts]
    if not (parts := [part for part, shape in zip(parts, shapes, strict=True) if shape == shapes[0]]):
        return None
    whole = join(parts)
    return rows(whole, slice(None, None, max(1, size(whole) // examples)))


def drawn(parts: Iterable[Batch]) -> list[Batch]:
    """Returns a copy of a seeded random sample of the rows with weight, in order, as one batch for each shape."""
    random, most = np.random.default_rng(0), SAMPLE_SIZE
    kept: list[tuple[np.ndarray, Batch]] = []

    def thinned() -> list[tuple[np.ndarray, Batch]]:
        limit = np.sort(np.concatenate([np.zeros(0), *(keys for keys, _ in kept)]))[:most].max(initial=0)
        return [
            (keys[chosen], rows(part, chosen)) for keys, part in kept if len(chosen := np.flatnonzero(keys <= limit))
        ]

    for part in filter(size, map(with_weight, parts)):
        values = sum(math.prod(length or 1 for length in array.shape[1:]) for array in leaves(part))
        most = min(most, max(_FEWEST_DRAWN, _DRAWN_VALUES // values))
        kept.append((random.random(size(part)), part))
        kept = thinned() if sum(len(keys) for keys, _ in kept) > 2 * most else kept
    shapes: dict[str, list[Batch]] = {}
    for _, part in thinned():
        shapes.setdefault(repr([array.shape[1:] for array in leaves(part)]), []).append(part)
    return [join(alike) for alike in shapes.values()]


def place(row: int, rest: list[int]) -> str:
    """Returns an entry's position in words."""
    within = "" if not rest else f", column {rest[0]}" if len(rest) == 1 else f", position {tuple(rest)}"
    return f"row {row}{within}, counting from 0"


def is_dense(nest: Any) -> bool:
    """Returns whether `nest` holds only plain arrays of numbers, which is all that XLA takes."""
    return all(isinstance(array, np.ndarray) and array.dtype.kind not in "OSUMm" for array in leaves(nest))


def dense(nest: Any) -> Any:
    """Returns `nest` with its sparse matrices filled in."""
    return keras.tree.map_structure(lambda array: array.toarray() if _is_sparse(array) else array, nest)


def as_tensors(nest: Any) -> Any:
    """Returns a batch as the backend's tensors."""

    def convert(array: Any) -> Any:
        if array is None or _is_ragged(array):
            return array
        if _is_sparse(array) and backend.ON_TENSORFLOW:
            entries = array.tocoo()
            return backend.tf.sparse.reorder(
                backend.tf.SparseTensor(np.stack([entries.row, entries.col], 1), entries.data, entries.shape)
            )
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            return backend.tf.constant(array)
        return keras.ops.convert_to_tensor(dense(array))

    return keras.tree.map_structure(convert, nest)


def _bytes(nest: Any) -> int:
    return sum(getattr(array, "nbytes", 0) for array in leaves(nest))


def _arrays(nest: Any) -> Any:
    if isinstance(nest, list | tuple) and all(map(np.isscalar, keras.tree.flatten(nest)[:1])):
        return np.asarray(nest)  # A list of numbers is one array, not many inputs.
    return keras.tree.map_structure(_array, nest)


def _array(values: Any) -> Any:
    if values is None or _is_ragged(values):
        return values
    if hasattr(values, "iloc"):
        return _from_pandas(values if values.ndim == 2 else values.to_frame())
    if _is_sparse(values):
        return values.tocsr()
    if hasattr(values, "detach"):  # PyTorch
        return values.detach().cpu().numpy()
    if hasattr(values, "todense"):  # JAX
        return np.asarray(values.todense())
    if (tf := sys.modules.get("tensorflow")) and isinstance(values, tf.SparseTensor):
        from scipy import sparse

        if len(values.shape) != 2:
            return tf.sparse.to_dense(tf.sparse.reorder(values)).numpy()
        return sparse.csr_matrix((values.values.numpy(), values.indices.numpy().T), tuple(values.dense_shape.numpy()))
    if parts := datasets.replicas_of(values):
        return join([_array(part) for part in parts])
    return np.asarray(values)


def _from_pandas(frame: Any) -> np.ndarray:
    """Columns of several numeric types, as `get_dummies` makes them, would otherwise become objects."""
    array = frame.to_numpy()
    if array.dtype == object and all(dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy(keras.config.floatx(), na_value=np.nan)
    return array


def _is_sparse(array: Any) -> bool:
    return hasattr(array, "tocsr") and not hasattr(array, "iloc")


def _is_ragged(array: Any) -> bool:
    return hasattr(array, "ragged_rank") and not hasattr(array, "iloc")
