"""Exports that open with or without this package."""

import dataclasses
import shutil
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp import backend, batches
from nib_tfp.accounting import kept
from nib_tfp.accounting.reports import Report, report
from nib_tfp.convert.stripping import for_export
from nib_tfp.graph import copying, hub, structure, tasks
from nib_tfp.storage import atomic, borrowing, cards, saved_model
from nib_tfp.tables import columns
from nib_tfp.uncertainty import calibration
from nib_tfp.uncertainty.answers import Answer
from nib_tfp.uncertainty.state import Calibration

CODE_FILE = "model.nib"
_NOISY_MODEL = "noisy.keras"
#: Inside the noisy model's archive, so that all which no capacity covers is in one file.
_CALIBRATION = "calibration.npz"
_STOCK_MODEL = ("config.json", "metadata.json", "model.weights.h5")


def export(
    model: keras.Model,
    path: str | Path,
    draws: int = 0,
    overwrite: bool = False,
    card: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
    distill: Any = None,
) -> None:
    """Writes a directory that `keras.models.load_model`, `tf.saved_model.load` and `nib_tfp.load` all open.

    The first two get `strip(model, draws, distill=distill)` in float32, and do not need this package. A calibrated
    classifier has its temperature applied, also at the mean weights. Each export draws anew, so score the model that
    they load. The directory appears whole or not at all.
    `overwrite` replaces only an earlier export, and keeps any files that were added to it. `card` adds entries to
    card.json, and `files` adds files by name.

    >>> import tempfile
    >>> from nib_tfp.layers import NoisyDense
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(keras.Sequential([keras.Input((4,)), NoisyDense(2)]), folder + "/model")
    ...     type(keras.models.load_model(folder + "/model").layers[0]).__name__
    'Dense'
    """
    if not backend.ON_TENSORFLOW:
        raise ValueError(
            "An export holds a SavedModel, which needs TensorFlow. Here, use nib_tfp.strip(model).save(...)."
        )
    check_place(path, overwrite)
    if not all(np.isfinite(keras.ops.convert_to_numpy(weight)).all() for weight in model.trainable_weights):
        raise ValueError(
            f"Model '{model.name}' has weights that are NaN or infinite. Check its data for such values, "
            "or train it again at a lower rate."
        )
    Shipment.of(model, draws, distill).write(path, overwrite, card, files)


def check_place(path: str | Path, overwrite: bool) -> dict[str, Any] | None:
    """Returns the card of the export that is at `path`, if any, and raises an error if that may not be replaced."""
    atomic.recover(place := Path(path).expanduser().resolve())
    return cards.check_replaceable(place, overwrite)


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A noisy model and the stock model that stands for it: drawn once, so that what is scored is what is written."""

    model: keras.Model
    stock: keras.Model
    draws: int
    #: The length of the code that `stock` was decoded from, if it was. Its file is among `write`'s.
    code_bytes: int | None = None
    is_distilled: bool = False
    #: The calibration of `stock` itself, for each output.
    answers: list[Answer | None] | None = None

    @classmethod
    def of(cls, model: keras.Model, draws: int = 0, distill: Any = None) -> "Shipment":
        model = tasks.unfolded(model)
        return cls(model, for_export(model, draws, distill, tempered=True), draws, is_distilled=distill is not None)

    def write(
        self,
        path: str | Path,
        overwrite: bool = False,
        card: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> Report:
        """Writes the export, and returns the report that is on its card."""
        calibration.of(self.model)
        path, summary = Path(path).expanduser().resolve(), report(self.model)
        totals = ("parameters", "nominal_bits", "realized_bits", "guaranteed", "doubts")
        gaps = self._gaps(summary)
        covers = "the stock model, which is one draw from the system's entropy; not the mean weights in noisy.keras"
        entries = {
            "settings": {},
            "data": None,
            **(card or {}),
            "draws": 0 if self.is_distilled else self.draws,
            "needs_keras_hub": any(map(structure.is_from_hub, structure.walk(self.stock))),
            "distilled": self.is_distilled,
            **({"code": {"file": CODE_FILE, "bytes": self.code_bytes}} if self.code_bytes else {}),
            "capacity": {
                **{name: getattr(summary, name) for name in totals},
                **{name: value for name, value in dataclasses.asdict(summary).items() if name != "train_size"},
                "covers_stock_model": not gaps,
                "covers": f"one noisy draw at most, and not the stock model: {'; '.join(gaps)}" if gaps else covers,
            },
            "observation_noise": calibration.of(self.model).noises,
            "compile": self.model.get_compile_config() if self.model.compiled else None,
        }
        with atomic.replacing(path) as staging:
            earlier = cards.check_replaceable(path, overwrite)
            entries["format_version"] = cards.FORMAT_VERSION if self._write_models(staging) else 1
            for name, content in (files or {}).items():
                (staging / name).write_bytes(content)
            cards.write_card(staging, entries)
            if earlier is not None:
                _keep_added_files(path, staging, earlier)
        return summary

    def rehearse(self, path: Path) -> int:
        """Writes the models where `write` would first, and removes them again. Returns their size in bytes."""
        with atomic.replacing(path.expanduser().resolve(), commit=False) as staging:
            self._write_models(staging)
            return sum((staging / name).stat().st_size for name in atomic.contents(staging))

    def _write_models(self, folder: Path) -> bool:
        """Returns whether the noisy model takes its frozen weights from the stock model's file."""
        for part in structure.find(self.model, copying.Borrowed):
            part.get_config()  # Says why this part cannot be saved.
        # An uncompiled copy, where the optimizer's state would triple the size.
        is_bare = not self.model.compiled or (
            isinstance(self.model.loss, str) and not getattr(self.model.optimizer, "built", True)
        )
        hub.keep_words(noisy := self.model if is_bare else copying.copy_layer(self.model))
        hub.keep_words(self.stock)
        noisy.save(folder / _NOISY_MODEL)
        keras.saving.save_model(self.stock, folder, zipped=False)
        shares = borrowing.leave_out(folder / _NOISY_MODEL, self.model, folder / _STOCK_MODEL[-1])
        if (state := calibration.of(self.model).with_stock(self.answers)).names:
            with zipfile.ZipFile(folder / _NOISY_MODEL, "a") as archive:
                archive.writestr(_CALIBRATION, state.pack())
        saved_model.write(self.stock, folder)
        return shares

    def _gaps(self, summary: Report) -> list[str]:
        """Returns why the capacity is no bound on what the stock model holds."""
        reasons = {
            f"it is decoded from {CODE_FILE}, and holds at most that code's bits": bool(self.code_bytes),
            "it holds the mean weights": self.draws == 0 and not (self.code_bytes or self.is_distilled),
            "it is an average of draws": self.draws > 1 and not self.is_distilled,
            "it is distilled from draws": self.is_distilled,
            "its ActivationBottleneck is a tanh without noise": bool(summary.activation_bits),
        }
        return [*(reason for reason, holds in reasons.items() if holds), *summary.doubts]


