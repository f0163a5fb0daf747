"""λ and α for fully connected networks."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nib_tfp.free_energy.theory import program


def learning_coefficient(widths: Sequence[int], true_widths: Sequence[int], bias: bool = False) -> float:
    """Returns λ: the free energy grows by λ/2 nats for each unit of ln n. Widths run from the inputs to the outputs.

    A regular model's λ is its number of parameters. Redundant units add less than that.

    >>> learning_coefficient((3, 6, 1), true_widths=(3, 2, 1))
    12.0
    """
    widths, true = _checked(widths, true_widths)
    spare = [width - used for width, used in zip(widths, true, strict=True)]
    # Each layer's redundant units are silenced by their outgoing or by their incoming weights: a shortest path.
    outgoing, incoming = 0.0, math.inf
    for k in range(1, len(widths) - 1):
        outgoing, incoming = (
            min(outgoing, incoming + spare[k - 1] * spare[k]),
            min(outgoing, incoming) + (widths[k - 1] + bool(bias) - widths[k + 1]) * spare[k],
        )
    into_true = sum((width + bool(bias)) * used for width, used in zip(widths, true[1:], strict=False))
    return into_true + min(outgoing, incoming)


@dataclasses.dataclass(frozen=True)
class Exponents(Sequence[np.ndarray]):
    """α for each weight, whose posterior variance falls as n^(−α). Item i is an array shaped like kernel i.

    True units come first, and the biases are a last row. The arrays are made on request, as they can be large.

    >>> variance_exponents((1, 2, 1), (1, 1, 1)).classes[1]
    {('true', 'true'): 1.0, ('redundant', 'true'): 0.5}
    """

    widths: tuple[int, ...]
    true_widths: tuple[int, ...]
    bias: bool
    #: For each kernel, α by the kinds of unit that a weight joins, from and to. A bias comes from a true unit.
    classes: tuple[dict[tuple[str, str], float], ...]

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        i = range(len(self))[index]
        rows = np.r_[np.arange(self.widths[i]) >= self.true_widths[i], [0] * self.bias].astype(int)
        columns = (np.arange(self.widths[i + 1]) >= self.true_widths[i + 1]).astype(int)
        table = np.array([[self.classes[i].get((tail, head), math.nan) for head in _KINDS] for tail in _KINDS])
        return table[:, columns][rows]


_KINDS = ("true", "redundant")


def variance_exponents(widths: Sequence[int], true_widths: Sequence[int], bias: bool = False) -> Exponents:
    """Returns α for each weight. They sum to λ; among such solutions the smallest α is as large as it can be.

    >>> [kernel.tolist() for kernel in variance_exponents((1, 2, 1), true_widths=(1, 1, 1))]
    [[[1.0, 0.5]], [[1.0], [0.5]]]
    """
    widths, true = _checked(widths, true_widths)
    # By symmetry, the redundant units of a layer share one potential.
    edges, counts = {}, dict[program.Edge, int]()
    for i, tail, head in itertools.product(range(len(widths) - 1), _KINDS, _KINDS):
        sources = true[i] + bool(bias) if tail == "true" else widths[i] - true[i]
        if weights := sources * (true[i + 1] if head == "true" else widths[i + 1] - true[i + 1]):
            edge = (program.START if tail == "true" or i == 0 else i, program.END if head == "true" else i + 1)
            edges[i, tail, head] = edge
            counts[edge] = counts.get(edge, 0) + weights
    solved = program.solve(counts)
    classes: list[dict[tuple[str, str], float]] = [{} for _ in widths[1:]]
    for (i, tail, head), edge in edges.items():
        classes[i][tail, head] = solved[edge]
    return Exponents(widths, true, bool(bias), tuple(classes))


def _checked(widths: Sequence[int], true_widths: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if np.ndim(widths) != 1 or np.shape(widths) != np.shape(true_widths) or len(widths) < 2:
        raise ValueError(
            "`widths` and `true_widths` must each list the same layers, from the inputs to the outputs, so at least "
            f"two. Received: {widths} and {true_widths}"
        )
    for i, (width, true) in enumerate(zip(widths, true_widths, strict=True)):
        name = f"Layer {i}" + {0: " (the inputs)", len(widths) - 1: " (the outputs)"}.get(i, "")
        if not all(isinstance(size, numbers.Integral) and int(size) >= 1 for size in (width, true)):
            raise ValueError(f"{name} needs whole widths of at least 1. Received: {width!r}, of which {true!r} true")
        if true > width:
            raise ValueError(f"{name} has {width} units but {true} true ones. Widen it to contain the true network.")
    if true_widths[-1] != widths[-1]:
        raise ValueError(
            f"{name} has redundant units, but every output is observed. Set its true width to {widths[-1]}."
        )
    return tuple(map(int, widths)), tuple(map(int, true_widths))
