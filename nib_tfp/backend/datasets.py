"""What the reader and the training loop need to know of tf.data."""

import operator
from collections.abc import Callable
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


def in_order(arrays: tuple[Any, ...], order: np.ndarray, prepare: Callable[[Any], Any] | None = None) -> Any:
    """Returns a stream for `fit` with one batch for each row of indices in `order`. Its inputs pass `prepare`."""

    def prepared(batch: tuple[Any, ...]) -> tuple[Any, ...]:
        return (prepare(batch[0]), *batch[1:]) if prepare else batch

    if not backend.ON_TENSORFLOW:
        return (prepared(keras.tree.map_structure(operator.itemgetter(rows), arrays)) for rows in order)
    tf, options = backend.tf, backend.tf.data.Options()
    options.autotune.enabled = False  # Its thread can keep `fit` from returning for seconds.
    with tf.device("CPU"):
        tensors = tf.nest.map_structure(tf.constant, keras.tree.lists_to_tuples(arrays))

    @tf.autograph.experimental.do_not_convert
    def batch_of(rows: Any) -> tuple[Any, ...]:
        return prepared(tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), tensors))

    return tf.data.Dataset.from_tensor_slices(order).map(batch_of).prefetch(4).with_options(options)
