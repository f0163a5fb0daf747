"""Learning each tensor's bits in `fit`: under a price for each bit, or as shares of a total."""

import math
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, likelihoods
from nib_tfp.accounting import shares
from nib_tfp.backend import Tensor
from nib_tfp.batches import Batch
from nib_tfp.fitting.rounds import SAFE_PRICE, Rounds
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise import rates, shortcuts
from nib_tfp.layers.noise.rates import LEAST_BITS, MOST_BITS, Course
from nib_tfp.layers.noise.weight import Learning, NoisyWeight

#: Adam moves ln b by about this much in a step, and by at most this many times its own rate.
_STEP, _MOST_SPEED = 0.02, 20.0
#: Under a price, each weight starts with these bits or more.
_STARTING_BITS = 1.0


class LearnsBits:
    """For a model whose noisy layers may have `Rates`."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with rates.moving(_with_rates(self) if kwargs.get("training") is True else []):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def stateless_call(self: Any, trainable: Any, others: Any, *args: Any, **kwargs: Any) -> Any:
        if not (layers := _with_rates(self) if kwargs.get("training") is True else []):
            return super().stateless_call(trainable, others, *args, **kwargs)  # type: ignore[misc]
        values = [
            *zip(self.trainable_variables, trainable, strict=False),
            *zip(self.non_trainable_variables, others, strict=False),
        ]
        with keras.StatelessScope(values), rates.moving(layers):
            return super().stateless_call(trainable, others, *args, **kwargs)  # type: ignore[misc]

    def compute_loss(
        self: Any, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)  # type: ignore[misc]
        if not training or not (layers := [layer for layer in _with_rates(self) if "price" in layer.terms]):
            return loss
        share = 1 / backend.replicas()
        misfit = loss - share * sum(backend.as_loss(ops.sum(term)) for term in self.losses)
        return loss + backend.as_loss(rates.charge(layers, share, misfit))


def _with_rates(model: keras.Layer) -> list[Noisy]:
    return [layer for layer in structure.find(model, Noisy) if layer.rates]


def priced(model: keras.Layer) -> dict[NoisyWeight, float | None]:
    """Returns the tensors that would learn their bits, each with its price, or None if `fit` is to find that."""
    return {
        weight: layer.terms["price"]
        for layer in _with_rates(model)
        for weight in layer.noisy_weights
        if "price" in layer.terms and _can_move(weight)
    }


def _can_move(weight: NoisyWeight) -> bool:
    return weight.variable.trainable and weight.learning is not Learning.FIXED


def nat_units(model: keras.Model, probe: Batch, sample: Batch) -> tuple[float, float]:
    """Returns what a nat per example adds to the loss: as a number, and as a share of the loss.

    Keras weights the loss, and averages it over an example's targets. Squared errors cost half their log.
    """
    if not batches.leaves(probe.y) or model.loss is None:
        return 1.0, 0.0
    weight = float(np.mean([np.mean(each) for each in batches.leaves(sample.weights)] or 1))
    with backend.strategy_scope(model), keras.StatelessScope():
        shapes = [tuple(part.shape) for part in batches.leaves(model(batches.as_tensors(probe.x), training=False))]
    kinds = likelihoods.for_each(likelihoods.of(model), len(shapes))
    count = float(np.mean([kind.sized(shape).count(shape) for kind, shape in zip(kinds, shapes, strict=True)]))
    return (0.0, 2 / count) if all(kind.name and kind.has_noise for kind in kinds) else (weight / count, 0.0)


class Learner(keras.callbacks.Callback):
    """Frees the bits for each epoch. It must be the first callback, so that the others find them settled."""

    def __init__(self, model: keras.Model, rounds: Rounds) -> None:
        super().__init__()
        self.layers, self.rounds = _with_rates(model), rounds
        self.worth = _worth(self.layers)
        self.before: dict[NoisyWeight, np.ndarray] = {}
        self.free: dict[NoisyWeight, Course] = {}
        self.speed = _STEP / max(rounds.run.learning_rate, _STEP / _MOST_SPEED)
        self.budget, self.units = 0.0, (1.0, 0.0)
        if rounds.run.rows is None and priced(model):
            warnings.warn(
                "The bits stay fixed, since their price needs the number of rows, and this data does not tell it. "
                "Pass `train_size` to `bottleneck`.",
                stacklevel=4,
            )

    def prepare(self, model: keras.Model) -> None:
        """Gives the tensors that have never learned their bits those that they start from."""
        for weight, price in priced(model).items() if self.rounds.run.rows else ():
            if weight.learning is Learning.TO_PRICE:
                # A short run has no time to turn its noise down, so that starts as much lower as its price is.
                extra = 0 if price else math.log2(SAFE_PRICE / self.rounds.run.safe_price)
                bits = max(_STARTING_BITS + extra, weight.nominal_bits / weight.size)
                weight.set_rate(bits, Learning.PRICED, weight.learning_spread)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.settle()
        for weight, price in priced(self.model).items() if self.rounds.run.rows else ():
            nats = (price or self.rounds.price(epoch)) * math.log(2) * weight.size / (self.rounds.run.rows or 1)
            self._free(weight, Learning.PRICED, cost=nats * self.units[0], relative_cost=nats * self.units[1])
        sharing = [layer for layer in self.layers if "total" in layer.terms]
        # Once the user has set a tensor's bits, the total is no longer what they ask for.
        if sharing and shares.fills_total(self.model):
            shared = [w for layer in sharing for w in layer.noisy_weights if w.learning is not Learning.FIXED]
            self.budget = sharing[0].terms["total"] - sum(w.nominal_bits for w in shared if not _can_move(w))
            for weight in filter(_can_move, shared):
                self._free(weight, Learning.SHARED, portion=weight.size / self.budget)
        for layer in self.layers if self.free else ():
            layer.rates.start([self.free.get(weight, Course()) for weight in layer.noisy_weights])

    def _free(self, weight: NoisyWeight, learning: Learning, **terms: float) -> None:
        bits = float(np.clip(weight.nominal_bits / weight.size, LEAST_BITS, MOST_BITS))
        if weight.learning is not learning:
            weight.set_rate(bits, learning)
        self.before[weight] = ops.convert_to_numpy(weight.scales)
        self.free[weight] = Course(self.speed, math.log(bits), weight.spread, self.worth[weight], **terms)

    def on_test_begin(self, logs: Any = None) -> None:
        self.settle()

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self.settle()
        if self.rounds.judge and None in priced(self.model).values():
            logs["price"] = self.rounds.price(epoch)

    def settle(self) -> None:
        """Fixes the bits where the last step left them."""
        asked: dict[NoisyWeight, float] = {}
        for layer in self.layers if self.free else ():
            found = zip(layer.noisy_weights, layer.rates.asked(), strict=True)
            asked |= {weight: bits for weight, bits in found if bits is not None}  # Loading weights holds them.
            layer.rates.start(None)
        free, self.free = self.free, {}
        if all(abs(math.log(bits) - free[weight].log_bits) < 1e-6 for weight, bits in asked.items()):
            for weight in asked:
                weight.scales.assign(self.before[weight])  # Or rounding would change a model that did not train.
        elif all(map(math.isfinite, asked.values())):
            shared = {weight: bits for weight, bits in asked.items() if free[weight].portion}
            for weight, bits in (asked | shares.scaled_to(shared, self.budget)).items():
                weight.set_rate(bits, weight.learning, free[weight].spread)


def _worth(layers: list[Noisy]) -> dict[NoisyWeight, float]:
    """Returns the factor on the data's gradient for each tensor. Their geometric mean, over all weights, is 1.

    A convolution trains with separate noise at each of its positions. That averages out as a real draw does not, so
    training undervalues its bits, and would spend them on the last layers, where they memorize.
    """
    logs = {w: math.log(shortcuts.positions(layer)) / 2 for layer in layers for w in layer.noisy_weights}
    mean = np.average(list(logs.values()), weights=[weight.size for weight in logs]) if logs else 0
    return {weight: math.exp(log - mean) for weight, log in logs.items()}
