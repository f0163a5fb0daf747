"""What the reader and the training loop need to know of tf.data."""

import operator
from typing import Any

import keras
import numpy as np

from nib_tfp import backend


def is_dataset(data: Any) -> bool:
    """Returns whether `data` is a `tf.data.Dataset`."""
    return hasattr(data, "element_spec") and hasattr(data, "as_numpy_iterator")


def is_repeated(data: Any) -> bool:
    """Returns whether `data` is a `tf.data.Dataset` with `repeat` anywhere in its history."""
    return is_dataset(data) and ("Repeat" in type(data).__name__ or any(map(is_repeated, data._inputs())))


def replicas_of(values: Any) -> tuple[Any, ...] | None:
    """Returns each replica's part of a distributed batch, and None for anything else."""
    return values.values if type(values).__name__ == "PerReplica" else None  # TensorFlow does not export the class.


def in_order(arrays: tuple[Any, ...], order: np.ndarray) -> Any:
    """Returns a stream for `fit` with one batch for each row of indices in `order`."""
    if not backend.ON_TENSORFLOW:
        return (keras.tree.map_structure(operator.itemgetter(rows), arrays) for rows in order)
    tf = backend.tf
    with tf.device("CPU"):
        tensors = tf.nest.map_structure(tf.constant, keras.tree.lists_to_tuples(arrays))
    indices = tf.data.Dataset.from_tensor_slices(order)
    return indices.map(lambda rows: tf.nest.map_structure(lambda t: tf.gather(t, rows), tensors)).prefetch(4)
