"""The search for the widths with the least free energy."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nib_tfp.free_energy.estimation import FreeEnergy
from nib_tfp.free_energy.search import posterior, removal
from nib_tfp.free_energy.search.posterior import Block
from nib_tfp.free_energy.search.problem import Problem
from nib_tfp.free_energy.search.replay import fit_once
from nib_tfp.free_energy.search.student import Student
from nib_tfp.layers.planning.plan import Inspection

FIRST_BETA = 0.01  # Under the full KL from the start, units die before they have learned anything.
_WORTH_COMPILING = 10_000  # Parameters below which a smaller student saves less time than building it takes.
_TRIAL_SHARE = 0.125


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A trained posterior, and which of the original inputs and hidden units it has kept."""

    blocks: list[Block]
    kept: list[np.ndarray]
    energy: FreeEnergy
    #: The free energy in nats, with the KL weighed by the search's beta.
    loss: float

    @property
    def widths(self) -> tuple[int, ...]:
        return posterior.widths(self.blocks)


class Search:
    """Removes units, trains again, and keeps each change that lowers the free energy."""

    def __init__(
        self,
        problem: Problem,
        steps: int | None,
        seed: int,
        beta: float = 1.0,
        log: Callable[[Candidate], None] | None = None,
        checkpoints: Path | None = None,
    ) -> None:
        self.checkpoints = checkpoints
        self.problem, self.seed, self.beta, self.log = problem, seed, beta, log or (lambda _: None)
        self.student = Student(problem, problem.own_start(), seed)
        self.steps = steps or (2000 if self.student.is_dense else 300)

    def start(self) -> Candidate:
        """Returns the whole network, trained from random weights or from its own trained ones if that is better."""
        starts = [self.problem.fresh_start()]
        if Inspection.of(self.problem.chain.model).trained:
            starts.append(self.problem.own_start())
        kept = [np.arange(width) for width in self.student.widths[:-1]]
        fitted = [self.fit(blocks, kept, 2 * self.steps, FIRST_BETA) for blocks in starts]
        fitted = [candidate for candidate in fitted if math.isfinite(candidate.loss)]
        if not fitted:
            raise ValueError("Training gave no finite free energy. Check that `outputs` says what the model returns.")
        return min(fitted, key=lambda candidate: candidate.loss)

    def fit(
        self, blocks: list[Block], kept: list[np.ndarray], steps: int, first_beta: float | None = None
    ) -> Candidate:
        run = (blocks, kept[0], steps, (first_beta or self.beta, self.beta))
        blocks, energy = fit_once(self.checkpoints, self.student, *run) if self.checkpoints else self.student.fit(*run)
        return Candidate(blocks, kept, energy, energy.nats - (1 - self.beta) * energy.kl_nats)

    def finish(self, best: Candidate) -> Candidate:
        """Returns `best` after one last, long run."""
        return _lower(best, self.fit(best.blocks, best.kept, 6 * self.steps))

    def shrink(self, best: Candidate, prune_inputs: bool) -> Candidate:
        """Returns the candidate from which no removal that was tried lowers the free energy."""
        layers = list(range(0 if prune_inputs else 1, len(best.blocks)))
        best = self._remove_idle(best, layers)
        if self.beta < 1:
            return best  # A lighter KL is there to keep accuracy, which the trials below would trade away again.
        # Predictions miss what training can repair, so each layer's weakest units get a trial as well.
        counts = {i: math.ceil(best.widths[i] * _TRIAL_SHARE) for i in layers}
        while counts := {i: count for i, count in counts.items() if count and best.widths[i] > 1}:
            # More training alone lowers the free energy too, so the trials have to beat that.
            start, winner = best, _lower(best, self.fit(best.blocks, best.kept, self.steps))
            for i, count in counts.items():
                trial = self._without(start, [count * (j == i) for j in range(len(best.blocks))], math.inf)
                if trial is not None and trial.loss < winner.loss:
                    best = self._remove_idle(self._adopt(trial), layers)
                    counts = {j: counts.get(j, int(best.widths[j] <= 1 / _TRIAL_SHARE)) for j in layers}
                    break
                counts[i] = count // 4
            else:
                best = winner
        return best

    def _remove_idle(self, best: Candidate, layers: Sequence[int]) -> Candidate:
        """Removes, up to half a layer at a time, the units that are predicted to cost more than they explain."""
        share = 0.5
        while share > 0.1:
            counts = [math.ceil(width * share) * (i in layers) for i, width in enumerate(best.widths[:-1])]
            trial = self._without(best, counts, 0.0)
            if trial is None:
                break
            # A unit at its prior costs nothing, so without it the free energy is the same but for chance.
            if trial.loss < best.loss + 1 + 2 * best.energy.standard_error:
                few = posterior.parameters(trial.blocks) > 0.95 * posterior.parameters(best.blocks)
                best = self._adopt(trial)
                if few:
                    break
            else:
                share /= 2
        return best

    def _without(self, start: Candidate, counts: Sequence[int], limit_nats: float) -> Candidate | None:
        seen = self.student.activations(start.blocks, start.kept[0])
        blocks, live = removal.remove(start.blocks, seen, counts, limit_nats)
        if posterior.widths(blocks) == start.widths:
            return None
        return self.fit(blocks, [kept[units] for kept, units in zip(start.kept, live, strict=True)], self.steps)

    def _adopt(self, candidate: Candidate) -> Candidate:
        self.log(candidate)
        is_slow = self.student.parameters > _WORTH_COMPILING or not self.student.is_dense
        if is_slow and posterior.parameters(candidate.blocks) < 0.6 * self.student.parameters:
            taken, self.student = self.student.steps_taken, Student(self.problem, candidate.blocks, self.seed)
            self.student.steps_taken = taken
        return candidate


def _lower(first: Candidate, second: Candidate) -> Candidate:
    return second if second.loss < first.loss else first
