"""The distance from the training data in feature space, from statistics whose size does not grow with the data."""

from typing import Any, NamedTuple

import numpy as np

#: Each depth keeps this many principal directions, and one variance for all others.
_DIRECTIONS = 64
#: A spread may depend on this many of them.
_COORDINATES = 8
#: No direction counts as narrower than this share of the average variance.
_RIDGE = 0.01
#: The most centres, the fewest rows that each is a mean of, and the narrowest gap in standard deviations.
_CENTRES, _CELL_ROWS, _LEAST_GAP = 64, 4, 0.15
#: The share of ordinary rows that lie within each of the two distances, and as many standard deviations of a Gaussian.
_ORDINARY, _DEVIATIONS = 0.995, 2.58

#: A row for each example, by depth in the network.
Features = dict[str, np.ndarray]


class Cloud(NamedTuple):
    """A Gaussian over one depth's features, after each row is scaled to unit length."""

    #: The usual range of a row's length, and its median. Beyond the range the length counts too, or a huge input
    #: would look ordinary.
    lengths: np.ndarray
    mean: np.ndarray
    directions: np.ndarray
    #: Along each direction, and last along all others.
    variances: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Cloud":
        lengths = np.quantile(np.linalg.norm(rows.astype(np.float64), axis=1), [0.01, 0.99, 0.5])
        lengths = np.maximum(lengths, 0.1 * lengths[1] or 1)
        rows = _scaled(rows, lengths)
        rows, mean = rows - rows.mean(0), rows.mean(0)
        count = min(_DIRECTIONS, rows.shape[1], max(1, len(rows) // 4))
        # Subspace iteration finds the widest directions in a time that is linear in the rows and the features.
        basis = np.random.default_rng(0).normal(size=(rows.shape[1], count))
        for _ in range(3):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        variances, turn = np.linalg.eigh((inside := rows @ basis).T @ inside / len(rows))
        total = np.square(rows).sum() / len(rows)
        rest = (total - variances.sum()) / max(1, rows.shape[1] - count)
        variances = np.maximum([*variances[::-1], rest], 0) + max(_RIDGE * total / rows.shape[1], 1e-12)
        return cls(lengths, mean.astype("float32"), (basis @ turn[:, ::-1]).astype("float32"), variances)

    def place(self, rows: np.ndarray, scaled: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's first coordinates in standard deviations, and its squared Mahalanobis distance."""
        rows = (_scaled(rows, self.lengths) if scaled else rows / self.lengths[2]) - self.mean
        inside = rows @ self.directions
        outside = np.maximum(np.square(rows).sum(1) - np.square(inside).sum(1), 0)
        inside /= np.sqrt(self.variances[:-1])
        return inside[:, :_COORDINATES], np.square(inside).sum(1) + outside / self.variances[-1]


class Place(NamedTuple):
    """Where some rows lie: their novelty, and their coordinates along each depth's widest directions."""

    novelty: np.ndarray
    coordinates: np.ndarray

    def of(self, rows: np.ndarray) -> "Place":
        return Place(self.novelty[rows], self.coordinates[rows])


class Reference(NamedTuple):
    """The training data's features. A Gaussian sees no gap in them, so the first depth also has some `centres`."""

    clouds: dict[str, Cloud]
    centres: np.ndarray
    #: Each depth's weight in the squared novelty, and last that of the distance to the nearest centre.
    weights: np.ndarray

    @classmethod
    def of(cls, training: Features, others: Features) -> "Reference | None":
        """`others` are rows that the model has not trained on, and set the scale. Too few rows give None."""
        if not (training := _finite(training)):
            return None
        if not (others := _finite(others)):
            aside = np.random.default_rng(0).permutation(len(next(iter(training.values())))) % 4 == 0
            training, others = ({key: rows[part] for key, rows in training.items()} for part in (~aside, aside))
        clouds = {depth: Cloud.of(rows) for depth, rows in training.items()}
        first = next(iter(clouds))
        found = cls(clouds, _centres(clouds[first].place(training[first], scaled=False)[0]), np.zeros(0))
        *squares, gaps = found._squares(others)[1] + 1e-6
        shares = 1 / np.mean(squares, 1)
        return found._replace(weights=np.append(shares / _far(shares @ squares), 1 / max(_far(gaps), _LEAST_GAP**2)))

    @classmethod
    def unpack(cls, clouds: dict[str, Any], *rest: np.ndarray) -> "Reference":
        return cls({depth: Cloud(*parts) for depth, parts in clouds.items()}, *rest)

    def place(self, features: Features) -> Place:
        with np.errstate(invalid="ignore"):
            coordinates, squares = self._squares(features)
        novelty = np.sqrt(np.maximum(self.weights[:-1] @ squares[:-1], self.weights[-1] * squares[-1]))
        # What the model itself makes NaN of is as far away as can be.
        return Place(np.nan_to_num(novelty, nan=np.inf, posinf=np.inf), np.nan_to_num(coordinates))

    def _squares(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        coordinates, squares = zip(*(c.place(features[depth]) for depth, c in self.clouds.items()), strict=True)
        depth, cloud = next(iter(self.clouds.items()))
        points = cloud.place(features[depth], scaled=False)[0]
        gaps = np.square(points[:, None] - self.centres).sum(2).min(1)
        return np.hstack(coordinates), np.array([*squares, gaps])


def _far(squares: np.ndarray) -> float:
    """Few rows do not show where the last hundredth begins, so their spread has a say."""
    roots = np.cbrt(squares)  # Near a Gaussian, for a sum of squares.
    return float(max(np.quantile(roots, _ORDINARY, method="higher"), roots.mean() + _DEVIATIONS * roots.std()) ** 3)


def _centres(points: np.ndarray) -> np.ndarray:
    """Returns the means of cells that are halved along their widest axis, while both halves keep a few points."""
    cells = [points]
    while len(cells) < _CENTRES and (large := [i for i, cell in enumerate(cells) if len(cell) >= 2 * _CELL_ROWS]):
        cell = cells.pop(max(large, key=lambda i: cells[i].var(0).sum()))
        cell = cell[np.argsort(cell[:, (axis := cell.var(0).argmax())])]
        cut = np.clip(np.searchsorted(cell[:, axis], cell[:, axis].mean()), _CELL_ROWS, len(cell) - _CELL_ROWS)
        cells += np.split(cell, [cut])
    return np.array([cell.mean(0) for cell in cells])


def _scaled(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64)
    return rows / np.clip(np.linalg.norm(rows, axis=1, keepdims=True), *lengths[:2])


def _finite(features: Features) -> Features:
    """Returns the rows without NaN, which a model that fills gaps itself may take, if there are a handful."""
    is_finite = np.all([np.isfinite(rows).all(1) for rows in features.values()], axis=0)
    return {depth: rows[is_finite] for depth, rows in features.items() if np.sum(is_finite) >= 8}
