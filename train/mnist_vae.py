"""Trains the paper's VAE with a limited number of bits per weight, and exports it."""

import argparse
from collections.abc import Sequence
from typing import Any

from train.run import command, flags


def parser() -> flags.Parser:
    found = flags.Parser(prog="python -m train.mnist_vae", description=__doc__)
    flags.add_noise(found, capacity="2", prior="gaussian, the paper's, with scale 0.135")
    flags.add_images(found, default="200 images of the embedded MNIST")
    flags.add_run(found, steps=1500, batch_size=100, learning_rate=4e-3)
    add, latent = found.add_argument, found.add_mutually_exclusive_group().add_argument
    latent("--beta", type=flags.positive, help="the weight of the latent's KL (default: 1)")
    latent("--latent-bits", type=flags.positive, help="bits per latent, on average and below 0.685: sets beta")
    latent("--latent-cap", type=flags.positive, help="bits per latent as a hard cap, by tanh and noise")
    add("--latents", type=flags.count, default=2, help="latent dimensions")
    add("--depth", type=flags.count, default=3, help="dense layers in each half")
    add("--width", type=flags.count, default=160, help="units per hidden layer")
    add("--likelihood", choices=("bernoulli", "gaussian"), help="default: bernoulli for grey images, else gaussian")
    add("--importance-samples", type=flags.count, default=32, help="latents per image for the log-likelihood")
    return found


def job(options: argparse.Namespace, data: Any = None) -> Any:
    from train.jobs.vae import VaeJob

    return VaeJob(options, data)


def main(argv: Sequence[str] | None = None) -> None:
    command.execute(parser(), lambda options: job(options).run(), argv)


if __name__ == "__main__":
    main()
