"""The settings of `compress`, and the defaults that follow from the model and the data."""

import dataclasses
import math
from pathlib import Path

from nib_tfp import arguments, loop
from nib_tfp.draws import seed_word_for
from nib_tfp.fitting.rounds import Run

_ROUNDS = 64
#: A run makes this many passes over the data, within these numbers of steps.
_PASSES, _LEAST_STEPS, _MOST_STEPS = 20, 2000, 20_000
#: Adam's first rate on weights of unit size is this over the root of the steps, so that any run can move them as far.
_REACH, _MOST_RATE = 5.0, 0.1
#: Trained weights that fit in the size move this much more slowly, and may have a run this much shorter.
_TRAINED_SLOWER = 10


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments of `compress`; and for the commands, where to keep a checkpoint and a log."""

    size: int | None = None
    pretrained: bool = False
    steps: int | None = None
    batch_size: int = 64
    learning_rate: float | None = None
    price: float | None = None
    seed: int | None = None
    verbose: bool = False
    checkpoint: Path | None = None
    tensorboard: str | None = None
    #: Whether the inputs have been through the model's frozen trunk already.
    are_features: bool = False

    def __post_init__(self) -> None:
        if self.pretrained not in (True, False):
            raise ValueError(
                f"`pretrained` must be True or False. Name layers in `bottleneck`. Received: {self.pretrained!r}"
            )
        if isinstance(self.size, str):
            raise ValueError(f"`size` must be a whole number of bytes, such as 2000. Received: size={self.size!r}")
        for name in ("size", "steps", "batch_size"):
            if (value := getattr(self, name)) is not None:
                is_round = isinstance(value, float) and value.is_integer()
                object.__setattr__(self, name, arguments.count(name, int(value) if is_round else value))
        for name, value in (("learning_rate", self.learning_rate), ("price", self.price or None)):
            if value is not None:
                arguments.positive(name, value)

    def schedule(self, rows: int | None, batch_size: int, kept: float) -> tuple[loop.Schedule, float]:
        """Returns how to train, and the nats per example that a bit must earn.

        `kept` is the share of what the weights know that the size has room for: 0 if they are fresh.
        """
        slower = _TRAINED_SLOWER**kept
        steps = self.steps or min(max(_PASSES * (rows or 0) // batch_size, round(_LEAST_STEPS / slower)), _MOST_STEPS)
        rate = self.learning_rate or min(_REACH / math.sqrt(steps), _MOST_RATE) / slower
        price = Run(rows, batch_size, steps, 1).safe_price * (1 - kept) if self.price is None else self.price
        schedule = loop.Schedule(steps, batch_size, rate, seed_word_for(self.seed), rounds=_ROUNDS)
        return schedule, price * math.log(2) / rows if rows else 0
