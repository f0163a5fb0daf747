"""The paper's convnet, on CIFAR-10 or a user's labelled images."""

import argparse

import keras

from models.convnet import build_convnet
from train.data.dataset import Data
from train.data.images import load_images
from train.jobs.supervised import SupervisedJob, first_score, run_model

_PAPER = {"prior": "gaussian", "train_size": 5000, "width": 128, "steps": 3000, "batch_size": 64, "learning_rate": 1e-3}
_OWN_IMAGES = {"width": 32, "steps": 1500, "batch_size": 32, "learning_rate": 2e-3}
#: With more validation images than this, each round is scored on that many, at the mean weights.
_CHEAP_VALIDATION = 1000


class ConvnetJob(SupervisedJob):
    command = "convnet"
    loss_name = "validation NLL (nats)"
    paper_prior_scale = 0.35
    keep_best = True
    loss = "sparse_categorical_crossentropy"

    def __init__(self, flags: argparse.Namespace, data: Data | None = None) -> None:
        is_paper = flags.data in (None, "cifar10")
        for name, value in (_PAPER if is_paper else _OWN_IMAGES).items():
            setattr(flags, name, getattr(flags, name) or value)
        if flags.prior in ("gaussian", "improper") and not flags.total_capacity:
            flags.capacity = flags.capacity or 4.0
        sizes = {"train_size": flags.train_size, "image_size": flags.image_size}
        super().__init__(flags, data or load_images(flags.data or "cifar10", labelled=True, seed=flags.seed, **sizes))

    def round_loss(self, model: keras.Model) -> float:
        x, y = self.arrays(self.data.validation)
        if y is None or len(y) <= _CHEAP_VALIDATION:
            return self.validation_loss(model)
        return first_score(run_model(model, x[:_CHEAP_VALIDATION]), y[:_CHEAP_VALIDATION])

    def plain(self, dropout: float = 0.0) -> keras.Model:
        earlier = keras.config.dtype_policy()
        keras.config.set_dtype_policy("mixed_bfloat16" if self.flags.mixed_precision else "float32")
        try:
            classes = len(self.data.classes or ())
            return build_convnet(self.data.train.x.shape[1:], classes, self.flags.width, "softmax", dropout)
        finally:
            keras.config.set_dtype_policy(earlier)
