"""Trains an MLP to classify or regress on a column of a CSV file, and exports it with its preprocessing.

By default the prior is capped, and each tensor learns its bits.
"""

from train.jobs.settings import TableSettings
from train.run import command

parser, main = command.for_job("table", __doc__, TableSettings, "train.jobs.table:TableJob")

if __name__ == "__main__":
    main()
