"""scikit-learn estimators for small tables."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import base, utils
from sklearn.utils import multiclass, validation

from nib_tfp import arguments, likelihoods, loop
from nib_tfp.convert.converter import bottleneck
from nib_tfp.folds import training
from nib_tfp.tables import encoding, frames, problem
from nib_tfp.tables.columns import values_of
from nib_tfp.tables.decisions import Rule
from nib_tfp.uncertainty import prediction
from nib_tfp.uncertainty.prediction import Prediction

#: With fewer different rows than this, equal ones are chance and no copies.
_FEW_ROWS = 50


class _Estimator(base.BaseEstimator):
    def __init__(
        self,
        *,
        capacity: float | None = None,
        width: int = problem.WIDTH,
        hidden_layers: int = problem.HIDDEN_LAYERS,
        folds: int = training.COUNT,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.capacity, self.width, self.hidden_layers, self.folds = capacity, width, hidden_layers, folds
        self.steps, self.batch_size, self.learning_rate = steps, batch_size, learning_rate
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def novelty(self, X: Any) -> np.ndarray:
        """Returns each row's distance from the training data. About 1 in 100 ordinary rows is above 1."""
        return self._answer(X, lambda found: found.novelty)

    def _fit(self, X: Any, y: np.ndarray, classes: int, sample_weight: Any, groups: Any) -> tuple[Any, np.ndarray]:
        """Returns the folds, and the held-out outputs for their `rows`."""
        seed = int(utils.check_random_state(self.random_state).randint(2**30))
        widths = [arguments.count("width", self.width)] * arguments.count("hidden_layers", self.hidden_layers, least=0)
        for name in ("steps", "batch_size"):
            if (value := getattr(self, name)) is not None:
                arguments.count(name, value)
        if self.learning_rate is not None:
            arguments.positive("learning_rate", self.learning_rate)
        rows = frames.typed(self._frame(X, reset=True))
        validation.check_consistent_length(rows, y, groups)
        weights = None if sample_weight is None else _weights(sample_weight, len(y))
        used = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
        if len(used) < 2:
            raise ValueError(f"Fitting needs 2 rows or more. Received: n_samples={len(used)}")
        self.columns_ = problem.describe(rows.iloc[used])
        x, y, weights = self._compact(rows)[used], y[used], None if weights is None else weights[used]
        groups, time = _groups(self.columns_, x, None if groups is None else np.asarray(groups)[used])
        count = min(arguments.count("folds", self.folds, least=2), groups.max() + 1)
        folds = problem.folds_of(
            self.columns_, x, y, classes, groups, time=time, weights=weights, count=count, seed=seed
        )
        schedule = training.schedule(len(x), self.steps, self.batch_size, self.learning_rate, seed)
        members = bottleneck(folds.plain(widths, seed), self.capacity, seed=seed, **folds.options)
        loop.compile_for(members, folds.loss, schedule)
        folds.train(members, schedule)
        self.model_, outputs = folds.finish(members)
        return folds, outputs[0]

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Returns `X` under the names of training, or under the columns' numbers."""
        if not hasattr(X, "iloc"):
            is_mixed = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
            X = utils.check_array(np.array(X, object) if is_mixed else X, dtype=None, ensure_all_finite=False)
        elif X.ndim != 2 or 0 in X.shape:
            raise ValueError(f"`X` must be a table with rows and columns. Received shape {X.shape}")
        validation.validate_data(self, X, reset=reset, skip_check_array=True)
        # scikit-learn checks only names that are strings.
        labels = list(getattr(X, "columns", ()))
        self._labels: list[Any] = labels if reset else self._labels
        if labels != self._labels and set(labels) == set(self._labels):
            raise ValueError(f"The columns must be in the order that they had in `fit`: {self._labels[:20]}")
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        return pd.DataFrame(X).set_axis([*map(str, names)], axis=1)

    def _compact(self, rows: pd.DataFrame) -> np.ndarray:
        # A gap is only a gap here, and never a word such as "None" that pandas has read as one.
        words = [column["name"] for column in self.columns_ if column["kind"] == "category"]
        rows = rows.astype(dict.fromkeys(words, object)).fillna(dict.fromkeys(words, ""))
        with np.errstate(over="ignore"):
            inputs = {column["input"]: values_of(rows[column["name"]], column)[:, None] for column in self.columns_}
        if len(wrong := np.argwhere(np.isinf(x := encoding.compact(inputs, self.columns_)))):
            raise ValueError(
                f"Row {wrong[0, 0]} of column {self.columns_[wrong[0, 1]]['name']!r} holds infinity, or a value too "
                "large for float32. Correct it, or make it NaN."
            )
        return x

    def _answer(self, X: Any, part: Callable[[Prediction], np.ndarray]) -> np.ndarray:
        validation.check_is_fitted(self, "model_")
        kind = likelihoods.named("probabilities" if base.is_classifier(self) else "values")
        x = self._compact(self._frame(X, reset=False))
        # The last digit of float32 follows a row's place in its batch, so the rows go in an order of their own.
        order = np.lexsort(x.T)
        return part(prediction.at_mean_weights(self.model_, x[order], kind))[np.argsort(order)]


