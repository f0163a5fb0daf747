"""Scoring and exporting classifiers and regressions."""

import dataclasses
from typing import Any

import keras
import numpy as np

import nib_tfp
from nib_tfp import backend, batches, metrics
from nib_tfp.coding.code import Code
from nib_tfp.convert.stripping import for_export
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.storage.exports import Shipment
from train.data.dataset import Split
from train.jobs.bounds import from_test
from train.jobs.job import Outcome, shipment_of
from train.jobs.noisy import NoisyJob

_VALIDATION_DRAWS = 8


def run_model(model: keras.Model, x: Any, draws: int = 0) -> np.ndarray:
    """Returns the outputs at the mean weights, or averaged over seeded draws."""
    if draws:
        return nib_tfp.predict(model, x, draws, seed=0, batch_size=128).mean
    # Under a strategy, `predict_on_batch` would answer once for each replica.
    run = backend.compiled_for(model, "mean weights", lambda model, part: model(part, training=False), False)
    return np.concatenate([run(batches.as_tensors(part)) for part, _, _ in batches.Examples(x).batches(128)])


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

    def validation_loss(self, model: keras.Model) -> float:
        x, y = self.arrays(self.data.validation)
        return first_score(run_model(model, x, _VALIDATION_DRAWS if noisy_weights(model) else 0), y)

    def inputs(self, split: Split) -> Any:
        return split.x

    def about_inputs(self) -> dict[str, Any]:
        """Returns what `train.predict` needs to know to read new files."""
        return {"image_shape": self.data.train.x.shape[1:]}

    def outcome(self, model: keras.Model) -> Outcome:
        model = self.deployed(model)
        return self._scored({draws: Shipment.of(model, draws) for draws in {0, self.draws}})

    def coded_outcome(self, model: keras.Model, code: Code) -> Outcome:
        code = Code(code.data, for_export(self.deployed(code.like), 0))  # What surrounds the network has no weights.
        (compiled := for_export(code.model, 0)).compile("adam", self.loss, jit_compile=False)
        return dataclasses.replace(self._scored({0: shipment_of(code, compiled)}), code=code)

    def _scored(self, shipments: dict[int, Shipment]) -> Outcome:
        """Chooses among the shipments, by their number of draws, on validation data."""
        model, data = shipments[0].model, self.data
        x, test_y = self.inputs(data.validation), np.asarray(data.test.y)
        tried = {draws: first_score(run_model(one.stock, x), data.validation.y) for draws, one in shipments.items()}
        draws = min(tried, key=lambda draws: (tried[draws], draws))
        outputs = run_model(shipments[draws].stock, self.inputs(data.test))
        test, trivial = scores(outputs, test_y), scores(self._trivial(), test_y)
        card = {**self.about_inputs(), "validation_loss_by_draws": tried, "trivial_scores": trivial}
        card |= {f"test_{name}": value for name, value in test.items()}
        chosen = f"the average of {draws} draws" if draws else "the mean weights"
        chosen = "the decoded model" if shipments[draws].code_bytes else chosen
        summary = [f"Exported {chosen}. On {len(test_y):,} test examples:", f"{'':20}{'model':>10}{'trivial':>10}"]
        summary += [f"  {name.replace('_', ' '):18}{value:10.4g}{trivial[name]:10.4g}" for name, value in test.items()]
        if data.classes:
            hits = outputs.argmax(1) == test_y
            recalls = {name: hits[test_y == i].mean() for i, name in enumerate(data.classes) if (test_y == i).any()}
            card["test_recall"] = recalls
            summary += ["Recall per class:", *(f"  {name:18}{recall:10.3f}" for name, recall in recalls.items())]
            card["bound"] = from_test(outputs, data)
            summary.append(card["bound"]["statement"])
        elif noisy_weights(model):
            nib_tfp.calibrate(model, x, data.validation.y)
            lower, upper = interval_around(outputs, nib_tfp.predict(model, self.inputs(data.test), seed=0))
            card["test_coverage_90"] = np.mean((lower <= test_y) & (test_y <= upper))
            summary.append(f"The 90% intervals hold {card['test_coverage_90']:.1%} of the test rows.")
        return Outcome(shipments[draws], card, summary)

    def _trivial(self) -> np.ndarray:
        """Returns the predictions that ignore the inputs: the training set's class shares, or its mean."""
        y, classes = np.asarray(self.data.train.y), self.data.classes
        guess = (np.bincount(y, minlength=len(classes)) + 1) / (len(y) + len(classes)) if classes else y.mean()
        return np.tile(guess, (len(self.data.test), 1))


def interval_around(outputs: np.ndarray, prediction: nib_tfp.Prediction) -> tuple[np.ndarray, np.ndarray]:
    """Returns the 90% interval of `prediction`, centred on the exported model's `outputs`."""
    lower, upper = ((end - prediction.mean + outputs).ravel() for end in prediction.interval(0.9))
    return lower, upper
