"""One call from a model that may be too wide to the smallest that the data supports."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp import arguments
from nib_tfp.draws import seed_word_for
from nib_tfp.free_energy.estimation import FreeEnergy
from nib_tfp.free_energy.search import posterior
from nib_tfp.free_energy.search.greedy import Candidate, Search
from nib_tfp.free_energy.search.problem import Problem
from nib_tfp.free_energy.search.tempering import choose_beta
from nib_tfp.graph import copying


@dataclasses.dataclass(frozen=True, eq=False)
class Pruned:
    """What `prune` found. Widths run from the inputs (columns or channels) to the outputs. It prints as a table.

    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> line = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    >>> prune(line, x, x[:, 2] + np.sin(np.arange(200)), steps=300).kept_inputs.tolist()
    [2]
    """

    #: Stock layers on the posterior's mean weights. It takes the same inputs as the original, in the same units.
    model: keras.Model
    widths: tuple[int, ...]
    widths_before: tuple[int, ...]
    #: The weights and biases of the dense and convolutional layers.
    parameters: int
    parameters_before: int
    free_energy: FreeEnergy
    free_energy_before: FreeEnergy
    #: For the inputs and each hidden layer, every unit's lesser Σ μ²/σ², in or out. Below ln n it carries nothing.
    scores: list[np.ndarray]
    scores_before: list[np.ndarray]
    #: The indices of the inputs that are still read, on the last axis of what the first layer with weights received.
    kept_inputs: np.ndarray
    #: The weight of the KL in the search. The free energies count it in full.
    beta: float

    def __str__(self) -> str:
        rows = [
            ("", "widths", "parameters", "free energy"),
            ("before", _dashed(self.widths_before), f"{self.parameters_before:,}", str(self.free_energy_before)),
            ("after", _dashed(self.widths), f"{self.parameters:,}", str(self.free_energy)),
        ]
        sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, sizes)) for row in rows)


def prune(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    outputs: str | None = None,
    prune_inputs: bool = True,
    prior_scale: float | None = None,
    beta: float | None = None,
    steps: int | None = None,
    seed: int | None = 0,
    verbose: bool = False,
    checkpoints: str | Path | None = None,
    pretrained: bool = False,
) -> Pruned:
    """Returns a trained copy of `model` without the units, channels and inputs that the data does not support.

    `model` is a chain of dense or convolutional layers, trained or not, and stays as it is. The theory covers
    activations with f(0) = 0 and a slope there, such as tanh. The search works for any, ReLU and sigmoid included.

    Args:
        x, y: As in `estimate`, in the units that the model takes. They need no scaling.
        outputs: What the outputs mean, as in `nib_tfp.predict`, if neither the loss nor the last activation shows it.
        prune_inputs: Whether inputs may go too.
        prior_scale: The prior's standard deviation for standardized data. By default 3 / sqrt(fan-in).
        beta: The weight of the KL in the search. Below 1, only idle units go. By default 1, or 0.2 for a classifier
            that is clearly more accurate with it on a tenth of the data, held out for this choice alone.
        steps: The training steps after each removal. By default 2,000, or 300 with convolutions.
        seed: Makes the result repeatable.
        verbose: Whether to print each network that is accepted.
        checkpoints: A folder, used for this model alone, from which the same call resumes after a stop.
        pretrained: Declares that the frozen layers came from other data. Without that, they are refused.

    >>> x = np.random.default_rng(0).normal(size=(500, 3))
    >>> y = 100 * np.tanh(2 * x[:, 0]) + np.random.default_rng(1).normal(0, 10, 500)
    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)])
    >>> prune(model, x, y).widths
    (1, 1, 1)
    """
    steps = None if steps is None else arguments.count("steps", steps)
    beta = None if beta is None else arguments.positive("beta", beta)
    seed = seed_word_for(seed)
    problem = Problem(model, x, y, outputs, prior_scale, seed, pretrained)

    def log(candidate: Candidate) -> None:
        if verbose:
            print(f"{_dashed(candidate.widths)}: {problem.in_users_units(candidate.energy)}", flush=True)

    search = Search(problem, steps, seed, log=log, checkpoints=Path(checkpoints) if checkpoints else None)
    search.beta = choose_beta(search) if beta is None else beta
    log(first := search.start())
    last = search.finish(search.shrink(first, prune_inputs))
    small = problem.stock(last.blocks, last.kept[0])
    copying.copy_compilation(model, small)
    return Pruned(
        model=small,
        widths=last.widths,
        widths_before=first.widths,
        parameters=posterior.parameters(last.blocks),
        parameters_before=posterior.parameters(first.blocks),
        free_energy=problem.in_users_units(last.energy),
        free_energy_before=problem.in_users_units(first.energy),
        scores=posterior.scores(last.blocks),
        scores_before=posterior.scores(first.blocks),
        kept_inputs=last.kept[0],
        beta=search.beta,
    )


def _dashed(widths: tuple[int, ...]) -> str:
    return "-".join(map(str, widths))
