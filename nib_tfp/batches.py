"""Reading arrays, tf.data and other sources of batches in one way."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from nib_tfp import backend

_REPEATS_FOR_EVER = -1  # tf.data's INFINITE_CARDINALITY


def is_stream(x: Any) -> bool:
    """Returns whether `x` yields its own batches."""
    return backend.is_dataset(x) or isinstance(x, Iterator | keras.utils.PyDataset) or hasattr(x, "batch_sampler")


def is_readable(x: Any) -> bool:
    """Returns whether `x` is dense data that lies on this machine, unlike a distributed, sparse or ragged source."""
    parts = keras.tree.flatten(getattr(x, "element_spec", x))
    kinds = " ".join(str(type(part)).lower() for part in [x, *parts[:64]])
    return x is not None and not any(word in kinds for word in ("distribute", "sparse", "ragged"))


def require_finite(x: Any) -> None:
    if backend.is_dataset(x) and int(x.cardinality()) == _REPEATS_FOR_EVER:
        raise ValueError("This data set repeats for ever. Pass it without `.repeat()`, so each example comes once.")


def batches(x: Any, y: Any, batch_size: int) -> Iterator[tuple[Any, Any]]:
    """Yields `(inputs, targets)`, with None for targets that are not given. A stream keeps its own batch size."""
    if is_stream(x):
        if y is not None:
            raise ValueError("A data set holds its own targets, as (x, y) batches. Leave out `y`.")
        for batch in (x[i] for i in range(len(x))) if isinstance(x, keras.utils.PyDataset) else x:
            yield keras.utils.unpack_x_y_sample_weight(batch)[:2] if isinstance(batch, tuple) else (batch, None)
        return
    x, y = _arrays(x), _arrays(y)
    lengths = {len(array) for array in keras.tree.flatten((x, y)) if array is not None}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"Inputs and targets must have one length, above 0. Received lengths {sorted(lengths)}")
    for start in range(0, lengths.pop(), batch_size):
        yield rows((x, y), slice(start, start + batch_size))


def rows(nest: Any, index: Any) -> Any:
    """Returns `array[index]` for each array in `nest`."""
    return keras.tree.map_structure(lambda array: None if array is None else array[index], nest)


def size(nest: Any) -> int:
    """Returns the number of examples in a batch."""
    return int(keras.tree.flatten(nest)[0].shape[0])


def sample(x: Any, y: Any, examples: int) -> tuple[Any, Any]:
    """Returns about `examples` of the data as arrays: spread evenly over arrays, or the start of a stream."""
    if not is_stream(x):
        x, y = next(batches(x, y, 2**62))
        return rows((x, y), slice(None, None, max(1, size(x) // examples)))
    taken, count = [], 0
    for batch in batches(x, y, examples):
        taken.append(_arrays(batch))
        count += size(batch)
        shapes = [[a.shape[1:] for a in keras.tree.flatten(b) if a is not None] for b in (taken[0], taken[-1])]
        if shapes[0] != shapes[1]:  # Batches padded to different lengths cannot be joined.
            taken.pop()
        if count >= examples:
            break
    return keras.tree.map_structure(lambda *parts: None if parts[0] is None else np.concatenate(parts), *taken)


def as_tensors(x: Any) -> Any:
    """Returns a batch of inputs as the backend's tensors."""

    def convert(array: Any) -> Any:
        is_text = isinstance(array, np.ndarray) and array.dtype.kind in "OSU"
        return backend.tf.constant(array) if is_text else keras.ops.convert_to_tensor(array)

    return keras.tree.map_structure(convert, x)


def _arrays(nest: Any) -> Any:
    if isinstance(nest, list) and not any(
        np.ndim(part) and hasattr(part, "shape") for part in keras.tree.flatten(nest)[:1]
    ):
        return np.asarray(nest)  # A list of numbers is one array, not many inputs.
    return keras.tree.map_structure(lambda array: None if array is None else np.asarray(array), nest)
