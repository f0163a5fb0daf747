import pickle

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn import metrics, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator
from support import normal

from nib_tfp import NIBClassifier, NIBRegressor
from nib_tfp.folds import training
from nib_tfp.folds.line import Line
from nib_tfp.tables.decisions import Rule

pytestmark = pytest.mark.tensorflow


def shops(count, seed=0):
    random = np.random.default_rng(seed)
    town, size = random.choice(["Bonn", "Köln", None, "None"], count), random.normal(size=count)
    rows = pd.DataFrame({"town": town, "size": size * 1e-12, "open": random.random(count) < 0.5})
    rows["grade"] = pd.Categorical(random.integers(3, size=count))
    rows.loc[::25, "size"] = np.nan
    return rows, 1e-9 * (3 * size + 4 * (town == "Köln") + 3 * (rows["grade"] == 1) + random.normal(size=count))


def test_a_regression_takes_a_frame_in_any_units_and_pickles():
    (x, y), (new, truth) = shops(600), shops(2000, seed=1)
    model = pickle.loads(pickle.dumps(first := NIBRegressor(steps=200).fit(x, y)))
    np.testing.assert_array_equal(model.predict(new), first.predict(new))
    assert metrics.root_mean_squared_error(truth, model.predict(new)) < 1.35e-9  # The least possible is 1.17.
    lower, upper = model.predict_interval(new, 0.9)
    assert 0.87 < np.mean((lower <= truth) & (truth <= upper)) < 0.94
    assert np.mean(model.novelty(new) > 1) < 0.05 < 1 < model.novelty(new.assign(size=1e-10)).min()
    np.testing.assert_array_equal(model.predict(new.assign(town=new.town.str.upper())), model.predict(new))
    with pytest.raises(ValueError, match="'size' must hold numbers, but row 0 has 'big'"):
        model.predict(new.assign(size="big"))


@pytest.mark.slow
def test_durations_timestamps_and_numbered_columns():
    z = normal(200, 2).astype(float)
    x, y = pd.DataFrame({0: pd.to_timedelta(z[:, 0] + 50, "h"), 1: 1.7e9 + z[:, 1]}), 1.7e9 + z.sum(1)
    model = NIBRegressor(steps=25).fit(x[:150], y[:150])
    assert model.score(x[150:], y[150:]) > 0.99
    with pytest.raises(ValueError, match="in the order"):
        model.predict(x[[1, 0]])


@pytest.mark.slow
def test_a_rare_class_is_flagged_and_sets_cover():
    x, noise = normal(5000, 3), normal(5000, seed=1)
    y = np.where(x[:, 0] + noise > 2.3, "fraud", "fine")
    model = NIBClassifier(steps=200).fit(x[:1500], y[:1500])
    assert model.threshold_ < 0.5 and metrics.recall_score(y[1500:], model.predict(x[1500:]), pos_label="fraud") > 0.3
    assert 0.87 < model.predict_sets(x[1500:])[np.arange(3500), (y[1500:] == "fraud") * 1].mean() < 0.93


@pytest.mark.slow
def test_a_trend_and_a_week_carry_on_past_the_last_day():
    days = np.repeat(np.arange(260), 3)
    x = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    y = 2.0 * days + 40 * (days % 7 == 5) + 3 * normal(len(days))
    model = NIBRegressor().fit(x[:660], y[:660])
    assert metrics.root_mean_squared_error(y[660:], model.predict(x[660:])) < 10  # The last level would give 48.


@pytest.mark.slow
def test_rows_without_weight_and_copies_do_not_count():
    x, flips = normal(200, 8), np.random.default_rng(0).integers(2, size=200)
    model = NIBClassifier(steps=200).fit(x.repeat(3, 0), flips.repeat(3))
    assert np.abs(model.predict_proba(normal(200, 8, seed=2)) - 0.5).mean() < 0.1
    wrong = np.where(flips, -999, x[:, 0])
    model = NIBRegressor(steps=200).fit(x, wrong, sample_weight=1 - flips)
    assert metrics.root_mean_squared_error(x[:, 0], model.predict(x)) < 0.3


@pytest.mark.slow
def test_in_a_pipeline_and_a_search():
    x = normal(150, 2)
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), NIBClassifier(steps=50))
    search = model_selection.GridSearchCV(steps, {"nibclassifier__capacity": [1, 3]}, cv=2).fit(x, x[:, 0] > 0)
    assert search.best_score_ > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rate"), [(NIBClassifier, 0.1), (NIBRegressor, None)])
def test_scikit_learns_own_checks(kind, rate):
    """A few eager steps take less time than compiling for each of the checks' shapes."""
    tf.config.run_functions_eagerly(True)
    try:
        failing = {"check_sample_weight_equivalence_on_dense_data": "Batches and folds are drawn by row."}
        check_estimator(kind(steps=2, hidden_layers=0, learning_rate=rate), expected_failed_checks=failing)
    finally:
        tf.config.run_functions_eagerly(False)


def test_folds_keep_groups_whole_and_share_out_each_class():
    groups, y = np.arange(300) // 3, np.repeat(np.arange(100) < 10, 3)
    held = training.assign(y, groups, 5, seed=0)
    assert (held.reshape(-1, 3).std(1) == 0).all() and np.bincount(held[y]).tolist() == [6] * 5


def test_the_line_finds_a_known_slope_and_offset():
    logits = 2 * normal(20_000, 3)
    y = (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)
    line = Line.fit(logits / 3 + [1, 0, 0], y, np.ones(len(y)))
    assert line.slope == pytest.approx(3, rel=0.05) and line.offsets[0] - line.offsets[1] == pytest.approx(-3, abs=0.2)
    line = Line.fit(logits[:, :1], 2 * logits[:, :1] + 5 + logits[:, 1:2], np.ones(len(y)))
    assert [line.slope, *line.offsets] == pytest.approx([2, 5], abs=0.05)


def test_the_threshold_has_the_best_f1_of_all():
    chance = np.random.default_rng(0).random(300) ** 8
    y, table = (np.random.default_rng(1).random(300) < chance) * 1, np.c_[1 - chance, chance]
    found = metrics.f1_score(y, Rule.fit(table, y, np.array([0.9, 0.1])).decide(table))
    assert found == max(metrics.f1_score(y, chance >= cut) for cut in chance)
