"""How much the KL should weigh in the search.

Independent Gaussians are a poor posterior for a large classifier with clean labels. Its least free energy then lies
at a network that is smaller and less accurate than the data allows.
"""

import math

import numpy as np

from nib_tfp.free_energy.search.greedy import FIRST_BETA, Search
from nib_tfp.likelihoods.classes import Classifier

LIGHT_BETA = 0.2
_LEAST_HELD_OUT = 100


def choose_beta(search: Search) -> float:
    """Returns `LIGHT_BETA` if it makes fewer held-out mistakes than 1 does, by two standard errors, and else 1."""
    problem, student = search.problem, search.student
    held_out = len(problem.x) // 10
    if not isinstance(problem.kind, Classifier) or held_out < _LEAST_HELD_OUT:
        return 1.0
    blocks, inputs, mistakes = problem.fresh_start(), np.arange(student.widths[0]), []
    for beta in ((FIRST_BETA, LIGHT_BETA), (1.0, 1.0)):
        blocks, _ = student.fit(blocks, inputs, search.steps, beta, held_out)
        mistakes.append(student.mistakes(held_out))
    gain = mistakes[1] - mistakes[0]
    return LIGHT_BETA if gain.mean() > 2 * gain.std() / math.sqrt(held_out) else 1.0
