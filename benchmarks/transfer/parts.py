"""Each measurement. A peer's fine-tune starts from the tuned probe, keeps its best pass, and gets a temperature."""

import argparse
import time
from typing import Any

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import nib_tfp
from benchmarks import common
from benchmarks.transfer import tasks
from benchmarks.uncertainty.methods import temperature
from models import pretrained
from nib_tfp import batches
from nib_tfp.batches import Examples
from nib_tfp.bounds import description, fixed
from nib_tfp.coding.compression import fulfil
from nib_tfp.coding.request import Request
from nib_tfp.graph import structure
from nib_tfp.uncertainty import passes
from train.jobs import features
from train.jobs.fine_tuning import BATCH
from train.jobs.supervised import run_model, scores

_LOSS, _PASSES, _RANK = "sparse_categorical_crossentropy", 3, 4


def command(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """The command, and a probe that borrows its features from all depths."""
    keras.utils.set_random_seed(0)
    test = (job := tasks.job(options, name, as_command=True)).data.test
    probe = _regression(job, [job.data.train, job.data.validation]).predict_proba(job.inputs(test))
    found, card = scores(probe, test.y), job.produce(None).card
    ours = {key: card[f"test_{key}"] for key in found} | {"tuned": card["fine_tuned"]}
    return {"probe on our features": found, "nib_tfp": ours}


def peers(options: argparse.Namespace, name: str) -> dict[str, Any]:
    keras.utils.set_random_seed(0)
    job = tasks.job(options, name)
    data, base = job.data, job.extractor.backbone.get_weights()
    probe = _probe(job, [data.train, data.validation])
    found = {"linear probe": scores(run_model(probe, job.inputs(data.test)), data.test.y)}
    start = _probe(job, [data.train]).get_weights()
    for method, rate in (("fine-tuning", 5e-5), ("LoRA", 1e-3)):
        job.extractor.backbone.set_weights(base)
        probe.set_weights(start)
        model = _unfrozen(job, probe, method == "LoRA")
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, _steps(job))), _LOSS)
        x, y = _prepared(job, data.validation), data.validation.y
        best = keras.callbacks.EarlyStopping(patience=_PASSES, restore_best_weights=True)
        model.fit(_prepared(job, data.train), data.train.y, BATCH, _PASSES, 0, [best], validation_data=(x, y))
        temper = temperature(np.log(run_model(model, x) + 1e-30), y)
        found[method] = scores(temper(np.log(run_model(model, _prepared(job, data.test)) + 1e-30)), data.test.y)
    return found


def patch(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """LoRA and a new head, trained for 4,000 bytes."""
    keras.utils.set_random_seed(0)
    data = (job := tasks.job(options, "amazon")).data
    (model := _unfrozen(job, job.plain(), lora=True)).compile(loss=_LOSS)
    arguments: dict[str, Any] = {"steps": 400, "batch_size": BATCH, "seed": 0, "verbose": False}
    code = nib_tfp.compress(model, _prepared(job, data.train), data.train.y, size=4000, pretrained=True, **arguments)
    return {"patch": scores(run_model(code.model, _prepared(job, data.test)), data.test.y) | {"bytes": len(code.data)}}


def one_draw(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """The accuracy of a backbone with a fitted head, and of one draw of its converted copy."""
    found = {}
    for task, flags in (
        ("cifar10", {}),
        ("fashion_mnist", {}),
        ("amazon", {}),
        ("movie", {"backbone": "hf://distilbert/distilbert-base-uncased"}),
    ):
        job = tasks.job(options, task, False, **flags)
        head, test = _probe(job, [job.data.train]), job.data.test
        base = scores(run_model(head, job.inputs(test)), test.y)["accuracy"]
        job.extractor.backbone.trainable = True
        noisy = nib_tfp.bottleneck(keras.Model(job.extractor.encode.input, head(job.extractor.encode.output)))
        drawn = scores(run_model(nib_tfp.strip(noisy, draws=1, seed=0), _prepared(job, test)), test.y)["accuracy"]
        found[job.settings.backbone] = {"base": base, "one draw": drawn, "kept": drawn / base}
    return found


def step(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """The median seconds of a step of 32 texts on all of MiniLM's weights, in turns."""
    job = tasks.job(options, "amazon")
    plain = _unfrozen(job, _probe(job, [job.data.validation]), lora=False)
    models = {"plain": plain, "nib_tfp": nib_tfp.bottleneck(plain)}
    batch, times = batches.rows((_prepared(job, job.data.train), job.data.train.y), slice(32)), []
    for model in models.values():
        model.compile(keras.optimizers.Adam(5e-5), _LOSS)
    for model in [*models.values()] * 5:
        start = time.perf_counter()
        model.train_on_batch(*batch)
        times.append(time.perf_counter() - start)
    return {name: {"seconds": np.median(times[2 + i :: 2])} for i, name in enumerate(models)}


def certificate(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """A patch on DINOv2 from 10,000 CIFAR-10 images. Its errors are counted on cached features."""
    with np.load(common.source(options, "cifar10")) as file:
        x, y = file["x_train"][:10_000] / np.float32(255), file["y_train"][:10_000].astype("int32")
    job = tasks.job(options, "cifar10", image_size=168)
    rows = features.extract(job.extractor, x, options.cache / "features_cifar10.npz")
    model, found = job.joined(job.build()), {}
    for size in (220, 280, 360):
        code = fulfil(Request(size, pretrained=True, seed=0, are_features=True), model, Examples(rows, y))
        decoded, bits = description.decoded(code, x[:2])
        halves = passes.halves(decoded)
        assert halves and np.allclose(halves.trunk(batches.as_tensors(x[:4])), rows[:4], atol=1e-3)
        bound = fixed.issue(halves.rest, Examples(rows, y), fixed.Claim(), bits)
        found[f"{size} bytes"] = {"bits": bits, "training error": bound.empirical_error, "bound": bound.error_bound}
    return found


def _regression(job: Any, splits: list[Any]) -> LogisticRegression:
    x, y = np.concatenate([job.inputs(split) for split in splits]), np.concatenate([split.y for split in splits])
    search = GridSearchCV(LogisticRegression(max_iter=300), {"C": np.logspace(-3, 1, 9)}, scoring="neg_log_loss")
    return search.fit(x, y).best_estimator_


def _probe(job: Any, splits: list[Any]) -> keras.Model:
    best, head = _regression(job, splits), job.plain()
    padding = (len(job.data.classes) - len(best.coef_), 0)  # For two classes, scikit-learn has one logit.
    head.set_weights([np.pad(best.coef_.T, [(0, 0), padding]), np.pad(best.intercept_, padding)])
    return head


def _unfrozen(job: Any, head: keras.Model, lora: bool) -> keras.Model:
    extractor: pretrained.Extractor = job.extractor
    extractor.backbone.trainable = True
    for layer in structure.find(extractor.backbone, keras.layers.BatchNormalization):
        layer.trainable = False
    if lora:
        names = [layer.name for layer in extractor.backbone.layers if isinstance(layer, keras.layers.Conv2D)]
        extractor.backbone.enable_lora(_RANK, names or None)
    return keras.Model(extractor.encode.input, head(extractor.encode.output))


def _prepared(job: Any, split: Any) -> Any:
    return passes.outputs_of(job.extractor.prepare, job.raw(split))


def _steps(job: Any) -> int:
    return _PASSES * -(-len(job.data.train) // BATCH)
