"""Training one stock network to answer as a noisy model's average of draws does."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import backend, batches, likelihoods, loop, moments
from nib_tfp.backend import Tensor
from nib_tfp.batches import Batch
from nib_tfp.draws import seed_word_for
from nib_tfp.fitting.rounds import Verdict
from nib_tfp.graph import fingerprints, structure
from nib_tfp.layers.noise.stochastic import Stochastic
from nib_tfp.likelihoods.base import Likelihood
from nib_tfp.tables import columns
from nib_tfp.uncertainty import calibration, passes

#: Each chunk of rows is answered by a few draws of its own. The loss is linear in them, so the student learns their
#: average over all chunks, which takes the temperature of this many draws.
_DRAWS, _CHUNK, AS_MANY_DRAWS = 8, 128, 32
#: These first chunks tell whether the student has gained, and so get more draws.
_CHECKING = 4
#: The rows that it learns from: this many, or as many as hold this many values.
_ROWS, _VALUES = 128 * _CHUNK, 2**24
#: A step moves each tensor by this share of its size, so targets of any scale suit it.
_RATE, _BATCH, _PASSES = 0.01, 128, 10


@dataclasses.dataclass(frozen=True)
class Request:
    """Inputs to distill on, and the most examples that its steps may take in all."""

    x: Any
    examples: float = _ROWS * _PASSES


@dataclasses.dataclass(frozen=True)
class Lessons:
    """Inputs, and each output's expectation as the draws give it."""

    rows: Batch
    kinds: list[Likelihood]
    steps: int
    seed: int

    @classmethod
    def of(cls, model: keras.Model, inputs: Any, seed: int | None) -> "Lessons":
        request = inputs if isinstance(inputs, Request) else Request(inputs)
        if not structure.find(model, Stochastic) or structure.fixed_batch_size(model):
            raise ValueError("`distill` needs a noisy model that takes batches of any size. Use `draws`, or neither.")
        examples = batches.Examples(columns.for_model(model, request.x))
        if (given := examples.sample(_ROWS)) is None:
            raise ValueError("`distill` got no inputs. Pass some, such as the training data.")
        random, kinds = np.random.default_rng(seed := seed_word_for(seed)), calibration.kinds_of(model)
        values = sum(np.prod([size or 1 for size in array.shape[1:]]) for array in batches.leaves(given.x))
        chunks = _CHECKING + max(4, int(min(_VALUES // values, request.examples // _PASSES)) // _CHUNK)
        takes_ids = bool(fingerprints.lookups(model) or structure.find(model, keras.layers.Embedding))
        parts = []
        for chunk in range(chunks):
            x = _mixtures(given.x, random, takes_ids)
            found = passes.moments(
                model, x, kinds, AS_MANY_DRAWS if chunk < _CHECKING else _DRAWS, (seed + chunk) % 2**31
            )[1]
            parts.append(Batch(x, tuple(output.mean for output in found)))
        if not all(np.isfinite(target).all() for part in parts for target in part.y):
            raise ValueError("The model gives NaN or infinite values for the inputs of `distill`. Leave such rows out.")
        return cls(batches.join(parts), kinds, math.ceil(request.examples / _BATCH), seed)

    def teach(self, stock: keras.Model) -> keras.Model:
        """Trains `stock` in place. It ends on the weights that do best on rows that it has not learned from."""
        first = _CHECKING * _CHUNK
        checking, rows = (batches.rows(self.rows, part) for part in (slice(first), slice(first, None)))
        spreads = [moments.standard_units(target)[1] for target in rows.y]
        student = _Student(stock, self.kinds, [np.where(spread > 0, spread, 1).tolist() for spread in spreads])
        steps = min(self.steps, 4 * _PASSES * batches.size(rows) // _BATCH)
        schedule = loop.Schedule(steps, _BATCH, _RATE, self.seed, rounds=5)
        optimizer = keras.optimizers.Lamb(keras.optimizers.schedules.CosineDecay(_RATE, steps))
        loop.compile_for(student, None, schedule, optimizer, batches.is_dense(rows.x))
        run = backend.compiled(lambda x, y: student.compute_loss(x, y, student(x)), xla=False)

        def verdict() -> Verdict:
            return Verdict(float(run(*batches.as_tensors(checking[:2]))))

        start, weights = verdict(), stock.get_weights()
        if not loop.fit(student, rows.x, rows.y, schedule, validate=verdict).get("score", np.inf) < start.loss:
            stock.set_weights(weights)
        return stock


class _Student(keras.Model):
    """Trains a network as it predicts: without dropout, new moving statistics or regularizers."""

    def __init__(self, stock: keras.Model, kinds: list[Likelihood], spreads: list[list[float]]) -> None:
        super().__init__(name="student", dtype=stock.variable_dtype, autocast=False)
        self.stock, self.terms, self.built = stock, lambda: (kinds, spreads), True

    def call(self, inputs: Any) -> Any:
        return tuple(keras.tree.flatten(self.stock(inputs, training=False)))

    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any) -> Tensor:
        kinds, spreads = self.terms()
        total = 0.0
        for kind, spread, target, output in zip(likelihoods.for_each(kinds, len(y)), spreads, y, y_pred, strict=True):
            kind, target, output = kind.sized(output.shape), backend.as_loss(target), backend.as_loss(output)
            if isinstance(kind, likelihoods.Classifier):
                loss = (
                    ops.binary_crossentropy if isinstance(kind, likelihoods.Bernoulli) else ops.categorical_crossentropy
                )
                total += ops.mean(loss(target, output, from_logits=kind.from_logits))
            else:
                total += ops.mean(ops.square((output - target) / ops.convert_to_tensor(spread, output.dtype)))
        return total


def _mixtures(x: Any, random: np.random.Generator, takes_ids: bool) -> Any:
    """Returns a chunk of rows, each moved a part of the way to another. Words and ids are swapped instead."""
    first, second = (batches.rows(x, random.integers(batches.size(x), size=_CHUNK)) for _ in range(2))
    shares = random.uniform(0, 0.5, _CHUNK) * (random.random(_CHUNK) < 0.85)

    def mixed(one: Any, other: Any) -> Any:
        if not isinstance(one, np.ndarray):
            return one
        share = shares.reshape(-1, *[1] * (one.ndim - 1))
        if one.dtype.kind in "OSU" or (takes_ids and np.all(one % 1 == 0)):
            return np.where(random.random(one.shape) < share, other, one)
        blend = one * (1 - share) + other * share
        return (np.where(np.isnan(blend), one, blend) if one.dtype.kind == "f" else blend.round()).astype(one.dtype)

    return keras.tree.map_structure(mixed, first, second)
