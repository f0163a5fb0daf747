"""Scoring and exporting classifiers and regressions."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np

from nib_tfp import batches, likelihoods, metrics
from nib_tfp.coding.code import Code
from nib_tfp.convert import distillation
from nib_tfp.convert.stripping import for_export
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.storage.exports import Shipment
from nib_tfp.tables.decisions import Rule
from nib_tfp.uncertainty import passes
from train.data.dataset import Split
from train.jobs import calibrating, rare
from train.jobs.bounds import from_test
from train.jobs.job import Outcome, shipment_of
from train.jobs.noisy import NoisyJob

_VALIDATION_DRAWS = 8
#: One network may score this much worse than the draws, since it costs one pass. A distilled one trains on this share
#: of the examples that the run has taken.
SMALLER_LOSS, _DISTILLED_WORK = 1.02, 0.25


def run_model(model: keras.Model, x: Any, draws: int = 0) -> np.ndarray:
    """Returns the outputs at the mean weights, or averaged over seeded draws."""
    if draws:
        kinds, parts = likelihoods.of(model), batches.Examples(x).batches(128)
        return np.concatenate([passes.moments(model, part.x, kinds, draws, 0)[1][0].mean for part in parts])
    return passes.outputs_of(model, batches.Examples(x).start(0)[0].x)


def scores(outputs: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Returns the scores of probabilities for class labels, or of values. The first one selects models."""
    if y.dtype.kind == "f":
        return {"rmse": float(np.sqrt(np.mean((outputs.ravel().astype("float64") - y.ravel()) ** 2)))}
    return {
        "nll": metrics.negative_log_likelihood(y, outputs),
        "accuracy": metrics.accuracy(y, outputs),
        "calibration_error": metrics.calibration_error(y, outputs),
    }


def first_score(outputs: np.ndarray, y: Any) -> float:
    return next(iter(scores(outputs, y).values())) if np.isfinite(outputs).all() else np.inf


class SupervisedJob(NoisyJob):
    """A job whose network ends in a softmax over `data.classes`, or in one value."""

    loss_name = "validation NLL (nats), or RMSE (standard deviations of the target)"

    @functools.cached_property
    def choosing(self) -> Split:
        return calibrating.halves(self.data.validation)[0]

    def validation_loss(self, model: keras.Model) -> float:
        x, y = self.arrays(self.choosing)
        return first_score(run_model(model, x, _VALIDATION_DRAWS if noisy_weights(model) else 0), y)

    def inputs(self, split: Split) -> Any:
        return split.x

    def about_inputs(self) -> dict[str, Any]:
        """Returns what `train.predict` needs to know to read new files."""
        return {"image_shape": self.data.train.x.shape[1:]}

    def outcome(self, model: keras.Model) -> Outcome:
        """Chooses among the mean weights, an average of draws and a network that is distilled from draws."""
        model = self.deployed(model)
        calibrator = self._calibrate(model)
        shipments = {draws: Shipment.of(model, draws) for draws in {0, self.draws}}
        tried = {draws: self._loss_of(shipment) for draws, shipment in shipments.items()}
        shipment, card = shipments[min(tried, key=lambda draws: (tried[draws], draws))], {}
        if shipment.draws > 1:
            examples = _DISTILLED_WORK * self.settings.steps * self.settings.batch_size
            distilled = Shipment.of(model, distill=distillation.Request(self.inputs(self.data.train), examples))
            card["validation_loss_distilled"] = loss = self._loss_of(distilled)
            shipment = distilled if loss < min(tried[0], SMALLER_LOSS * tried[shipment.draws]) else shipment
        return self._calibrated(shipment, calibrator, {"validation_loss_by_draws": tried, **card})

    def coded_outcome(self, model: keras.Model, code: Code) -> Outcome:
        code = Code(code.data, for_export(self.deployed(code.like), 0))  # What surrounds the network has no weights.
        return dataclasses.replace(self.decoded_outcome(shipment_of(code, for_export(code.model, 0))), code=code)

    def decoded_outcome(self, shipment: Shipment) -> Outcome:
        shipment.model.compile("adam", self.loss, jit_compile=False)
        card = {"validation_loss_by_draws": {0: self._loss_of(shipment)}}
        return self._calibrated(shipment, self._calibrate(shipment.model), card)

    def _calibrate(self, model: keras.Model) -> calibrating.Calibrator:
        fitting, scoring = calibrating.halves(self.data.validation)
        return calibrating.calibrate(model, self.inputs, self.data, fitting, scoring, self.draws)

    def _loss_of(self, shipment: Shipment) -> float:
        return first_score(run_model(shipment.stock, self.inputs(self.choosing)), self.choosing.y)

    def rule(self, outputs: np.ndarray, y: np.ndarray) -> Rule:
        """Returns how probabilities become classes, given those for held-out examples."""
        return Rule()

    def rule_of(self, stock: keras.Model) -> Rule:
        return Rule()

    def _calibrated(self, shipment: Shipment, calibrator: calibrating.Calibrator, card: dict[str, Any]) -> Outcome:
        shipment = dataclasses.replace(shipment, answers=calibrator.answers_of(shipment.stock))
        took_test = calibrating.halves(self.data.validation)[1] is None
        return self.scored(shipment, card, self.rule_of(shipment.stock), took_test)

    def scored(self, shipment: Shipment, card: dict[str, Any], rule: Rule, took_test: bool = False) -> Outcome:
        """Scores on the test examples. If calibration `took_test`, they cannot tell its coverage."""
        data, x, test_y = self.data, self.inputs(self.data.test), np.asarray(self.data.test.y)
        outputs = run_model(shipment.stock, x)
        test, trivial = scores(outputs, test_y), scores(self._trivial(), test_y)
        if data.classes:
            test["accuracy"] = float(np.mean(hits := rule.decide(outputs) == test_y))
        card = {**self.about_inputs(), **card, "trivial_scores": trivial}
        card |= {f"test_{name}": value for name, value in test.items()}
        chosen = f"the average of {shipment.draws} draws" if shipment.draws else "the mean weights"
        chosen = "a network that is distilled from draws" if shipment.is_distilled else chosen
        chosen = "the decoded model" if shipment.code_bytes else chosen
        summary = [f"Exported {chosen}. On {len(test_y):,} test examples:", f"{'':20}{'model':>10}{'trivial':>10}"]
        summary += [f"  {name.replace('_', ' '):18}{value:10.4g}{trivial[name]:10.4g}" for name, value in test.items()]
        if data.classes:
            recalls = {name: hits[test_y == i].mean() for i, name in enumerate(data.classes) if (test_y == i).any()}
            card["test_recall"] = recalls
            summary += ["Recall per class:", *(f"  {name:18}{recall:10.3f}" for name, recall in recalls.items())]
            entries, lines = rare.on_test(rule, outputs, data)
            card |= entries | {"bound": from_test(outputs, data, rule)}
            summary += [*lines, card["bound"]["statement"]]
        coverage, sentence = calibrating.on_test(shipment, outputs, x, data, took_test)
        return Outcome(shipment, card | coverage, [*summary, sentence])

    def _trivial(self) -> np.ndarray:
        """Returns the predictions that ignore the inputs: the training set's class shares, or its mean."""
        y, classes = np.asarray(self.data.train.y), self.data.classes
        guess = (np.bincount(y, minlength=len(classes)) + 1) / (len(y) + len(classes)) if classes else y.mean()
        return np.tile(guess, (len(self.data.test), 1))
