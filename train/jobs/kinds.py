"""Finding the job for given settings."""

from typing import Any

from train.data.dataset import Data
from train.jobs.convnet import ConvnetJob
from train.jobs.noisy import NoisyJob
from train.jobs.settings import ConvnetSettings, Noise, TableSettings, VaeSettings
from train.jobs.table import TableJob
from train.jobs.vae import VaeJob

_JOBS: dict[type, Any] = {VaeSettings: VaeJob, ConvnetSettings: ConvnetJob, TableSettings: TableJob}


def job_for(settings: Noise, data: Data | None = None) -> NoisyJob:
    """Returns the job of a training command. `data` stands in for what it would load."""
    return _JOBS[type(settings)](settings, data)
