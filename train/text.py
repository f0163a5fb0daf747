"""Trains a classifier on a pretrained backbone from a column of texts, and exports it with its preprocessing."""

from train.jobs.settings import TextSettings
from train.run import command

parser, main = command.for_job("text", __doc__, TextSettings, "train.jobs.transfer:TextJob")

if __name__ == "__main__":
    main()
