"""λ and α for any feed-forward graph."""

import collections
import dataclasses
import graphlib
import math
from collections.abc import Hashable, Iterable

from nib_tfp.free_energy.theory import program
from nib_tfp.free_energy.theory.program import Edge


@dataclasses.dataclass(frozen=True)
class GraphExponents:
    """Each weight's α, by its edge: its posterior variance falls as n^(−α).

    >>> GraphExponents({("x", "h"): 0.5, ("h", "y"): 0.5}).learning_coefficient
    1.0
    """

    exponents: dict[Edge, float]

    @property
    def learning_coefficient(self) -> float:
        """λ, the sum of the exponents. The free energy grows by λ/2 nats for each unit of ln n."""
        return round(math.fsum(self.exponents.values()), 6)


def graph_exponents(edges: Iterable[Edge], true_edges: Iterable[Edge]) -> GraphExponents:
    """Returns α for each weight of a feed-forward graph, of which the true network uses `true_edges`.

    An edge is a pair of node names, from and to. Nodes that nothing enters are inputs, and nodes that nothing leaves
    are outputs. A bias is an edge from an input of its own, such as "one".

    >>> skip = ("x", "y")
    >>> found = graph_exponents([("x", "h"), ("h", "y"), skip], true_edges=[skip])
    >>> found.learning_coefficient, found.exponents["x", "h"]
    (2.0, 0.5)
    """
    edges, true = _pairs("edges", edges), _pairs("true_edges", true_edges)
    _check(edges, true)
    true_nodes, known = {node for edge in true for node in edge}, set(true)
    entered = {head for _, head in edges}
    merged = {
        (tail, head): (
            program.START if tail in true_nodes or tail not in entered else tail,
            program.END if head in true_nodes else head,
        )
        for tail, head in edges
        if (tail, head) not in known
    }
    solved = program.solve(collections.Counter(merged.values()))
    return GraphExponents({edge: solved[merged[edge]] if edge in merged else 1.0 for edge in edges})


def _pairs(name: str, edges: Iterable[Edge]) -> list[Edge]:
    pairs = []
    for edge in edges:
        if not isinstance(edge, tuple | list) or len(edge) != 2:
            raise ValueError(f"`{name}` must hold (from, to) pairs of node names. Received: {edge!r}")
        pairs.append((edge[0], edge[1]))
    if twice := [edge for edge, count in collections.Counter(pairs).items() if count > 1]:
        raise ValueError(f"`{name}` lists {twice[0]} twice. Parallel weights act as one, so list it once.")
    return pairs


def _check(edges: list[Edge], true: list[Edge]) -> None:
    sorter: graphlib.TopologicalSorter[Hashable] = graphlib.TopologicalSorter()
    for tail, head in edges:
        sorter.add(head, tail)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ValueError(f"The graph has a cycle, {cycle}. The theory needs a feed-forward graph: unroll it.") from None
    if missing := set(true) - set(edges):
        raise ValueError(f"The true edge {missing.pop()} is not in `edges`. The model must contain the true network.")
    left = {tail for tail, _ in edges}
    truly_left, truly_entered = ({edge[end] for edge in true} for end in (0, 1))
    for _, node in edges:
        if node not in left and node not in truly_entered:
            raise ValueError(f"Output {node!r} is redundant: no true edge enters it. Remove it, or add a true edge.")
        if node in left and (node in truly_left) != (node in truly_entered):
            raise ValueError(
                f"Node {node!r} has true edges on one side only, so the true network is not minimal. "
                "Leave those edges out of `true_edges`, or complete their path."
            )
