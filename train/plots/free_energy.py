"""The free-energy paper's figures, and its theory beside trained networks."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from models.mlp import build_mlp
from nib_tfp import free_energy
from nib_tfp.free_energy.search.greedy import Candidate, Search
from nib_tfp.free_energy.search.posterior import Block
from nib_tfp.free_energy.search.problem import Problem
from train.run.results import Results

TEACHER_NOISE = 0.1
#: The widths and true widths of the students that are trained. All have biases and tanh.
STUDENTS = (((3, 6, 1), (3, 2, 1)), ((2, 5, 3), (2, 2, 3)))
SIZES = (100, 316, 1000, 3162, 10_000, 31_623, 100_000)
#: Slopes are fitted from this n on, since the theory holds for large n.
ASYMPTOTIC = 1000


def teacher_data(true_widths: Sequence[int], n: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns inputs, the noisy outputs of a random tanh network, and their noise. A larger n extends the data."""
    random, inputs, noises = np.random.default_rng(seed).spawn(3)
    values = x = inputs.normal(size=(n, true_widths[0]))
    for i, (fan_in, units) in enumerate(itertools.pairwise(true_widths)):
        # Orthogonal directions and no weak weights keep the teacher minimal, so that its widths are well defined.
        left, _, right = np.linalg.svd(
            random.choice([-1, 1], (fan_in, units)) * random.uniform(0.5, 1, (fan_in, units)), False
        )
        kernel = left @ right
        values = values @ (1.5 * kernel / np.linalg.norm(kernel, axis=0)) + random.normal(0, 0.3, units)
        values = np.tanh(values) if i < len(true_widths) - 2 else values
    noise = TEACHER_NOISE * noises.normal(size=values.shape)
    return x, values + noise, noise


def network(name: str, widths: Sequence[int], true: Sequence[int], folder: Path, full: bool) -> None:
    """Draws each edge in the colour and thickness of its α."""
    settings = {"widths": widths, "true_widths": true}
    kernels = Results(folder / f"{name}.json").get(
        settings, lambda: [kernel.tolist() for kernel in free_energy.variance_exponents(widths, true)]
    )
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, heights = figure.subplots(), [(width - 1) / 2 - np.arange(width) for width in widths]
    levels = sorted({alpha for kernel in kernels for row in kernel for alpha in row})
    styles = {
        a: {"color": "k" if a == 1 else f"C{i}", "lw": 0.6 + 2 * a, "ls": "-" if a else ":"}
        for i, a in enumerate(levels)
    }
    for i, kernel in enumerate(kernels):
        for (a, b), alpha in np.ndenumerate(kernel):
            axes.plot([i, i + 1], [heights[i][a], heights[i + 1][b]], **styles[alpha])
    for i, height in enumerate(heights):
        axes.scatter(
            [i] * len(height),
            height,
            300,
            np.where(np.arange(len(height)) < true[i], "k", "w"),
            edgecolors="k",
            zorder=3,
        )
    for alpha, style in styles.items():
        axes.plot([], [], label=f"α = {alpha:.3g}", **style)
    figure.legend(loc="outside right center", frameon=False)
    axes.set_title(
        f"Widths {widths}, true units {true} in black: λ = {free_energy.learning_coefficient(widths, true):g}"
    )
    axes.set_axis_off()
    figure.savefig(folder / f"{name}.png", dpi=90)


def simple(folder: Path, full: bool) -> None:
    """Draws the simple example's variances and free energy beside their limits."""
    sizes = np.logspace(0, 8, 33)
    rows = Results(folder / "free_energy_simple.json").get(
        {"n": sizes.tolist()}, lambda: [vars(free_energy.simple_example(n)) for n in sizes]
    )
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name in "abc":
        left.loglog(sizes, [row[f"variance_{name}"] for row in rows], label=name)
    left.loglog(sizes, sizes**-0.5, "k:", label="1 / √n")
    left.set(xlabel="examples n", ylabel="posterior variance")
    right.semilogx(sizes, [row["excess_nats"] for row in rows], label="exact")
    right.semilogx(sizes, np.log(sizes) - 0.5, "k:", label="ln n − ½")
    right.semilogx(sizes, 1.5 * np.log(sizes), "--", color="gray", label="3 parameters: (3/2) ln n")
    right.set(xlabel="examples n", ylabel="F − nS (nats)")
    left.legend(), right.legend()
    figure.savefig(folder / "free_energy_simple.png", dpi=90)


def _regrown(small: list[Block], whole: list[Block], loose: Sequence[bool]) -> list[Block]:
    """Returns `whole` with the weights of `small` in its first units, and the other units' weights at 0.

    In each `loose` layer, those weights start at the prior's scale.
    """
    for part, block, is_loose in zip(small, whole, loose, strict=True):
        _, inputs, units = part.kernel.shape
        assert block.bias is not None and block.bias_noise is not None
        block.kernel[:] = 0
        block.kernel_noise[:] = block.bias_noise[:] = block.prior_scale if is_loose else part.kernel_noise.min()
        block.kernel[:, :inputs, :units], block.bias[:units] = part.kernel, part.bias
        block.kernel_noise[:, :inputs, :units], block.bias_noise[:units] = part.kernel_noise, part.bias_noise
    return whole


