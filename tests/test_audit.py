"""The bound on a command's card, the splits behind it, and the audit."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, blobs, normal, refusal

import nib_tfp
from train import audit, certify, predict, table

ROWS = ["--data", "rows.csv", "--target", "y", "--steps", "150", "--output", "out"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(count=600):
    x, y = blobs(count)
    pd.DataFrame(x).add_prefix("x").assign(y=np.array([*"abc"])[y]).to_csv("rows.csv", index=False)


def edit_card(folder, change):
    change(card := nib_tfp.read_card(folder))
    with open(f"{folder}/card.json", "w") as file:
        json.dump(card, file)


@pytest.mark.slow
def test_coin_flips_with_copies_and_an_identifier_score_as_chance_and_the_audit_agrees(capsys):
    flips = pd.DataFrame(normal(400, 20)).add_prefix("x").assign(y=np.repeat(["heads", "tails"], 200))
    flips.loc[flips.index.repeat(3)].assign(row=range(1200)).to_csv("rows.csv", index=False)
    table.main([*ROWS, "--width", "32", "--draws", "0"])
    card = nib_tfp.read_card("out")
    bound = card["bound"]
    assert card["test_accuracy"] < 0.65 and bound["examples"] == 60 and bound["statement"] in capsys.readouterr().out
    assert bound["error_bound"] == pytest.approx(stats.beta.isf(0.05, bound["errors"] + 1, 60 - bound["errors"]))
    audit.main(["out", "--data", "rows.csv"])
    assert "Confirmed" in capsys.readouterr().out
    write()
    assert "does not have the test examples" in refusal(audit.main, ["out", "--data", "rows.csv"], capsys)


@pytest.mark.slow
def test_a_trend_over_dates_is_scored_on_later_rows():
    days = np.repeat(np.arange(120), 5)
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y")
    rows = pd.DataFrame({"day": dates, "x": normal(600), "y": 3.0 * days + 20 * normal(600) + normal(600, seed=1)})
    rows[:500].to_csv("rows.csv", index=False)
    rows[500:].to_csv("later.csv", index=False)
    table.main([*ROWS, "--steps", "600", "--width", "32", "--draws", "0"])
    predict.main(["out", "later.csv"])
    later = np.sqrt(np.mean((pd.read_csv("predictions.csv").prediction - rows.y[500:].to_numpy()) ** 2))
    assert later < 60 and later < 3 * nib_tfp.read_card("out")["test_rmse"]
    typed = nib_tfp.load("out").predict(rows[500:].assign(day=pd.to_datetime(rows.day[500:], dayfirst=True)), verbose=0)
    np.testing.assert_allclose(typed.ravel(), pd.read_csv("predictions.csv").prediction, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("route", [["--prior", "learned"], ["--size", "40"]])
def test_the_audit_works_out_a_certificate_again(route, capsys):
    write(1500)
    certify.main([*ROWS, "--widths", "8", *route])
    audit.main(["out", "--data", "rows.csv"])
    assert capsys.readouterr().out.count("Confirmed: With 95% confidence") == 2
    edit_card("out", lambda card: card["certificate"].update(errors=card["certificate"]["errors"] // 2))
    assert "claims more than holds" in refusal(audit.main, ["out", "--data", "rows.csv"], capsys)


ZOO = ["--data", str(ROOT / "train/data/mnist.npz"), "--test-only"]
LIES = {
    "figure": lambda card: card["bound"].update(error_bound=0.001),
    "confidence": lambda card: card["bound"].update(confidence=0.999),
    "sentence": lambda card: card["bound"].update(statement="This model is never wrong."),
}


def test_the_audit_confirms_the_zoos_certified_model(capsys):
    audit.main([str(ROOT / "saved_models/mnist_certified"), *ZOO])
    assert "decoded from" in (said := capsys.readouterr().out) and "Confirmed: With 95% confidence" in said


@pytest.mark.slow
@pytest.mark.parametrize("lie", LIES)
def test_a_card_that_claims_more_fails_the_audit(lie, capsys):
    shutil.copytree(ROOT / "saved_models/mnist_certified", "out")
    edit_card("out", LIES[lie])
    assert "claims more than holds" in refusal(audit.main, ["out", *ZOO], capsys)


def test_another_code_fails_the_audit(capsys):
    from nib_tfp.storage import cards

    shutil.copytree(ROOT / "saved_models/mnist_certified", "out")
    shutil.copy(ROOT / "saved_models/mnist_tiny.nib", "out/model.nib")
    assert "does not match" in refusal(audit.main, ["out", *ZOO], capsys)
    edit_card(
        "out", lambda card: card["files"].update({"model.nib": cards._checksum(ROOT / "saved_models/mnist_tiny.nib")})
    )
    assert "does not answer as the exported model" in refusal(audit.main, ["out", *ZOO], capsys)
