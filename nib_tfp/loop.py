"""The one training loop: seeded batches, a progress bar, checkpoints, and the best weights on validation data."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tqdm

from nib_tfp import backend, batches
from nib_tfp.accounting import reports
from nib_tfp.backend import datasets
from nib_tfp.batches import Examples
from nib_tfp.fitting.rounds import SAFE_PRICE, Rounds, Run, Verdict
from nib_tfp.fitting.xla import suits_xla
from nib_tfp.storage import checkpoints

CHECKPOINT_SECONDS = 2.0
#: The loop looks at the loss, and can stop or save, after each round. A run has about this many.
_ROUNDS = 25
_LONGEST_ROUND = 200
#: Takes the number of rounds that are done, the last one's loss, and arrays to keep.
AfterRound = Callable[[int, float, dict[str, Any]], None]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long and how fast to train. The rate decays to 0 along a cosine."""

    steps: int
    batch_size: int
    learning_rate: float
    seed: int = 0
    weight_decay: float | None = None
    rounds: int = _ROUNDS
    price: float = SAFE_PRICE

    @property
    def round_steps(self) -> int:
        return min(math.ceil(self.steps / self.rounds), _LONGEST_ROUND)


def compile_for(
    model: keras.Model, loss: Any, schedule: Schedule, optimizer: Any = None, xla: bool = True, **rest: Any
) -> None:
    """Compiles `model` with the settings that are fastest for it on this machine, and by default with Adam."""
    rate = keras.optimizers.schedules.CosineDecay(schedule.learning_rate, schedule.steps)
    model.compile(
        optimizer or keras.optimizers.Adam(rate, weight_decay=schedule.weight_decay),
        loss,
        jit_compile=(xla and suits_xla(model) and not backend.is_constrained(model))
        if backend.ON_TENSORFLOW
        else not backend.ON_TORCH,
        # Keras cannot run several steps at once on replicas, or on PyTorch.
        steps_per_execution=1 if backend.has_strategy() or backend.ON_TORCH else schedule.round_steps,
        **rest,
    )
    model.optimizer.build(model.trainable_variables)


def fit(
    model: keras.Model,
    x: Any,
    y: np.ndarray | None,
    schedule: Schedule,
    checkpoint: Path | None = None,
    validate: Callable[[], Verdict] | None = None,
    tensorboard: str | None = None,
    progress: bool = False,
    after_round: AfterRound | None = None,
    prepare: Callable[[Any], Any] | None = None,
) -> dict[str, Any]:
    """Trains a model from `compile_for`. With `validate`, it ends on the weights of the round that scored lowest.

    `x` may be `Examples`. `prepare` makes the model's inputs of each batch of arrays.
    Returns the state that `after_round` keeps, which checkpoints hold too.
    """
    data = x if isinstance(x, Examples) else Examples(x, y)
    rows, epochs = (
        None if data.is_stream else batches.size(data.start(0)),
        math.ceil(schedule.steps / schedule.round_steps),
    )
    batch_size = min(schedule.batch_size, rows or schedule.batch_size)
    run = Run(
        rows, batch_size, schedule.round_steps, epochs, learning_rate=schedule.learning_rate, price=schedule.price
    )
    supervisor = _Supervisor(run, schedule, checkpoint, validate, tensorboard)
    supervisor.after_round = after_round
    supervisor.state = checkpoints.read(checkpoint, checkpoints.state(model)) if checkpoint else {}
    done = int(model.optimizer.iterations.numpy())
    with tqdm.tqdm(total=schedule.steps, initial=done, unit="step", mininterval=1, disable=not progress) as bar:
        supervisor.bar = bar
        if done < schedule.steps:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Your input ran out of data")  # The last round may be short.
                model.fit(
                    _batches(data, schedule, done, prepare),
                    steps_per_epoch=schedule.round_steps,
                    epochs=epochs,
                    initial_epoch=done // schedule.round_steps,
                    callbacks=[supervisor],
                    shuffle=False,
                    verbose=0,
                )
        else:
            supervisor.restore(model)
    return supervisor.state


def _batches(data: Examples, schedule: Schedule, start: int, prepare: Any) -> Any:
    """Returns the batches from step `start` on. Of arrays, each depends on the seed and its step alone."""
    if datasets.is_dataset(data.source) and data.class_weight is None:
        return data.source.repeat()
    if data.is_stream:
        return (keras.utils.pack_x_y_sample_weight(*batch) for batch in data.repeated())
    arrays = data.start(0)[0]
    count = batches.size(arrays)
    size = min(schedule.batch_size, count)
    random = np.random.default_rng(schedule.seed)
    passes = [random.permutation(count).astype("int32") for _ in range(math.ceil(schedule.steps * size / count))]
    order = np.concatenate(passes)[: schedule.steps * size].reshape(-1, size)
    if all(isinstance(array, np.ndarray) for array in batches.leaves(arrays)):
        return datasets.in_order(
            tuple(arrays[: 1 if arrays.y is None else 2 if arrays.weights is None else 3]), order[start:], prepare
        )
    return (keras.utils.pack_x_y_sample_weight(*batches.rows(arrays, rows)) for rows in order[start:])


class _Supervisor(Rounds):
    bar: tqdm.tqdm
    after_round: AfterRound | None

    def __init__(
        self,
        run: Run,
        schedule: Schedule,
        checkpoint: Path | None,
        validate: Callable[[], Verdict] | None,
        tensorboard: str | None,
    ) -> None:
        super().__init__(run, (lambda _: validate()) if validate else None, length=1)
        self.schedule, self.checkpoint = schedule, checkpoint
        self.writer = backend.tf.summary.create_file_writer(tensorboard) if tensorboard else None
        self.saved_at = -math.inf

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        step = min((epoch + 1) * self.schedule.round_steps, self.schedule.steps)
        if not math.isfinite(logs["loss"]):
            raise FloatingPointError(f"The loss became {logs['loss']} by step {step}. Try a lower learning rate.")
        super().on_epoch_end(epoch, logs)
        if self.after_round:
            self.after_round(epoch + 1, logs["loss"], self.state)
        if self.writer:
            self._log(step, logs["loss"])
        if self.checkpoint and (step == self.schedule.steps or time.monotonic() > self.saved_at + CHECKPOINT_SECONDS):
            checkpoints.write(self.checkpoint, checkpoints.of(checkpoints.state(self.model)) | self.state)
            self.saved_at = time.monotonic()
        self.bar.set_postfix(loss=f"{logs['loss']:.4g}", refresh=False)
        self.bar.update(step - self.bar.n)

    def _log(self, step: int, loss: float) -> None:
        assert self.writer is not None
        with self.writer.as_default(step):
            backend.tf.summary.scalar("loss", loss)
            for row in reports.layer_bits(self.model):
                backend.tf.summary.scalar(f"nominal_bits/{row.name}", row.nominal_bits)
                backend.tf.summary.scalar(f"realized_bits/{row.name}", row.realized_bits)
        self.writer.flush()
