"""Trains a classifier for the tightest proven bound on its error, and exports it with the certificate on its card."""

from train.jobs.settings import CertifySettings
from train.run import command

parser, main = command.for_job("certify", __doc__, CertifySettings, "train.jobs.certified:CertifyJob")

if __name__ == "__main__":
    main()
