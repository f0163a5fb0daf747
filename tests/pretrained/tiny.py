"""Tiny keras-hub models that look trained, and data for them."""

import keras
import numpy as np
import pytest
from support import normal

hub = pytest.importorskip("keras_hub")
WORDS = ["good", "fine", "great", "bad", "poor", "awful", "the", "film", "was", "and", "café"]


def trained(backbone):
    for i, weight in enumerate(backbone.weights):
        if weight.trainable:
            weight.assign(weight + normal(*weight.shape, seed=i) * (0.1 if len(weight.shape) > 1 else 0.01))
    return backbone


def bert(layers=2):
    tokenizer = hub.models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    backbone = trained(hub.models.BertBackbone(16, layers, 2, 32, 256, dropout=0.0, max_sequence_length=32))
    return hub.models.BertTextClassifier(backbone, 2, hub.models.BertTextClassifierPreprocessor(tokenizer, 8))


def resnet(width=64):
    sizes = {"stackwise_num_filters": [64, width], "stackwise_num_blocks": [1, 1], "stackwise_num_strides": [1, 2]}
    backbone = trained(hub.models.ResNetBackbone([64], [3], block_type="basic_block", **sizes))
    converter = hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    return hub.models.ResNetImageClassifier(backbone, 3, hub.models.ResNetImageClassifierPreprocessor(converter))


def dino(layers=2):
    shapes = {"image_shape": (16, 16, 3), "position_embedding_shape": (32, 32, 3)}
    return trained(hub.models.DINOV2Backbone(8, layers, 32, 2, 64, **shapes))


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    rows = [
        [WORDS[3 * label + random.integers(3)], *random.choice(WORDS[6:], random.integers(2, 6))] for label in labels
    ]
    return np.array([" ".join(row) for row in rows], object), labels


def images(count, side=20):
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(0).integers(120, size=(count, side, side, 3)) + 130 * np.eye(3)[labels, None, None]
    return pixels.astype("uint8"), labels


def with_head(backbone):
    return keras.Model(backbone.input, keras.layers.Dense(3, "softmax")(backbone(backbone.input)[:, 0]))
