import signal
import time

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import normal, python, refusal, start

import nib_tfp
from nib_command import COMMANDS
from nib_tfp import backend, loop
from train import certify, cifar10_convnet, figures, mnist_vae, predict, table
from train.data.images import load_images

VAE = ["--steps", "50", "--width", "8", "--depth", "1", "--importance-samples", "1"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def digits(tmp_path):
    """A folder of 150 zeros and ones, in two sizes."""
    data = load_images(None, labelled=True, train_size=1000, image_size=None, seed=0).train
    for i in np.flatnonzero(data.y < 2)[:150]:
        (folder := tmp_path / "digits" / ("=zero", "one")[data.y[i]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * data.x[i, ..., 0])).resize((28 + i % 2, 28)).save(folder / f"{i}.png")
    return ["--data", "digits", "--image-size", "12"]


def test_help_and_wrong_flags_import_nothing_slow(tmp_path):
    code = f"import importlib, sys\nfor name in {COMMANDS}:\n"
    code += "    importlib.import_module('train.' + name).parser().format_help()"
    python("-c", code + "\nassert not {'keras', 'tensorflow', 'pandas'} & set(sys.modules)", cwd=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--capacity", "0"], "above 0"),
        (["--capacity", "-1"], "above 0"),
        (["--capacity", "nan"], "above 0"),
        (["--train-size", "5000"], "1900"),
        (["--latent-bits", "1"], "0.685"),
        (["--output", "/proc/none/model"], "cannot be written"),
        (["--output", ".."], "never replaced"),
    ],
)
def test_bad_input_stops_before_training(arguments, message, capsys, monkeypatch):
    monkeypatch.delattr(loop, "fit")
    assert message in refusal(mnist_vae.main, arguments, capsys)


def test_the_vae_repeats_guards_its_export_and_scores_files(digits, capsys, tmp_path):
    cards = []
    for extra in ([], ["--tensorboard", "logs"]):
        mnist_vae.main([*VAE, *digits, *extra])
        cards.append(nib_tfp.read_card("saved_models/vae"))
    assert cards[0]["test_elbo"] == cards[1]["test_elbo"]
    assert b"realized_bits/encoder_1" in next((tmp_path / "logs").iterdir()).read_bytes()
    assert "not a bound" in capsys.readouterr().out
    assert "--overwrite" in refusal(mnist_vae.main, [*VAE, *digits, "--seed", "1"], capsys)
    assert "loss became" in refusal(mnist_vae.main, [*VAE, *digits, "--overwrite", "--learning-rate", "1e30"], capsys)
    assert nib_tfp.read_card("saved_models/vae") == cards[1]
    predict.main(["saved_models/vae", "digits"])
    assert pd.read_csv("predictions.csv")["elbo"].mean() == pytest.approx(cards[1]["exported_test_elbo"], rel=0.2)


@pytest.mark.slow
def test_images_to_predictions_on_two_replicas(digits, two_replicas, monkeypatch):
    monkeypatch.setattr(backend, "all_gpus", lambda: two_replicas)
    cifar10_convnet.main([*digits, "--steps", "75", "--width", "8", "--draws", "2", "--learning-rate", "0.005"])
    predict.main(["saved_models/convnet", "digits", "--draws", "4"])
    rows = pd.read_csv("predictions.csv")
    assert len(rows) == 150 and set(rows["prediction"]) == {"'=zero", "one"}
    assert np.mean(rows["name"].str.split("/").str[0] == rows["prediction"]) > 0.9


def houses(count=500):
    size, town = 100 + 30 * normal(count), np.random.default_rng(1).choice(["Köln", "Bonn", ""], count)
    price = 3000 * size + 9e4 * (town == "Köln") + 1e4 * normal(count, seed=2)
    rows = pd.DataFrame(
        {"Id": [f"h{i}" for i in range(count)], "Size (m²)": size, "Town": town, "Rooms": 3, "Price": price}
    )
    rows.loc[::50, "Size (m²)"] = np.nan
    return rows


