"""Searching for the capacity with keras-tuner."""

import math
from collections.abc import Callable
from typing import Any

import keras
import keras_tuner
import numpy as np

from nib_tfp.accounting import shares
from nib_tfp.arguments import positive
from nib_tfp.convert.converter import bottleneck
from nib_tfp.layers.noise.options import Options
from nib_tfp.layers.noisy import noisy_weights

__all__ = ["CapacityHyperModel"]


class CapacityHyperModel(keras_tuner.HyperModel):
    """Searches the hyperparameter "bits", per parameter and on a log scale, with any keras-tuner tuner.

    Trials are compared on `val_loss` without the prior's penalty, or on any metric of the model.

    Args:
        build: Returns a new, compiled, plain model at each call.
        min_bits, max_bits: The range to search.
        prior_scales: A range `(low, high)` in which to search "prior_scale" as well.
        share_bits: Whether "bits" is an average that the tensors share as in `set_capacity`, or the same for each.
            By default they share it, unless the prior or its scale is your own choice.
        prices: A range `(low, high)` in which to search "price" in place of "bits". Each trial then learns its bits.
        **options: For `bottleneck`.

    >>> def build():
    ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    ...     model.compile("adam", "mse")
    ...     return model
    >>> hp = keras_tuner.HyperParameters()
    >>> model = CapacityHyperModel(build, min_bits=0.1, max_bits=4).build(hp)
    >>> hp["bits"]
    0.1
    """

    def __init__(
        self,
        build: Callable[[], keras.Model],
        min_bits: float = 0.03,
        max_bits: float = 4.0,
        prior_scales: tuple[float, float] | None = None,
        share_bits: bool | None = None,
        prices: tuple[float, float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name="capacity")
        if isinstance(build, keras.Model) or not callable(build):
            raise ValueError("`build` must be a function that returns a new compiled model: each trial needs its own.")
        for name, ends in (("prices", prices), ("prior_scales", prior_scales)):
            if ends is not None and np.shape(ends) != (2,):
                raise ValueError(f"`{name}` must be a range `(low, high)`. Received: {name}={ends!r}")
        self.ranges = (
            {"bits": _range("bits", min_bits, max_bits)} if prices is None else {"price": _range("price", *prices)}
        )
        if prior_scales is not None:
            self.ranges["prior_scale"] = _range("prior_scale", *prior_scales)
        if fixed := sorted({*self.ranges, "bits", "price", "noise_scale", "total_bits"} & set(options)):
            raise ValueError(f"The search sets {fixed}. Leave that out, and give a range instead.")
        checked = Options(**{n: value for n, value in options.items() if hasattr(Options, n) and n != "pretrained"})
        if checked.learned:
            raise ValueError(
                'A learned scale sets its own capacity, so there are no bits to search. Use scale="fixed".'
            )
        is_default_prior = checked.prior_type.caps and checked.prior_scale is None and prior_scales is None
        if prices is not None and (share_bits or not is_default_prior):
            raise ValueError("A search of `prices` goes with neither `share_bits`, another prior nor a prior's scale.")
        self.share_bits = is_default_prior and prices is None if share_bits is None else share_bits
        self.build_plain, self.options = build, options

    def sample(self, hp: keras_tuner.HyperParameters) -> dict[str, Any]:
        """Returns this trial's "bits" or "price", and its "prior_scale" if that is searched."""
        return {name: hp.Float(name, *ends, sampling="log") for name, ends in self.ranges.items()}

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        values = self.sample(hp)
        model = bottleneck(self.build_plain(), **values, **self.options)
        if not model.compiled:
            raise ValueError("`build` must return a compiled model, with a loss and metrics that Keras can serialize.")
        if self.share_bits:
            total = values["bits"] * sum(weight.size for weight in noisy_weights(model))
            shares.set_capacity(model, total_bits=total + shares.stored_bits(model))
        return model

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("validation_data") is None and not kwargs.get("validation_split"):
            raise keras_tuner.errors.FatalValueError(
                "A capacity search needs `validation_data` or `validation_split`: on training data, more bits win."
            )
        # First in the list, so that checkpoints, early stopping and the history all see the corrected loss.
        callbacks = [_FairLoss(), *(kwargs.pop("callbacks", None) or [])]
        return model.fit(*args, callbacks=callbacks, **kwargs)


class _FairLoss(keras.callbacks.Callback):
    """Takes the prior's penalty out of `val_loss`, and ends a trial that diverges."""

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if not math.isfinite(logs["loss"]):
            raise keras_tuner.errors.FailedTrialError(f"The loss became {logs['loss']} in epoch {epoch + 1}.")
        if "val_loss" in logs:
            weights = [weight for weight in noisy_weights(self.model) if weight.variable.trainable]
            logs["val_loss"] -= sum(weight.penalty.total() for weight in weights if weight.penalty is not None)


def _range(name: str, low: float, high: float) -> tuple[float, float]:
    if not positive(name, low) < positive(name, high):
        raise ValueError(
            f"The range of `{name}` is empty or reversed: give the lower end first. Received: {low}, {high}"
        )
    return float(low), float(high)
