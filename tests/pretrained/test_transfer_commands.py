"""From a folder of images or a spreadsheet of texts to predictions, on backbones in local folders."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tiny
from PIL import Image
from support import refusal

import nib_tfp
from train import audit, images, predict, text
from train.jobs import features


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reviews():
    (task := tiny.bert()).backbone.save_to_preset("base")
    task.preprocessor.tokenizer.save_to_preset("base")
    x, y = tiny.texts(400)
    rows = pd.DataFrame({"id": range(400), "Review": x, "Mood": np.where(y, "Bad", "Good")})
    rows.loc[::7, "Mood"] = rows["Mood"].str.lower() + "."
    rows.to_csv("reviews.csv", sep=";", index=False)
    return ["--data", "reviews.csv", "--target", "mood", "--backbone", "base", "--steps", "200", "--output", "out"]


def test_photos_to_a_patch_and_predictions_after_a_stop(tmp_path, monkeypatch, capsys):
    tiny.dino().save_to_preset("base")
    pixels, labels = tiny.images(150)
    for i, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[: 20 - i % 3 * (i > 99)]).save(f"photos/{label}/{i}.png")
    arguments = ["--data", "photos", "--backbone", "base", "--image-size", "16", "--steps", "200", "--size", "120"]
    runner, seen = features._runner, []

    def stopping(*given):
        run = runner(*given)

        def counted(rows):
            seen.append(len(rows))
            if sum(seen) == 112:  # The training images are done.
                raise KeyboardInterrupt
            return run(rows)

        return counted

    monkeypatch.setattr(features, "_runner", stopping)
    monkeypatch.setattr("nib_tfp.loop.CHECKPOINT_SECONDS", 0)
    with pytest.raises(SystemExit):
        images.main([*arguments, "--output", "out"])
    images.main([*arguments, "--output", "out"])
    card = nib_tfp.read_card("out")
    assert sum(seen) < 150 + 32 and card["code"]["bytes"] <= 120 and card["test_accuracy"] > 0.9
    audit.main(["out", "--data", "photos"])
    assert "Pass that as --backbone" in refusal(predict.main, ["out/model.nib", "photos"], capsys)
    predict.main(["out", "photos", "--output", "whole.csv"])
    predict.main(["out/model.nib", "photos", "--backbone", "base", "--output", "bare.csv"])
    whole, bare = pd.read_csv("whole.csv"), pd.read_csv("bare.csv")
    pd.testing.assert_frame_equal(whole[bare.columns], bare, atol=1e-4)
    assert {"set_90", "novelty"} < set(whole) and np.mean(whole["prediction"].astype(str) == whole["name"].str[0]) > 0.9
    stock = keras.models.load_model("out")
    noise = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="uint8")
    Image.fromarray(noise).save("noise.png")
    predict.main(["out", "noise.png"])
    np.testing.assert_allclose(stock(noise[None]), pd.read_csv("predictions.csv").filter(like="p("), atol=1e-3)
    np.testing.assert_allclose(stock(pixels[:5]), stock(pixels[:5] / 255), atol=1e-4)


@pytest.mark.parametrize("gain", [0, 1])
def test_texts_to_predictions_keeping_a_fine_tune_only_if_it_gains(gain, reviews, monkeypatch):
    losses = iter([(np.ones(30), 9), (np.ones(30), 9), (np.full(30, 1 - gain / 2), 9)])
    monkeypatch.setattr("train.jobs.transfer.TransferJob._losses", lambda *_: next(losses))
    text.main([*reviews, "--tune-steps", "8", "--draws", str(4 * gain)])
    card, stock = nib_tfp.read_card("out"), keras.models.load_model("out")
    base = tiny.hub.models.Backbone.from_preset("base").get_weights()
    is_same = all(map(np.array_equal, stock.get_layer("base_base").get_weights(), base))
    assert card["fine_tuned"] == bool(gain) != is_same and len(card["classes"]) == 2
    assert ("kernel" in str(card["capacity"]["unprotected"])) == bool(gain)
    predict.main(["out", "reviews.csv"])
    found = pd.read_csv("predictions.csv")
    assert (
        np.mean(found["prediction"].str[0].str.lower() == found["Mood"].str[0].str.lower()) > 0.9 and "set_90" in found
    )
    served = tf.saved_model.load("out")
    np.testing.assert_allclose(served.serve(tf.constant(found["Review"])), found.filter(like="p("), atol=1e-4)
    audit.main(["out", "--data", "reviews.csv"])  # The scores from cached features are the export's own.


def test_bad_input_names_the_remedy(reviews, capsys):
    assert "no folder" in refusal(text.main, [*reviews, "--backbone", "./missing"], capsys)
    assert "--backbone FOLDER" in refusal(text.main, [*reviews, "--backbone", "no_such_preset"], capsys)
    rows = pd.read_csv("reviews.csv", sep=";")
    rows.assign(Title=rows["Review"]).to_csv("reviews.csv")
    assert "could be in any of" in refusal(text.main, reviews, capsys)
    rows.drop(columns="Review").to_csv("reviews.csv")
    assert "holds texts" in refusal(text.main, reviews, capsys)
