"""A classifier on a pretrained backbone. The head trains on cached features, and the export has both."""

import abc
import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

import nib_tfp
from models import pretrained
from models.mlp import build_mlp
from models.pretrained import Extractor
from nib_tfp.accounting import kept
from nib_tfp.coding.compression import compress, outline_of
from nib_tfp.convert.noisy_models import NoisyFunctional
from nib_tfp.folds import members, training
from nib_tfp.folds.training import Folds
from nib_tfp.graph import fingerprints, structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.planning import defaults
from nib_tfp.loop import Schedule
from nib_tfp.storage.exports import Shipment
from nib_tfp.uncertainty import calibration, passes
from train.data.dataset import Data, Split
from train.jobs import features, fine_tuning
from train.jobs.folded import FoldedJob
from train.jobs.job import Outcome
from train.jobs.noisy import with_prior, with_schedule
from train.jobs.settings import ImagesSettings, TextSettings, TransferSettings

#: With fewer errors than this among the validation examples, no gain from fine-tuning could show.
_FEWEST_ERRORS = 8
_PASSES, _MOST_TUNE_STEPS = 3, 1000
#: The side at which most backbones have trained.
_SIDE = 224
_MOST_TOKENS = 256
#: The rate in folds is a share of the weights' size, which falls with the number of features.
_FOLDED, _RATE_SHARE, _SINGLE = Schedule(600, 128, 0), 0.01, Schedule(1000, 64, 5e-3)


