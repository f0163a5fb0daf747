"""Trains the paper's VAE with a limited number of bits per weight, and exports it.

By default it takes 200 images of the embedded MNIST, and learns its bits under the capped prior. With --capacity it
takes the paper's Gaussian prior, with scale 0.135.
"""

from train.jobs.settings import VaeSettings
from train.run import command

parser, main = command.for_job("mnist_vae", __doc__, VaeSettings, "train.jobs.vae:VaeJob.for_command")

if __name__ == "__main__":
    main()
