"""Jobs that train one network under a capacity."""

import abc
import dataclasses
import functools
import math
import warnings
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import keras
import numpy as np

import nib_tfp
from nib_tfp import backend, batches, loop
from nib_tfp.batches import Batch
from nib_tfp.coding.code import Code
from nib_tfp.coding.compression import compress
from nib_tfp.fitting.learning import priced
from nib_tfp.fitting.rounds import Verdict
from nib_tfp.layers.noise.options import Options
from nib_tfp.layers.noise.priors.base import PRIORS
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.uncertainty import verdicts
from train.data.dataset import Split
from train.jobs.job import UNIT_RATE, Job, Outcome
from train.jobs.settings import Noise

Settings = TypeVar("Settings", bound=Noise)


def with_prior(settings: Settings, default: str, bits: float | None = None, scale: float | None = None) -> Settings:
    """Fills in the prior. One without a cap takes the paper's `bits` and `scale`, where the user gives none."""
    prior = settings.prior or default
    if Options(prior=prior, train_size=1).prior_type.caps:
        return dataclasses.replace(settings, prior=prior)
    capacity = settings.capacity or (None if settings.total_capacity else bits)
    return dataclasses.replace(settings, prior=prior, capacity=capacity, prior_scale=settings.prior_scale or scale)


def with_schedule(settings: Settings, usual: loop.Schedule) -> Settings:
    """Fills in the steps, the batch size and the rate where the user gives none."""
    names = ("steps", "batch_size", "learning_rate")
    return dataclasses.replace(settings, **{name: getattr(settings, name) or getattr(usual, name) for name in names})


class NoisyJob(Job):
    """Subclasses give the network and its scores, and fill in the settings that depend on the data."""

    settings: Noise
    shows_report = True
    #: What `validation_loss` measures, for plots.
    loss_name: ClassVar[str]
    loss: Any = None
    keep_best = False

    @classmethod
    def for_command(cls: Any, settings: Noise) -> "NoisyJob":
        """Where the user sets nothing about the noise, takes the capped prior, whose bits are learned."""
        is_set = settings.capacity or settings.total_capacity or settings.prior or settings.prior_scale
        if settings.size and is_set and not (settings.capacity or settings.total_capacity):
            raise ValueError(
                "--size sets its own noise. To train under --prior or --prior-scale first, add --capacity."
            )
        return cls(settings if is_set else dataclasses.replace(settings, prior="capped"))

    @abc.abstractmethod
    def plain(self, dropout: float = 0.0) -> keras.Model:
        """Returns a new network without noise."""

    @abc.abstractmethod
    def validation_loss(self, model: keras.Model) -> float:
        """Returns the score that selects models: lower is better, and the prior's penalty is not in it."""

    @abc.abstractmethod
    def outcome(self, model: keras.Model) -> Outcome:
        """Scores the trained model and prepares its export."""

    @abc.abstractmethod
    def coded_outcome(self, model: keras.Model, code: Code) -> Outcome:
        """Does the same for the model that is decoded from a code of `model`."""

    @functools.cached_property
    def choosing(self) -> Split:
        """The validation examples that choose among rounds, trials and exports."""
        return self.data.validation

    def deployed(self, model: keras.Model) -> keras.Model:
        """Returns the model that is exported: it takes the user's inputs, and answers in the user's units."""
        return model

    def decoded(self, model: keras.Model, code: Code) -> keras.Model:
        """Returns the network that a code of `model` decodes to, in the form that `validation_loss` takes."""
        return code.model

    def round_loss(self, model: keras.Model) -> float:
        """Returns the score by which `keep_best` compares the rounds of one run."""
        return self.validation_loss(model)

    def judge(self, model: keras.Model) -> Verdict:
        """Returns the verdict on a round. Where bits are learned, a classifier's also steers their price."""
        rows = batches.rows(Batch(*self.arrays(self.choosing)), slice(verdicts.ROWS))
        return (verdicts.of_draws(model, rows) if priced(model) else None) or Verdict(self.round_loss(model))

    def arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the inputs and targets that the network trains on."""
        return split.x, split.y

    def default_name(self) -> str:
        if self.settings.total_capacity:
            return f"{self.command}_{self.settings.total_capacity:.0f}bit_total"
        return f"{self.command}_{self.settings.capacity:g}bit" if self.settings.capacity else self.command

    def schedule(self) -> loop.Schedule:
        return loop.Schedule(
            self.settings.steps, self.settings.batch_size, self.settings.learning_rate, self.settings.seed
        )

    def training_loss(self) -> Any:
        return self.loss

    def keeping(self, folder: Path | None) -> dict[str, Any]:
        """Returns where `loop.fit` is to keep its checkpoint and its log."""
        checkpoint = folder and folder / "run.npz"
        return {"checkpoint": checkpoint, "tensorboard": self.settings.tensorboard, "progress": bool(folder)}

    def noise_options(self) -> dict[str, Any]:
        """Returns the options of `bottleneck` other than the amount of bits."""
        prior = "improper" if self.settings.capacity == math.inf else self.settings.prior
        return {
            "prior": prior,
            "prior_scale": self.settings.prior_scale,
            "train_size": len(self.data.train),
            "pretrained": False,
        }

    def build(self) -> keras.Model:
        """Returns the noisy network that the settings ask for, compiled."""
        keras.utils.set_random_seed(self.settings.seed)
        with backend.all_gpus().scope():
            bits: Any = {} if self.settings.total_capacity else self.settings.capacity
            model = nib_tfp.bottleneck(self.plain(), bits, **self.noise_options())
            if (total := self.settings.total_capacity) and not PRIORS[str(self.settings.prior)].is_proper:
                raise ValueError("An improper prior has no total capacity. Use --capacity, or another --prior.")
            if total and self.settings.prior_scale:  # The paper's total: the same bits for each parameter.
                nib_tfp.set_capacity(model, total / sum(weight.size for weight in noisy_weights(model)))
            elif total:
                nib_tfp.set_capacity(model, total_bits=total)
            loop.compile_for(model, self.training_loss(), self.schedule())
        return model

    def train(self, model: keras.Model, folder: Path | None = None) -> keras.Model:
        validate = (lambda: self.judge(model)) if self.keep_best or priced(model) else None
        x, y = self.arrays(self.data.train)
        loop.fit(model, x, y, self.schedule(), validate=validate, **self.keeping(folder))
        return model

    def untrained(self) -> keras.Model:
        return self.deployed(self.build())

    def produce(self, folder: Path | None) -> Outcome:
        settings = self.settings
        if not settings.size:
            return self.outcome(self.train(self.build(), folder))
        x, y = self.arrays(self.data.train)
        training = {name: getattr(settings, name) for name in ("steps", "batch_size", "tensorboard")}
        is_set, codes = settings.capacity or settings.total_capacity, []
        # A code with a bit for each example can overfit, which the usual run avoids by ending on its best round.
        if is_set or 8 * settings.size > len(x):
            model = self.train(self.build(), folder)
            with warnings.catch_warnings(action="ignore"):  # The validation data tells if the size ruins it.
                codes.append(compress(model, size=self.room(), verbose=bool(folder)))
        if not is_set:
            keras.utils.set_random_seed(settings.seed)
            (model := self.plain()).compile(loss=self.loss)
            training["learning_rate"] = UNIT_RATE * settings.learning_rate
        codes.append(self.coded(model, x, y, folder, **training))
        return self.coded_outcome(model, min(codes, key=lambda code: self.validation_loss(self.decoded(model, code))))
