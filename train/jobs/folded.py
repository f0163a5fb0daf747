"""Jobs whose training and validation examples are shared out in folds."""

import abc
import dataclasses
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp import loop
from nib_tfp.accounting import kept
from nib_tfp.folds import training
from nib_tfp.folds.training import Folds
from nib_tfp.storage.exports import Shipment
from train.data.dataset import Split
from train.jobs.job import Outcome
from train.jobs.supervised import SMALLER_LOSS, SupervisedJob, first_score


class FoldedJob(SupervisedJob):
    """Unless it `is_folded`, it trains one network as any other job does. A code has no room for several."""

    keep_best = True
    is_folded: bool
    price = training.PRICE

    @abc.abstractmethod
    def make_folds(self) -> Folds: ...

    @functools.cached_property
    def folds(self) -> Folds:
        return self.make_folds()

    @functools.cached_property
    def pool(self) -> Split:
        return self.data.train.joined(self.data.validation)

    def schedule(self) -> loop.Schedule:
        return dataclasses.replace(super().schedule(), price=self.price) if self.is_folded else super().schedule()

    def trained_rows(self) -> int:
        return len(self.pool if self.is_folded else self.data.train)

    def training_loss(self) -> Any:
        return self.folds.loss if self.is_folded else self.loss

    def noise_options(self) -> dict[str, Any]:
        return super().noise_options() | (self.folds.options if self.is_folded else {})

    def untrained(self) -> keras.Model:
        return self.deployed(self.folds.averaged(self.build())) if self.is_folded else super().untrained()

    def train(self, model: keras.Model, folder: Path | None = None) -> keras.Model:
        if not self.is_folded:
            return super().train(model, folder)
        self.folds.train(model, self.schedule(), **self.keeping(folder))
        return model

    def validation_loss(self, model: keras.Model) -> float:
        return self.folds.score(model) if self.is_folded else super().validation_loss(model)

    def outcome(self, model: keras.Model) -> Outcome:
        if not self.is_folded:
            return super().outcome(model)
        averaged, outputs = self.folds.finish(model, self.draws)
        kept.keep(whole := self.deployed(averaged), state := kept.current(averaged))
        y = np.asarray(self.pool.y)[self.folds.rows]
        tried = {draws: first_score(outputs[draws], y) for draws in {0, self.draws}}
        draws = self.draws if SMALLER_LOSS * tried[self.draws] < tried[0] else 0
        shipment = dataclasses.replace(Shipment.of(whole, draws), answers=state.answers[str(draws)])
        card = {"validation_loss_by_draws": tried, "folds": self.folds.count}
        return self.scored(shipment, card, self.rule(outputs[draws], y))
