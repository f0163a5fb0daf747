"""Frozen backbones from keras-hub, from raw images or strings to one row of features."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp.graph import hub, structure
from nib_tfp.messages import cause

#: A backbone without a converter of its own is taken to have trained on ImageNet's colour statistics.
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_MOST_DEPTHS = 6


class Extractor(NamedTuple):
    """`whole` is `prepare` and then `encode`, which runs the frozen `backbone` and takes texts of any length."""

    whole: keras.Model
    prepare: keras.Model
    encode: keras.Model
    backbone: keras.Model


def image_features(preset: str, side: int, read_side: int, all_depths: bool = False) -> Extractor:
    """Returns a model for colour images of any size, from 0 to 1 or to 255, which it stretches to `side` pixels.

    They pass through `read_side` pixels first, as the readers make them. `preset` is a keras-hub preset, a Hugging
    Face name or a local folder. With `all_depths`, each stage of a convnet gives features.
    """
    with _loading(preset, "images") as (library, handle):
        converter = None
        with contextlib.suppress(FileNotFoundError):
            converter = library.layers.ImageConverter.from_preset(handle)
        # A transformer's positions are for one size, unless it can stretch them.
        backbone = library.models.Backbone.from_preset(handle, **{} if converter else {"image_shape": (side, side, 3)})
    shape = keras.tree.flatten(backbone.input)[0].shape
    if len(shape) != 4:
        raise ValueError(f"{preset} is no backbone for images. Pass one such as hf://facebook/dinov2-small.")
    usual = (1 / 255 / _DEVIATION).tolist(), (-_MEAN / _DEVIATION).tolist()
    scale, offset = (converter.scale or 1, converter.offset or 0) if converter else usual
    images = keras.Input((None, None, 3), name="images")
    pixels = images * ops.where(ops.max(images, (1, 2, 3), keepdims=True) > 1.5, 1.0, 255.0)
    # Their default of training=True would hold for the rest of a plain call.
    pixels = keras.layers.Resizing(read_side, read_side, "bilinear", antialias=True)(pixels, training=False)
    pixels = keras.layers.Resizing(shape[1] or side, shape[2] or side, "bicubic", antialias=True)(
        pixels, training=False
    )
    pixels = keras.layers.Rescaling(scale, offset)(pixels)

    def pooled(found: Any, inputs: Any) -> keras.KerasTensor:
        return found[:, 0] if len(found.shape) == 3 else keras.layers.GlobalAveragePooling2D()(found)

    # A transformer's class token has gathered what the earlier blocks found.
    stages = [part for part in getattr(backbone, "pyramid_outputs", {}).values() if len(part.shape) == 4]
    backbone = _tapped(backbone, stages * all_depths)
    return _extractor(images, keras.tree.pack_sequence_as(backbone.input, [pixels]), backbone, pooled, preset)


def text_features(preset: str, tokens: int, all_depths: bool = False) -> Extractor:
    """Returns a model for strings, which averages the last block's outputs, or each one's, over so many tokens."""
    with _loading(preset, "texts") as (library, handle):
        preprocessor = library.models.TextClassifierPreprocessor.from_preset(handle, sequence_length=tokens)
        backbone = library.models.Backbone.from_preset(handle)
    hub.keep_words(preprocessor)

    def pooled(found: Any, inputs: Any) -> keras.KerasTensor:
        mask = ops.expand_dims(ops.cast(inputs["padding_mask"], "float32"), -1)
        return ops.sum((found["sequence_output"] if isinstance(found, dict) else found) * mask, 1) / ops.sum(mask, 1)

    blocks = [keras.tree.flatten(block.output)[0] for block in getattr(backbone, "transformer_layers", ())]
    text, backbone = keras.Input((), dtype="string", name="text"), _tapped(backbone, blocks * all_depths)
    return _extractor(text, preprocessor(text), backbone, pooled, preset)


def count_tokens(preset: str, texts: np.ndarray) -> np.ndarray:
    """Returns how many tokens each text takes, with those that mark its ends."""
    with _loading(preset, "texts") as (library, handle):
        tokenizer = library.tokenizers.Tokenizer.from_preset(handle)
    return np.array([len(tokens) + 2 for tokens in tokenizer(texts.tolist())])


def _tapped(backbone: keras.Model, depths: list[Any]) -> keras.Model:
    """Returns a model on the layers of `backbone` that gives some of these tensors, the last among them."""
    step = -(-len(depths) // _MOST_DEPTHS)
    return keras.Model(backbone.input, depths[::-step][::-1]) if len(depths) > 1 else backbone


def _extractor(raw: Any, prepared: Any, backbone: keras.Model, pooled: Callable[..., Any], preset: str) -> Extractor:
    backbone.trainable, backbone.name = False, re.sub(r"[^A-Za-z0-9]+", "_", f"base_{Path(preset).name}")

    def features(inputs: Any) -> keras.KerasTensor:
        depths = found if isinstance(found := backbone(inputs), list) else [found]
        # Each row gets unit size at each depth, which takes no statistics of the data.
        rows = [keras.layers.LayerNormalization(-1, 1e-9, False, False)(pooled(part, inputs)) for part in depths]
        return keras.layers.Concatenate(name="features")(rows) if len(rows) > 1 else rows[0]

    whole, inputs = keras.Model(raw, features(prepared)), structure.input_specs(backbone)
    return Extractor(whole, keras.Model(raw, prepared), keras.Model(inputs, features(inputs)), backbone)


@contextlib.contextmanager
def _loading(preset: str, kind: str) -> Iterator[tuple[Any, str]]:
    library, folder = hub.library(), Path(preset).expanduser()
    is_bare = re.fullmatch(r"\w[\w.-]*/[\w.-]+", preset) and not folder.exists()
    if preset.startswith((".", "/", "~")) and not folder.is_dir():
        raise ValueError(f"There is no folder {preset}. Check the path of the backbone.")
    try:
        yield library, str(folder) if folder.exists() else f"hf://{preset}" if is_bare else preset
    except Exception as error:  # Each hub's client has errors of its own.
        if "Unable to find a subclass" in str(error):
            raise ValueError(f"{preset} is no backbone for {kind}. Pass another, or leave out --backbone.") from None
        raise ValueError(
            f"The backbone {preset} could not be loaded ({cause(error)}). Check its name and the connection. Or "
            "download it elsewhere, as with `hf download NAME --local-dir FOLDER`, and pass --backbone FOLDER."
        ) from None
