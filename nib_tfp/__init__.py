"""Limit how many bits a neural network can learn from its data."""

import importlib
from typing import Any

from nib_tfp import capacity, certificates, layers, metrics
from nib_tfp.accounting.reports import Report, report
from nib_tfp.accounting.shares import set_capacity
from nib_tfp.bounds.fixed import ModelCertificate
from nib_tfp.bounds.pac_bayes import Certificate
from nib_tfp.bounds.routes import certify
from nib_tfp.bounds.training import train_certified
from nib_tfp.coding.code import Code, decompress
from nib_tfp.coding.compression import compress
from nib_tfp.convert.converter import bottleneck
from nib_tfp.convert.output_scale import adapt
from nib_tfp.convert.stripping import strip
from nib_tfp.storage.cards import read_card
from nib_tfp.storage.exports import export, load, table_inputs
from nib_tfp.uncertainty.calibration import calibrate
from nib_tfp.uncertainty.prediction import Prediction, predict
from nib_tfp.vae.model import VAE

__version__ = "0.2.0"
__all__ = [
    "VAE",
    "Certificate",
    "Code",
    "ModelCertificate",
    "NIBClassifier",
    "NIBRegressor",
    "Prediction",
    "Report",
    "adapt",
    "bottleneck",
    "calibrate",
    "capacity",
    "certificates",
    "certify",
    "compress",
    "decompress",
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
# So do the estimators, for scikit-learn and pandas.
_LAZY = ("distributions", "free_energy", "tuning")


def __getattr__(name: str) -> Any:
    if name in ("NIBClassifier", "NIBRegressor"):
        return getattr(importlib.import_module(f"{__name__}.tables.estimators"), name)
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
