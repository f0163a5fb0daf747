"""Trains the paper's convnet on CIFAR-10, or on your labelled images, and exports it.

On CIFAR-10 the defaults are the paper's Gaussian prior, 5,000 images and 128 channels, with prior scale 0.35 and 3,000
steps of 64 at rate 0.001. On other --data they are the capped prior, all images, 32 channels, and 1,500 steps of 32 at
rate 0.002. The capacity follows the fan-in under the capped prior, and is 4 bits under any other.
"""

from train.jobs.settings import ConvnetSettings
from train.run import command

parser, main = command.for_job("cifar10_convnet", __doc__, ConvnetSettings, "train.jobs.convnet:ConvnetJob")

if __name__ == "__main__":
    main()
