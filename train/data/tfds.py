"""Images from TensorFlow Datasets."""

import io
import os
import re
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from train.data import limits, splits
from train.data.image_set import ImageSet
from train.data.messages import cause, listing
from train.data.pixels import decode

_NAME = re.compile(r"(?P<base>[a-z][a-z0-9_]*)(/\w+([-.]\d\w*|-\w+)*)?(:[\d*]+\.[\d*]+\.[\d*]+)?")
_NETWORK_SECONDS = 5
_ALTERNATIVE = "pass an .npz file or a folder of images to --data"


def could_be_name(source: str) -> bool:
    """Tells a TFDS name, such as `emnist/digits`, from a mistyped path, without the slow import of TFDS."""
    match = _NAME.fullmatch(source)
    return match is not None and not Path(match["base"]).exists()


def open_tfds(name: str, labelled: bool, train_size: int | None, image_size: int | None) -> dict[str, ImageSet]:
    """Returns the "train" and, if there is one, the "test" images of a data set, preparing it first if need be."""
    import tensorflow_datasets as tfds

    # Offline, each look at Google Cloud Storage retries for minutes, and TFDS has no public switch for them all.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        # TFDS itself reads the variable only once, as it is imported.
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR") or None)
    except tfds.core.DatasetNotFoundError:
        raise ValueError(f"{name}: there is no such file, folder or TFDS data set. Check the spelling.") from None
    except (ValueError, AssertionError, ImportError) as error:
        raise ValueError(f"{name}: TFDS cannot open it ({cause(error)}). Check the name, or {_ALTERNATIVE}.") from None
    features = dict(builder.info.features.items()) if hasattr(builder.info.features, "items") else {}
    inputs, target = (*(builder.info.supervised_keys or ()), None, None)[:2]
    image = _feature(features, tfds.features.Image, inputs, "image")
    label = _feature(features, tfds.features.ClassLabel, target, "label")
    others = [key for key, feature in features.items() if isinstance(feature, tfds.features.ClassLabel)]
    if labelled and len(others) > 1 and label not in (target, "label"):
        names = listing(sorted(others))
        raise ValueError(f"{name}: it has the labels {names}, and names none as its target. Instead, {_ALTERNATIVE}.")
    if image is None or (labelled and label is None):
        raise ValueError(
            f"{name}: the data set has no {'labelled ' * labelled}images. Name another, or {_ALTERNATIVE}."
        )
    if not builder.is_prepared():
        _prepare(builder, name, tfds.download.DownloadConfig(try_download_gcs=False))

    counts = {split: info.num_examples for split, info in builder.info.splits.items()}
    train = "train" if "train" in counts else next(iter(counts))
    splits.check_train_size(train_size, counts[train], name)
    height, width, channels = features[image].shape
    side = (image_size or height or 1, image_size or width or 1)
    limits.check_pixels(name, train_size or counts[train], (*side, channels or 3))
    # TFDS shuffles as it prepares, so the start of a split is a fair sample. Only CIFAR's ids undo that shuffle.
    by_id = builder.name.startswith("cifar") and "id" in features
    whole = train_size is None or by_id or builder.info.disable_shuffling
    count = counts[train] if whole else min(counts[train], (train_size or 0) + splits.MAX_VALIDATION + splits.MAX_TEST)
    parts = {"train": _image_set(builder, name, f"{train}[:{count}]", image, label, by_id)}
    for split in ("test", "validation"):
        if split in counts and split != train and "test" not in parts:
            candidate = _image_set(builder, name, split, image, label, by_id)
            # Some publishers withhold their test labels.
            if candidate.labels is not None or not labelled:
                parts["test"] = candidate
    if labelled and parts["train"].labels is None:
        raise ValueError(f"{name}: some training images have no label. Name another data set, or {_ALTERNATIVE}.")
    return parts


def _feature(features: dict[str, Any], kind: type, supervised: Any, usual: str) -> str | None:
    keys = [key for key, feature in features.items() if isinstance(feature, kind)]
    return next((key for key in (supervised, usual) if key in keys), min(keys, default=None))


def _image_set(builder: Any, name: str, split: str, image: str, label: str | None, by_id: bool) -> ImageSet:
    count = builder.info.splits[split].num_examples
    order = np.argsort(list(_values(builder, split, "id", image))) if by_id else np.arange(count)
    labels = None
    if label is not None:
        codes = np.fromiter(_values(builder, split, label, image), dtype=np.int64)[order]
        labels = np.array(builder.info.features[label].names)[codes] if codes.min() >= 0 else None

    def read(wanted: set[int], shrink_to: int | None) -> Iterator[tuple[int, np.ndarray]]:
        indices = np.argsort(order).tolist()
        needed = indices[: order[list(wanted)].max() + 1]
        for index, encoded in zip(needed, _values(builder, split, image, image), strict=False):
            if index in wanted:
                yield index, decode(io.BytesIO(encoded), f"{name}, image {index}", shrink_to)

    height, width, channels = builder.info.features[image].shape
    size = (height, width) if height and width else None
    return ImageSet(name, [f"image {index}" for index in range(count)], labels, size, 1 if channels == 1 else 3, read)


def _values(builder: Any, split: str, key: str, image: str) -> Iterator[Any]:
    """Yields one feature of each example in the stored order, with images left encoded."""
    import tensorflow_datasets as tfds

    dataset = builder.as_dataset(
        split=split,
        decoders={image: tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
    )
    for batch in dataset.map(lambda example: example[key]).batch(256).as_numpy_iterator():
        yield from batch


def _prepare(builder: Any, name: str, config: Any) -> None:
    remedy = f"Set TFDS_DATA_DIR to a folder where it is prepared, or {_ALTERNATIVE}."
    url = next(iter(builder.url_infos or ()), None)
    if url is not None and not _answers(url):
        raise ValueError(f"{name}: the data set is not on this machine, and the network cannot be reached. {remedy}")
    try:
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each data set runs its own code here, with its own errors.
        raise ValueError(f"{name}: TFDS could not prepare the data set ({cause(error)}). {remedy}") from error


def _answers(url: str) -> bool:
    """Tells within seconds whether a server answers; the downloader would retry for minutes."""
    answered = threading.Event()

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_NETWORK_SECONDS).close()
        except urllib.error.HTTPError:
            pass  # A refusal is an answer too.
        except OSError:
            return
        answered.set()

    # A thread, because a socket's timeout does not cover the look-up of a host name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_NETWORK_SECONDS)
    return answered.is_set()