class TransferJob(FoldedJob):
    price = 0.02
    loss = "sparse_categorical_crossentropy"
    settings: TransferSettings
    #: The length at which the backbone sees an example: a side in pixels, or a number of tokens.
    length: int

    def __init__(self, settings: Any, data: Data | None = None) -> None:
        if settings.size and settings.tune_steps:
            raise ValueError("--size codes the head alone. Leave out --tune-steps, or use nib_tfp.compress.")
        self.draws, self.is_folded = settings.draws, not settings.size
        self.settings = with_schedule(with_prior(settings, "capped"), _FOLDED if self.is_folded else _SINGLE)
        self.data = data or self.load()
        self._features: dict[Split, np.ndarray] = {}
        self._cache: Path | None = None

    @abc.abstractmethod
    def load(self) -> Data: ...

    @abc.abstractmethod
    def raw(self, split: Split) -> np.ndarray:
        """Returns the examples as the export takes them."""

    @functools.cached_property
    def extractor(self) -> Extractor:
        return _extractor(self.settings.backbone, self.length, self.about_inputs(), all_depths=self.is_folded)

    def default_name(self) -> str:
        return super().default_name().replace(self.command, Path(self.data.name).stem, 1)

    def about_inputs(self) -> dict[str, Any]:
        return {"backbone": {"command": self.command, "name": self.settings.backbone, "length": self.length}}

    def inputs(self, split: Split) -> np.ndarray:
        if split not in self._features:
            raw = self.raw(split)
            cache = self._cache and self._cache / f"features_{fingerprints.digest(raw)}.npz"
            self._features[split] = features.extract(self.extractor, raw, cache)
        return self._features[split]

    def arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        return self.inputs(split), split.y

    def plain(self, dropout: float = 0.0) -> keras.Model:
        return self.folds.plain() if self.is_folded else _head(self.extractor, len(self.data.classes or ()))

    def schedule(self) -> Schedule:
        rate = self.settings.learning_rate or _RATE_SHARE * defaults.spread(self.extractor.whole.output.shape[1])
        return dataclasses.replace(super().schedule(), learning_rate=rate)

    def make_folds(self) -> Folds:
        x, y = (
            np.concatenate([self.inputs(self.data.train), self.inputs(self.data.validation)]),
            np.asarray(self.pool.y),
        )
        held = training.assign(y, self.pool.groups, training.COUNT, self.settings.seed)
        inputs = keras.Input(x.shape[1:], name="inputs")
        front = members.centred(keras.Model(inputs, keras.layers.Identity()(inputs)), x)
        return Folds(x, y, front, members.Targets.of(y, len(self.data.classes or ())), held)

    def rehearse(self, path: Path) -> None:
        """Loads the backbone. To export it twice would take as long as the run."""
        if self.extractor and self.settings.size:
            outline_of(self.joined(self.build()), pretrained=True).require(self.settings.size)

    def produce(self, folder: Path | None) -> Outcome:
        self._cache = folder
        head = self.train(self.build(), folder)
        if self.settings.size:
            return self._patch(head, folder)
        head, is_tuned, verdict = self._tuned(head, folder)
        outcome = self.outcome(head)
        noisy, stock = self.joined(outcome.shipment.model, not is_tuned), self.joined(outcome.shipment.stock)
        outcome.shipment = dataclasses.replace(outcome.shipment, model=noisy, stock=stock)
        outcome.card["fine_tuned"] = is_tuned
        outcome.summary.insert(0, verdict)
        return outcome

    def joined(self, head: keras.Model, is_base: bool = True) -> keras.Model:
        """Returns the backbone and `head` as one model on the same weights, with the head's calibration."""
        trunk, wrappers = self.extractor.whole, structure.find(head, Noisy)
        model = (NoisyFunctional if wrappers else keras.Model)(trunk.input, head(trunk.output), name=self.command)
        if wrappers:
            known = [*map(fingerprints.digest, trunk.weights * is_base), *fingerprints.vocabularies(trunk).values()]
            wrappers[0].declared = tuple(known)
            model.compile("adam", self.loss, jit_compile=False)
            kept.keep(model, calibration.of(head))
        return model

    def _tuned(self, head: keras.Model, folder: Path | None) -> tuple[keras.Model, bool, str]:
        """Returns the head for the backbone as this leaves it, whether that was fine-tuned, and why."""
        frozen, steps, backbone = self.folds, self.settings.tune_steps, self.extractor.backbone
        # Fine-tuning sees the training examples, so only the others can tell what it gains.
        held = np.where(np.arange(len(frozen.x)) < len(self.data.train), -1, frozen.held)
        errors = self._losses(dataclasses.replace(frozen, held=held), head)[1]
        if steps == 0 or (steps is None and errors < _FEWEST_ERRORS):
            reason = "" if steps == 0 else f": {errors} validation errors are too few to show a gain from fine-tuning"
            return head, False, f"The backbone stays frozen{reason}."

        def trial(name: str, folds: Folds, **changes: Any) -> keras.Model:
            self.folds = dataclasses.replace(folds, **changes or {"held": np.minimum(held, 0), "count": 1})
            return self.train(self.build(), folder and folder / name)

        rows, base, known = self.data.train, backbone.get_weights(), self._features
        steps = steps or min(math.ceil(_PASSES * len(rows) / fine_tuning.BATCH), _MOST_TUNE_STEPS)
        start = trial("before", frozen)
        before, arguments = self._losses(self.folds, start)[0], (np.asarray(rows.y), steps, self.settings.seed, folder)
        start = self.folds.finish(start)[0]
        backbone.set_weights(fine_tuning.fine_tune(self.extractor, start, self.raw(rows), *arguments))
        self._features, self._cache = {}, folder and folder / "tuned"
        other = trial("after", tuned := self.make_folds())
        gains = before - self._losses(self.folds, other)[0]
        figures = f"the validation NLL from {before.mean():.3f} to {(before - gains).mean():.3f}"
        if gains.mean() > 2 * gains.std() / math.sqrt(len(gains)):
            verdict = f"Fine-tuning took {figures}, and is kept. The bits above are the head's alone."
            return trial("tuned", tuned, held=held), True, verdict
        backbone.set_weights(base)
        self._features, self._cache, self.folds = known, folder, frozen
        return head, False, f"Fine-tuning took {figures}. That is no clear gain, so the backbone stays frozen."

    def _losses(self, folds: Folds, head: keras.Model) -> tuple[np.ndarray, int]:
        losses, logits = folds.losses(head)
        return losses, int(np.sum(logits.argmax(1) != folds.y[folds.rows]))

    def _patch(self, head: keras.Model, folder: Path | None) -> Outcome:
        """Codes the head as it is, and trains one for the size. Validation data chooses."""
        model, size = self.joined(head), self.settings.size
        codes = [self.coded(model, *self.arrays(self.data.train), folder, pretrained=True, are_features=True)]
        if 16 * (size or 0) >= nib_tfp.report(head).nominal_bits:
            codes.append(compress(model, size=size, pretrained=True, verbose=False))
        code = min(codes, key=lambda code: self.validation_loss(_rest(code.model)))
        outcome = self.decoded_outcome(Shipment(rest := _rest(code.model), rest, 0, len(code.data)))
        (compiled := keras.Model(code.model.input, code.model.output)).compile("adam", self.loss, jit_compile=False)
        kept.keep(compiled, kept.current(rest))
        shipment = dataclasses.replace(outcome.shipment, model=compiled, stock=code.model)
        return dataclasses.replace(outcome, shipment=shipment, code=code)


