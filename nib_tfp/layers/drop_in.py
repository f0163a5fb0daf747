"""Noisy versions of Keras' commonest layers, with the same arguments."""

from typing import Any, ClassVar

import keras

from nib_tfp.layers.noise.options import OPTION_NAMES
from nib_tfp.layers.noisy import Noisy

_OURS = (*OPTION_NAMES, "seed", "tensors", "declared", "terms", "name", "trainable", "input_shape", "input_dim")


class _DropIn(Noisy):
    stock_class: ClassVar[type[keras.Layer]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ours = {name: kwargs.pop(name) for name in _OURS if name in kwargs}
        super().__init__(self.stock_class(*args, **kwargs), **ours)
        self.layer.name = self.name

    @property
    def kernel(self) -> keras.Variable:
        """The kernel's variable, before the cap. `nib_tfp.strip` gives the weights that the network uses."""
        return self.layer.kernel

    @property
    def bias(self) -> keras.Variable | None:
        return self.layer.bias

    @property
    def activation(self) -> Any:
        return self.layer.activation

    def _layer_config(self) -> dict[str, Any]:
        return {**self.layer.get_config(), "name": self.name, "trainable": self.trainable}


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyDense(_DropIn):
    """`keras.layers.Dense` with at most `bits` per weight. It also takes the options of `Noisy`.

    >>> layer = NoisyDense(8, activation="relu", bits=2)
    >>> tuple(layer(keras.ops.ones((4, 3)), training=True).shape)
    (4, 8)
    """

    stock_class = keras.layers.Dense

    def __init__(self, units: int, *args: Any, bits: float | None = None, **kwargs: Any) -> None:
        super().__init__(units, *args, bits=bits, **kwargs)
        self.units = units


@keras.saving.register_keras_serializable("nib_tfp")
class NoisyConv2D(_DropIn):
    """`keras.layers.Conv2D` with at most `bits` per weight. It also takes the options of `Noisy`.

    >>> layer = NoisyConv2D(8, 3, padding="same", bits=2)
    >>> tuple(layer(keras.ops.ones((4, 6, 6, 1)), training=True).shape)
    (4, 6, 6, 8)
    """

    stock_class = keras.layers.Conv2D

    def __init__(self, filters: int, kernel_size: Any, *args: Any, bits: float | None = None, **kwargs: Any) -> None:
        super().__init__(filters, kernel_size, *args, bits=bits, **kwargs)
        self.filters = filters
        self.kernel_size = self.layer.kernel_size
