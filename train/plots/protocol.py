"""The runs behind the first paper's figures, each stored as it ends."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np

import nib_tfp
from train.data.dataset import Data
from train.data.images import load_images
from train.jobs.kinds import job_for
from train.jobs.noisy import NoisyJob
from train.jobs.settings import ConvnetSettings, VaeSettings
from train.jobs.supervised import first_score
from train.run.results import Results

_EMBEDDED_TRAINING_IMAGES = 1900
_SCORED = 2000
_SETTINGS: dict[str, Any] = {"mnist_vae": VaeSettings, "cifar10_convnet": ConvnetSettings}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How much work each figure gets: the paper's with `full`, and else what fits 2 cores."""

    folder: Path
    full: bool
    data_dir: str | None
    steps: int | None

    @property
    def seeds(self) -> range:
        return range(5 if self.full else 2)

    def note(self, kind: str) -> str:
        """Returns the protocol in words, for the plot."""
        flags = self.flags(kind)
        size = f"{flags['width']} channels, 5,000 images" if kind == "cifar10_convnet" else "2 latents"
        tests = "all test images" if self.full else f"{_SCORED:,} test images"
        return f"{size}, {flags['steps']:,} steps, {tests}; mean and standard deviation of {len(self.seeds)} seeds"

    def flags(self, kind: str) -> dict[str, Any]:
        if kind == "mnist_vae":
            return {"steps": self.steps or (10_000 if self.full else 1000)}
        sizes = {"width": 128, "steps": 20_000} if self.full else {"width": 32, "steps": 2000}
        return sizes | {
            "steps": self.steps or sizes["steps"],
            "prior": "gaussian",
            "batch_size": 64,
            "learning_rate": 2e-3,
        }

    def job(self, kind: str, dataset: str, **flags: Any) -> NoisyJob:
        """Returns the job that `python -m train.KIND` would run with these flags."""
        settings = _SETTINGS[kind](**{"train_size": 200 if kind == "mnist_vae" else 5000} | self.flags(kind) | flags)
        source: str | None = str(Path(self.data_dir, f"{dataset}.npz")) if self.data_dir else dataset
        if dataset == "mnist" and settings.train_size <= _EMBEDDED_TRAINING_IMAGES:
            source = None
        return job_for(settings, _load(source, kind != "mnist_vae", settings.train_size))

    def scores(self, figure: str, kind: str, dataset: str, **flags: Any) -> list[dict[str, float]]:
        """Returns each seed's train and test score under weight noise, in nats per example."""

        def run(seed: int) -> dict[str, float]:
            job = self.job(kind, dataset, seed=seed, **flags)
            job.keep_best = False  # The paper trains to the end, which is what shows overfitting.
            model, limit = job.train(job.build()), None if self.full else _SCORED
            result = {}
            for name in ("train", "test"):
                x, y = getattr(job.data, name).x[:limit], getattr(job.data, name).y
                result[name] = model.elbo(x, samples=4).mean() if y is None else _log_likelihood(model, x, y[:limit])
            keras.backend.clear_session()
            return result

        store = Results(self.folder / f"figure_{figure}.json")
        settings = {"data": dataset, "full": self.full, **self.flags(kind), **flags}
        return [store.get({**settings, "seed": seed}, functools.partial(run, seed)) for seed in self.seeds]


def _log_likelihood(model: keras.Model, x: np.ndarray, y: np.ndarray) -> float:
    """The paper's score: the log-likelihood of one draw, here averaged over four."""
    return -float(np.mean([first_score(nib_tfp.predict(model, x, 1, seed, 250).mean, y) for seed in range(4)]))


@functools.lru_cache(maxsize=2)
def _load(source: str | None, labelled: bool, train_size: int) -> Data:
    return load_images(source, labelled=labelled, train_size=train_size, image_size=None, seed=0)
