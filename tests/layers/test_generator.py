import numpy as np
import pytest
from keras import ops
from scipy import special, stats
from support import as_numpy

from nib_tfp.layers.noise import generator

COUNT = 2**20


def draw(key, stream=0, shape=(1024, 1024)):
    return as_numpy(generator.normal(ops.convert_to_tensor(key, "int32"), ops.zeros(shape), stream)).astype("float64")


def test_quantile_is_accurate_in_every_cell():
    uniform = ((np.arange(2**22) + 0.5) * 2.0**-22).astype("float32")
    exact = np.sqrt(2) * special.erfinv(uniform.astype("float64"))
    np.testing.assert_allclose(as_numpy(generator.quantile(ops.convert_to_tensor(uniform))), exact, rtol=1e-4)


def test_moments_and_tails():
    values = np.concatenate([draw([7, step, 0]).ravel() for step in range(4)])
    for power, expected, spread in [(1, 0, 1), (2, 1, 2**0.5), (3, 0, 15**0.5), (4, 3, 96**0.5)]:
        assert abs(np.mean(values**power) - expected) < 4 * spread / np.sqrt(values.size)
    for edge in (2, 3, 4):
        expected = 2 * stats.norm.sf(edge) * values.size
        assert abs(np.sum(np.abs(values) > edge) - expected) < 4 * np.sqrt(expected)
    assert stats.kstest(values[:COUNT], "norm").pvalue > 1e-3


def assert_independent(first, second):
    cells = [(stats.norm.cdf(values.ravel()) * 32).astype(int) for values in (first, second)]
    assert stats.chisquare(np.bincount(cells[0] * 32 + cells[1], minlength=1024)).pvalue > 1e-4
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(first.size)


@pytest.mark.parametrize(
    ("key", "stream"), [([1, 0, 0], 0), ([0, 1, 0], 0), ([0, 0, 1], 0), ([0, 0, -1], 0), ([0, 0, 0], 1)]
)
def test_independent_across_layers_steps_replicas_and_tensors(key, stream):
    assert_independent(draw([0, 0, 0]), draw(key, stream))


@pytest.mark.parametrize("lag", [1, 2, 3, 256, 1024, 65536])
def test_independent_across_positions(lag):
    values = draw([3, 5, 0]).ravel()
    assert_independent(values[:-lag], values[lag:])


def test_a_part_equals_that_part_of_the_whole():
    key, starts = ops.convert_to_tensor([1, 2, 3], "int32"), ops.convert_to_tensor([[55], [10]], "int32")
    part = as_numpy(generator.normal_rows(key, starts, 5))
    np.testing.assert_allclose(part, draw([1, 2, 3], shape=(3, 4, 5)).reshape(12, 5)[[11, 2]], rtol=1e-6)
