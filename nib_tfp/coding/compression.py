"""From a model to a code of a given size."""

import dataclasses
import warnings
from typing import Any

import keras
import tqdm

from nib_tfp import batches, likelihoods
from nib_tfp.accounting import seen
from nib_tfp.batches import Examples
from nib_tfp.coding import architecture, parts, starting, stream, training
from nib_tfp.coding.code import Code, assign
from nib_tfp.coding.outline import Outline
from nib_tfp.coding.parts import Part
from nib_tfp.coding.request import Request
from nib_tfp.coding.stream import Stream
from nib_tfp.convert import converter
from nib_tfp.convert.stripping import for_export
from nib_tfp.graph import tasks
from nib_tfp.tables import columns


def compress(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    size: int | None = None,
    pretrained: bool = False,
    sample_weight: Any = None,
    class_weight: Any = None,
    steps: int | None = None,
    batch_size: int = 64,
    learning_rate: float | None = None,
    price: float | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Code:
    """Returns a `Code` of at most `size` bytes for a copy of `model`.

    With data, it trains a compiled model, plain or noisy, for that size. It uses the model's loss and its own
    optimizer. Without data, it codes a trained noisy model as it is.

    Args:
        x, y, sample_weight, class_weight: As in `fit`.
        size: For a noisy model, by default its capacity.
        pretrained: Makes a patch, which holds only the change from a base that came from other data. The base is
            what `bottleneck(base, pretrained=True)` was given, or a plain model's present weights.
        steps: By default 20 passes over the data, within 2,000 to 20,000 steps; for a trained model, from 200.
        batch_size: For arrays.
        learning_rate: For weights of unit size. By default 5 / sqrt(steps), up to 0.1. A trained model gets less, down
            to a tenth where the size has room for all that it knows.
        price: As in `bottleneck`, against overfitting where `size` is more than the data can fill. By default 0.05, or
            less in a short run. It is 0 for such a trained model, and for a stream of unknown length.
        seed: Makes the batches and the noise repeatable.
        verbose: Shows a progress bar.

    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(500, 20))
    >>> model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(1, "sigmoid")])
    >>> model.compile("adam", "binary_crossentropy")
    >>> code = compress(model, x, x[:, 0] > 0, size=20, verbose=False)
    >>> len(code.data), bool(np.mean((code.model.predict(x, verbose=0) > 0.5) == (x[:, :1] > 0)) > 0.95)
    (20, True)
    """
    request = Request(size, pretrained, steps, batch_size, learning_rate, price, seed, verbose)
    data = None if x is None else Examples(columns.for_model(model, x), y, sample_weight, class_weight)
    return fulfil(request, model, data)


def fulfil(request: Request, model: keras.Model, data: Examples | None = None) -> Code:
    """Does the work of `compress`."""
    converter.check(model)
    model = tasks.unfolded(model)
    stream.require_within_limit(architecture.shapes(model))
    tensors, size = parts.read(model, request.pretrained), request.size
    if not any(part.noisy for part in tensors):
        if data is None:
            raise ValueError(
                "A plain model has not learned to work under a code's error. Pass its training data and a `size`, or "
                "train nib_tfp.bottleneck(model) first."
            )
        if size is None:
            raise ValueError("Pass `size`, the most bytes that the code may have.")
    if request.pretrained and all(part.base is None for part in tensors):
        raise ValueError("A patch needs a declared base. Fine-tune nib_tfp.bottleneck(base, pretrained=True).")
    kinds, rows = likelihoods.of(model), seen.of(model)
    if data is None:
        outline = Outline.as_it_is(model, tensors)
        outline.require(size := size or outline.capacity())
        if 16 * size < outline.known_bits():
            warnings.warn(
                f"The model has learned to work with about {outline.known_bits() / 8:,.0f} bytes, so {size:,} may "
                "ruin it. Pass its data, to train it for that size.",
                stacklevel=3,
            )
        outline.share_by_noise(size)
        _encode(code := outline.code, tensors, request.verbose)
    else:
        size = size or Outline.as_it_is(model, tensors).capacity()
        known = Outline.for_training(model, tensors).known_bits()
        rows |= seen.sampled(data.start(batches.SAMPLE_SIZE))
        start = starting.Beginning.of(model, tensors, data, request.are_features)
        model, outline = start.whole, Outline.for_training(start.whole, start.tensors)
        outline.require(size)
        code = training.train(start, outline, dataclasses.replace(request, size=size), known)
    like = for_export(model, 0)
    assign(like, parts.bases(tensors))
    seen.remember(like, rows)
    return Code(code.pack(), like, kinds[0].name if len(kinds) == 1 else None)


def outline_of(model: keras.Model, pretrained: bool = False) -> Outline:
    """Returns what the code of `model` will need once it is trained."""
    return Outline.for_training(model, parts.read(model, pretrained))


def _encode(code: Stream, tensors: list[Part], verbose: bool) -> None:
    coded = {entry: part for entry, part in zip(code.entries, tensors, strict=True) if entry.grade is not None}
    total = sum(entry.size for entry in coded)
    with tqdm.tqdm(total=total, unit=" weights", unit_scale=True, delay=2, disable=not verbose) as bar:
        for entry, part in coded.items():
            parts.encode(code, entry, part)
            bar.update(entry.size)
