"""Trains the paper's VAE with a limited number of bits per weight, and exports it.

By default it takes 200 images of the embedded MNIST, 2 bits, and the paper's Gaussian prior with scale 0.135.
"""

from train.jobs.settings import VaeSettings
from train.run import command

parser, main = command.for_job("mnist_vae", __doc__, VaeSettings, "train.jobs.vae:VaeJob")

if __name__ == "__main__":
    main()
