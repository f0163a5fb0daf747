"""Seeded choices of examples. `strata` holds one small integer per example: its class or quantile."""

import hashlib
from collections.abc import Sequence

import numpy as np

HELD_OUT_SHARE = 0.15
MAX_VALIDATION = 5_000
MAX_TEST = 10_000
MIN_VALIDATION = 100
# A class with fewer examples cannot spare any for validation or test.
MIN_CLASS_SIZE = 3
# With fewer different rows than this, most of which repeat, a data set has few possible rows: it is not one of copies.
FEW_ROWS = 50


def quantile_strata(targets: np.ndarray) -> np.ndarray:
    """Groups regression targets into at most 10 bins of equal size."""
    bins = int(np.clip(len(targets) // 10, 1, 10))
    ranks = np.argsort(np.argsort(targets, kind="stable"))
    return ranks * bins // len(targets)


def stratified_order(strata: np.ndarray, seed: int) -> tuple[np.ndarray, int]:
    """Returns a shuffle in which every stretch is stratified, and how many at its start must be trained on."""
    rng = np.random.default_rng(seed)
    # Working class by class makes the result the same however the file interleaves its classes.
    by_class = np.argsort(strata, kind="stable")
    places = []
    for count in np.unique(strata, return_counts=True)[1]:
        ranks = rng.permutation(count)
        place = (ranks + rng.random()) / count
        if count < MIN_CLASS_SIZE:
            place[:] = -1
        place[ranks == 0] = -2
        places.append(place)
    keys = np.concatenate(places)
    return by_class[np.argsort(keys, kind="stable")], int((keys < 0).sum())


def check_train_size(train_size: int | None, available: int, origin: str) -> None:
    """Refuses a training size that the data cannot supply."""
    if train_size is not None and not 1 <= train_size <= available:
        raise ValueError(
            f"{origin}: --train-size is {train_size}, but there are {available} examples. "
            "Pass a size within that, or leave it out."
        )


def has_few_possible_rows(keys: Sequence[bytes]) -> bool:
    return len(set(keys)) < min(FEW_ROWS, len(keys) / 3)


def groups_of(keys: Sequence[bytes], related: Sequence[np.ndarray], independent: bool, seed: int) -> np.ndarray:
    """Returns a group's number for each row, given a hash of its inputs. Copies share one, as do rows with an
    equal number in any array of `related`.

    The numbers are a shuffle that follows from the inputs and the seed, and not from the labels or the file's order.
    """
    from scipy import sparse

    salts = range(len(keys)) if independent else [""] * len(keys)
    hashes = [hashlib.sha1(f"{seed} {salt} ".encode() + key).hexdigest() for key, salt in zip(keys, salts, strict=True)]
    groups = np.unique(hashes, return_inverse=True)[1]
    if not related:
        return groups
    # Each relation's numbers lie below twice the number of rows, and get a range of nodes of their own.
    nodes = 2 * len(keys) * (1 + len(related))
    others = np.concatenate([2 * len(keys) * (i + 1) + numbers for i, numbers in enumerate(related)])
    links = sparse.coo_array((np.ones(len(others)), (np.tile(groups, len(related)), others)), (nodes, nodes))
    joined = np.unique(sparse.csgraph.connected_components(links, directed=False)[1][groups], return_inverse=True)[1]
    return np.random.default_rng(seed).permutation(joined.max() + 1)[joined]


def split_three_ways(
    strata: np.ndarray, groups: np.ndarray, train_size: int | None, seed: int, origin: str, in_time: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the indices of training, validation and test examples: about 70/15/15 of the `groups`, each kept whole.

    The last groups are the test, whatever their labels. The validation is stratified, or `in_time` comes before it.
    """
    count, total = len(strata), int(groups.max()) + 1
    check_train_size(train_size, count, origin)
    held = max(1, round(HELD_OUT_SHARE * total))
    if train_size is not None and train_size > count - 2:
        raise ValueError(
            f"{origin}: --train-size is {train_size}, which leaves none of the {count} examples for validation and "
            f"test. Pass about {round(count * (1 - 2 * HELD_OUT_SHARE))}, or leave it out."
        )
    held = min(held, max(1, (count - (train_size or 0)) * total // count // 2))
    rest = total - held
    order, reserved = stratified_order(strata[np.unique(groups, return_index=True)[1][:rest]], seed)
    if (checked := min(held, rest - reserved)) <= 0:
        raise _too_few(total, origin)
    places = np.r_[np.arange(rest) if in_time else np.argsort(order), rest:total][groups]
    rows = np.argsort(places, kind="stable")
    train, validation, test = np.split(rows, np.searchsorted(places[rows], [rest - checked, rest]))
    return train[-(train_size or 0) :] if in_time else train[:train_size], validation, test


def pick_training(strata: np.ndarray, train_size: int | None, seed: int, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first `train_size` indices and the rest: in the file's order, unless that is grouped by class."""
    check_train_size(train_size, len(strata), origin)
    order = stratified_order(strata, seed)[0] if _is_grouped(strata) else np.arange(len(strata))
    size = train_size or len(strata)
    return order[:size], order[size:]


def split_two_ways(strata: np.ndarray, train_size: int | None, seed: int, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of training and validation examples, for data that has its own test split."""
    train, rest = pick_training(strata, train_size, seed, origin)
    tenth = max(1, round(len(train) / 10))
    if len(rest) >= min(tenth, MIN_VALIDATION):
        return train, rest[:MAX_VALIDATION]
    order, reserved = stratified_order(strata[train], seed)
    held = min(tenth, MAX_VALIDATION, len(train) - reserved)
    if held == 0:
        raise _too_few(len(train), origin)
    return train[order[:-held]], train[order[-held:]]


def _is_grouped(strata: np.ndarray) -> bool:
    """Tells whether neighbours differ in class much less often than they would after a shuffle."""
    shares = np.unique(strata, return_counts=True)[1] / len(strata)
    expected_changes = len(strata) * (1 - np.sum(shares**2))
    changes = np.count_nonzero(np.diff(strata))
    return bool(0 < changes < max(len(shares), expected_changes / 2))


def _too_few(count: int, origin: str) -> ValueError:
    return ValueError(
        f"{origin}: {count} examples are too few to hold any out for validation and test. "
        f"Add more, with at least {MIN_CLASS_SIZE} of each class."
    )
