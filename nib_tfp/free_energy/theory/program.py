"""The linear program for the exponents of redundant weights, on node potentials in place of paths.

A node's potential is the least sum of exponents on the way to it from the true network. It is 0 at `START`, where
paths leave that network, and 1 at `END`, where they return. An exponent is at least its edge's rise in potential.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse import csgraph

START, END = object(), object()
_TOLERANCE = 1e-9

Edge = tuple[Hashable, Hashable]


def solve(counts: Mapping[Edge, int]) -> dict[Edge, float]:
    """Returns each edge's exponent: the least total, then the largest smallest exponent, then the next, and so on.

    `counts` says how many weights each edge stands for.
    """
    if not counts:
        return {}
    numbers: dict[Hashable, int] = {START: 0, END: 1}
    tails, heads = np.array([[numbers.setdefault(node, len(numbers)) for node in edge] for edge in counts]).T
    edges, nodes = len(counts), len(numbers)
    # The unknowns are the exponents, the potentials, and a floor under the exponents that are still free.
    size, every = edges + nodes + 1, np.arange(edges)
    own = _picks(every, size)
    rises = _picks(edges + heads, size) - _picks(edges + tails, size) - own
    floors = _picks(np.full(edges, size - 1), size) - own
    bounds = np.tile([0.0, 1.0], (size, 1))
    bounds[edges], bounds[edges + 1] = 0, 1
    costs = np.concatenate([list(counts.values()), np.zeros(nodes + 1)])
    result = _minimize(costs, rises, rises[:0], bounds)
    # By complementary slackness, the least total is kept exactly where all that has a price stays tight.
    tight = np.abs(result.ineqlin.marginals) > 0.5  # The prices of a network flow are whole numbers.
    priced = np.abs(result.lower.marginals + result.upper.marginals) > 0.5
    bounds[priced] = result.x[priced, None]
    raise_floor = -np.eye(1, size, size - 1)[0]
    while True:
        fixed = bounds[:, 0] == bounds[:, 1]
        # Known differences tie potentials together, which settles most edges without a program of their own.
        rigid = fixed[:edges] & (tight | (result.x[:edges] > _TOLERANCE))
        anchored = np.flatnonzero(fixed[edges:-1])
        ties = (np.r_[tails[rigid], anchored], np.r_[heads[rigid], np.zeros_like(anchored)])
        groups = csgraph.connected_components(sparse.coo_array((np.ones(len(ties[0])), ties), (nodes, nodes)))[1]
        free = ~fixed[:edges] & (groups[tails] != groups[heads])
        if not free.any():
            return dict(zip(counts, (np.round(result.x[:edges], 12) + 0.0).tolist(), strict=True))
        result = _minimize(raise_floor, sparse.vstack([floors[free], rises[~tight]]), rises[tight], bounds)
        prices = np.abs(result.ineqlin.marginals[: free.sum()])
        # With no price at all, the floor has reached 1 and holds every exponent there.
        held = every[free][prices >= min(_TOLERANCE, prices.max())]
        bounds[every[free], 0] = min(result.x[-1], 1.0)
        bounds[held, 1] = bounds[held, 0]


def _picks(columns: np.ndarray, size: int) -> Any:
    return sparse.csr_array((np.ones(len(columns)), (np.arange(len(columns)), columns)), (len(columns), size))


def _minimize(costs: np.ndarray, at_most_zero: Any, zero: Any, bounds: np.ndarray) -> Any:
    limits = [np.zeros(rows.shape[0]) for rows in (at_most_zero, zero)]
    result = optimize.linprog(costs, at_most_zero, limits[0], zero, limits[1], bounds, method="highs-ds")
    if not result.success:
        raise RuntimeError(f"The linear program for the exponents failed: {result.message}")
    return result
