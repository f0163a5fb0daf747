import json
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import ROOT, normal, refusal

import nib_tfp
from nib_tfp.tables.columns import values_of
from train import audit, predict, table
from train.jobs.settings import TableSettings
from train.jobs.table import TableJob

ROWS = ["--data", "rows.csv", "--target", "y", "--output", "out", "--steps", "200", "--width", "8"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(rows, export="out"):
    rows.to_csv("new.csv", index=False)
    predict.main([str(export), "new.csv"])
    return pd.read_csv("predictions.csv")


@pytest.mark.slow
@pytest.mark.parametrize("size", [[], ["--size", "60"]])
def test_a_rare_class_has_a_threshold_that_the_bound_and_the_audit_count(size, capsys):
    rows = pd.DataFrame(normal(2000, 2)).add_prefix("x")
    rows["y"] = np.where(rows.x0 + normal(2000, seed=1) > 2.3, "fraud", "fine")
    rows.to_csv("rows.csv", index=False)
    table.main([*ROWS, *size])
    card, found = nib_tfp.read_card("out"), scored(rows, "out/model.nib" if size else "out")
    assert card["test_auc"] > 0.8 and card["threshold"] < 0.5 and card.get("code", {"bytes": 0})["bytes"] <= 60
    assert found.prediction.eq("fraud").equals(found["p(fraud)"] >= card["threshold"])
    test = TableJob(TableSettings(data="rows.csv", target="y")).data.test.x.index - 2
    assert card["bound"]["errors"] == np.sum(found.prediction[test] != rows.y[test])
    audit.main(["out", "--data", "rows.csv"])
    with open("out/card.json", "w") as file:
        json.dump(card | {"threshold": 0.001}, file)
    message = refusal(audit.main, ["out", "--data", "rows.csv"], capsys)
    assert ("not the one in model.nib" if size else "claims more") in message


@pytest.mark.slow
def test_a_file_that_is_saved_again_gives_the_same_answers_and_new_values_are_flagged():
    rows = pd.DataFrame({"open": np.arange(300) % 2 == 0, "kind": np.resize(["1", "2", "3+"], 300), "x": normal(300)})
    rows["day"] = pd.date_range("2024-01-01", periods=300)
    rows["stamp"] = 1.7e9 + (late := normal(300, seed=2).astype(float))
    rows.assign(y=1e-9 * (rows.x + late + 3 * rows.open + normal(300, seed=1) / 5)).to_csv("rows.csv", index=False)
    table.main(ROWS)
    assert (card := nib_tfp.read_card("out"))["test_rmse"] < 0.3 * card["trivial_scores"]["rmse"]
    again = rows.assign(open=rows.open.map(str).str.upper(), kind=rows.kind.replace("1", " 1.0"))
    again = again.assign(day=rows.day.dt.strftime("%m/%d/%Y"))
    again.loc[:9, "open"] = ["1", "0"] * 5
    again.loc[298, "kind"], again.loc[299, "x"] = "4", 50
    found = scored(again)
    assert found.prediction[:298].equals(scored(rows).prediction[:298])
    assert found.unfamiliar.dropna().to_dict() == {298: "kind: new category", 299: "x: far out"}


@pytest.mark.parametrize("name", ["table_price", "table_dear"])
def test_an_export_of_format_1_gives_its_stored_predictions(name):
    shutil.copytree(ROOT / "tests/format_1/kinds" / name, "out")
    expected = json.loads((ROOT / "tests/format_1/kinds/expected.json").read_text())[name]["mean_weights"]
    found = scored(pd.DataFrame({"size": [3, None, 12], "town": ["A", "b", "c"]}))
    np.testing.assert_allclose(found.filter(regex=r"^p\(" if name == "table_dear" else "prediction"), expected, 1e-4)


def test_many_categories_take_memory_in_proportion_to_the_file():
    codes = np.random.default_rng(0).integers(500, size=(40_000, 12))
    rows = pd.DataFrame(np.char.add("c", codes.astype(str))).add_prefix("x")
    rows.assign(y=normal(40_000)).to_csv("rows.csv", index=False)
    tracemalloc.start()
    folds = TableJob(TableSettings(data="rows.csv", target="y")).folds
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert folds.front.output.shape[1] == 6000 and peak < 200e6  # All rows one-hot would take 816 MB.


def test_a_thousand_is_not_the_category_one():
    column = {"name": "n", "kind": "category", "categories": ["1", "x"]}
    assert values_of(["1,0", "1.000", "1,000"], column).tolist() == ["1", "1", "1,000"]
