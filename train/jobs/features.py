"""Running a frozen backbone once over some examples, with a progress bar and a cache from which it resumes."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tqdm

from models.pretrained import Extractor
from nib_tfp import backend, batches, loop
from nib_tfp.storage import checkpoints

#: Small batches stay in a CPU's caches.
_BATCH = 8


def extract(extractor: Extractor, raw: np.ndarray, cache: Path | None = None) -> np.ndarray:
    """Returns what `extractor.whole` makes of each example."""
    is_text = raw.dtype == object
    # Texts of like length go together, so that little is padding.
    order = np.argsort([len(text) for text in raw], kind="stable") if is_text else np.arange(len(raw))
    done = list(checkpoints.read(cache).get("features", ())) if cache else []
    run, size = _runner(extractor, is_text), _BATCH * (4 if is_text or backend.has_gpu() else 1)
    saved_at = time.monotonic()
    with tqdm.tqdm(total=len(raw), initial=len(done), desc="Features", mininterval=1, disable=not cache) as bar:
        while len(rows := order[len(done) : len(done) + size]):
            done += list(run(raw[np.resize(rows, size)])[: len(rows)])
            bar.update(len(rows))
            if cache and (len(done) == len(raw) or time.monotonic() > saved_at + 5 * loop.CHECKPOINT_SECONDS):
                checkpoints.write(cache, {"features": np.array(done)})
                saved_at = time.monotonic()
    return np.array(done)[np.argsort(order)]


def _runner(extractor: Extractor, is_text: bool) -> Callable[[np.ndarray], np.ndarray]:
    def called(model: keras.Model, inputs: Any) -> Any:
        return model(inputs, training=False)

    # On a CPU, XLA speeds up a transformer by a third and slows convolutions. Texts would compile for each length.
    is_transformer = len(keras.tree.flatten(extractor.backbone.output)[0].shape) == 3
    prepare = backend.compiled_for(extractor.prepare, "features", called, False)
    encode = backend.compiled_for(
        extractor.encode, "features", called, not is_text and (is_transformer or backend.has_gpu())
    )

    def run(rows: np.ndarray) -> np.ndarray:
        inputs = prepare(batches.as_tensors(rows))
        if is_text:
            length = 1 + np.flatnonzero(np.any(inputs["padding_mask"], 0)).max()
            inputs = {name: part[:, :length] for name, part in inputs.items()}
        return encode(inputs).numpy()

    return run
