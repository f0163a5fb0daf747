"""Each way to save a table gives what the clean file gives, or a message that locates the fault."""

import re

import numpy as np
import pytest

from train.data import limits
from train.data.tables import load_table, read_rows

ROWS = [
    f"P{i},{i * 0.25 - 3 if i != 4 else ''},{['red', 'NA', ''][i % 3]},{1000 + i * 10.5},{['yes', 'no'][i % 2]}"
    for i in range(40)
]
CLEAN = "\n".join(["id,size,colour,price,sold", *ROWS]) + "\n"


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "t.csv"

    return write


@pytest.fixture
def load(write):
    def load(text, target="sold", ignore=("id",), task="auto", train_size=None):
        return load_table(write(text), target=target, ignore=ignore, task=task, train_size=train_size, seed=0)

    return load


def test_classification(load):
    data = load(CLEAN)
    assert (data.name, data.classes, data.train.y.dtype) == ("t.csv", ["no", "yes"], np.int32)
    assert [len(data.train), len(data.validation), len(data.test)] == [28, 6, 6]
    assert data.train.x.dtypes.to_dict() == {"size": np.float64, "colour": object, "price": np.float64}
    assert set(data.train.x["colour"]) == {"red", "NA", ""}
    assert sum(split.x["size"].isna().sum() for split in (data.train, data.validation, data.test)) == 1
    np.testing.assert_array_equal(data.train.y, 1 - data.train.x.index % 2)


def test_regression(load):
    data = load(CLEAN, target=" PRICE", train_size=10)
    assert data.classes is None and data.train.y.dtype == np.float32
    np.testing.assert_array_equal(data.train.y, 1000 + (data.train.x.index - 2) * 10.5)


def test_numeric_classes(load):
    text = CLEAN.replace("yes", "10").replace("no", "2").replace(",10\n", ",10.0\n", 1)
    assert load(text).classes == ["2", "10"] and load(text, task="regress").classes is None
    assert load(CLEAN.replace("yes", "01").replace("no", "02")).classes == ["01", "02"]


def test_codes_with_recurring_text_are_categories(load):
    text = "n,sold\n" + "".join(f"{['1', '2', '3+'][i % 3]},{i % 2}\n" for i in range(30))
    assert set(load(text, ignore=()).train.x["n"]) == {"1", "2", "3+"}


FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": 'sold\n"Sales, by\nitem",,,,\nExported by,Ann\n\n' + CLEAN,
    "trailing columns": CLEAN.replace("\n", ",,,\n"),
    "spaces and case": CLEAN.replace(",", " , ").replace("sold", "Sold"),
    "row index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "thousands and currency": re.sub(r",1(\d{3}\.\d)", r',"$1,\1"', CLEAN),
    "spaced thousands": re.sub(r",1(\d{3}\.\d)", ",1\u00a0\\1", CLEAN).replace("-", "−"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "rupees": re.sub(r",(1\d{3}\.\d)", r",₹\1", CLEAN),
    "units": re.sub(r",(1\d{3}\.\d)", r",\1 kg", CLEAN),
    "currency codes": re.sub(r",(1\d{3}\.\d)", r",\1 USD", CLEAN),
    "a total": CLEAN + "Summe,77,,48190,\n",
    "a total on top": CLEAN.replace("sold\n", "sold\n,77,All,48190,yes\n"),
    "missing marker": CLEAN.replace("P4,,", "P4,N/A,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_spreadsheet_forms(load, form):
    assert load(FORMS[form]).fingerprint == load(CLEAN).fingerprint


def test_fingerprint_follows_content(load):
    assert len({load(text).fingerprint for text in (CLEAN, CLEAN.replace("-3.0", "3"), CLEAN.replace("red", "b"))}) == 3


FAULTS = {
    r"row 3, column 'size': '-2.7S' is not": (CLEAN.replace("-2.75", "-2.7S"), {}),
    r"row 5, column 'size': 'inf'": ("Title\n\n" + CLEAN.replace("-2.75", "inf"), {}),
    r"row 3, column 'size'.*too large": (CLEAN.replace("-2.75", "1e99"), {}),
    r"row 3, column 'size'.*decimal mark": (CLEAN.replace("-2.75", '"-2,75"'), {}),
    r"row 2, column 'sold': 'l'": (CLEAN.replace("yes", "l", 1).replace("yes", "1").replace("no", "0"), {}),
    r"row 2, column 'a'.*decimal or thousands": ("id;a;sold\nx;1.234;no\n", {}),
    r"row 3, column 6": (CLEAN.replace("-2.75", "-2,75"), {}),
    r"row 122: there are more cells": (CLEAN + "\n".join(ROWS * 2) + "\n1,2,3,4,5,6,7,8\n", {}),
    r"row 3: a quote is never closed": (CLEAN.replace("P1,", '"P1,'), {}),
    r"row 3: a quote opens before": (CLEAN.replace(",", "\t").replace("P1\t", '"P1\t').replace("P9\t", 'P9"\t'), {}),
    r"row 4, column 'price'.*is not in 'kg'": (
        re.sub(r"(1\d{3}\.\d)", r"\1 kg", CLEAN).replace("21.0 kg", "21 lb"),
        {},
    ),
    r"row 2, column 'sold': 'yes'": (CLEAN, {"task": "regress"}),
    r"no column 'cost'; the header has 'id', 'size'": ("Title\n" + CLEAN, {"target": "cost", "ignore": ()}),
    r"no column 'key'": (CLEAN, {"ignore": ["key"]}),
    r"repeats 'size'": (CLEAN.replace("price", "size"), {}),
    r"single class": (CLEAN.replace("yes", "no"), {}),
    r"class of its own": (CLEAN, {"target": "id"}),
    r"there are 40": (CLEAN, {"train_size": 41}),
    r"no column is left": ("id,sold\na,yes\n", {}),
    r"no rows": ("id,sold\n", {}),
    r"no rows of data": ("", {}),
    r"the file is no text": (b"PK\3\4\0\0", {}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults(load, message):
    text, options = FAULTS[message]
    with pytest.raises(ValueError, match=f"t.csv.*{message}") as caught:
        load(text, **options)
    assert "\n" not in str(caught.value)


def test_missing_and_oversized_files(load, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"none.csv: the file cannot be read"):
        read_rows(tmp_path / "none.csv", numeric=["a"], categorical=[])
    monkeypatch.setattr(limits, "MAX_CSV_BYTES", 100)
    with pytest.raises(ValueError, match=r"limit.*tf.data"):
        load(CLEAN)


def test_rows_without_a_target_are_counted(load, capsys):
    load(CLEAN.replace(",no\n", ",\n", 2))
    assert "left out 2 of 40 rows that have no 'sold'; the first is row 3" in capsys.readouterr().err


def test_near_spellings_and_empty_columns_are_pointed_out(load, capsys):
    load(CLEAN.replace("yes", "Yes", 1).replace("sold", "sold,notes"))
    notices = capsys.readouterr().err
    assert "'Yes', 'yes' as different" in notices and "empty column(s) 'notes'" in notices


def test_scoring_rows_keep_the_training_types(write):
    path = write("New\n\nid;CODE ;Size;weight\n007;01;1,5;\n\n008;;50%;\n")
    rows = read_rows(path, numeric=["size", "weight"], categorical=["code"])
    assert rows.index.tolist() == [4, 6] and list(rows) == ["size", "weight", "code", "id"]
    assert rows.dtypes.tolist() == [np.float64, np.float64, object, object] and rows["weight"].isna().all()
    assert rows[["size", "code", "id"]].to_numpy().tolist() == [[1.5, "01", "007"], [0.5, "", "008"]]
    with pytest.raises(ValueError, match="no column 'age'"):
        read_rows(path, numeric=["size", "age"], categorical=[])
    with pytest.raises(ValueError, match="row 2, column 'size'"):
        read_rows(write("size\nbig\n"), numeric=["size"], categorical=[])
