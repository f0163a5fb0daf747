"""The figures and the table of "Noisy Information Bottlenecks for Generalization", under its objective (Eq. 7)."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import nib_tfp
from nib_tfp import capacity
from train.data.output import write_csv
from train.jobs.overview import show_grid
from train.plots.protocol import Protocol
from train.run.results import Results

Curves = dict[str, list[list[float]]]
_BITS = (0.5, 1, 2, 4, 8)
_ELBO = "test ELBO under weight noise (nats)"


def figure_3(protocol: Protocol) -> None:
    bits = (1, 2, 2.5, 3, 3.5, 4, 5, 6, 8) if protocol.full else (1, 3, 4, 8)
    runs = [protocol.scores("3", "cifar10_convnet", "cifar10", capacity=b) for b in bits]
    curves = {part: [[run[part] for run in seeds] for seeds in runs] for part in ("train", "test")}
    labels = ("bits per parameter", "log-likelihood of one draw (nats)")
    _plot(protocol, "3", "CIFAR-10 against capacity, prior scale 0.35", bits, curves, labels, "cifar10_convnet")


def figure_4a(protocol: Protocol) -> None:
    curves = {
        f"prior scale {scale}": _sweep(protocol, "4", "capacity", _BITS, prior_scale=scale) for scale in (0.1, 0.2, 0.5)
    }
    _plot(protocol, "4a", "MNIST VAE on 200 images: prior scales", _BITS, curves, ("bits per parameter", _ELBO))


def figure_4b(protocol: Protocol) -> None:
    curves = {
        "Gaussian prior, scale 0.2": _sweep(protocol, "4", "capacity", _BITS, prior_scale=0.2),
        "improper prior, same noise": _sweep(protocol, "4", "capacity", _BITS, prior_scale=0.2, prior="improper"),
    }
    noise = capacity.noise_scale(_BITS, 0.2).tolist()
    _plot(protocol, "4b", "MNIST VAE on 200 images: without a prior", noise, curves, ("noise scale", _ELBO))


def figure_5a(protocol: Protocol) -> None:
    sizes = (50, 200, 1000, 5000, 20_000) if protocol.full else (50, 200, 1800)
    curves = {
        f"{k:,} kbit": _sweep(protocol, "5a", "train_size", sizes, total_capacity=k * 1e3) for k in (330, 660, 2000)
    }
    _plot(
        protocol, "5a", "MNIST VAE: training sizes at fixed total capacity", sizes, curves, ("training images", _ELBO)
    )


def figure_5b(protocol: Protocol) -> None:
    totals = (330e3, 660e3, 1300e3, 2600e3)
    curves = {f"{depth} layers": _sweep(protocol, "5b", "total_capacity", totals, depth=depth) for depth in (2, 3, 5)}
    _plot(protocol, "5b", "MNIST VAE on 200 images: depths", totals, curves, ("total capacity (bits)", _ELBO))


def latent_capacity(protocol: Protocol) -> None:
    caps = (0.25, 1, 2, 6)
    curves = {
        f"weights at {bits} bits": _sweep(protocol, "latent_capacity", "latent_cap", caps, capacity=bits)
        for bits in (2, 8)
    }
    labels = ("hard cap per latent (bits)", _ELBO)
    _plot(protocol, "latent_capacity", "MNIST VAE on 200 images: a hard latent capacity", caps, curves, labels)


def figure_6(protocol: Protocol) -> None:
    def reconstruct(bits: float | None) -> list[Any]:
        job = protocol.job("mnist_vae", "fashion_mnist", capacity=bits)
        images = job.data.test.x[:12]
        means = images > 0.5 if bits is None else nib_tfp.strip(job.train(job.build()))(images).numpy()
        return np.round(255 * means[..., 0]).astype(int).reshape(12, -1).tolist()

    store, rows = Results(protocol.folder / "figure_6.json"), {"5 bits": 5, "2 bits": 2, "1 bit": 1, "data": None}
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for axes, (label, bits) in zip(figure.subplots(4), rows.items(), strict=True):
        pixels = store.get({"capacity": bits, **protocol.flags("mnist_vae")}, functools.partial(reconstruct, bits))
        show_grid(axes, np.reshape(pixels, (12, 28, 28, 1)) / 255, 12)
        axes.set_ylabel(label)
    steps = protocol.flags("mnist_vae")["steps"]
    figure.suptitle(
        f"Binarized Fashion-MNIST test reconstructions at the mean weights; 200 images, {steps:,} steps, 1 seed",
        size=10,
    )
    figure.savefig(protocol.folder / "figure_6.png")


def figure_8(protocol: Protocol) -> None:
    beta = np.geomspace(0.01, 100, 41)
    bits = capacity.latent_bits(beta)
    write_csv(protocol.folder / "figure_8.csv", {"beta": beta, "bits": bits})
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(beta, bits)
    axes.set(xlabel="β", ylabel="bits per latent component", title="The capacity of a β-VAE's latent, by quadrature")
    figure.savefig(protocol.folder / "figure_8.png")


def table_1(protocol: Protocol) -> None:
    beta = np.array([0.01, 0.1, 1, 10, 100])
    write_csv(protocol.folder / "table_1.csv", {"beta": beta, "bits": capacity.latent_bits(beta)})


def _sweep(protocol: Protocol, figure: str, flag: str, values: Sequence[float], **flags: Any) -> list[list[float]]:
    return [
        [run["test"] for run in protocol.scores(figure, "mnist_vae", "mnist", **{flag: v}, **flags)] for v in values
    ]


def _plot(
    protocol: Protocol,
    name: str,
    title: str,
    x: Sequence[float],
    curves: Curves,
    labels: tuple[str, str],
    kind: str = "mnist_vae",
) -> None:
    figure = Figure(figsize=(6.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for label, scores in curves.items():
        axes.errorbar(x, np.mean(scores, 1), np.std(scores, 1, ddof=1), marker="o", capsize=3, label=label)
    axes.set(xscale="log", xlabel=labels[0], ylabel=labels[1])
    axes.set_xticks(x, [f"{value:,.0f}" if value > 99 else f"{value:.2g}" for value in x])
    axes.set_xticks([], minor=True)
    axes.set_title(protocol.note(kind), size=8)
    axes.legend()
    figure.suptitle(title)
    figure.savefig(protocol.folder / f"figure_{name}.png")


def _entry(draw: Callable[[Protocol], None]) -> Callable[[Path, bool, str | None, int | None], None]:
    return lambda *settings: draw(Protocol(*settings))


_DRAWERS = (figure_3, figure_4a, figure_4b, figure_5a, figure_5b, figure_6, figure_8, latent_capacity)
FIGURES = {"table1": _entry(table_1)} | {draw.__name__.removeprefix("figure_"): _entry(draw) for draw in _DRAWERS}
