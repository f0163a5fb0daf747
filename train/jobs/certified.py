"""Training, certifying and exporting a classifier."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import nib_tfp
from models.convnet import build_convnet
from models.mlp import build_mlp
from nib_tfp.batches import Examples
from nib_tfp.bounds import error_rates
from nib_tfp.bounds.training import CertifiedModel, Stage
from nib_tfp.storage.exports import Shipment
from nib_tfp.tables.columns import to_inputs
from train.data.dataset import Data, Split
from train.data.images import load_images
from train.data.tables import load_table
from train.jobs import preparation
from train.jobs.job import Job, Outcome
from train.jobs.settings import CertifySettings
from train.jobs.supervised import run_model, scores

_TEST_DRAWS = 20_000


class CertifyJob(Job):
    command = "certify"
    settings: CertifySettings

    def __init__(self, settings: CertifySettings, data: Data | None = None) -> None:
        self.settings, self.data = settings, data or _load(settings)
        self.examples, spare, self.test = _random_splits(settings, self.data)
        self.card: dict[str, Any] = {"image_shape": spare.x.shape[1:]}
        if settings.target:
            self.card = {"columns": (about := preparation.describe_columns(self.examples.x))}
            self.preparation = preparation.fit_preparation(spare.x, about)
            self.examples, self.test = (
                Split(run_model(self.preparation, to_inputs(split.x, about)), split.y)
                for split in (self.examples, self.test)
            )

    def default_name(self) -> str:
        return f"{Path(self.data.name).stem}_certified"

    def untrained(self) -> keras.Model:
        return self._deployed(nib_tfp.bottleneck(self._plain(), pretrained=True))

    def produce(self, folder: Path | None) -> Outcome:
        def train(stage: Stage) -> None:
            kept = {"checkpoint": folder / f"{stage.name}.npz", "progress": True} if folder else {}
            stage = dataclasses.replace(stage, steps=self.settings.steps or stage.steps)
            stage.fit(self.settings.seed, tensorboard=self.settings.tensorboard, **kept)

        names = ("prior", "prior_share", "epochs", "batch_size", "learning_rate", "delta", "delta_draws", "draws")
        arguments = {name: getattr(self.settings, name) for name in (*names, "seed", "independent")}
        result = nib_tfp.train_certified(self._plain(), self.examples.x, self.examples.y, train=train, **arguments)
        card, summary = _scores(result, self.test.x, np.asarray(self.test.y))
        return Outcome(Shipment.of(self._deployed(result.model)), self.card | card, summary)

    def _plain(self) -> keras.Model:
        shape, classes, widths = self.examples.x.shape[1:], len(self.data.classes or ()), self.settings.widths
        if self.settings.model == "convnet":
            return build_convnet(shape, classes, (widths or [32])[0], "softmax")
        return build_mlp(shape, classes, widths or (256, 256), output_activation="softmax")

    def _deployed(self, model: keras.Model) -> keras.Model:
        return (
            preparation.table_model(self.preparation, model(self.preparation.output)) if self.settings.target else model
        )


def _load(settings: CertifySettings) -> Data:
    if not settings.target:
        return load_images(
            settings.data, labelled=True, train_size=None, image_size=settings.image_size, seed=settings.seed
        )
    reading = {name: getattr(settings, name) for name in ("target", "ignore", "task", "seed")}
    data = load_table(settings.data, train_size=None, **reading)
    if not data.classes or settings.model == "convnet":
        raise ValueError(f"A table needs --model dense and a target of classes. Is {settings.target!r} a quantity?")
    return data


def _random_splits(settings: CertifySettings, data: Data) -> tuple[Split, Split, Split]:
    """Returns the examples for the bound, those that a table's preparation is fitted on, and the test examples.

    The readers stratify by label, but a bound needs independent examples, so this pools their splits and draws again.
    """
    parts = [data.train, data.validation, *[data.test] * (not data.own_test)]
    x = (pd.concat if settings.target else np.concatenate)([part.x for part in parts])
    y = np.concatenate([np.asarray(part.y) for part in parts])
    ends = np.cumsum([len(data.test) * (not data.own_test), len(data.validation) * bool(settings.target)])
    test, spare, rest = np.split(np.random.default_rng(settings.seed).permutation(len(y)), ends)
    if (settings.train_size or 0) > len(rest):
        raise ValueError(
            f"--train-size is {settings.train_size}, but {data.name} has {len(rest)} examples to train on."
        )
    examples, prepared, drawn = (
        Split(x.take(rows, axis=0), y[rows]) for rows in (rest[: settings.train_size], spare, test)
    )
    return examples, prepared, data.test if data.own_test else drawn


def _scores(result: CertifiedModel, x: np.ndarray, y: np.ndarray) -> tuple[dict[str, Any], list[str]]:
    certificate = result.certificate
    noisy_error = error_rates.measure_error(
        result.model, Examples(x, y), "probabilities", _TEST_DRAWS, seed_word=1
    ).error
    exported = scores(run_model(result.model, x), y)
    derived = {name: getattr(certificate, name) for name in ("error_bound", "confidence", "vacuous")}
    summary = f"{certificate}\nTest error: {noisy_error:.2%} under noise, "
    summary += f"{1 - exported['accuracy']:.2%} at the mean weights (exported)."
    if result.holdout_bound is not None:
        summary += f"\nFor comparison, the plain hold-out bound on the same split is {result.holdout_bound:.2%}."
    return {
        "certificate": {**derived, **dataclasses.asdict(certificate), "statement": str(certificate)},
        "noisy_test_error": noisy_error,
        "holdout_bound": result.holdout_bound,
        **{f"test_{name}": value for name, value in exported.items()},
    }, [summary]
