"""The paper's convnet, on CIFAR-10 or a user's labelled images."""

import dataclasses
from typing import Any

import keras

from models.convnet import build_convnet
from nib_tfp import backend
from train.data.dataset import Data
from train.data.images import load_images
from train.jobs.noisy import with_prior
from train.jobs.settings import ConvnetSettings, reading
from train.jobs.supervised import SupervisedJob, first_score, run_model

_PAPER = {"prior": "gaussian", "train_size": 5000, "width": 128, "steps": 3000, "batch_size": 64, "learning_rate": 1e-3}
_OWN_IMAGES = {"width": 32, "steps": 1500, "batch_size": 32, "learning_rate": 2e-3}
#: With more validation images than this, each round is scored on that many, at the mean weights.
_CHEAP_VALIDATION = 1000


class ConvnetJob(SupervisedJob):
    command = "convnet"
    loss_name = "validation NLL (nats)"
    keep_best = True
    loss = "sparse_categorical_crossentropy"
    settings: ConvnetSettings

    def __init__(self, settings: ConvnetSettings, data: Data | None = None) -> None:
        defaults = _PAPER if settings.data in (None, "cifar10") else _OWN_IMAGES
        filled: dict[str, Any] = {name: getattr(settings, name) or value for name, value in defaults.items()}
        self.settings = settings = with_prior(dataclasses.replace(settings, **filled), "capped", bits=4.0, scale=0.35)
        self.draws = settings.draws
        self.data = data or load_images(settings.data or "cifar10", labelled=True, **reading(settings))

    def round_loss(self, model: keras.Model) -> float:
        x, y = self.arrays(self.choosing)
        if y is None or len(y) <= _CHEAP_VALIDATION:
            return self.validation_loss(model)
        return first_score(run_model(model, x[:_CHEAP_VALIDATION]), y[:_CHEAP_VALIDATION])

    def plain(self, dropout: float = 0.0) -> keras.Model:
        with backend.dtype_policy("mixed_bfloat16" if self.settings.mixed_precision else "float32"):
            classes = len(self.data.classes or ())
            return build_convnet(self.data.train.x.shape[1:], classes, self.settings.width, "softmax", dropout)
