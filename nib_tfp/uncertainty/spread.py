"""How large a regression's error tends to be at each input: a small log-linear model of its size."""

from typing import NamedTuple

import numpy as np

from nib_tfp import moments
from nib_tfp.likelihoods import Regression
from nib_tfp.uncertainty.conformal import MOST_COLUMNS
from nib_tfp.uncertainty.novelty import Place

#: The prior's standard deviation for each term's coefficient: the prediction and its distance from the middle, the
#: log of the spread that the outputs claim, the log of the novelty, and each coordinate of the features.
_PRIORS, _COORDINATE_PRIOR = (0.4, 0.25, 0.3, 0.08), 0.05
#: No error counts for more than this many spreads.
_OUTLIER = 6.0
_MOST_VALUES = 20_000


class Errors(NamedTuple):
    """A predictor's absolute errors and their weights, with a column for each target."""

    outputs: np.ndarray
    place: Place | None
    misses: np.ndarray
    weights: np.ndarray


class Spread(NamedTuple):
    """The arrays end in an axis for the targets. Any spread covers on average; a good one does so everywhere."""

    unit: np.ndarray
    #: For each term: its mean, its standard deviation, and the ends of the range that was seen.
    ranges: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def fit(cls, kind: Regression, training: Errors | None, fitting: Errors | None) -> "Spread":
        """Errors on training rows are too small, and yet show a pattern. They count by how near they are in size."""
        if fitting is None:
            return cls(np.ones(1), np.zeros((0, 4, 1)), np.zeros((0, 1)))
        parts = [fitting, training] if training else [fitting]
        raw = [_terms(kind, part.outputs, part.place) for part in parts]
        ranges = np.array([_range(np.concatenate(term)) for term in zip(*raw, strict=True)])
        sizes = [part.misses / kind.own_spread(part.outputs) for part in parts]
        units = [np.nan_to_num(moments.column_means(s, p.weights)) + 1e-30 for s, p in zip(sizes, parts, strict=True)]
        designs, weights = [], []
        for index, (terms, part) in enumerate(zip(raw, parts, strict=True)):
            design = _standardized(terms, ranges)
            design[3] *= index == 0  # A training row far from all others is the easiest to fit.
            designs.append(np.stack([np.full_like(design[0], index == i) for i in (0, 1)] + design, -1))
            share = np.minimum(1, units[index] / units[0]) / 4 if index else 1
            weights.append(share * part.weights / (part.weights.mean() or 1))
        relative = np.concatenate([np.nan_to_num(size / unit) for size, unit in zip(sizes, units, strict=True)])
        columns = relative.shape[1] if relative.shape[1] <= MOST_COLUMNS else 1
        arrays = [a.reshape(-1, columns, *a.shape[2:]) for a in (np.concatenate(designs), relative, np.vstack(weights))]
        rows = np.random.default_rng(0).permutation(len(arrays[0]))[:_MOST_VALUES]
        fitted = [_regression(*(array[rows, i] for array in arrays)) for i in range(columns)]
        return cls(units[0], ranges, np.transpose(fitted)[2:])

    def at(self, kind: Regression, outputs: np.ndarray, place: Place | None) -> np.ndarray:
        """Returns each target's spread. Beyond the data it is at least the usual one, and grows with the novelty."""
        terms = _standardized(_terms(kind, outputs, place)[: len(self.ranges)], self.ranges)
        logs = sum(term * coefficient for term, coefficient in zip(terms, self.coefficients, strict=True))
        beyond = np.maximum(_by_row(place.novelty, outputs), 1) if place else 1
        logs = np.maximum(logs, logs * (1 / beyond) ** 4)
        return self.unit * kind.own_spread(outputs) * np.exp(logs) * beyond


def _terms(kind: Regression, outputs: np.ndarray, place: Place | None) -> list[np.ndarray]:
    guess = kind.decide(outputs).astype(np.float64)
    by_row = [np.log(np.clip(place.novelty, 1e-3, 1e3)), *place.coordinates.T] if place else [np.zeros(len(guess))]
    return [
        guess,
        guess,
        np.log(kind.own_spread(outputs)),
        *(np.broadcast_to(_by_row(t, guess), guess.shape) for t in by_row),
    ]


def _by_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _range(term: np.ndarray) -> np.ndarray:
    mean, spread = moments.standard_units(term)
    return np.array([mean, np.where(spread > 0, spread, np.inf), term.min(0), term.max(0)])


def _standardized(terms: list[np.ndarray], ranges: np.ndarray) -> list[np.ndarray]:
    found = [
        (np.clip(term, low, high) - mean) / spread
        for term, (mean, spread, low, high) in zip(terms, ranges, strict=True)
    ]
    # Of a Gaussian's absolute value, these are the mean and the standard deviation.
    return [*found[:1], *((np.abs(term) - 0.8) / 0.6 for term in found[1:2]), *(term.clip(-3, 3) for term in found[2:])]


def _regression(design: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the most probable coefficients of ln E[size], by Fisher scoring. The first two are intercepts."""
    priors = np.array([10, 10, *_PRIORS, *[_COORDINATE_PRIOR] * (design.shape[1] - 6)])
    # The absolute value of a Gaussian has 1.75 times the information of an exponential, and heavy tails have less.
    weighted, found = 1.5 * design.T * weights, np.zeros(design.shape[1])
    inverse = np.linalg.inv(weighted @ design + np.diag(priors**-2.0))
    for _ in range(30):
        gradient = weighted @ (np.minimum(sizes * np.exp(-design @ found), _OUTLIER) - 1) - found / priors**2
        found += np.clip(inverse @ gradient, -0.5, 0.5)
    return found
