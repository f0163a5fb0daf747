import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, blobs, dense_net, normal, python, start

import nib_tfp
from models.convnet import build_convnet
from nib_tfp.storage import atomic, cards

FORMAT_1 = ROOT / "tests/format_1"


@pytest.fixture
def earlier(tmp_path):
    return shutil.copytree(FORMAT_1 / "export", tmp_path / "out")


def assert_whole(folder):
    card = cards.read_card(folder)
    assert [cards.verify(folder, card, name) for name in card["files"]]


def test_files_of_format_1_give_their_stored_outputs():
    stored = json.loads((FORMAT_1 / "expected.json").read_text())
    x = np.array(stored["inputs"], "float32")
    for noisy in (nib_tfp.load(FORMAT_1 / "export"), keras.saving.load_model(FORMAT_1 / "model.keras")):
        np.testing.assert_allclose(noisy(x), stored["mean_weights"], atol=1e-4)
        np.testing.assert_allclose(nib_tfp.predict(noisy, x, 4, seed=0).interval(0.9), stored["interval"], atol=1e-3)
        assert nib_tfp.report(noisy).nominal_bits == pytest.approx(stored["nominal_bits"])
    served = tf.saved_model.load(str(FORMAT_1 / "export"))
    for stock in (keras.models.load_model(FORMAT_1 / "export"), served.serve):
        np.testing.assert_allclose(stock(x), stored["mean_weights"], atol=1e-4)


@pytest.mark.slow
def test_an_average_of_draws_exports_and_the_noisy_model_trains_on(tmp_path):
    model, (x, y) = nib_tfp.bottleneck(dense_net()), blobs()
    model.compile("adam", "sparse_categorical_crossentropy")
    nib_tfp.export(model, tmp_path / "out", draws=3)
    stock = keras.models.load_model(tmp_path / "out")
    members = [stock.get_layer(f"draw_{i}")(x) for i in range(3)]
    np.testing.assert_allclose(stock(x), np.mean(members, 0), atol=1e-5)
    assert not np.allclose(members[0], members[1])
    losses = nib_tfp.load(tmp_path / "out").fit(x, y, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("source", ["convnet", "vae"])
def test_signature_and_tensorflow_lite(source, tmp_path):
    folder, output = ROOT / "saved_models/vae_2bit", "reconstruction"
    if source == "convnet":
        folder, output = tmp_path / "out", "outputs"
        nib_tfp.export(nib_tfp.bottleneck(build_convnet((28, 28, 1), 3, 4, "softmax")), folder, draws=2)
    signature = tf.saved_model.load(str(folder)).signatures["serving_default"]
    assert signature.structured_input_signature[1]["images"].shape.as_list() == [None, 28, 28, 1]
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    x = np.abs(normal(3, 28, 28, 1)) % 1
    lite = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner("serving_default")
    np.testing.assert_allclose(lite(images=x)[output], keras.models.load_model(folder)(x), atol=1e-4)


def test_only_our_exports_are_replaced_and_added_files_stay(earlier, tmp_path):
    model = nib_tfp.bottleneck(dense_net())
    (earlier / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        nib_tfp.export(model, earlier)
    with pytest.raises(FileExistsError, match="never replaced"):
        nib_tfp.export(model, tmp_path, overwrite=True)
    nib_tfp.export(model, earlier, overwrite=True)
    assert (earlier / "notes.txt").read_text() == "mine" and nib_tfp.load(earlier).output_shape == (None, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_replacing_works_without_an_atomic_swap(earlier, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    with atomic.replacing(earlier) as staging:
        (staging / "new").touch()
    assert [path.name for path in earlier.parent.rglob("*")] == ["out", "new"]


EXPORT = """
import os, resource, signal, sys, keras, nib_tfp
from nib_tfp.storage import exports
model = nib_tfp.bottleneck(keras.Sequential([keras.Input((300,)), keras.layers.Dense(int(sys.argv[2]))]))
if sys.argv[1] == "kill":
    nib_tfp.storage.cards.write_card = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[1] == "full":  # Writes past this size fail, as on a full disk.
    save = exports.saved_model.write
    exports.saved_model.write = lambda *a: (resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)), save(*a))
nib_tfp.export(model, "out", overwrite=True)
"""


@pytest.mark.slow
def test_a_kill_a_full_disk_and_a_race_leave_a_whole_export(earlier, tmp_path):
    before = cards.read_card(earlier)
    faults = [start("-c", EXPORT, fault, 100, cwd=tmp_path) for fault in ("kill", "full")]
    outputs = [process.communicate()[0] for process in faults]
    assert faults[0].returncode == -9 and "could not be written" in outputs[1]
    assert cards.read_card(earlier) == before
    assert_whole(earlier)
    racers = [start("-c", EXPORT, "race", units, cwd=tmp_path) for units in (7, 8)]
    assert [(process.communicate(), process.returncode)[1] for process in racers] == [0, 0]
    assert_whole(earlier)
    assert nib_tfp.load(earlier).output_shape[1] in (7, 8) and [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("card.json", '{"format": "nib_tfp export", "format_version": 3}', "Upgrade"),
        ("card.json", '{"format": "nib', "damaged"),
        ("noisy.keras", "cut short", "damaged"),
    ],
)
def test_newer_and_damaged_exports(earlier, name, content, message):
    (earlier / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        nib_tfp.load(earlier)


def test_loading_runs_no_code_from_the_files(earlier):
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)]).save(earlier / "noisy.keras")
    cards.write_card(earlier, {})
    with pytest.raises(ValueError, match="Lambda"):
        nib_tfp.load(earlier)


@pytest.mark.slow
def test_importing_is_light(tmp_path):
    slow = "{'tensorflow_probability', 'tensorflow_datasets', 'keras_tuner', 'train', 'models'}"
    python("-c", f"import sys, nib_tfp; assert not {slow} & set(sys.modules)", cwd=tmp_path)


def test_an_average_of_graphs_with_operations_and_lookups_opens_again(tmp_path):
    inner = keras.Input((3,))
    residual = keras.Model(inner, inner + keras.layers.Dense(3)(inner))
    words, numbers = keras.Input((1,), dtype="string", name="words"), keras.Input((3,), name="numbers")
    codes = keras.layers.TextVectorization(vocabulary=["a", "b"], output_mode="multi_hot")(words)
    model = keras.Model(
        [words, numbers], keras.layers.Dense(1)(residual(numbers * 2) + keras.ops.cast(codes, "float32"))
    )
    noisy, x = nib_tfp.bottleneck(model), nib_tfp.batches.as_tensors([np.array([["a"], ["b"]]), normal(2, 3)])
    nib_tfp.export(noisy, tmp_path / "model", draws=3)
    served = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "model")(x), served.serve(x), atol=1e-5)
    expected = nib_tfp.predict(noisy, x, 3, seed=0).mean
    np.testing.assert_allclose(nib_tfp.strip(noisy, 3, seed=0)(x), expected, atol=1e-5)
