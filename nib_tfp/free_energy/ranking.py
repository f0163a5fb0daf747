"""Choosing among architectures without a validation set."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras

from nib_tfp import arguments
from nib_tfp.draws import seed_word_for
from nib_tfp.free_energy import targets
from nib_tfp.free_energy.estimation import FreeEnergy, estimate
from nib_tfp.free_energy.search.greedy import Search
from nib_tfp.free_energy.search.problem import Problem
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy


@dataclasses.dataclass(frozen=True)
class Ranked:
    """A candidate's key or position, its trained model, and its free energy in nats.

    >>> print(Ranked("wide", keras.Sequential(), FreeEnergy(120.0, 0.5, 20.0)))
    wide: 120.0 ± 0.5 nats
    """

    name: Hashable
    model: keras.Model
    free_energy: FreeEnergy

    def __str__(self) -> str:
        return f"{self.name}: {self.free_energy}"


def rank(
    candidates: Mapping[Any, keras.Model] | Sequence[keras.Model],
    x: Any,
    y: Any = None,
    *,
    outputs: str | None = None,
    prior_scale: float | None = None,
    steps: int | None = None,
    seed: int | None = 0,
    pretrained: bool = False,
) -> list[Ranked]:
    """Returns the candidates by their free energy on the training data, the best first.

    A plain model is copied and trained as `prune` would, with the same arguments, but keeps all its units. A
    learned-scale model of any architecture is taken as trained, and only measured.

    >>> import numpy as np
    >>> x = np.linspace(-3, 3, 200)[:, None]
    >>> line = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> curve = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "tanh"), keras.layers.Dense(1)])
    >>> rank({"line": line, "curve": curve}, x, np.tanh(3 * x), steps=300)[0].name
    'curve'
    """
    is_collection = isinstance(candidates, Mapping | Sequence)
    named = dict(candidates if isinstance(candidates, Mapping) else enumerate(candidates)) if is_collection else {}
    if not named or not all(isinstance(model, keras.Model) for model in named.values()):
        raise ValueError(f"`candidates` must be a list or dict of Keras models. Received: {candidates!r}")
    steps = None if steps is None else arguments.count("steps", steps)
    x, y = targets.training_set(x, y)
    seed, ranking, problems = seed_word_for(seed), [], {}
    for name, model in named.items():  # All refusals come before any training.
        if structure.find(model, Noisy):
            ranking.append(Ranked(name, model, estimate(model, x, y, outputs=outputs, seed=seed)))
        else:
            problems[name] = Problem(model, x, y, outputs, prior_scale, seed, pretrained)
    kinds = {entry.free_energy.observation_noise is not None for entry in ranking}
    if len(kinds | {problem.kind.has_noise for problem in problems.values()}) > 1:
        raise ValueError("Some candidates classify and others regress, which cannot be compared. Pass `outputs`.")
    for name, problem in problems.items():
        search = Search(problem, steps, seed)
        fitted = search.finish(search.start())
        ranking.append(
            Ranked(name, problem.stock(fitted.blocks, fitted.kept[0]), problem.in_users_units(fitted.energy))
        )
    return sorted(ranking, key=lambda entry: entry.free_energy.nats)
