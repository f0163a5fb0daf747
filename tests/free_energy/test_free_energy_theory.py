"""The theory against a program over all paths, direct minimization and reference values."""

import itertools
import math

import numpy as np
import pytest
from scipy import optimize

from benchmarks.free_energy import all_paths_program, connected_graph
from nib_tfp import free_energy


def by_all_paths(edges, true):
    """The paper's rule taken literally: raise the floor, then find each weight that cannot rise above it."""
    paths, total = all_paths_program(edges, true)
    size, free = len(edges), [i for i, edge in enumerate(edges) if edge not in true]
    bounds = [(1, 1) if edge in true else (0, 1) for edge in edges]
    rows = np.pad(np.vstack([-paths, np.ones(size)]), ((0, 0), (0, 1)))
    limits, unit = [*[-1] * len(paths), total + 1e-9], np.eye(size + 1)
    while free:
        floors = np.vstack([rows, unit[-1] - unit[free]])
        floor = -optimize.linprog(-unit[-1], floors, limits + [0] * len(free), bounds=[*bounds, (0, 1)]).fun
        bounds = [(max(floor - 1e-9, 0), 1) if i in free else bound for i, bound in enumerate(bounds)]
        free = [
            i for i in free if -optimize.linprog(-unit[i], rows, limits, bounds=[*bounds, (0, 1)]).fun > floor + 1e-5
        ]
    return total, [low for low, _ in bounds]


def random_widths(random, most):
    widths = random.integers(1, most + 1, random.integers(2, 6))
    return tuple(widths), (*random.integers(1, widths[:-1] + 1), widths[-1]), bool(random.integers(2))


def test_closed_form_and_both_programs_equal_the_program_over_all_paths():
    random = np.random.default_rng(0)
    for _ in range(120):
        layout = random_widths(random, 4)
        edges, true = connected_graph(*layout)
        paths, total = all_paths_program(edges, true)
        exponents = np.concatenate([kernel.ravel() for kernel in free_energy.variance_exponents(*layout)])
        assert free_energy.learning_coefficient(*layout) == pytest.approx(total)
        assert exponents.sum() == pytest.approx(total)
        assert (paths @ exponents > 1 - 1e-9).all()
        assert list(free_energy.graph_exponents(edges, true).exponents.values()) == pytest.approx(exponents)


def test_ties_break_by_the_papers_rule_in_connected_networks():
    random = np.random.default_rng(1)
    for _ in range(25):
        layout = random_widths(random, 3)
        found = np.concatenate([kernel.ravel() for kernel in free_energy.variance_exponents(*layout)])
        assert found == pytest.approx(by_all_paths(*connected_graph(*layout))[1], abs=1e-5)


def test_graphs_with_skip_connections():
    random = np.random.default_rng(2)
    for _ in range(40):
        route = [0, *sorted(random.choice(range(2, 7), random.integers(3), replace=False).tolist()), 7]
        true = list(itertools.pairwise(route))
        extra = [pair for pair in itertools.combinations(range(8), 2) if pair[1] > 1 and random.random() < 0.4]
        edges = sorted({*true, *extra})
        edges += [(node, 7) for node in range(7) if not any(tail == node for tail, _ in edges)]
        total, exponents = by_all_paths(edges, true)
        found = free_energy.graph_exponents(edges, true)
        assert found.learning_coefficient == pytest.approx(total)
        assert list(found.exponents.values()) == pytest.approx(exponents, abs=1e-5)


@pytest.mark.parametrize(
    ("widths", "true", "plain", "biased"),
    [
        ((2, 2, 1), (2, 1, 1), 4, 6),  # The smallest case that the paper gets wrong: it gives 5.
        ((3, 6, 1), (3, 2, 1), 12, 15),
        ((1, 6, 3), (1, 2, 3), 12, 21),
        ((5, 4, 3, 2), (3, 2, 1, 2), 20, 25),
        ((4, 4, 2, 4, 4), (2, 2, 1, 2, 4), 28, 39),
        ((2, 5, 2, 5, 1), (2, 1, 2, 3, 1), 23, 30),
    ],
)
def test_reference_coefficients(widths, true, plain, biased):
    assert [free_energy.learning_coefficient(widths, true, bias) for bias in (False, True)] == [plain, biased]


def test_figure_1_has_a_quarter_between_redundant_units():
    classes = free_energy.variance_exponents((4, 4, 4, 4, 4), (2, 2, 2, 2, 4)).classes
    assert [kernel["redundant", "redundant"] for kernel in classes[:3]] == [0.25] * 3


def test_the_exponents_of_fifty_wide_layers_sum_to_lambda():
    layout = ([1000] * 50, [500] * 49 + [1000])
    exponents = free_energy.variance_exponents(*layout)
    assert sum(kernel.sum() for kernel in exponents) == pytest.approx(free_energy.learning_coefficient(*layout))


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (100, (0.20324876174134557, 0.030711838521981536, 0.009900990099009901, 4.36113202867106)),
        (1e8, (0.0003160473739742444, 3.1621826642993756e-05, 9.9999999e-09, 17.920996886504373)),
    ],
)
def test_simple_example_reference(n, expected):
    found = free_energy.simple_example(n)
    assert (found.variance_a, found.variance_b, found.variance_c, found.excess_nats) == pytest.approx(expected, 1e-9)


@pytest.mark.parametrize("n", [0.01, 1, 30])
def test_simple_example_is_the_minimum_of_the_papers_objective(n):
    def objective(logs):
        a, b, c = np.exp(logs)
        return n / 2 * (a * b + c + 9 * a * b**2) + (a + b + c - logs.sum() - 3) / 2

    assert free_energy.simple_example(n).excess_nats == pytest.approx(optimize.minimize(objective, np.zeros(3)).fun)


def test_simple_example_limit():
    assert free_energy.simple_example(1e30).excess_nats == pytest.approx(math.log(1e30) - 0.5, abs=1e-9)


@pytest.mark.parametrize("function", [free_energy.learning_coefficient, free_energy.variance_exponents])
@pytest.mark.parametrize(
    ("true", "message"),
    [
        ((3, 7, 2), "Layer 1 has 6 units but 7"),
        ((3, 2, 1), r"Layer 2 \(the outputs\) has redundant"),
        ((3, 0, 2), "Layer 1 needs whole"),
        ((3, 1.5, 2), "Layer 1 needs whole"),
        ((3, 2), "the same layers"),
    ],
)
def test_bad_widths(function, true, message):
    with pytest.raises(ValueError, match=message):
        function((3, 6, 2), true)


@pytest.mark.parametrize(
    ("edges", "true", "message"),
    [
        ("xa ab ba by", "xa ab by", "cycle, '[ab]' -> "),
        ("xy xz", "xy", "Output 'z' is redundant"),
        ("xy", "xy xz", "not in `edges`"),
        ("xh hy xy", "xy xh", "Node 'h' has true edges on one side"),
        ("xy xy", "xy", "twice"),
        ("xyz", "xy", "pairs"),
    ],
)
def test_bad_graphs(edges, true, message):
    with pytest.raises(ValueError, match=message):
        free_energy.graph_exponents(map(tuple, edges.split()), map(tuple, true.split()))
