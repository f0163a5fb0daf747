"""Pruning a network to the size that the data supports."""

from pathlib import Path
from typing import Any

import keras

import nib_tfp
from models.mlp import build_mlp
from train.jobs.convnet import ConvnetJob
from train.jobs.job import Job, Outcome
from train.jobs.settings import ConvnetSettings, PruneSettings, TableSettings, reading
from train.jobs.table import DenseTableJob


class PruneJob(Job):
    """It borrows the data, the scores and the way back to the user's units from the job that would train on them."""

    command = "free_energy"
    settings: PruneSettings

    def __init__(self, settings: PruneSettings) -> None:
        if settings.target and (settings.convnet or settings.image_size):
            raise ValueError("--convnet and --image-size are for images, and --target is for a table. Leave one out.")
        if not settings.target and str(settings.data).lower().endswith((".csv", ".tsv", ".xlsx", ".parquet")):
            raise ValueError(f"{settings.data} is a table. Name the column to predict with --target.")
        given: dict[str, Any] = reading(settings, draws=0, data=settings.data, size=settings.size)
        self.job = DenseTableJob(TableSettings(**given)) if settings.target else ConvnetJob(ConvnetSettings(**given))
        self.settings, self.data = settings, self.job.data

    def default_name(self) -> str:
        return f"{Path(self.data.name).stem}_pruned"

    def room(self) -> int | None:
        return self.job.room()

    def untrained(self) -> keras.Model:
        return self.job.deployed(self._plain())

    def produce(self, folder: Path | None) -> Outcome:
        steps, seed = self.settings.steps, self.settings.seed
        x, y = self.job.arrays(self.data.train)
        pruned = nib_tfp.free_energy.prune(
            self._plain(), x, y, steps=steps, seed=seed, verbose=True, checkpoints=folder
        )
        if self.settings.size:
            pruned.model.compile(loss=self.job.loss)
            outcome = self.job.coded_outcome(pruned.model, self.coded(pruned.model, x, y, folder, steps=steps))
        else:
            outcome = self.job.outcome(pruned.model)
        found = {
            name: value for name, value in vars(pruned).items() if name not in ("model", "scores", "scores_before")
        }
        outcome.card["pruning"] = found | {name: vars(found[name]) for name in ("free_energy", "free_energy_before")}
        outcome.summary[:0] = [str(pruned), ""]
        return outcome

    def _plain(self) -> keras.Model:
        keras.utils.set_random_seed((settings := self.settings).seed)
        shape, classes = self.job.arrays(self.data.train)[0].shape[1:], self.data.classes
        widths = settings.widths or ((32, 32) if settings.target else (32, 64) if settings.convnet else (300, 100))
        activation = settings.activation or ("tanh" if settings.target else "relu")
        units, head = (len(classes), "softmax") if classes else (1, None)
        if not settings.convnet:
            return build_mlp(shape, units, widths, activation, head)
        hidden = [keras.layers.Conv2D(width, 3, 2, "same", activation=activation) for width in widths]
        last = keras.layers.Dense(units, head, name="outputs")
        return keras.Sequential(
            [keras.Input(shape, name="images"), *hidden, keras.layers.Flatten(), last], name="convnet"
        )
