"""The trellis code and a code's bytes, against brute force and the rate-distortion limit."""

import itertools

import numpy as np
import pytest

from nib_tfp.coding import budget
from nib_tfp.coding.stream import BASE, ZERO, Entry, Stream
from nib_tfp.coding.trellis import Trellis, correlation


def coded(values, rate):
    trellis = Trellis(len(values), int(rate * len(values)))
    scale = trellis.scale_for(np.sqrt(np.mean(values**2)))
    return scale * trellis.decode(trellis.encode(values / scale))


def share_of_the_limit(values, decoded, rate):
    return -np.log2(1 - (values @ decoded) ** 2 / (values @ values) / (decoded @ decoded)) / 2 / rate


@pytest.mark.parametrize("rate", [0.07, 0.25, 0.7, 1, 2, 3.3, 4])
def test_the_code_reaches_nine_tenths_of_the_limit_with_an_uncorrelated_error(rate):
    values = np.random.default_rng(0).normal(size=int(16_000 / min(rate, 1)))
    decoded = coded(values, rate)
    assert 0.9 <= share_of_the_limit(values, decoded, rate) <= 1
    assert values @ decoded / (values @ values) == pytest.approx(1, abs=0.025)


def test_heavy_tails_and_rows_of_unequal_size_are_coded_as_well():
    random = np.random.default_rng(0)
    values = (random.standard_t(4, (200, 100)) * np.geomspace(0.01, 1, 200)[:, None] + 0.1).ravel()
    assert share_of_the_limit(values, coded(values, 2), 2) > 0.85


@pytest.mark.parametrize(("size", "bits"), [(1, 8), (3, 14), (7, 13), (50, 14), (21, 9)])
def test_the_search_finds_the_nearest_of_all_codewords(size, bits):
    trellis, target = Trellis(size, bits), 200 * np.random.default_rng(size).normal(size=size)
    everything = trellis.decode_lanes(np.array([*itertools.product((0, 1), repeat=bits)], np.uint8))
    reached = target[trellis.places(range(1))] / correlation(bits / size) ** 2
    found = trellis.decode_lanes(trellis.encode(target))
    assert np.sum((found - reached) ** 2) == pytest.approx(np.sum((everything - reached) ** 2, 1).min(), rel=1e-4)


@pytest.mark.parametrize("width", [13, 24, 32])
def test_stored_numbers_are_rounded_to_their_width(width):
    values, entry = np.float32([1e-9, -3.7, 0, 2e20, 1.9999]), Entry((5,), width=width)
    entry.set_numbers(values)
    np.testing.assert_allclose(entry.numbers(), values, rtol=2.0 ** (8 - width))
    whole = Entry((3,), width=width, is_whole=True)
    whole.set_numbers(np.array([-4096, 0, 4095]))
    assert whole.numbers().tolist() == [-4096, 0, 4095]


@pytest.mark.parametrize("seed", range(4))
def test_any_shares_fit_any_size_from_the_least_and_read_back(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        shapes = [
            tuple(map(int, 1 + random.integers(10 ** random.integers(3), size=random.integers(1, 3))))
            for _ in range(random.integers(1, 9))
        ]
        entries = [Entry(shape, int(random.choice([ZERO, BASE])) * (seed % 2)) for shape in shapes]
        code = Stream(entries, b"base" * (seed % 2))
        size = budget.least_size(code, entries) + int(random.choice([0, 1, 10, 300, 30_000]))
        budget.allot(code, {entry: entry.size * min(8, random.lognormal(-1, 3)) for entry in entries}, size)
        for entry in entries:
            entry.bits[:] = random.integers(2, size=len(entry.bits))
        data = code.pack()
        assert len(data) <= size
        assert all(entry.grade is not None for entry in entries if len(entry.shape) > 1 and entry.centre != BASE)
        for written, read in zip(entries, Stream.unpack(data, shapes).entries, strict=True):
            np.testing.assert_array_equal(read.bits, written.bits)
