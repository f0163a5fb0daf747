"""The bounds on a card."""

import dataclasses
from typing import Any

import numpy as np

from nib_tfp.bounds import fixed
from nib_tfp.bounds.fixed import ModelCertificate
from nib_tfp.tables.decisions import Rule
from train.data.dataset import Data


def stated(certificate: ModelCertificate, has_groups: bool = False) -> dict[str, Any]:
    derived = {name: getattr(certificate, name) for name in ("error_bound", "confidence", "empirical_error", "vacuous")}
    groups = " Copies and related rows count once, so this is about examples from a new group." * has_groups
    return {"statement": f"{certificate}{groups}", **derived, **dataclasses.asdict(certificate)}


def from_test(probabilities: np.ndarray, data: Data, rule: Rule) -> dict[str, Any]:
    """Returns the bound from a classifier's outputs on the test examples, among which a group counts once."""
    if data.doubt:
        return {"statement": f"The test examples give no bound: {data.doubt}.", "error_bound": None}
    wrong = (rule.decide(probabilities) != data.test.y) | np.isnan(probabilities).any(1)
    certificate = fixed.counted(ModelCertificate(0, 0, classes=probabilities.shape[1]), wrong, data.test.is_first())
    return stated(dataclasses.replace(certificate, copies=0), certificate.copies > 0) | {"rows": data.test_fingerprint}
