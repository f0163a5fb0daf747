"""Training the members, and judging and calibrating their average by each one's answers for its own fold."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from nib_tfp import likelihoods, loop
from nib_tfp.accounting import kept, seen
from nib_tfp.batches import Batch, Examples
from nib_tfp.convert.noisy_models import NoisyFunctional
from nib_tfp.fitting.rounds import Verdict
from nib_tfp.folds.line import Line
from nib_tfp.folds.members import Targets, build
from nib_tfp.uncertainty import answers, passes
from nib_tfp.uncertainty.novelty import Reference
from nib_tfp.uncertainty.state import Calibration

COUNT = 5
#: The first price of a bit. It is below the usual one, since all rows have a say in when to stop.
PRICE = 0.01
#: The most rows that judge and calibrate, and that give the statistics for novelty.
_MOST_ROWS = 4000
_BATCH, _RATE, _PASSES, _FEWEST_STEPS, _MOST_STEPS = 128, 3e-3, 20, 600, 5000


def schedule(rows: int, steps: Any = None, batch_size: Any = None, rate: Any = None, seed: int = 0) -> loop.Schedule:
    """Returns the schedule for this many rows, with a default for each setting that is None or 0."""
    batch_size = batch_size or _BATCH
    steps = steps or min(max(25 * math.ceil(_PASSES * rows / batch_size / 25), _FEWEST_STEPS), _MOST_STEPS)
    return loop.Schedule(steps, batch_size, rate or _RATE, seed, price=PRICE)


def assign(y: np.ndarray, groups: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    """Returns each row's fold. All folds get like targets, and the rows of a group stay together."""
    _, firsts, members = np.unique(np.arange(len(y)) if groups is None else groups, True, True)
    order = np.lexsort([np.random.default_rng(seed).random(len(firsts)), y[firsts]])
    return (np.argsort(order) % count)[members]


