"""The search's training runs on disk, so that a stopped search replays them and goes on."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nib_tfp.free_energy.estimation import FreeEnergy
from nib_tfp.free_energy.search.posterior import Block
from nib_tfp.free_energy.search.student import Student
from nib_tfp.storage import checkpoints

_ARRAYS = ("kernel", "kernel_noise", "bias", "bias_noise")


def fit_once(
    folder: Path, student: Student, blocks: Sequence[Block], inputs: np.ndarray, steps: int, betas: tuple[float, float]
) -> tuple[list[Block], FreeEnergy]:
    """Returns `student.fit(...)`, from the file of an earlier run on the same data and weights if there is one."""
    digest = hashlib.sha256(repr((steps, betas, student.seed, student.steps_taken, blocks[0].prior_scale)).encode())
    for array in (student.problem.x, student.problem.y, inputs, *_arrays(blocks).values()):
        digest.update(np.ascontiguousarray(array).data)
    path = folder / f"{digest.hexdigest()[:24]}.npz"
    if not path.exists():
        trained, energy = student.fit(blocks, inputs, steps, betas)
        notes = json.dumps([dataclasses.astuple(energy), int(student.steps_taken)], default=float)
        checkpoints.write(path, {"notes": notes, **_arrays(trained)})
    stored: Any = checkpoints.read(path)
    (*terms, noise), student.steps_taken = json.loads(str(stored["notes"]))
    trained = [
        dataclasses.replace(block, **{name: stored.get(f"{name}_{i}") for name in _ARRAYS})
        for i, block in enumerate(blocks)
    ]
    return trained, FreeEnergy(terms[0], terms[1], terms[2], noise and tuple(noise))


def _arrays(blocks: Sequence[Block]) -> dict[str, Any]:
    named = {f"{name}_{i}": getattr(block, name) for i, block in enumerate(blocks) for name in _ARRAYS}
    return {name: array for name, array in named.items() if array is not None}
