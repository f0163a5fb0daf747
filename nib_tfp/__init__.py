"""Limit how many bits a neural network can learn from its data."""

import importlib
from types import ModuleType

from nib_tfp import capacity, certificates, layers, metrics
from nib_tfp.allocation import set_capacity
from nib_tfp.calibration import calibrate
from nib_tfp.cards import read_card
from nib_tfp.certification import Certificate, certify
from nib_tfp.certified_training import train_certified
from nib_tfp.columns import table_inputs
from nib_tfp.conversion import bottleneck
from nib_tfp.output_scale import adapt
from nib_tfp.prediction import Prediction, predict
from nib_tfp.reporting import Report, report
from nib_tfp.saving import export, load
from nib_tfp.stripping import strip
from nib_tfp.vae import VAE

__version__ = "0.1.0"
__all__ = [
    "VAE",
    "Certificate",
    "Prediction",
    "Report",
    "adapt",
    "bottleneck",
    "calibrate",
    "capacity",
    "certificates",
    "certify",
    "export",
    "layers",
    "load",
    "metrics",
    "predict",
    "read_card",
    "report",
    "set_capacity",
    "strip",
    "table_inputs",
    "train_certified",
]

# These import TensorFlow Probability, keras-tuner or SciPy's solvers, which is slow, so they load on first use.
_LAZY = ("distributions", "free_energy", "tuning")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
