"""The rounds of one run: the price of a bit in each, and the weights of the one that validation data likes best."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

#: The price for a run with this many passes over its data, or more. Fewer can memorize less, and pay in proportion.
SAFE_PRICE, _PASSES = 0.05, 30
#: With validation data the price falls by this factor over the run, or over this many epochs or steps of a longer one.
_FALL, _EPOCHS, _STEPS = 5, 25, 5000
#: After a round, ln(price) rises by this much for each nat of overconfidence, within these limits.
_GAIN, _LIMITS = 4.0, (-0.1, 0.4)


class Verdict(NamedTuple):
    """What validation data says of a round."""

    loss: float
    #: By how many nats a classifier's loss is above the one that it expects, beyond chance.
    overconfidence: float = -math.inf


@dataclasses.dataclass(frozen=True)
class Run:
    """The size of a call of `fit`. `rows` is None if the data does not tell it."""

    rows: int | None
    batch_size: int
    epoch_steps: int
    epochs: int
    #: The optimizer's steps before this run's epoch 0.
    earlier_steps: int = 0
    #: At the start.
    learning_rate: float = 0.0
    #: The price at the start of a run that is long enough.
    price: float = SAFE_PRICE

    @property
    def safe_price(self) -> float:
        passes = (self.earlier_steps + self.epochs * self.epoch_steps) * self.batch_size / (self.rows or 1)
        return self.price * min(max(passes, 1), _PASSES) / _PASSES

    @property
    def falling_epochs(self) -> int:
        return max(1, min(self.epochs, max(_EPOCHS, _STEPS // self.epoch_steps)))


class Rounds(keras.callbacks.Callback):
    """Asks `judge` about every `length` epochs, and ends on the best round. Without a judge it changes nothing."""

    def __init__(self, run: Run, judge: Callable[[dict[str, float]], Verdict | None] | None, length: int = 0) -> None:
        super().__init__()
        self.run, self.judge, self.length = run, judge, length or math.ceil(run.falling_epochs / _EPOCHS)
        #: The best "score", that round's weights, and the "surcharge" on ln(price). A run resumes from these.
        self.state: dict[str, Any] = {}
        self._unjudged: dict[str, float] | None = None
        self._is_best = False

    def price(self, epoch: int) -> float:
        fallen = min(1, epoch / max(1, self.run.falling_epochs - 1)) if self.judge else 0
        return min(1.0, self.run.safe_price * _FALL**-fallen * math.exp(self.state.get("surcharge", 0)))

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self._unjudged = logs
        if (epoch + 1) % self.length == 0:
            self._end_round()

    def on_train_end(self, logs: Any = None) -> None:
        self._end_round()
        # A last round without a verdict may be the best.
        if self._unjudged is None and not self._is_best:
            self.restore(self.model)

    def restore(self, model: keras.Model) -> None:
        if "score" in self.state:
            model.set_weights([self.state[f"best_{i}"] for i in range(len(model.weights))])

    def _end_round(self) -> None:
        if self.judge is None or self._unjudged is None or (verdict := self.judge(self._unjudged)) is None:
            return
        self._unjudged, self._is_best = None, bool(verdict.loss < self.state.get("score", math.inf))
        if self._is_best:
            self.state |= {"score": verdict.loss, **{f"best_{i}": w for i, w in enumerate(self.model.get_weights())}}
        change = np.clip(np.nan_to_num(_GAIN * verdict.overconfidence), *_LIMITS)
        self.state["surcharge"] = float(
            np.clip(self.state.get("surcharge", 0) + change, 0, math.log(_FALL / SAFE_PRICE))
        )
