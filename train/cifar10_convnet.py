"""Trains the paper's convnet on CIFAR-10, or on your labelled images, and exports it.

On CIFAR-10 the defaults are 5,000 images, 128 channels, and 3,000 steps of 64 at rate 0.001; with --capacity, also the
paper's Gaussian prior with scale 0.35. On other --data they are all images, 32 channels, and 1,500 steps of 32 at rate
0.002. The bits are learned under the capped prior, and are 4 under any other.
"""

from train.jobs.settings import ConvnetSettings
from train.run import command

parser, main = command.for_job("cifar10_convnet", __doc__, ConvnetSettings, "train.jobs.convnet:ConvnetJob.for_command")

if __name__ == "__main__":
    main()