def load(path: str | Path, custom_objects: dict[str, Any] | None = None) -> keras.Model:
    """Returns the noisy model of an export, compiled as it was but with a new optimizer state.

    Keras' safe mode stays on, so no code runs from the files. Your own classes and losses go in `custom_objects`.

    >>> load("saved_models/vae_2bit").name
    'vae'
    """
    folder = Path(path).expanduser()
    card = cards.read_card(folder)
    file = cards.verify(folder, card, _NOISY_MODEL)
    with borrowing.made_whole(file, lambda: cards.verify(folder, card, _STOCK_MODEL[-1])) as whole:
        _import_hub(card)
        model = hub.freeze_again(keras.saving.load_model(whole, custom_objects, False, safe_mode=True))
    kept.keep(model, read_calibration(folder, card).with_stock(None))
    columns.attach(model, card.get("columns"))
    if card.get("compile"):
        try:
            model.compile(**keras.saving.deserialize_keras_object(card["compile"], custom_objects, safe_mode=True))
        except (TypeError, ValueError):
            warnings.warn(
                "The loss or a metric is not in `custom_objects`, so the model is not compiled.", stacklevel=2
            )
    return model


def read_calibration(folder: Path, card: dict[str, Any]) -> Calibration:
    """Returns the calibration of an export's noisy model, and of its stock model if a command wrote it."""
    with zipfile.ZipFile(cards.verify(folder, card, _NOISY_MODEL)) as archive:
        if _CALIBRATION in archive.namelist():
            return Calibration.unpack(archive.read(_CALIBRATION))
    return Calibration(noises=card.get("observation_noise"))


def table_inputs(path: str | Path, rows: Any) -> dict[str, Any]:
    """Returns the inputs that the stock model or the SavedModel of a table's export takes for these rows.

    `rows` is a DataFrame or a dict of columns, under their names in the training file or those of the inputs. Other
    columns are left out. The model from `nib_tfp.load` takes such rows as they are.

    >>> inputs = table_inputs("tests/format_1/kinds/table_price", {"Size": [3, None], "Town": ["a", "b"]})
    >>> sorted(inputs), tuple(inputs["town"].shape)
    (['size', 'town'], (2, 1))
    """
    if not isinstance(cards.read_card(path).get("columns"), list):
        raise ValueError(f"{path} was not trained on a table, so it has no columns. Pass it arrays.")
    return batches.as_tensors(columns.to_inputs(rows, columns.of(load(path))))


def load_stock(path: str | Path) -> keras.Model:
    """Returns the stock model of an export, after checking its files against the card."""
    folder = Path(path).expanduser()
    card = cards.read_card(folder)
    for name in _STOCK_MODEL:
        cards.verify(folder, card, name)
    _import_hub(card)
    return keras.saving.load_model(str(folder), compile=False, safe_mode=True)


def _import_hub(card: dict[str, Any]) -> None:
    if card.get("needs_keras_hub"):
        hub.library()


def _keep_added_files(old: Path, new: Path, card: dict[str, Any]) -> None:
    for name in atomic.contents(old):
        if name.as_posix() not in card["files"] and not (new / name).exists():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old / name, new / name, follow_symlinks=False)
