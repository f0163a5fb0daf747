"""The paper's VAE, on the embedded MNIST or a user's images."""

import argparse
from typing import Any

import keras
import numpy as np

from models.vae import build_vae
from nib_tfp import VAE, capacity
from nib_tfp.saving import Shipment
from train.data.dataset import Data, Split
from train.data.images import load_images
from train.jobs.job import Job, Outcome
from train.plots.vae import overview

#: Scoring more training or validation images than this would change little.
_ENOUGH = 2000


class VaeJob(Job):
    command = "vae"
    loss_name = "negative validation ELBO under weight noise (nats)"
    paper_prior_scale = 0.135

    def __init__(self, flags: argparse.Namespace, data: Data | None = None) -> None:
        flags.prior = flags.prior or "gaussian"
        if flags.prior != "capped" and not flags.total_capacity:
            flags.capacity = flags.capacity or 2.0
        if flags.data in (None, "mnist"):
            flags.train_size = flags.train_size or 200
        self.beta = float(capacity.beta_for_bits(flags.latent_bits)) if flags.latent_bits else flags.beta or 1.0
        sizes = {"train_size": flags.train_size, "image_size": flags.image_size}
        super().__init__(flags, data or load_images(flags.data, labelled=False, seed=flags.seed, **sizes))
        flags.likelihood = flags.likelihood or ("bernoulli" if self.data.train.x.shape[-1] == 1 else "gaussian")

    def arrays(self, split: Split) -> tuple[np.ndarray, None]:
        return split.x, None

    def plain(self, dropout: float = 0.0) -> VAE:
        flags = self.flags
        latent = {"beta": self.beta, "latent_bits": flags.latent_cap, "likelihood": flags.likelihood}
        return build_vae(self.data.train.x.shape[1:], flags.latents, flags.depth, flags.width, dropout, **latent)

    def validation_loss(self, model: keras.Model) -> float:
        return -float(model.elbo(self.data.validation.x[:_ENOUGH], samples=4).mean())

    def outcome(self, model: keras.Model) -> Outcome:
        train, test = self.data.train.x[:_ENOUGH], self.data.test.x
        scores: dict[str, Any] = {
            "train_elbo": model.elbo(train).mean(),
            "test_elbo": model.elbo(test).mean(),
            "exported_test_elbo": model.elbo(test, weight_noise=False).mean(),
            "exported_test_log_likelihood": model.log_likelihood(test, self.flags.importance_samples).mean(),
            "independent_pixels": self.independent_pixels(),
        }
        labels = (
            "train ELBO under weight noise",
            "test ELBO under weight noise",
            "test ELBO at the mean weights (exported)",
            f"test log-likelihood there, {self.flags.importance_samples} importance samples",
            "test log-likelihood of independent pixels",
        )
        summary = [f"Nats per image, higher is better; {len(test):,} test images:"]
        summary += [f"  {label:52}{score:9.1f}" for label, score in zip(labels, scores.values(), strict=True)]
        summary.append(f"Picture: {self.output_path() / 'overview.png'}")
        card = {"image_shape": test.shape[1:], **scores}
        return Outcome(Shipment.of(model), card, summary, files={"overview.png": overview(model, test)})

    def independent_pixels(self) -> float:
        """Returns the test log-likelihood of a model with one distribution for each pixel."""
        train, test = self.data.train.x, self.data.test.x
        if self.flags.likelihood == "bernoulli":
            on, seen = ((train > 0.5).sum(0) + 1) / (len(train) + 2), (test > 0.5).mean(0)
            return float(np.sum(seen * np.log(on) + (1 - seen) * np.log1p(-on)))
        variance = np.maximum(train.var(0), 0.1**2)  # No sharper than the VAE's own pixels.
        squares = test.var(0) + (test.mean(0) - train.mean(0)) ** 2
        return float(-np.sum(squares / variance + np.log(2 * np.pi * variance)) / 2)
