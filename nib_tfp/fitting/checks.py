"""What our models do around Keras' `fit`: reading its data, and failing before the first step if they would later."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches
from nib_tfp.accounting import seen
from nib_tfp.batches import Batch, Examples
from nib_tfp.fitting.learning import Learner, LearnsBits, nat_units, priced
from nib_tfp.fitting.rounds import Rounds, Run, Verdict
from nib_tfp.fitting.xla import ChoosesXLA
from nib_tfp.graph import structure
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.tables import columns

_PROBE_EXAMPLES = 16
#: At most this many columns of an array that hold NaN are tried, to see whether the model and its loss take them.
_SUSPECTS = 8


@dataclasses.dataclass(frozen=True)
class FitData:
    """The data of one `fit`: all of it if it is arrays, and else its first batches."""

    training: list[Batch]
    validation: list[Batch]
    #: A random sample of all validation rows.
    held_out: list[Batch]


class ChecksData(LearnsBits, ChoosesXLA):
    """For a model that looks at the data of `fit` before it trains, and perhaps after."""

    def before_training(self, data: FitData) -> None:
        """Prepares the model, or refuses the data."""

    def judge(self, logs: dict[str, float]) -> Verdict | None:
        """Returns what the validation data says of the round that ended with these logs."""
        return Verdict(logs["val_loss"]) if "val_loss" in logs else None

    @contextlib.contextmanager
    def training_on(self, data: FitData) -> Iterator[None]:
        """Surrounds all steps. It must not raise after them, or the user would lose the history."""
        yield

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs).arguments
        del call["self"]
        if not self.compiled:
            return super().fit(**call)  # Keras says what is missing.
        examples, data = _read(self, call)
        for name, parts in (("training", data.training), ("validation", data.validation)):
            require_finite(self, parts, name)
        if data.validation:
            try_loss(self, data.validation, "validation")
        given = [each for each in keras.tree.flatten(call.get("callbacks")) if isinstance(each, Rounds)]
        learner = Learner(self, given[0] if given else _rounds(self, call, examples, data))
        learner.prepare(self)
        self.before_training(data)
        if priced(self) and (sample := batches.sample(data.training, batches.SAMPLE_SIZE)):
            learner.units = nat_units(self, probe(self, sample), sample)
        ours = [learner, *[learner.rounds] * (not given)] if learner.layers else []
        ours += [_NamesLaterNaN(examples)] if examples.is_stream else []
        # Validation rows have had a say if they chose the round, or if a callback may have.
        is_chosen = learner.rounds.judge or call.get("callbacks")
        seen.remember(self, seen.sampled(data.validation if is_chosen else []))
        seen.remember_training(self, data.training)
        call["callbacks"] = _in_front(self, ours, call.get("callbacks"))
        with self.training_on(data):
            try:
                return super().fit(**call)
            finally:
                learner.settle()

    def quantize(self: Any, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"Noisy weights cannot be quantized. Call `quantize` on nib_tfp.strip({self.name}).")


def _rounds(model: Any, call: dict[str, Any], examples: Examples, data: FitData) -> Rounds:
    rows = next((weight.options.train_size for weight in noisy_weights(model)), None) or examples.count(data.training)
    first = max(1, batches.size(data.training[:1])) if data.training else 1
    batch_size = first if examples.is_stream else min(first, call.get("batch_size") or 32)
    steps = call.get("steps_per_epoch") or math.ceil((rows or 1) / batch_size)
    done, rate = (ops.convert_to_numpy(getattr(model.optimizer, name, 0)) for name in ("iterations", "learning_rate"))
    earlier = max(0, int(done) - steps * call.get("initial_epoch", 0))
    run = Run(rows, batch_size, steps, call.get("epochs", 1), earlier, float(rate))
    is_searching = rows and data.validation and None in priced(model).values()
    return Rounds(run, model.judge if is_searching else None)


def _in_front(model: keras.Model, ours: list[keras.callbacks.Callback], users: Any) -> Any:
    if not isinstance(users, keras.callbacks.CallbackList):
        return [*ours, *keras.tree.flatten(users or [])]
    # Keras takes such a list as it is, and tells it nothing.
    joined = copy.copy(users)
    joined.callbacks = [*ours, *users.callbacks]
    for callback in ours:
        callback.set_model(model)
        callback.set_params({"steps": None})
    return joined


def probe(model: keras.Model, sample: Batch) -> Batch:
    """Returns a few rows of `sample`, or as many as a model with a fixed batch size takes."""
    if fixed := structure.fixed_batch_size(model):
        return batches.rows(sample, np.resize(np.arange(batches.size(sample)), fixed))
    return batches.rows(sample, slice(None, None, max(1, batches.size(sample) // _PROBE_EXAMPLES)))


def loss_on(model: keras.Model, batch: Batch, training: bool = True) -> Any:
    """Returns the loss on a batch and the regularizers' part of it, and leaves the model's state as it was."""
    x, y, weights = batches.as_tensors(batch)
    weights_now = [(weight, weight.value) for weight in model.weights]
    with backend.strategy_scope(model), keras.StatelessScope(weights_now, collect_losses=True):
        loss = model.compute_loss(x, y, model(x, training=training), weights)
        return loss, sum(float(ops.sum(term)) for term in model.losses)


def outputs_on(model: keras.Model, x: Any, changes: Any = ()) -> list[Any]:
    """Returns the flattened outputs at the mean weights, with `changes` to some, and leaves the model as it was."""
    with backend.strategy_scope(model), keras.StatelessScope([*((w, w.value) for w in model.weights), *changes]):
        return keras.tree.flatten(model(batches.as_tensors(x), training=False))


def require_finite(model: keras.Model, parts: Any, name: str) -> None:
    """Raises an error that names a NaN or infinite value, unless the model and its loss take it in their stride."""
    first_row = 0
    tried: set[tuple[Any, ...]] = set()
    for part in parts:
        for path, array in keras.tree.flatten_with_path(tuple(part)):
            for row, *rest in _first_gaps(array):
                if (path, *rest[-1:]) not in tried and not _takes(model, batches.rows(part, np.array([row]))):
                    what = ("inputs", "targets", "weights")[path[0]] + "".join(f"[{key!r}]" for key in path[1:])
                    raise ValueError(
                        f"The {name} {what} hold NaN or an infinite value in {batches.place(first_row + row, rest)}. "
                        "That would make the loss or its gradient NaN. Fill the gap, or leave the row out."
                    )
                tried.add((path, *rest[-1:]))
        first_row += batches.size(part)


def _takes(model: keras.Model, row: Batch) -> bool:
    return backend.stays_finite(model, lambda: loss_on(model, probe(model, row))[0])


def _first_gaps(array: Any) -> list[list[int]]:
    """Returns the position of the first value that is not finite, for each of the first columns that have one."""
    values = array.data if hasattr(array, "tocsr") else array
    if not (isinstance(values, np.ndarray) and values.dtype.kind == "f") or np.isfinite(values).all():
        return []
    if values is array:
        places = np.argwhere(~np.isfinite(array))
    else:
        places = np.stack(array.tocoo().coords, 1)[~np.isfinite(values)]
    firsts = np.unique(places[:, -1], return_index=True)[1] if places.shape[1] > 1 else [0]
    return places[np.sort(firsts)[:_SUSPECTS]].tolist()


def _read(model: keras.Model, call: dict[str, Any]) -> tuple[Examples, FitData]:
    """Reads the arguments of `fit`, and puts back in `call` what looking at a generator took from it."""
    x, validation, split = (
        columns.for_model(model, call.get("x")),
        call.get("validation_data"),
        call.get("validation_split"),
    )
    examples = Examples(x, call.get("y"), call.get("sample_weight"), call.get("class_weight"))
    training, held_out, drawn = examples.start(batches.SAMPLE_SIZE), [], None
    call["x"] = examples.source
    if validation is not None:
        x, *rest = keras.utils.unpack_x_y_sample_weight(validation)
        others = Examples(columns.for_model(model, x), *rest)
        held_out = others.start(batches.SAMPLE_SIZE)[: call.get("validation_steps") if others.is_stream else None]
        drawn = others.drawn(call.get("validation_steps") if others.is_stream else None)
        call["validation_data"] = others.source if others.is_stream else (others.source, *rest)
    elif split and not examples.is_stream:
        boundary = math.floor(batches.size(training) * (1 - split))
        if 0 < boundary < batches.size(training):  # Keras refuses any other.
            unweighted = training[0] if examples.class_weight is None else training[0]._replace(weights=None)
            held_out = [batches.rows(unweighted, slice(boundary, None))]
            training = [batches.rows(training[0], slice(boundary))]
    return examples, FitData(training, held_out, drawn or batches.drawn(held_out))


def try_loss(model: keras.Model, parts: list[Batch], name: str) -> None:
    """Keras would find out only after an epoch that validation data does not fit the model, and XLA never."""
    part = parts[0]
    # The least and the largest target are where a label that is out of range shows.
    targets = [y.reshape(len(y), -1) for y in batches.leaves(part.y) if batches.is_dense(y) and y.size]
    extremes = [int(row) for y in targets for row in (y.min(1).argmin(), y.max(1).argmax())]
    try:
        loss_on(model, probe(model, batches.rows(part, np.array([0, *extremes]))), training=False)
    except Exception as error:
        error.add_note(f"This is what the model and its loss make of the {name} data. Nothing was trained.")
        raise


class _NamesLaterNaN(keras.callbacks.Callback):
    """Only the start of a stream is read before training, so the rest is searched once the loss is NaN."""

    def __init__(self, examples: Examples) -> None:
        super().__init__()
        self.examples: Examples | None = examples if examples.is_rereadable and not examples.is_endless else None
        self.start: list[np.ndarray] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.start = self.model.get_weights() if self.examples else []

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self.examples and not math.isfinite(logs.get("loss", 0)):
            examples, self.examples, diverged = self.examples, None, self.model.get_weights()
            self.model.set_weights(self.start)
            so_far = self.params["steps"] and self.params["steps"] * (epoch + 1)
            require_finite(self.model, itertools.islice(examples.batches(1), so_far), "training")
            self.model.set_weights(diverged)