def _settle(search: Search, n: int) -> tuple[Candidate, Candidate]:
    """Returns the whole student after Adam alone, and after a search for a better minimum."""
    search.student.batch_size, search.student.pace = 256, (1.0, 1.0)
    whole = search.start()
    small = search.shrink(whole, prune_inputs=False)
    # The posterior narrows as n grows. Steps wider than it, or noisy ones, would add to F in proportion to n.
    search.student.batch_size, search.student.pace = int(np.clip(n // 16, 256, 2048)), (min(1, 2 / math.sqrt(n)), 0.3)
    # Adam keeps duplicated units, and is slow to shift variance between a unit's two sides. So try either side.
    sides = [[i % 2 == side for i in range(len(whole.blocks))] for side in (0, 1)]
    starts = [_regrown(small.blocks, search.problem.fresh_start(), loose) for loose in sides]
    best = min((search.fit(blocks, whole.kept, search.steps) for blocks in starts), key=lambda fit: fit.loss)
    return search.fit(whole.blocks, whole.kept, 2 * search.steps), search.finish(best)


def _train(widths: Sequence[int], true: Sequence[int], n: int, seeds: int, steps: int) -> list[dict[str, Any]]:
    """Returns, for each teacher, F − nS and the logarithms of the student's variances."""
    runs, search = [], None
    for seed in range(seeds):
        x, y, noise = teacher_data(true, n, seed)
        problem = Problem(build_mlp(widths[:1], widths[-1], widths[1:-1], "tanh"), x, y, "values", 1.0, seed)
        search = search or Search(problem, steps, seed)
        search.problem = search.student.problem = problem
        whole, best = _settle(search, n)
        # S is the entropy of this sample's noise, which takes a fluctuation of order √n out of F − nS.
        entropy = np.sum(noise**2) / (2 * TEACHER_NOISE**2) + noise.size * math.log(2 * math.pi * TEACHER_NOISE**2) / 2
        excess, plain = (problem.in_users_units(fit.energy).nats - entropy for fit in (best, whole))
        logs = [2 * np.log(np.r_[block.kernel_noise.ravel(), block.bias_noise]) for block in best.blocks]
        runs.append({"excess": excess, "without_search": plain, "log_variances": [np.sort(v).tolist() for v in logs]})
    return runs


def training(folder: Path, full: bool) -> None:
    """Draws F − nS and each weight's measured exponent beside the theory, and stores the fitted slopes."""
    results, seeds, steps = Results(folder / "free_energy_training.json"), 10 if full else 2, 4000 if full else 1500
    figure = Figure(figsize=(11, 7), layout="constrained")
    logs, late = np.log(SIZES), np.array(SIZES) >= ASYMPTOTIC
    for (widths, true), (top, bottom) in zip(STUDENTS, figure.subplots(2, len(STUDENTS)).T, strict=True):
        runs = []
        for n in SIZES:
            settings = {"widths": widths, "true": true, "n": n, "seeds": seeds, "steps": steps}
            runs.append(results.get(settings, functools.partial(_train, widths, true, n, seeds, steps)))
        for key, label in (("without_search", "a short run, no search"), ("excess", "after the search")):
            values = np.array([[run[key] for run in row] for row in runs]).mean(axis=1)
            top.plot(logs, values, "o-", label=f"{label}: slope {np.polyfit(logs[late], values[late], 1)[0]:.1f}")
        alphas = free_energy.variance_exponents(widths, true, bias=True)
        halves = {"λ/2": sum(kernel.sum() for kernel in alphas) / 2, "parameters/2": sum(a.size for a in alphas) / 2}
        for (label, slope), style in zip(halves.items(), ("k:", "k--"), strict=True):
            top.plot(logs, values[late][0] + slope * (logs - logs[late][0]), style, label=f"{label} = {slope:g}")
        top.set(title=f"Student {widths}, teacher {true}", xlabel="ln n", ylabel="F − nS (nats)")
        # Units change places between runs, so a weight is known by the rank of its variance in its layer.
        variances = np.array([[np.concatenate(run["log_variances"]) for run in row] for row in runs]).mean(axis=1)
        measured = -np.polyfit(logs[late], variances[late], 1)[0]
        bottom.plot(np.concatenate([np.sort(kernel.ravel())[::-1] for kernel in alphas]), "k_", ms=9, label="α")
        bottom.plot(measured, "o", color="C1", ms=3, label=f"measured: sum {measured.sum():.1f}")
        bottom.set(xlabel="weights, by layer and then by variance", ylabel="exponent")
        top.legend(), bottom.legend()
    figure.savefig(folder / "free_energy_training.png", dpi=80)


FIGURES: dict[str, Callable[[Path, bool], None]] = {
    "free_energy_1": functools.partial(network, "free_energy_1", (4, 4, 4, 4, 4), (2, 2, 2, 2, 4)),
    "free_energy_2": functools.partial(network, "free_energy_2", (4, 4, 2, 4, 4), (2, 2, 1, 2, 4)),
    "free_energy_simple": simple,
    "free_energy_training": training,
}
