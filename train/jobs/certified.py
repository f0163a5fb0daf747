"""Training, certifying and exporting a classifier."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

import nib_tfp
from models.convnet import build_convnet
from models.mlp import build_mlp
from models.tiny import build_tiny
from nib_tfp.bounds.training import Stage
from nib_tfp.coding.code import Code
from nib_tfp.convert.stripping import for_export
from nib_tfp.storage.exports import Shipment
from nib_tfp.tables import encoding, problem
from nib_tfp.tables.columns import to_inputs
from nib_tfp.tables.decisions import Rule
from train.data import splits
from train.data.dataset import Data, Split
from train.data.images import load_images
from train.data.tables import load_table
from train.jobs import bounds, calibrating, table
from train.jobs.job import Job, Outcome, shipment_of
from train.jobs.settings import CertifySettings, reading
from train.jobs.supervised import run_model, scores


class CertifyJob(Job):
    """A table's preparation is fitted on rows of its own, so that the network's architecture knows no example."""

    command = "certify"
    settings: CertifySettings

    def __init__(self, settings: CertifySettings, data: Data | None = None) -> None:
        self.settings, self.data = settings, data or _load(settings)
        if self.data.doubt:
            raise ValueError(f"These examples give no bound: {self.data.doubt}.")
        self.examples, spare = _random_rows(settings, self.data)
        self.card: dict[str, Any] = {"image_shape": spare.x.shape[1:]}
        self.x = self.examples.x
        if settings.target:
            self.columns = problem.describe(spare.x)
            self.card, self.widen = table.about(self.columns), table.widening(self.columns, spare)
            self.x = run_model(self.widen, encoding.compact(self.inputs(self.examples), self.columns))

    def inputs(self, split: Split) -> Any:
        """Returns what the export takes."""
        return to_inputs(split.x, self.columns) if self.settings.target else split.x

    def default_name(self) -> str:
        return f"{Path(self.data.name).stem}_certified"

    def untrained(self) -> keras.Model:
        return self.deployed(self.plain())

    def produce(self, folder: Path | None) -> Outcome:
        def train(stage: Stage) -> None:
            kept = {"checkpoint": folder / f"{stage.name}.npz", "progress": True} if folder else {}
            stage.fit(self.settings.seed, tensorboard=self.settings.tensorboard, **kept)

        names = (
            "prior",
            "prior_share",
            "size",
            "epochs",
            "steps",
            "batch_size",
            "learning_rate",
            "delta",
            "delta_draws",
        )
        arguments = {name: getattr(self.settings, name) for name in (*names, "attempts", "seed", "independent")}
        keras.utils.set_random_seed(self.settings.seed)
        result = nib_tfp.train_certified(
            self.plain(), self.x, self.examples.y, train=train, checkpoints=folder, **arguments
        )
        code = result.code and Code(result.code.data, for_export(self.deployed(result.code.like), 0))
        shipment = shipment_of(code, code.model) if code else Shipment.of(self.deployed(result.model))
        # The bound has used all other examples, and sets change nothing that the test examples measure.
        calibrator = calibrating.calibrate(shipment.model, self.inputs, self.data, None, None)
        shipment = dataclasses.replace(shipment, answers=calibrator.answers_of(shipment.stock))
        outputs = run_model(shipment.stock, self.inputs(self.data.test))
        card = {f"test_{name}": value for name, value in scores(outputs, np.asarray(self.data.test.y)).items()}
        has_groups = not all(split.is_first().all() for split in (self.data.train, self.data.validation))
        certificate = bounds.stated(result.certificate, has_groups)
        summary = [certificate["statement"], f"Test error: {1 - card['test_accuracy']:.2%}."]
        stated = {"certificate": certificate, "bound": bounds.from_test(outputs, self.data, Rule())}
        return Outcome(
            shipment, self.card | card | stated | {"holdout_bound": result.holdout_bound}, summary, code=code
        )

    def plain(self) -> keras.Model:
        shape, classes, widths = self.x.shape[1:], len(self.data.classes or ()), self.settings.widths
        if self.settings.model == "convnet":
            return build_convnet(shape, classes, (widths or [32])[0], "softmax")
        if self.settings.model == "tiny":
            return build_tiny(shape, classes, np.resize(widths or (8, 16, 16), 3).tolist())
        return build_mlp(shape, classes, widths or (256, 256), output_activation="softmax")

    def deployed(self, model: keras.Model) -> keras.Model:
        return table.table_model(self.columns, lambda rows: model(self.widen(rows))) if self.settings.target else model


def _load(settings: CertifySettings) -> Data:
    every_row = reading(settings, train_size=None)
    if not settings.target:
        return load_images(settings.data, labelled=True, **every_row)
    data = load_table(settings.data, **every_row)
    if not data.classes or settings.model != "dense":
        raise ValueError(f"A table needs --model dense and a target of classes. Is {settings.target!r} a quantity?")
    return data


def _random_rows(settings: CertifySettings, data: Data) -> tuple[Split, Split]:
    """Returns the examples for the bound, one for each group, and those that a table's preparation is fitted on.

    The readers stratify the validation by label, but a bound needs independent examples, so this draws again.
    """
    pool = data.train.joined(data.validation)
    rows = np.random.default_rng(settings.seed).permutation(np.flatnonzero(pool.is_first()))
    spare, rest = np.split(rows, [max(1, round(splits.HELD_OUT_SHARE * len(rows))) * bool(settings.target)])
    if (settings.train_size or 0) > len(rest):
        raise ValueError(
            f"--train-size is {settings.train_size}, but {data.name} has {len(rest)} examples to train on."
        )
    return pool.take(rest[: settings.train_size]), pool.take(spare)
