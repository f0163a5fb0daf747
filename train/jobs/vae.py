"""The paper's VAE, on the embedded MNIST or a user's images."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from models.vae import build_vae
from nib_tfp import VAE, Code, capacity, compress
from nib_tfp.storage.exports import Shipment
from train.data.dataset import Data, Split
from train.data.images import load_images
from train.jobs.job import Outcome, shipment_of
from train.jobs.noisy import NoisyJob, with_prior
from train.jobs.overview import overview
from train.jobs.settings import VaeSettings, reading

#: Scoring more training or validation images than this would change little.
_ENOUGH = 2000


class VaeJob(NoisyJob):
    command = "vae"
    loss_name = "negative validation ELBO under weight noise (nats)"
    settings: VaeSettings

    def __init__(self, settings: VaeSettings, data: Data | None = None) -> None:
        settings = with_prior(settings, "gaussian", bits=2.0, scale=0.135)
        size = settings.train_size or (200 if settings.data in (None, "mnist") else None)
        self.beta = (
            float(capacity.beta_for_bits(settings.latent_bits)) if settings.latent_bits else settings.beta or 1.0
        )
        self.data = data or load_images(settings.data, labelled=False, **reading(settings, train_size=size))
        likelihood = settings.likelihood or ("bernoulli" if self.data.train.x.shape[-1] == 1 else "gaussian")
        self.settings = dataclasses.replace(settings, train_size=size, likelihood=likelihood)

    def arrays(self, split: Split) -> tuple[np.ndarray, None]:
        return split.x, None

    def plain(self, dropout: float = 0.0) -> VAE:
        settings = self.settings
        latent = {"beta": self.beta, "latent_bits": settings.latent_cap, "likelihood": settings.likelihood}
        return build_vae(
            self.data.train.x.shape[1:], settings.latents, settings.depth, settings.width, dropout, **latent
        )

    def validation_loss(self, model: keras.Model) -> float:
        return -float(model.elbo(self.data.validation.x[:_ENOUGH], samples=4).mean())

    def round_loss(self, model: keras.Model) -> float:
        return -float(model.elbo(self.data.validation.x[:_ENOUGH], weight_noise=False, samples=1).mean())

    def decoded(self, model: keras.Model, code: Code) -> VAE:
        return VAE.from_stock(code.model, model.settings())

    def outcome(self, model: keras.Model) -> Outcome:
        if math.isfinite(self.settings.capacity or math.inf):
            return self.coded_outcome(model, compress(model, verbose=False))
        return self._scored(model, model, Shipment.of(model))

    def coded_outcome(self, model: keras.Model, code: Code) -> Outcome:
        decoded = self.decoded(model, code)
        kept = decoded if self.settings.size else model
        outcome = self._scored(kept, decoded, shipment_of(code, kept))
        return dataclasses.replace(outcome, card=outcome.card | {"vae": model.settings()}, code=code)

    def _scored(self, model: VAE, exported: VAE, shipment: Shipment) -> Outcome:
        train, test = self.data.train.x[:_ENOUGH], self.data.test.x
        scores: dict[str, Any] = {
            "train_elbo": model.elbo(train).mean(),
            "test_elbo": model.elbo(test).mean(),
            "exported_test_elbo": exported.elbo(test, weight_noise=False).mean(),
            "exported_test_log_likelihood": exported.log_likelihood(test, self.settings.importance_samples).mean(),
            "independent_pixels": self.independent_pixels(),
        }
        noise = " under weight noise" * (not self.settings.size)
        labels = (
            f"train ELBO{noise}",
            f"test ELBO{noise}",
            f"test ELBO {'of the decoded model' if shipment.code_bytes else 'at the mean weights'} (exported)",
            f"test log-likelihood there, {self.settings.importance_samples} importance samples",
            "test log-likelihood of independent pixels",
        )
        summary = [f"Nats per image, higher is better; {len(test):,} test images:"]
        summary += [f"  {label:52}{score:9.1f}" for label, score in zip(labels, scores.values(), strict=True)]
        summary.append(f"Picture: {self.output_path() / 'overview.png'}")
        card = {"image_shape": test.shape[1:], **scores}
        return Outcome(shipment, card, summary, files={"overview.png": overview(exported, test)})

    def independent_pixels(self) -> float:
        """Returns the test log-likelihood of a model with one distribution for each pixel."""
        train, test = self.data.train.x, self.data.test.x
        if self.settings.likelihood == "bernoulli":
            on, seen = ((train > 0.5).sum(0) + 1) / (len(train) + 2), (test > 0.5).mean(0)
            return float(np.sum(seen * np.log(on) + (1 - seen) * np.log1p(-on)))
        variance = np.maximum(train.var(0), 0.1**2)  # No sharper than the VAE's own pixels.
        squares = test.var(0) + (test.mean(0) - train.mean(0)) ** 2
        return float(-np.sum(squares / variance + np.log(2 * np.pi * variance)) / 2)
