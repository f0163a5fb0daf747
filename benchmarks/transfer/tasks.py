"""Two image tasks and two text tasks, each as the job of its command."""

import argparse
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import common
from train.data.dataset import Data, Split
from train.jobs.settings import ImagesSettings, TextSettings

#: For each task: its labels, of which a fifth validate, and the flags of its command. Images are small for speed.
TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "cifar10": (200, {"image_size": 112}),
    "fashion_mnist": (500, {"backbone": "hf://timm/resnet18.a1_in1k", "image_size": 64}),
    "amazon": (300, {"tokens": 40}),
    "movie": (200, {"tokens": 40}),
}
_TEST = 300


def job(options: argparse.Namespace, name: str, as_command: bool = False, **changes: Any) -> Any:
    """Unless it is to run `as_command`, the job has the usual features of the last layer, and one plain head."""
    from train.jobs.transfer import ImagesJob, TextJob

    labels, flags = TASKS[name]
    if "tokens" in flags:
        rows = _sentences(options.vader, name)
    else:
        rows = common.images(common.source(options, name), 2000).train
    parts = np.split(np.random.default_rng(0).permutation(len(rows)), [labels * 4 // 5, labels, labels + _TEST])
    classes = [str(label) for label in np.unique(np.asarray(rows.y))]
    data = Data(name, "", rows.take(parts[0]), rows.take(parts[1]), rows.take(parts[2]), classes)
    found: Any = (
        TextJob(TextSettings(data=name, target="-", **flags | changes), data)
        if "tokens" in flags
        else ImagesJob(ImagesSettings(data=name, **flags | changes), data)
    )
    found.is_folded = as_command
    return found


def _sentences(archive: Path | None, name: str) -> Split:
    """Hutto and Gilbert's (2014) sentences, each rated by 20 people. Those near neutral are left out."""
    if archive is None:
        raise ValueError("Pass --vader, the file from: pip download --no-deps --no-binary :all: vaderSentiment==3.3.2")
    with tarfile.open(archive) as outer:
        inner = outer.extractfile("vaderSentiment-3.3.2/additional_resources/hutto_ICWSM_2014.tar.gz")
        with tarfile.open(fileobj=inner) as resources:
            file = resources.extractfile(f"hutto_ICWSM_2014/{name}ReviewSnippets_GroundTruth.txt")
            rows = pd.read_csv(file, sep="\t", names=["id", "rating", "text"], quoting=3)
    rows = rows[rows["rating"].abs() >= 0.5].drop_duplicates("text")
    return Split(rows[["text"]].astype(object), (rows["rating"] > 0).to_numpy("int32"))
