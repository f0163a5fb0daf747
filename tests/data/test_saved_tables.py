"""Formats, summary rows, units and markers, as people save them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from support import normal

from train.data import limits
from train.data.summaries import read_examples
from train.data.tables import load_table, read_rows

ROWS = pd.DataFrame(
    {
        "shop": np.repeat(["Köln", "Zürich", "Besançon €"], 40),
        "day": pd.date_range("2024-01-10", periods=120),
        "open": np.arange(120) % 2 == 0,
        "area": (1.5 + normal(120).astype(float) ** 2).round(3),
        "y": (500 + 80 * normal(120, seed=1).astype(float)).round(2),
    }
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(rows, task="auto", **options):
    if not isinstance(rows, str):
        rows.to_csv("rows.csv", index=False)
    name = rows if isinstance(rows, str) else "rows.csv"
    return load_table(name, target="y", ignore=[], task=task, train_size=None, seed=0, **options)


def workbook(name):
    with pd.ExcelWriter(name) as book:
        pd.DataFrame({"Notes": ["From the shops"]}).to_excel(book, sheet_name="About")
        ROWS.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=1)


FILES = {
    "a.csv": lambda name: ROWS.to_csv(name, index=False, encoding="cp1252"),
    "a.txt": lambda name: ROWS.to_csv(name, index=False, encoding="utf-16", sep="\t"),
    "a.csv.gz": lambda name: ROWS.to_csv(name, index=False),
    "a.zip": lambda name: ROWS.to_csv(name, index=False),
    "a.parquet": ROWS.to_parquet,
    "a.xlsx": workbook,
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_rows(name):
    FILES[name](name)
    assert load(name).fingerprint == load(ROWS).fingerprint


def test_a_file_that_unpacks_past_the_limit_or_has_two_such_sheets_is_refused(tmp_path, monkeypatch):
    with pd.ExcelWriter("two.xlsx") as book:
        for name in ("2023", "2024"):
            ROWS.to_excel(book, sheet_name=name)
    with pytest.raises(ValueError, match="sheets '2023', '2024'"):
        load("two.xlsx")
    (tmp_path / "big.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 10**5))
    monkeypatch.setattr(limits, "MAX_CSV_BYTES", 10**4)
    with pytest.raises(ValueError, match="the limit"):
        load("big.csv.gz")


def summary(rows, how, **labels):
    return pd.DataFrame(
        [{name: round(rows[name].agg(how), 3 if name == "area" else 2) for name in ("area", "y")} | labels]
    )


PLAIN = ROWS.drop(columns=["day", "open"])[["area", "shop", "y"]]
SHOPS = [rows for _, rows in PLAIN.groupby("shop", sort=False)]
SUMMED = {
    "second column": [PLAIN, summary(PLAIN, "sum", shop="Gesamt")],
    "blank label": [PLAIN, summary(PLAIN, "mean")],
    "both": [PLAIN, summary(PLAIN, "sum", shop="Total"), summary(PLAIN, "mean", shop="Average")],
    "a footer": [PLAIN, *(summary(PLAIN, how, shop=how) for how in ("sum", "mean", "min", "max"))],
    "label among numbers": [PLAIN, summary(PLAIN, "sum", area="Total")],
    "subtotals": [*(p for s in SHOPS for p in (s, summary(s, "sum", shop="Subtotal"))), summary(PLAIN, "sum")],
    "named subtotals": [part for s in SHOPS for part in (s, summary(s, "sum", shop=s.shop.iloc[0]))],
}


@pytest.mark.parametrize("form", SUMMED)
def test_summary_rows_are_found_by_their_values(form, capsys):
    assert load(pd.concat(SUMMED[form])).fingerprint == load(PLAIN).fingerprint
    assert "totals or averages" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_ordinary_rows_are_no_summaries(seed):
    random = np.random.default_rng(seed)
    kinds = [random.integers(2, size=300), random.poisson(3, 300), random.normal(size=300).round(seed % 4), range(300)]
    rows = pd.DataFrame(dict(enumerate(kinds[seed % 3 :][: 1 + seed // 3])))
    rows = rows.assign(name=np.where(rows.index == 299, "Total", "a")).loc[rows.index.repeat(1 + seed % 2)]
    rows.to_csv("rows.csv", index=False)
    assert len(read_examples("rows.csv", ["name"]).cells) == len(rows)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["₹81", "₹1,10,000", "-₹5"], [81, 110_000, -5]),
        (["$565,994", "$ -", "($1,200)"], [565_994, 0, -1200]),
        (["65 kg", "7.5 KG", "3"], [65, 7.5, 3]),
        (["90 USD", "1e3 USD", "2 USD"], [90, 1000, 2]),
        (["1 year", "2 years", "3 Years"], [1, 2, 3]),
        (["1e5", "2E-3", "4"], [1e5, 2e-3, 4]),
    ],
)
def test_decorated_numbers(cells, values):
    pd.DataFrame({"n": cells}).to_csv("rows.csv", index=False)
    assert read_rows("rows.csv", numeric=["n"], categorical=[])["n"].tolist() == values


def test_a_unit_is_remembered_and_codes_stay_categories():
    data = load(PLAIN.assign(area=PLAIN.area.astype(str) + " m²", term=["36 months", "60 months"] * 60))
    assert data.train.x.attrs["units"]["area"] == "m²" and data.train.x["term"].dtype == object
    with pytest.raises(ValueError, match=r"row 2, column 'area'.*not in 'ft²'"):
        read_rows("rows.csv", numeric=["area"], categorical=[], units={"area": "ft²"})


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["yes", "no", "NA"], ["no", "yes"]),
        (["EU", "NA", "APAC", "LATAM"], ["APAC", "EU", "LATAM", "NA"]),
        (["none", "mild"], ["mild", "none"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
    ],
)
def test_classes(cells, classes):
    assert load(PLAIN.assign(y=np.resize(cells, 120))).classes == classes


def test_names_are_left_out_and_a_nameless_identifier_comes_along(capsys):
    PLAIN.assign(owner=[f"Ann {i}" for i in range(120)]).rename(index="k{}".format).to_csv("named.csv")
    assert list(load("named.csv").train.x) == ["area", "shop"] and "left out 'owner'" in capsys.readouterr().err
    assert read_rows("named.csv", numeric=["area"], categorical=[])["(unnamed)"].iloc[-1] == "k119"


def test_a_note_of_several_lines_is_one_cell():
    notes = ["Dear Ann,\nfine, thanks.\nBob", "a\nb", "one, two"] * 40
    assert len(load(PLAIN.assign(note=notes)).train) == 84


@pytest.mark.parametrize(
    ("form", "step"), [("%m/%d/%Y %I:%M %p", "31h"), ("%d-%b-%y", "D"), ("%b-%y", "MS"), ("%m/%d/%Y", "MS")]
)
def test_dates_as_spreadsheets_show_them(form, step):
    days = pd.date_range("2010-01-01", periods=120, freq=step)
    assert load(PLAIN.assign(day=days.strftime(form))).fingerprint == load(PLAIN.assign(day=days)).fingerprint


def test_a_missing_percent_sign_and_a_target_beyond_float32_are_named():
    with pytest.raises(ValueError, match="row 2, column 'share': '48' has no %"):
        load(PLAIN.assign(share=["48", *(f"{i}%" for i in range(119))]))
    with pytest.raises(ValueError, match="column 'y': float32 would lose"):
        load(PLAIN.assign(y=PLAIN.y + 1.7e9))
