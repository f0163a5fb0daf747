"""The splits that we make are seeded, stratified and disjoint."""

import numpy as np
import pytest

from train.data import splits

SORTED = np.repeat([0, 1, 2], [600, 300, 100])


def three_ways(strata, size, seed, origin):
    groups = splits.groups_of([bytes(i) for i in range(len(strata))], [], False, seed)
    return splits.split_three_ways(strata, groups, size, seed, origin)


def test_three_ways_are_disjoint_stratified_and_seeded():
    parts = three_ways(SORTED, None, 0, "f")
    assert [len(part) for part in parts] == [700, 150, 150]
    assert sorted(np.concatenate(parts)) == list(range(1000))
    shares = np.bincount(np.delete(SORTED, parts[2])) / 850
    for part in parts[:2]:
        np.testing.assert_allclose(np.bincount(SORTED[part]), len(part) * shares, atol=1.5)
    np.testing.assert_array_equal(parts[2], three_ways(SORTED, None, 0, "f")[2])
    assert set(parts[2]) != set(three_ways(SORTED, None, 1, "f")[2])


def test_a_smaller_training_set_keeps_the_test_set():
    full, small = (three_ways(SORTED, size, 0, "f") for size in (None, 50))
    assert len(small[0]) == 50
    np.testing.assert_array_equal(full[2], small[2])


def test_a_larger_training_set_shrinks_the_others():
    assert [len(part) for part in three_ways(SORTED, 900, 0, "f")] == [900, 50, 50]


@pytest.mark.parametrize("seed", range(5))
def test_rare_classes_are_trained_on(seed):
    strata = np.repeat([0, 1, 2, 3], [100, 1, 2, 3])
    train, _, test = three_ways(strata, 10, seed, "f")
    counts = np.bincount(strata[np.r_[train, test]], minlength=4)
    assert counts[1] == 1 and counts[2] == 2 and 3 in strata[train]


def test_regression_splits_cover_each_quantile():
    targets = np.arange(200.0) ** 3
    _, validation, test = three_ways(splits.quantile_strata(targets), None, 0, "f")
    np.testing.assert_allclose(
        np.bincount(validation // 20), (20 - np.bincount(test // 20, minlength=10)) * 30 / 170, atol=1
    )


@pytest.mark.parametrize(
    ("strata", "size", "message"),
    [
        (SORTED, 1001, "there are 1000"),
        (SORTED, 0, "is 0"),
        (SORTED, 1000, "leaves none"),
        (SORTED[599:602], None, "few"),
    ],
)
def test_impossible_splits(strata, size, message):
    with pytest.raises(ValueError, match=message):
        three_ways(strata, size, 0, "f")


def test_a_mixed_file_keeps_its_order():
    train, validation = splits.split_two_ways(np.arange(9000) % 3, 100, 0, "f")
    assert train.tolist() == list(range(100)) and validation.tolist() == list(range(100, 5100))


def test_a_grouped_file_is_stratified():
    strata = np.repeat([2, 0, 1, 2, 0, 1], 100)
    assert np.bincount(strata[splits.split_two_ways(strata, 30, 0, "f")[0]]).tolist() == [10, 10, 10]


@pytest.mark.parametrize("size", [None, 1000])
def test_validation_is_held_out_when_nothing_remains(size):
    train, validation = splits.split_two_ways(SORTED, size, 0, "f")
    assert (len(train), len(validation)) == (900, 100) and not set(train) & set(validation)