class NIBClassifier(base.ClassifierMixin, _Estimator):
    """A classifier for arrays and DataFrames with numbers, categories, dates and gaps.

    It averages one noisy network for each fold. Their answers for the rows that they leave out choose when to stop,
    and calibrate the probabilities and sets. `model_` is the noisy Keras model, for `report`. `novelty(X)` gives each
    row's distance from the training data, which is above 1 for about 1 in 100 ordinary rows.

    Args:
        capacity: Fixes the bits per weight. By default each tensor learns its own.
        width, hidden_layers: Of each network, beside its linear path.
        folds: How many networks.
        steps, batch_size, learning_rate: By default 20 passes within 600 to 5,000 steps, of 128 rows, from 0.003.
        random_state: Fixes the folds, the initial weights and the noise.
        threshold: With "auto", `predict` gives a rare class from the probability that has the best held-out F1 score,
            which is then `threshold_`. A number sets that for the rarest class, and None gives the likeliest class.

    >>> from nib_tfp import NIBClassifier
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> NIBClassifier(steps=50).fit(X, np.where(X[:, 0] > 0, "up", "down")).predict([[2, 0]]).tolist()
    ['up']
    """

    def __init__(
        self,
        *,
        capacity: float | None = None,
        width: int = problem.WIDTH,
        hidden_layers: int = problem.HIDDEN_LAYERS,
        folds: int = training.COUNT,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = 0,
        threshold: Any = "auto",
    ) -> None:
        super().__init__(
            capacity=capacity,
            width=width,
            hidden_layers=hidden_layers,
            folds=folds,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            random_state=random_state,
        )
        self.threshold = threshold

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Rows with the same value in `groups` are related, and stay in one fold."""
        is_set = isinstance(self.threshold, float | np.floating) and 0 < self.threshold < 1
        if not (is_set or self.threshold in (None, "auto")):
            raise ValueError(f'`threshold` must be "auto", None or between 0 and 1. Received: {self.threshold!r}')
        multiclass.check_classification_targets(y := _targets(y))
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"`y` has only one class, {y[0]!r}. Add rows of another.")
        folds, held_out = self._fit(X, labels, len(self.classes_), sample_weight, groups)
        self._rule = Rule(int(folds.targets.shares.argmin()), float(self.threshold)) if is_set else Rule()
        if self.threshold == "auto":
            weights = None if folds.weights is None else folds.weights[folds.rows]
            self._rule = Rule.fit(held_out, folds.y[folds.rows], folds.targets.shares, weights)
        self.threshold_ = None if self._rule.rare is None else self._rule.threshold
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's class."""
        probabilities = self.predict_proba(X)
        return self.classes_[self._rule.decide(probabilities)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns a probability for each row and each of `classes_`."""
        return self._answer(X, lambda found: found.mean)

    def predict_sets(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Returns booleans, (rows, classes): sets that hold the true class for about this share of new rows."""
        return self._answer(X, lambda found: found.sets(coverage))


class NIBRegressor(base.RegressorMixin, _Estimator):
    """As `NIBClassifier`, for a number. It learns the logarithm of a positive, skewed target where that does better.

    >>> from nib_tfp import NIBRegressor
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> lower, upper = NIBRegressor(steps=50).fit(X, 3 * X[:, 0] + np.sin(99 * X[:, 1])).predict_interval([[1, 0]], 0.9)
    >>> bool(lower[0] < 3 < upper[0])
    True
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Rows with the same value in `groups` are related, and stay in one fold."""
        y = utils.check_array(_targets(y), ensure_2d=False, dtype=float, input_name="y")
        self._origin = problem.origin_of(y)
        self._fit(X, y - self._origin, 0, sample_weight, groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's expected target."""
        return self._answer(X, lambda found: self._moved(found.mean[:, 0]))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lower and upper ends of intervals that hold about this share of new targets."""
        lower, upper = self._answer(X, lambda found: self._moved(np.hstack(found.interval(coverage)))).T
        return lower, upper

    def _moved(self, values: np.ndarray) -> np.ndarray:
        return values.astype(float) + self._origin if self._origin else values


def _targets(y: Any) -> np.ndarray:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    y = validation.column_or_1d(y.tolist() if str(getattr(y, "dtype", "")) == "boolean" else y, warn=True)
    if len(gaps := np.flatnonzero(pd.isna(y))):
        raise ValueError(f"Input y contains NaN or None, first in row {gaps[0]}. Leave out the rows without a target.")
    return utils.check_array(y, ensure_2d=False, dtype=None, input_name="y")


def _weights(given: Any, rows: int) -> np.ndarray:
    weights = utils.check_array(given, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,) or weights.min() < 0 or not weights.any():
        raise ValueError(f"`sample_weight` needs a weight of 0 or more for each of the {rows} rows, and not all zero.")
    return weights


def _groups(columns: Any, x: np.ndarray, given: np.ndarray | None) -> tuple[np.ndarray, str | None]:
    """Returns a number that related rows share, and the column of dates in whose order those are, if any."""
    if given is not None:
        if (groups := pd.factorize(given, use_na_sentinel=False)[0]).max() < 1:
            raise ValueError("All rows are in one group, so none can be held out. Pass finer `groups`, or none.")
        return groups, None
    for column, values in zip(columns, x.T, strict=True):
        if column["kind"] == "date" and not np.isnan(values).any() and len(np.unique(values)) >= _FEW_ROWS:
            return np.unique(values, return_inverse=True)[1], column["name"]
    copies = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(x), index=False))[0]
    return (copies if copies.max() >= _FEW_ROWS else np.arange(len(x))), None
