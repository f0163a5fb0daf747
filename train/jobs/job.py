"""What a command needs to know to train, score and export one kind of model."""

import abc
import argparse
import dataclasses
import math
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np

import nib_tfp
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.saving import Shipment
from train.data.dataset import Data, Split
from train.run import loop, output


@dataclasses.dataclass
class Outcome:
    """A trained model, and what goes with it into the export and onto the screen."""

    shipment: Shipment
    card: dict[str, Any]
    summary: list[str]
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)


class Job(abc.ABC):
    """The data and flags of one run. Subclasses fill in the defaults that depend on the data."""

    command: ClassVar[str]
    #: The one prior scale of the paper's objective, where the user gives none.
    paper_prior_scale: ClassVar[float | None] = None
    #: What `validation_loss` measures, for plots.
    loss_name: ClassVar[str]
    loss: Any = None
    keep_best = False

    def __init__(self, flags: argparse.Namespace, data: Data) -> None:
        self.flags, self.data = flags, data
        flags.prior = flags.prior or "capped"
        if flags.prior != "capped":
            flags.prior_scale = flags.prior_scale or self.paper_prior_scale

    @abc.abstractmethod
    def plain(self, dropout: float = 0.0) -> keras.Model:
        """Returns a new network without noise."""

    @abc.abstractmethod
    def validation_loss(self, model: keras.Model) -> float:
        """Returns the score that selects models: lower is better, and the prior's penalty is not in it."""

    @abc.abstractmethod
    def outcome(self, model: keras.Model) -> Outcome:
        """Scores the trained model and prepares its export."""

    def deployed(self, model: keras.Model) -> keras.Model:
        """Returns the model that is exported: it takes the user's inputs, and answers in the user's units."""
        return model

    def round_loss(self, model: keras.Model) -> float:
        """Returns the score by which `keep_best` compares the rounds of one run."""
        return self.validation_loss(model)

    def arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the inputs and targets that the network trains on."""
        return split.x, split.y

    def default_name(self) -> str:
        flags = self.flags
        if flags.total_capacity:
            return f"{self.command}_{flags.total_capacity:.0f}bit_total"
        return f"{self.command}_{flags.capacity:g}bit" if flags.capacity else self.command

    def output_path(self) -> Path:
        return Path(self.flags.output or Path("saved_models", self.default_name()))

    def schedule(self) -> loop.Schedule:
        return loop.Schedule(self.flags.steps, self.flags.batch_size, self.flags.learning_rate, self.flags.seed)

    def noise_options(self) -> dict[str, Any]:
        """Returns the options of `bottleneck` other than the amount of bits."""
        prior = "improper" if self.flags.capacity == math.inf else self.flags.prior
        return {
            "prior": prior,
            "prior_scale": self.flags.prior_scale,
            "train_size": len(self.data.train),
            "pretrained": False,
        }

    def build(self) -> keras.Model:
        """Returns the noisy network that the flags ask for, compiled."""
        keras.utils.set_random_seed(self.flags.seed)
        with loop.strategy().scope():
            model = nib_tfp.bottleneck(self.plain(), self.flags.capacity, **self.noise_options())
            if (total := self.flags.total_capacity) and self.flags.prior == "improper":
                raise ValueError("An improper prior has no total capacity. Use --capacity, or another --prior.")
            if total and self.flags.prior_scale:  # The paper's total: the same bits for each parameter.
                nib_tfp.set_capacity(model, total / sum(weight.size for weight in noisy_weights(model)))
            elif total:
                nib_tfp.set_capacity(model, total_bits=total)
            loop.compile_for(model, self.loss, self.schedule())
        return model

    def train(self, model: keras.Model, checkpoint: Path | None = None, progress: bool = False) -> keras.Model:
        validate = (lambda: self.round_loss(model)) if self.keep_best else None
        x, y = self.arrays(self.data.train)
        loop.fit(model, x, y, self.schedule(), checkpoint, validate, self.flags.tensorboard, progress)
        return model

    def description(self) -> dict[str, Any]:
        return output.describe(self.command, self.flags, self.data)

    def run(self) -> None:
        """Trains, exports and prints the summary."""
        with output.claim(self.output_path(), self.description(), self.flags.overwrite) as folder:
            self.rehearse(model := self.build())
            self.publish(self.outcome(self.train(model, folder / "run.npz", progress=True)), self.description())

    def rehearse(self, model: keras.Model) -> None:
        output.rehearse(self.output_path(), lambda: self.deployed(model), getattr(self.flags, "draws", 0))

    def publish(self, outcome: Outcome, description: dict[str, Any]) -> None:
        path = self.output_path()
        summary = output.publish(path, outcome.shipment, {**description, **outcome.card}, outcome.files)
        print("", dataclasses.replace(summary, train_size=len(self.data.train)), "", sep="\n")
        print(*outcome.summary, f"Saved to {path}", sep="\n")
