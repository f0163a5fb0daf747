"""Pictures of what a VAE has learned."""

import io
import statistics
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nib_tfp import VAE, strip


def show_grid(axes: Any, images: np.ndarray, columns: int, title: str = "") -> None:
    """Draws images row by row."""
    _, height, width, channels = images.shape
    grid = images.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)
    axes.imshow(grid, cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])


def overview(model: VAE, images: np.ndarray) -> bytes:
    """Returns a PNG of reconstructions, samples and the latent plane, at the mean weights."""
    stock = strip(model)
    encoder, decoder = stock.get_layer("encoder"), stock.get_layer("decoder")
    codes = encoder(images[:2000])[0].numpy()
    shown = np.resize(images[:32], (32, *images.shape[1:]))
    pairs = np.stack([part.reshape(4, 8, *shown.shape[1:]) for part in (shown, stock(shown).numpy())], axis=1)
    samples = np.random.default_rng(0).normal(size=(64, codes.shape[1])).astype("float32")
    # The plane is that of the two latents which vary most.
    first, second = np.resize(np.argsort(-codes.var(0)), 2)
    ticks = [statistics.NormalDist().inv_cdf(share) for share in np.linspace(0.04, 0.96, 12)]
    plane = np.zeros((144, codes.shape[1]), "float32")
    plane[:, second], plane[:, first] = np.repeat(ticks[::-1], 12), np.tile(ticks, 12)

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    panels = figure.subplots(1, 4)
    show_grid(panels[0], pairs.reshape(64, *shown.shape[1:]), 8, "Test images above their reconstructions")
    show_grid(panels[1], decoder(samples).numpy(), 8, "Samples")
    show_grid(panels[2], decoder(plane).numpy(), 12, "The latent plane, decoded")
    panels[3].scatter(codes[:, first], codes[:, second], s=3, alpha=0.5)
    panels[3].set(title="Test images in the latent plane")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=90)
    return picture.getvalue()