class ImagesJob(TransferJob):
    command = "images"
    settings: ImagesSettings

    def load(self) -> Data:
        from train.data.images import load_images, usual_side

        settings = self.settings
        # Small images stay small in memory.
        side = min(usual_side(settings.data) or _SIDE, settings.image_size or _SIDE)
        options = {name: getattr(settings, name) for name in ("train_size", "seed", "independent")}
        return load_images(settings.data, labelled=True, image_size=side, **options)

    @property
    def length(self) -> int:  # type: ignore[override]
        return self.settings.image_size or _SIDE

    def raw(self, split: Split) -> np.ndarray:
        return np.broadcast_to(split.x, (*split.x.shape[:3], 3))

    def about_inputs(self) -> dict[str, Any]:
        return super().about_inputs() | {"image_shape": self.raw(self.data.train).shape[1:]}


class TextJob(TransferJob):
    command = "text"
    settings: TextSettings

    def load(self) -> Data:
        from train.data.texts import load_texts

        names = ("target", "text", "group", "train_size", "seed", "independent")
        return load_texts(self.settings.data, **{name: getattr(self.settings, name) for name in names})

    @functools.cached_property
    def length(self) -> int:  # type: ignore[override]
        if self.settings.tokens:
            return self.settings.tokens
        counts = pretrained.count_tokens(self.settings.backbone, self.raw(self.data.train)[:2000])
        return min(8 * math.ceil(np.quantile(counts, 0.99) / 8), _MOST_TOKENS)

    def raw(self, split: Split) -> np.ndarray:
        return split.x.iloc[:, 0].to_numpy(object)

    def about_inputs(self) -> dict[str, Any]:
        return super().about_inputs() | {"text_column": self.data.train.x.columns[0]}


_JOBS: dict[str, tuple[Any, Any]] = {"images": (ImagesJob, ImagesSettings), "text": (TextJob, TextSettings)}


def job_of(card: dict[str, Any], data: str) -> TransferJob:
    """Returns the job that wrote this card."""
    job, settings = _JOBS[card["command"]]
    return job(settings(data=data, **card["settings"]))


def base_of(about: dict[str, Any], preset: str | None) -> keras.Model | None:
    """Returns the base of a command's patch. A file may only name its base, since it must not start a download."""
    if not isinstance(stated := about.get("backbone"), dict) or stated.get("command") not in _JOBS:
        return None
    if not (preset or stated.get("name") == (preset := _JOBS[stated["command"]][1].backbone)):
        raise ValueError(f"This patch is for the base {stated.get('name')!r}. Pass that as --backbone.")
    lengths = [stated.get("length"), *about.get("image_shape", ())]
    if not (all(isinstance(length, int) and 0 < length <= 4096 for length in lengths) and about["classes"]):
        raise ValueError("The file's description of its base is damaged. Restore the file.")
    extractor = _extractor(str(preset), stated["length"], about)
    return keras.Model(extractor.whole.input, _head(extractor, len(about["classes"]))(extractor.whole.output))


def past_backbone(stock: keras.Model, noisy: keras.Model, x: np.ndarray) -> tuple[keras.Model, keras.Model, Any]:
    """Returns the heads of an export's two models and their inputs, so that the backbone runs once."""
    head, x = passes.past_trunk(noisy, x)
    head.compile(loss=noisy.loss)
    kept.keep(head, kept.current(noisy))
    return _rest(stock), head, x


def _extractor(preset: str, length: int, about: dict[str, Any], all_depths: bool = False) -> Extractor:
    if "image_shape" in about:
        return pretrained.image_features(preset, length, about["image_shape"][0], all_depths)
    return pretrained.text_features(preset, length, all_depths)


def _head(extractor: Extractor, classes: int) -> keras.Model:
    return build_mlp(extractor.whole.output.shape[1:], classes, (), output_activation="softmax")


def _rest(model: keras.Model) -> keras.Model:
    return halves.rest if (halves := passes.halves(model)) else model
