"""Fits the estimators' networks to a column of a table, and exports them with their preprocessing.

By default the prior is capped, and each tensor learns its bits.
"""

from train.jobs.settings import TableSettings
from train.run import command

parser, main = command.for_job("table", __doc__, TableSettings, "train.jobs.table:TableJob")

if __name__ == "__main__":
    main()
