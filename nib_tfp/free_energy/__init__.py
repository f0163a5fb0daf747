"""The variational free energy: its theory, and the size of network that a data set supports."""

from nib_tfp.free_energy.estimation import FreeEnergy, estimate
from nib_tfp.free_energy.pruning import Pruned, prune
from nib_tfp.free_energy.ranking import Ranked, rank
from nib_tfp.free_energy.theory.connected import Exponents, learning_coefficient, variance_exponents
from nib_tfp.free_energy.theory.graph import GraphExponents, graph_exponents
from nib_tfp.free_energy.theory.simple import SimpleExample, simple_example

__all__ = [
    "Exponents",
    "FreeEnergy",
    "GraphExponents",
    "Pruned",
    "Ranked",
    "SimpleExample",
    "estimate",
    "graph_exponents",
    "learning_coefficient",
    "prune",
    "rank",
    "simple_example",
    "variance_exponents",
]
