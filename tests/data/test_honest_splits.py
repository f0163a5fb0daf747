"""Copies, groups, identifiers and dates in the readers' splits."""

import numpy as np
import pandas as pd
import pytest
from support import normal

from train.data.images import load_images
from train.data.tables import load_table

ROWS = pd.DataFrame({"a": normal(200), "b": normal(200, seed=1), "y": np.repeat(["no", "yes"], 100)})


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        return load_table(tmp_path / "rows.csv", target="y", ignore=[], task="auto", train_size=None, seed=0, **options)

    return load


def sides(data, column):
    return [set(split.x[column]) for split in (data.train, data.validation, data.test)]


def are_apart(sets):
    return sum(map(len, sets)) == len(set().union(*sets))


def test_the_test_rows_follow_neither_the_labels_nor_the_order(load):
    relabelled = ROWS.assign(y=np.random.default_rng(0).choice(["no", "yes"], 200, p=[0.8, 0.2]))
    assert sides(load(ROWS), "a")[2] == sides(load(relabelled[::-1]), "a")[2]


def test_copies_stay_together_unless_they_are_declared_chance(load):
    copies = pd.concat([ROWS] * 3)
    assert are_apart(sides(data := load(copies), "a")) and (len(data.test), data.test.is_first().sum()) == (90, 30)
    assert not are_apart(sides(load(copies, independent=True), "a"))


def test_copies_that_differ_in_one_column_stay_together(load):
    rows = pd.concat([ROWS.assign(c=normal(200, seed=2))] * 3).assign(stamp=normal(600, seed=3))
    assert are_apart(sides(load(rows), "a"))
    answers = pd.DataFrame(np.random.default_rng(0).integers(3, size=(600, 6))).add_prefix("q").assign(y=rows.y.values)
    data = load(answers)
    assert data.test.is_first().sum() == len(data.test.x.drop_duplicates())


def test_a_repeated_identifier_is_a_group(load):
    data = load(ROWS.assign(patient_id=np.arange(200) // 2))
    assert list(data.train.x) == ["a", "b"] and data.test.is_first().sum() == 15
    assert load(ROWS.assign(patient_id=np.arange(200) // 2), keep=["patient_id"]).test.is_first().sum() == 30


def test_a_table_of_few_possible_rows_trains_on_all_of_them_and_has_no_bound(load):
    data = load(ROWS.assign(a=ROWS.a > 0, b=ROWS.b > 0))
    assert len(data.train.x.drop_duplicates()) == 4 and "--independent" in data.doubt


def test_a_group_stays_together_with_its_copies_and_is_no_feature(load):
    rows = pd.concat([ROWS, ROWS[:1]]).assign(patient=[f"p{i // 5}" for i in range(200)] + ["P39"])
    data = load(rows, group="Patient")
    patients = [
        set(rows.patient.str.lower().iloc[split.x.index - 2]) for split in (data.train, data.validation, data.test)
    ]
    assert are_apart(patients) and list(data.train.x) == ["a", "b"] and data.test.is_first().sum() == 6
    assert any({"p0", "p39"} <= side for side in patients)


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("row", np.arange(200), False),
        ("row", 1000 + 3 * np.arange(200), False),
        ("row", np.random.default_rng(0).permutation(200), False),
        ("customerID", np.random.default_rng(0).choice(10**7, 200, replace=False), False),
        ("id", np.r_[1:200, 199], False),
        ("price_index", np.random.default_rng(0).choice(10**7, 200, replace=False), True),
        ("paid", np.sort(np.random.default_rng(0).choice(10**6, 200, replace=False)), True),
        ("store_id", np.arange(200) // 20, True),
    ],
)
def test_an_identifier_is_no_feature(load, name, values, is_feature):
    assert (name in load(ROWS.assign(**{name: values})).train.x) == is_feature
    assert name in load(ROWS.assign(**{name: values}), keep=[name]).train.x


DAYS = pd.Series(pd.date_range("2024-01-01", periods=50).repeat(4)).sample(frac=1, random_state=0, ignore_index=True)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%b %d, %Y", "%Y-%m-%d %H:%M"]
)
def test_dates_are_days_and_the_test_is_the_latest(load, form):
    data = load(ROWS.assign(day=DAYS.dt.strftime(form)))
    train, validation, test = sides(data, "day")
    assert min(train) == 19_723 and max(train) < min(validation) <= max(validation) < min(test) and max(test) == 19_772
    assert "time order" in data.doubt and load(ROWS.assign(day=DAYS.dt.strftime(form)), independent=True).doubt is None


def test_dates_that_cannot_order_the_rows_are_only_features(load):
    text = DAYS.dt.strftime("%Y-%m-%d")
    data = load(ROWS.assign(exported="2024-03-05", cancelled=text.where(ROWS.a > 1), dob=text))
    assert data.doubt is None and len(data.train.x.attrs["dates"]) == 3
    assert load(ROWS.assign(day=text), time="none").doubt is None
    with pytest.raises(ValueError, match="'site' has 2 different values"):
        load(ROWS.assign(site=[*"ab"] * 100), group="site")
    with pytest.raises(ValueError, match="row 9, column 'day': 'unknown'"):
        load(ROWS.assign(day=text.where(text.index != 7, "unknown")))


def test_time_can_be_a_number_and_unclear_dates_are_refused(load):
    assert sides(load(ROWS.assign(step=range(200)), time="step"), "step")[2] == set(range(170, 200))
    with pytest.raises(ValueError, match="day or the month first"):
        load(ROWS.assign(day=["01/02/2024", "03/04/2024"] * 100))


def test_copied_images_stay_on_one_side(tmp_path):
    x, y = np.random.default_rng(0).integers(256, size=(100, 4, 4), dtype="uint8"), np.arange(100) % 2
    np.savez(tmp_path / "copies.npz", x=np.tile(x, (3, 1, 1)), y=np.tile(y, 3))
    np.savez(tmp_path / "leak.npz", x_train=x[:80], y_train=y[:80], x_test=x[70:], y_test=y[70:])
    for name, tested in (("copies.npz", 15), ("leak.npz", 20)):
        data = load_images(str(tmp_path / name), labelled=True, train_size=None, image_size=None, seed=0)
        assert are_apart([{image.tobytes() for image in split.x} for split in (data.train, data.validation, data.test)])
        assert data.test.is_first().sum() == tested
