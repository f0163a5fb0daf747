"""What every command that exports a model does: claim the output, try an export, train, and export."""

import abc
import dataclasses
from pathlib import Path
from typing import Any

import keras

from nib_tfp.batches import Examples
from nib_tfp.coding.code import Code
from nib_tfp.coding.compression import fulfil, outline_of
from nib_tfp.coding.request import Request
from nib_tfp.storage import cards
from nib_tfp.storage.exports import CODE_FILE, Shipment
from train.data.dataset import Data
from train.jobs.settings import Run
from train.run import claims, flags

#: What `train.predict` reads on a card. A .nib file has it too, so that it can travel alone.
_ABOUT_INPUTS = ("classes", "image_shape", "columns", "vae", "text_column", "backbone", "rare_class", "threshold")
#: A code's weights have unit size, so they train at this many times a command's learning rate.
UNIT_RATE = 25


@dataclasses.dataclass
class Outcome:
    """A trained model, and what goes with it into the export and onto the screen."""

    shipment: Shipment
    card: dict[str, Any]
    summary: list[str]
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    #: The code that the stock model was decoded from.
    code: Code | None = None


def shipment_of(code: Code, model: keras.Model) -> Shipment:
    """Returns the decoded model for export, beside the `model` that `nib_tfp.load` will give."""
    return Shipment(model, code.model, 0, len(code.data))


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
        size = f"_{self.settings.size}B" if self.settings.size else ""
        return Path(self.settings.output or Path("saved_models", self.default_name() + size))

    def trained_rows(self) -> int:
        return len(self.data.train)

    def room(self) -> int | None:
        """Returns the bytes of a code that are for the network."""
        return self.settings.size

    def coded(self, model: keras.Model, x: Any, y: Any, folder: Path | None, **training: Any) -> Code:
        """Trains a copy of a compiled `model` for the size in the settings."""
        kept: dict[str, Any] = {"checkpoint": folder and folder / "code.npz", "verbose": bool(folder)}
        return fulfil(Request(self.room(), seed=self.settings.seed, **kept, **training), model, Examples(x, y))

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

    def rehearse(self, path: Path) -> None:
        """Fails now, where the export would after training."""
        if self.settings.size:
            outline_of(self.untrained()).require(self.room() or 0)
        claims.rehearse(path, self.untrained, 0 if self.settings.size else self.draws)

    def run(self) -> None:
        path, description = self.output_path(), self.description()
        with claims.claim(path, description, self.settings.overwrite) as folder:
            self.rehearse(path)
            outcome = self.produce(folder)
            card = description | outcome.card
            if outcome.code:
                about = {key: card[key] for key in _ABOUT_INPUTS if key in card}
                about["settings"] = {"image_size": card["settings"].get("image_size")}
                outcome.files[CODE_FILE] = content = outcome.code.file(cards.plain(about))
                outcome.summary.append(
                    f"The exported model is decoded from a code of {len(outcome.code.data):,} bytes. "
                    f"With its architecture, {CODE_FILE} has {len(content):,}."
                )
            report = claims.publish(path, outcome.shipment, card, outcome.files)
        if self.shows_report and not self.settings.size:
            print("", dataclasses.replace(report, train_size=self.trained_rows()), sep="\n")
        print("", *outcome.summary, f"Saved to {path}", sep="\n")
