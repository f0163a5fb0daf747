"""Training, certifying and exporting a classifier."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import nib_tfp
from models.convnet import build_convnet
from models.mlp import build_mlp
from nib_tfp import error_sampling
from nib_tfp.batches import Examples
from nib_tfp.certified_training import CertifiedModel, Stage
from nib_tfp.columns import to_inputs
from nib_tfp.saving import Shipment
from train.data.dataset import Data, Split
from train.data.images import load_images
from train.jobs import columns
from train.jobs.supervised import run_model, scores
from train.run import loop, output

_TEST_DRAWS = 20_000


def run(flags: argparse.Namespace) -> None:
    data = _load(flags)
    path = Path(flags.output or Path("saved_models", f"{Path(data.name).stem}_certified"))
    description = output.describe("certify", flags, data)
    with output.claim(path, description, flags.overwrite) as folder:
        model, card = train_and_score(flags, data, folder, path)
        summary = card.pop("summary")
        output.publish(path, Shipment.of(model), description | card)
    print("", summary, f"Saved to {path}", sep="\n")


def _load(flags: argparse.Namespace) -> Data:
    if not flags.target:
        return load_images(flags.data, labelled=True, train_size=None, image_size=flags.image_size, seed=flags.seed)
    from train.data.tables import load_table

    data = load_table(
        flags.data, target=flags.target, ignore=flags.ignore, task=flags.task, train_size=None, seed=flags.seed
    )
    if not data.classes or flags.model == "convnet":
        raise ValueError(f"A table needs --model dense and a target of classes. Is {flags.target!r} a quantity?")
    return data


def train_and_score(
    flags: argparse.Namespace, data: Data, folder: Path | None, path: Path | None = None
) -> tuple[keras.Model, dict[str, Any]]:
    """Returns the certified model and its card.

    With a `folder`, it keeps checkpoints there and shows progress. With a `path`, it first tries an export there.
    """
    keras.utils.set_random_seed(flags.seed)
    examples, spare, test = _random_splits(flags, data)
    x, y, test_x, card = examples.x, np.asarray(examples.y), test.x, {}
    if flags.target:
        card["columns"] = about = columns.describe_columns(x)
        preparation = columns.fit_preparation(spare.x, about)
        x, test_x = (run_model(preparation, to_inputs(rows, about)) for rows in (x, test_x))
    else:
        card["image_shape"] = x.shape[1:]

    def train(stage: Stage) -> None:
        schedule = loop.Schedule(flags.steps or stage.steps, stage.batch_size, stage.learning_rate, flags.seed)
        loop.compile_for(stage.model, stage.loss, schedule)
        checkpoint = folder and folder / f"{stage.name}.npz"
        loop.fit(stage.model, stage.x, stage.y, schedule, checkpoint, None, flags.tensorboard, folder is not None)

    def deployed(model: keras.Model) -> keras.Model:
        return columns.table_model(preparation, model(preparation.output)) if flags.target else model

    plain = _plain(flags, x, data)
    if path:
        output.rehearse(path, lambda: deployed(nib_tfp.bottleneck(plain, pretrained=True)))
    names = ("prior", "prior_share", "epochs", "batch_size", "learning_rate", "delta", "delta_draws", "draws", "seed")
    result = nib_tfp.train_certified(
        plain, x, y, train=train, independent="independent" in flags, **{n: getattr(flags, n) for n in names}
    )
    return deployed(result.model), card | _card(result, test_x, np.asarray(test.y))


def _random_splits(flags: argparse.Namespace, data: Data) -> tuple[Split, Split, Split]:
    """Returns the examples for the bound, those that a table's preparation is fitted on, and the test examples.

    The readers stratify by label, but a bound needs independent examples, so this pools their splits and draws again.
    """
    parts = [data.train, data.validation, *[data.test] * (not data.own_test)]
    x = (pd.concat if flags.target else np.concatenate)([part.x for part in parts])
    y = np.concatenate([np.asarray(part.y) for part in parts])
    ends = np.cumsum([len(data.test) * (not data.own_test), len(data.validation) * bool(flags.target)])
    test, spare, rest = np.split(np.random.default_rng(flags.seed).permutation(len(y)), ends)
    if (flags.train_size or 0) > len(rest):
        raise ValueError(f"--train-size is {flags.train_size}, but {data.name} has {len(rest)} examples to train on.")
    examples, prepared, drawn = (
        Split(x.take(rows, axis=0), y[rows]) for rows in (rest[: flags.train_size], spare, test)
    )
    return examples, prepared, data.test if data.own_test else drawn


def _plain(flags: argparse.Namespace, x: np.ndarray, data: Data) -> keras.Model:
    classes = len(data.classes or ())
    if flags.model == "convnet":
        return build_convnet(x.shape[1:], classes, (flags.widths or [32])[0], "softmax")
    return build_mlp(x.shape[1:], classes, flags.widths or (256, 256), output_activation="softmax")


def _card(result: CertifiedModel, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    certificate = result.certificate
    noisy_error = error_sampling.measure_error(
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
        "summary": summary,
    }