@pytest.mark.slow
def test_a_table_to_predictions_in_the_users_units(capsys):
    (rows := houses()).to_csv("houses.csv", index=False, sep=";", decimal=",")
    table.main(
        [
            "--data",
            "houses.csv",
            "--target",
            "price",
            "--ignore",
            "id",
            "--steps",
            "1000",
            "--width",
            "32",
            "--draws",
            "2",
        ]
    )
    card = nib_tfp.read_card("saved_models/houses")
    assert card["test_rmse"] < 0.3 * card["trivial_scores"]["rmse"]
    new = rows.rename(columns=str.upper).iloc[:, ::-1].replace("Bonn", "Ulm").assign(ROOMS=4)
    new.to_csv("new.csv", index=False)
    predict.main(["saved_models/houses", "new.csv"])
    found = pd.read_csv("predictions.csv")
    assert list(found["ID"]) == list(rows["Id"])
    known = (rows["Town"] != "Bonn").to_numpy()
    assert 0.75 < np.mean(rows["Price"].between(found["lower_90"], found["upper_90"])[known]) < 1
    inputs = {"size_m": np.array([[100.0]]), "town": np.array([["Köln"]]), "rooms": np.array([[3.0]])}
    stock = keras.models.load_model("saved_models/houses")
    assert float(stock(nib_tfp.batches.as_tensors(inputs))[0, 0]) == pytest.approx(390_000, rel=0.05)
    assert "input" in refusal(predict.main, ["saved_models/houses", "new.csv", "--output", "new.csv"], capsys)
    assert "--overwrite" in refusal(predict.main, ["saved_models/houses", "new.csv", "--output", "houses.csv"], capsys)


@pytest.mark.slow
def test_certifying_a_table():
    houses(1500).assign(Price=lambda rows: np.where(rows["Price"] > 330_000, "dear", "cheap")).to_csv(
        "houses.csv", index=False
    )
    certify.main(["--data", "houses.csv", "--target", "Price", "--ignore", "Id", "--widths", "16", "--steps", "300"])
    card = nib_tfp.read_card("saved_models/houses_certified")
    assert 1 - card["test_accuracy"] < card["certificate"]["error_bound"] < 0.25
    predict.main(["saved_models/houses_certified", "houses.csv"])
    assert set(pd.read_csv("predictions.csv")["prediction"]) == {"dear", "cheap"}


@pytest.mark.slow
def test_stopped_runs_end_with_the_weights_of_an_unbroken_one(digits, tmp_path, capsys):
    arguments = [*VAE, *digits, "--steps", "12000", "--batch-size", "4", "--prior", "capped", "--output"]
    code = "from train import mnist_vae; from nib_tfp import loop; loop.CHECKPOINT_SECONDS = 0; mnist_vae.main()"
    # A shell's background job inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); " + code

    def saved_at():
        return [file.stat().st_mtime_ns for file in tmp_path.glob(".broken.checkpoints-*/run.npz")]

    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        before, process = saved_at(), start("-c", code, *arguments, "broken", cwd=tmp_path)
        while saved_at() == before:
            assert process.poll() is None, process.communicate()[0]
            time.sleep(0.01)
        if stop == signal.SIGKILL:
            process.send_signal(signal.SIGSTOP)
            assert "Another run" in refusal(mnist_vae.main, [*arguments, "broken"], capsys)
        process.send_signal(stop)
        process.communicate()
        assert process.returncode in (130, -9) and not (tmp_path / "broken").exists()
    weights = []
    for name in ("broken", "whole"):
        mnist_vae.main([*arguments, name])
        weights.append(nib_tfp.load(name).get_weights())
        assert (" 0/12000" in capsys.readouterr().err) == (name == "whole")
    for resumed, unbroken in zip(*weights, strict=True):
        np.testing.assert_array_equal(resumed, unbroken)
    assert not saved_at()


@pytest.mark.slow
def test_figures_write_raw_results_and_resume(tmp_path, monkeypatch):
    from train.plots import bottleneck

    monkeypatch.setattr(bottleneck, "_BITS", (2,))
    figures.main(["8", "table1", "4b", "--steps", "25"])
    assert pd.read_csv("figures/table_1.csv")["bits"].round(2).tolist() == [0.68, 0.65, 0.45, 0.12, 0.01]
    (tmp_path / "figures/figure_4b.png").unlink()
    monkeypatch.delattr(loop, "fit")
    figures.main(["4b", "--steps", "25"])
    assert (tmp_path / "figures/figure_4b.png").exists()
