"""The paper's convnet, on CIFAR-10 or a user's labelled images."""

import argparse

import keras

from models.convnet import build_convnet
from train.data.dataset import Data
from train.data.images import load_images
from train.jobs.supervised import SupervisedJob

_PAPER = {"prior": "gaussian", "train_size": 5000, "width": 128, "steps": 3000, "batch_size": 64, "learning_rate": 1e-3}
_OWN_IMAGES = {"width": 32, "steps": 1500, "batch_size": 32, "learning_rate": 2e-3}


class ConvnetJob(SupervisedJob):
    command = "convnet"
    loss_name = "validation NLL (nats)"
    paper_prior_scale = 0.35
    loss = "sparse_categorical_crossentropy"

    def __init__(self, flags: argparse.Namespace, data: Data | None = None) -> None:
        is_paper = flags.data in (None, "cifar10")
        for name, value in (_PAPER if is_paper else _OWN_IMAGES).items():
            setattr(flags, name, getattr(flags, name) or value)
        if flags.prior in ("gaussian", "improper") and not flags.total_capacity:
            flags.capacity = flags.capacity or 4.0
        sizes = {"train_size": flags.train_size, "image_size": flags.image_size}
        super().__init__(flags, data or load_images(flags.data or "cifar10", labelled=True, seed=flags.seed, **sizes))
        # The paper trains to the end, which is what shows overfitting.
        self.keep_best = flags.prior == "capped" and len(self.data.validation) <= 1000

    def plain(self, dropout: float = 0.0) -> keras.Model:
        earlier = keras.config.dtype_policy()
        keras.config.set_dtype_policy("mixed_bfloat16" if self.flags.mixed_precision else "float32")
        try:
            classes = len(self.data.classes or ())
            return build_convnet(self.data.train.x.shape[1:], classes, self.flags.width, "softmax", dropout)
        finally:
            keras.config.set_dtype_policy(earlier)
