"""Calibrating a model on held-out rows, and keeping that with its weights."""

import dataclasses
import json
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from nib_tfp import batches, likelihoods
from nib_tfp.accounting import kept, seen
from nib_tfp.batches import Batch
from nib_tfp.fitting import masks
from nib_tfp.graph import structure
from nib_tfp.layers.noise.stochastic import Stochastic
from nib_tfp.likelihoods import Classifier, Likelihood, Regression
from nib_tfp.messages import cause
from nib_tfp.tables import columns
from nib_tfp.uncertainty import answers, passes
from nib_tfp.uncertainty.answers import Answer, Sample
from nib_tfp.uncertainty.heldout import Rows
from nib_tfp.uncertainty.novelty import Features, Reference
from nib_tfp.uncertainty.state import Calibration

#: Averages of up to this many draws are calibrated, and of fewer for a checkpoint, which training waits for.
_DRAWS, _CHECKPOINT_DRAWS = 32, 8
#: With fewer rows than this, `calibrate` uses them all for scores.
_ENOUGH_TO_HALVE = 40
#: Of outputs with many steps or pixels, about this many count.
_MOST_STEPS = 50_000


def calibrate(
    model: keras.Model, x: Any, y: Any = None, held_out: bool = True, sample_weight: Any = None, outputs: Any = None
) -> None:
    """Calibrates intervals, sets, the temperature and novelty on rows that `model` has not trained on.

    `fit` does this with its validation data. The result is saved with the model, and lasts until its weights or its
    capacity change. With `held_out=False` the rows are training data, and give novelty alone: after a training loop
    of your own, make that call first. The data and `sample_weight` are as in `fit`, and `outputs` as in `predict`.

    >>> from nib_tfp import layers, predict
    >>> model = keras.Sequential([keras.Input((2,)), layers.NoisyDense(1)])
    >>> calibrate(model, np.ones((20, 2)), np.arange(20.0))
    >>> lower, upper = predict(model, np.ones((5, 2))).interval(0.9)
    """
    parts = batches.Examples(columns.for_model(model, x), y, sample_weight).drawn()
    if not parts or (held_out and parts[0].y is None):
        raise ValueError("`calibrate` needs targets with weight. Pass `y`, or a data set of (x, y) batches.")
    earlier, kinds = kept.current(model), kinds_of(model, outputs)
    if not held_out:
        seen.remember_training(model, parts)
        if not (getattr(earlier, "scoring", None) or getattr(earlier, "answers", None)):
            found = Calibrator(model, Rows(parts, [], []), kinds).calibration()
            kept.keep(model, dataclasses.replace(found, noises=getattr(earlier, "noises", None)))
        return
    rows = Rows.of(model, getattr(earlier, "training", []), parts, _ENOUGH_TO_HALVE)
    found = Calibrator(model, rows, kinds, getattr(earlier, "reference", None)).calibration()
    if not any(map(any, found.answers.values())):
        raise ValueError(f"Intervals and sets {found.refusal}. Nothing was changed.")
    kept.keep(model, found)


def kinds_of(model: keras.Model, stated: Any = None) -> list[Likelihood]:
    """Returns what the outputs mean. A calibration remembers that, where a loaded model has lost its loss."""
    kinds = likelihoods.of(model, stated)
    names = getattr(kept.current(model), "kinds", None) if likelihoods.UNKNOWN in kinds else None
    pairs = zip(likelihoods.for_each(kinds, len(names)), names, strict=True) if names else ()
    return [kind if kind.name or not name else likelihoods.named(name) for kind, name in pairs] or kinds


def of(model: keras.Model, kinds: list[Likelihood] | None = None) -> Calibration:
    """Returns the calibration of the present weights. `fit` leaves only its rows, so the first to ask does the work."""
    if not isinstance(found := kept.current(model), Rows):
        return found or Calibration()
    try:
        draws = _CHECKPOINT_DRAWS if kept.is_training(model) else _DRAWS
        found = Calibrator(model, found, kinds or likelihoods.of(model)).calibration(draws)
    except Exception as error:  # A user's layers can raise anything, and a trained model must still save and predict.
        warnings.warn(f"The model could not be calibrated: {cause(error)}", stacklevel=3)
        found = Calibration(refusal=f"need a calibration, which failed ({cause(error)})")
    if not kept.is_training(model):
        kept.keep(model, found)
    return found


def save(model: keras.Model, store: Any) -> None:
    """Writes the calibration into a store of Keras' saving."""
    if (found := of(model)).names:
        store["calibration"] = np.frombuffer(found.pack(), np.uint8)
        store["observed_weights"] = np.array([kept.checksum(model)])