@dataclasses.dataclass(frozen=True, eq=False)
class Folds:
    """The rows of one fit. Member `held[i]` of `count` does not train on row i; all do where that is -1."""

    x: np.ndarray
    y: np.ndarray
    #: The stock model from `x` to the features that the members take.
    front: keras.Model
    targets: Targets
    held: np.ndarray
    count: int = COUNT
    weights: np.ndarray | None = None
    #: A regression's linear path starts from a ridge fit to this many of the first features.
    lines: int = 0

    @property
    def loss(self) -> Any:
        """The loss that the members are compiled with."""
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True) if self.targets.classes else "mse"

    @property
    def options(self) -> dict[str, Any]:
        """What `bottleneck` is to be told of the members."""
        rows = round(len(self.x) - np.sum(self.held >= 0) / self.count)
        return {"train_size": max(1, rows), "pretrained": False, "output_scale": False, "warmup_steps": 0}

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The rows that judge."""
        return _some(self.held >= 0)

    @functools.cached_property
    def _judging(self) -> Batch:
        weights = np.ones(len(self.rows)) if self.weights is None else self.weights[self.rows]
        return Batch(self._features(self.rows), self.targets.for_network(self.y[self.rows]), weights / weights.mean())

    def plain(self, widths: Sequence[int] = (), seed: int | None = None) -> keras.Model:
        """Returns new members without noise."""
        model = build(self.front.output.shape[1], self.targets, self.count, widths, seed)
        if self.lines and not self.targets.classes:
            from sklearn.linear_model import RidgeCV

            rows, kernel = _some(np.ones(len(self.x))), model.get_layer("linear").kernel
            x, y, start = (
                self._features(rows)[:, : self.lines],
                self.targets.for_network(self.y[rows])[:, 0],
                np.zeros(kernel.shape),
            )
            weights = np.ones(len(rows)) if self.weights is None else self.weights[rows] / self.weights.mean()
            for member in range(self.count):
                if (own := self.held[rows] != member).sum() > 2:
                    ridge = RidgeCV(np.logspace(0, 5, 11)).fit(x[own].astype(float), y[own], weights[own])
                    start[: self.lines, member] = ridge.coef_
            kernel.assign(start)
        return model

    def train(self, members: keras.Model, schedule: loop.Schedule, **keeping: Any) -> None:
        """Trains compiled members, which end on the best round. `keeping` is as in `loop.fit`."""
        weights = (self.held[:, None] != np.arange(self.count)) * (1 if self.weights is None else self.weights[:, None])
        y = np.repeat(self.targets.for_network(self.y)[:, None], self.count, 1)
        used = slice(None) if weights.any(1).all() else weights.any(1)
        data = Examples(self.x[used], y[used], (weights[used] / weights[used].mean()).astype("float32"))
        loop.fit(
            members, data, None, schedule, validate=lambda: Verdict(self.score(members)), prepare=self.front, **keeping
        )

    def losses(self, members: keras.Model) -> tuple[np.ndarray, np.ndarray]:
        """Returns the held-out NLL or squared error of each of the `rows`, and the outputs behind it."""
        if not np.isfinite(outputs := self._held_out(members)).all():
            return np.full(len(outputs), np.inf), outputs
        line = Line.fit(outputs, *self._judging[1:])
        return line.losses(outputs, self._judging.y), line.slope * outputs + line.offsets

    def score(self, members: keras.Model) -> float:
        """Returns the held-out NLL, or the RMSE in standard deviations of the target."""
        loss = np.average(self.losses(members)[0], weights=self._judging.weights)
        return float(loss if self.targets.classes else np.sqrt(loss))

    def averaged(self, members: keras.Model, line: Line | None = None) -> keras.Model:
        """Returns the model that gives probabilities, or numbers in the user's units, from all members."""
        bare = keras.Model(members.input, members.output, name=members.name)  # Without its optimizer.
        outputs = self._ending(ops.mean(bare(self.front.output), 1), line or Line())
        model = NoisyFunctional(self.front.input, outputs, name="mlp")
        model.compile("sgd", self.targets.loss, jit_compile=False)  # Its loss says what the outputs mean.
        return model

    def finish(self, members: keras.Model, draws: int = 0) -> tuple[keras.Model, dict[int, np.ndarray]]:
        """Returns `averaged`, calibrated; and the `rows`' held-out outputs by number of draws, or 0 for none."""
        line, y = Line.fit(means := self._held_out(members), *self._judging[1:]), self.y[self.rows]
        if self.targets.is_log:  # The mean of the targets is above the exponential of their logarithms' mean.
            ratio = np.divide(*(self._judging.weights @ part for part in (y, self._ended(means, line)[:, 0])))
            line = line._replace(offsets=line.offsets + math.log(ratio) / self.targets.spread)
        each = [self._ended(self._held_out(members, draw), line) for draw in range(draws)]
        counts = {*(2**power for power in range(draws.bit_length())), draws} - {0}
        outputs = {0: self._ended(means, line)} | {count: np.mean(each[:count], 0) for count in sorted(counts)}
        kept.keep(model := self.averaged(members, line), self._calibration(model, outputs))
        seen.remember_training(model, [Batch(self.x, self.y)])
        return model, outputs

    def _calibration(self, model: keras.Model, outputs: dict[int, np.ndarray]) -> Calibration:
        kinds = likelihoods.of(model)
        features = passes.at_means(model, self.x[self.rows], kinds)[1]
        if len(others := _some(self.held < 0)):
            reference = Reference.of(passes.at_means(model, self.x[others], kinds)[1], features)
        else:
            reference = Reference.of(features, {})
        place = reference and reference.place(features)
        found: dict[str, list[answers.Answer | None]] = {}
        for count, values in outputs.items():
            kind: Any = kinds[0].sized(values.shape)
            y = kind.targets(self.y[self.rows], values.shape)
            sample = answers.Sample(values, y, self._judging.weights, np.arange(len(y)), place)
            if self.targets.classes:
                found[str(count)] = [answers.of_classifier(kind, None, sample)]
            else:
                found[str(count)] = [answers.of_regression(kind, None, sample, sample)]
        return Calibration([kinds[0].name], reference, found)

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return passes.in_batches(self.front, self.x[rows], self.front)

    def _held_out(self, members: keras.Model, draw: int | None = None) -> np.ndarray:
        x = self._judging.x
        raw: Any = [likelihoods.UNKNOWN]
        found = passes.outputs_of(members, x) if draw is None else passes.one_draw(members, x, raw, draw)[0]
        return found[np.arange(len(x)), self.held[self.rows]]

    def _ending(self, values: Any, line: Line) -> Any:
        return self.targets.outputs(line.layer(values.shape[-1])(values))

    def _ended(self, outputs: np.ndarray, line: Line) -> np.ndarray:
        return ops.convert_to_numpy(self._ending(ops.convert_to_tensor(outputs), line))


def _some(is_chosen: np.ndarray) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_chosen))[:_MOST_ROWS])
