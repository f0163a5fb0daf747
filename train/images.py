"""Trains a classifier on a pretrained backbone from a folder of images, and exports it with its preprocessing."""

from train.jobs.settings import ImagesSettings
from train.run import command

parser, main = command.for_job("images", __doc__, ImagesSettings, "train.jobs.transfer:ImagesJob")

if __name__ == "__main__":
    main()