def load(model: keras.Model, store: Any) -> None:
    """Reads what `save` wrote, or the Gaussian noise of the first format."""
    stored = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118 (Keras' store is no mapping)
    found = Calibration.unpack(stored["calibration"].tobytes()) if "calibration" in stored else None
    if "observation_noise" in stored:
        found = Calibration(noises=json.loads(stored["observation_noise"].tobytes()))
    # Keras loads the weights after this.
    weights = int(stored["observed_weights"][0]) if "observed_weights" in stored else kept.NEXT_WEIGHTS
    kept.keep(model, found, weights)


class _Part(NamedTuple):
    """A batch of the rows, with what the mean weights make of it."""

    #: With its inputs past any frozen trunk, and those before.
    batch: Batch
    inputs: Any
    outputs: list[np.ndarray]
    features: Features


class Calibrator:
    """Calibrates any predictor that stands for `model` on the same rows."""

    def __init__(
        self, model: keras.Model, rows: Rows, kinds: list[Likelihood], reference: Reference | None = None
    ) -> None:
        self.model, self.kinds, self.refusal = model, kinds, rows.refusal

        def part(batch: Batch) -> _Part:
            self.model, x = passes.past_trunk(model, batch.x)
            return _Part(batch._replace(x=x), batch.x, *passes.at_means(self.model, x, kinds))

        self.training, self.fitting, self.scoring = (
            list(map(part, parts)) for parts in (rows.training, rows.fitting, rows.scoring)
        )
        # The scale of novelty is part of a spread, so the rows for the scores have no say in it.
        known, others = (self.training, self.fitting * bool(self.scoring)) if self.training else (self.fitting, [])
        self.reference = reference or Reference.of(_features(known), _features(others))
        self.samples: dict[tuple[int, int], tuple[np.ndarray, Sample]] = {}

    def calibration(self, draws: int = _DRAWS) -> Calibration:
        parts, found = self.fitting + self.scoring, {}
        if self.scoring:
            # A model without noise may be decoded from a code, which a temperature would be no part of.
            is_noisy = bool(structure.find(self.model, Stochastic))
            found["0"] = self._answers([self._folded(part, part.outputs) for part in parts], is_noisy)
            for count, outputs in self._averages(draws).items() if is_noisy and any(found["0"]) else ():
                found[str(count)] = self._answers(outputs, count > 1)  # One draw stays within its capacity.
        names = [kind.name for kind in likelihoods.for_each(self.kinds, len((self.training + parts)[0].outputs))]
        return Calibration(names, self.reference, found, self.refusal)

    def answers_of(self, stock: keras.Model) -> list[Answer | None] | None:
        """Returns the answers for a model without noise, as it is."""
        parts = (self.fitting + self.scoring) * bool(self.scoring)
        outputs = [self._folded(part, passes.at_means(stock, part.inputs, self.kinds)[0]) for part in parts]
        return self._answers(outputs, may_temper=False) if parts else None

    def _averages(self, draws: int) -> dict[int, list[list[np.ndarray]]]:
        """Returns averages of 1, 2, 4 and more draws. The rows take turns with the draws, so no lucky one decides."""
        found: dict[int, list[list[np.ndarray]]] = {2**power: [] for power in range(draws.bit_length())}
        for part in self.fitting + self.scoring:
            each = [self._folded(part, passes.one_draw(self.model, part.batch.x, self.kinds, i)) for i in range(draws)]
            examples = [self._sample(part, index)[1].examples for index in range(len(part.outputs))]
            for count, averages in found.items():
                averages.append(
                    [
                        np.stack(values)[(rows * count + np.arange(count)[:, None]) % draws, np.arange(len(rows))].mean(
                            0
                        )
                        for rows, *values in zip(examples, *each, strict=True)
                    ]
                )
        return found

    def _folded(self, part: _Part, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return [_fold(output)[self._sample(part, index)[0]] for index, output in enumerate(outputs)]

    def _sample(self, part: _Part, index: int) -> tuple[np.ndarray, Sample]:
        """Returns which of an output's folded rows count, and those at the mean weights, with the user's targets."""
        if (key := (id(part), index)) not in self.samples:
            y, weights = [*masks.targets_and_weights(self.model, part.batch), *[(None, None)] * index][index]
            outputs = part.outputs[index]
            steps, folded = outputs.shape[: max(1, outputs.ndim - 1)], _fold(outputs)
            weights = np.ones(1) if weights is None else weights
            weights = np.broadcast_to(weights.reshape((*weights.shape, *[1] * len(steps))[: len(steps)]), steps).ravel()
            if y is None or not batches.is_dense(y) or y.size % len(folded):
                y, weights = np.zeros(len(folded)), 0 * weights
            rows = np.flatnonzero(weights * ~np.isnan(y.reshape(len(folded), -1)).all(1))
            rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_STEPS])
            examples = rows // (len(folded) // len(outputs))
            place = self.reference and self.reference.place(part.features).of(examples)
            y = y.reshape(len(folded), -1)[rows]
            self.samples[key] = rows, Sample(folded[rows], y, weights[rows].astype(np.float64), examples, place)
        return self.samples[key]

    def _answers(self, outputs: list[list[np.ndarray]], may_temper: bool) -> list[Answer | None]:
        """`outputs` are folded, for each of the fitting and the scoring parts."""
        found: list[Answer | None] = []
        for index, kind in enumerate(likelihoods.for_each(self.kinds, len(outputs[0]))):
            kind = kind.sized(self.scoring[0].outputs[index].shape).averaged()
            held_out = [
                self._sample(part, index)[1]._replace(outputs=each[index])
                for part, each in zip(self.fitting + self.scoring, outputs, strict=True)
            ]
            try:
                fitting = Sample.join(kind, held_out[: len(self.fitting)])
                if (scoring := Sample.join(kind, held_out[len(self.fitting) :])) is None:
                    raise ValueError("The targets are all NaN, or do not have the shape of the outputs")
                if isinstance(kind, Classifier):
                    found.append(answers.of_classifier(kind, fitting if may_temper else None, scoring))
                elif isinstance(kind, Regression):
                    training = Sample.join(kind, [self._sample(part, index)[1] for part in self.training])
                    found.append(answers.of_regression(kind, training, fitting, scoring))
                else:
                    raise ValueError(f"{kind.name} are neither classes nor numbers")
            except ValueError as error:
                self.refusal = f"need targets that fit the outputs, whose meaning `outputs=` can state. {cause(error)}"
                found.append(None)
        return found


def _fold(outputs: np.ndarray) -> np.ndarray:
    return outputs.reshape(-1, outputs.shape[-1] if outputs.ndim > 1 else 1)


def _features(parts: list[_Part]) -> Features:
    depths = set.intersection(*(set(part.features) for part in parts)) if parts else ()
    return {depth: np.concatenate([part.features[depth] for part in parts]) for depth in sorted(depths, key=int)}
