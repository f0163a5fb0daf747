"""What every command that exports a model does: claim the output, try an export, train, and export."""

import abc
import dataclasses
from pathlib import Path
from typing import Any

import keras

from nib_tfp.storage import cards
from nib_tfp.storage.exports import Shipment
from train.data.dataset import Data
from train.jobs.settings import Run
from train.run import claims, flags


@dataclasses.dataclass
class Outcome:
    """A trained model, and what goes with it into the export and onto the screen."""

    shipment: Shipment
    card: dict[str, Any]
    summary: list[str]
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)


class Job(abc.ABC):
    """The settings and data of one run."""

    command: str
    settings: Run
    data: Data
    #: The most draws that the export may average.
    draws = 0
    shows_report = False

    @abc.abstractmethod
    def default_name(self) -> str:
        """Returns the export's name under saved_models/."""

    @abc.abstractmethod
    def untrained(self) -> keras.Model:
        """Returns a model like the one that will be exported."""

    @abc.abstractmethod
    def produce(self, folder: Path | None) -> Outcome:
        """Trains and scores the model. With a `folder`, it keeps checkpoints there and shows progress."""

    def output_path(self) -> Path:
        return Path(self.settings.output or Path("saved_models", self.default_name()))

    def description(self) -> dict[str, Any]:
        """Returns the entries of the card that tell one run from another."""
        sizes = {name: len(getattr(self.data, name)) for name in ("train", "validation", "test")}
        data = {"name": self.data.name, "fingerprint": self.data.fingerprint, **sizes}
        return cards.plain(
            {
                "command": self.command,
                "settings": flags.recorded(self.settings),
                "data": data,
                "classes": self.data.classes,
            }
        )

    def run(self) -> None:
        path, description = self.output_path(), self.description()
        with claims.claim(path, description, self.settings.overwrite) as folder:
            claims.rehearse(path, self.untrained, self.draws)
            outcome = self.produce(folder)
            report = claims.publish(path, outcome.shipment, description | outcome.card, outcome.files)
        if self.shows_report:
            print("", dataclasses.replace(report, train_size=len(self.data.train)), sep="\n")
        print("", *outcome.summary, f"Saved to {path}", sep="\n")
