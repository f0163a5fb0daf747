"""`--size` on every training command."""

import argparse
import importlib

import keras
import numpy as np
import pandas as pd
import pytest
from support import ROOT, blobs, refusal

import nib_tfp
from train import predict, table
from train.run import flags

TABLE = ["--data", "rows.csv", "--target", "kind"]
COMMANDS = {
    "mnist_vae": ["--data", "digits.npz", "--width", "16", "--importance-samples", "2"],
    "cifar10_convnet": ["--data", "digits.npz", "--width", "4"],
    "table": ["--data", "rows.csv", "--target", "x0", "--width", "16"],
    "certify": [*TABLE, "--widths", "16"],
    "free_energy": [*TABLE, "--widths", "4"],
    "tune": ["table", *TABLE, "--width", "16", "--trials", "1"],
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs(400)
    rows = pd.DataFrame(100 * x).add_prefix("x").assign(x4=np.where(x[:, 3] > 1, np.nan, 1), town=[*"ab"] * 200)
    rows.assign(kind=np.array([*"pqr"])[y]).to_csv("rows.csv", index=False)
    with np.load(ROOT / "train/data/mnist.npz") as file:
        np.savez("digits.npz", x_train=file["x_train"][:200], y_train=file["y_train"][:200])


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_the_export_is_the_decoded_model_and_the_file_travels_alone(name, tmp_path):
    command = importlib.import_module(f"train.{name}")
    command.main([*COMMANDS[name], "--size", "0.2kB", "--steps", "64", "--output", "out"])
    card, decoded = nib_tfp.read_card("out"), nib_tfp.decompress("out/model.nib")
    assert card["code"]["bytes"] <= card["settings"]["size"] == 200
    for exported, own in zip(keras.models.load_model("out").get_weights(), decoded.get_weights(), strict=True):
        np.testing.assert_array_equal(exported, own)
    (tmp_path / "out/model.nib").rename("alone.nib")
    for source in ("out", "alone.nib"):
        predict.main([source, "rows.csv" if "columns" in card else "digits.npz", "--output", f"{source}.csv"])
    whole, alone = pd.read_csv("out.csv"), pd.read_csv("alone.nib.csv")
    pd.testing.assert_frame_equal(whole[alone.columns], alone)
    calibrated = {"set_90"} if card["classes"] else {"std", "lower_90", "upper_90"}
    assert {*whole} - {*alone} == (set() if name == "mnist_vae" else {"novelty", "far_from_data", *calibrated})
    if name == "certify":
        error = np.mean(pd.read_csv("out.csv").prediction != pd.read_csv("rows.csv").kind)
        assert error < 0.1 < card["certificate"]["error_bound"]


def test_a_size_that_is_too_small_is_refused_before_training(capsys):
    assert "at least" in refusal(table.main, [*TABLE, "--size", "9"], capsys)


def test_sizes_are_read_as_people_write_them():
    texts = {"760": 760, "760B": 760, "2kB": 2000, "4.3 KB": 4300, "1KiB": 1024, "1.5mb": 1_500_000}
    assert {text: flags.size(text) for text in texts} == texts
    for text in ("0", "-2kB", "2 bits", "1,5kB", ""):
        with pytest.raises(argparse.ArgumentTypeError):
            flags.size(text)
