"""What users saved with a release opens, gives what it gave, and trains on."""

import json
import shutil

import keras
import numpy as np
import pytest
import stored
import tensorflow as tf
from support import ROOT, as_numpy

import nib_tfp

KINDS = ROOT / "tests/format_1/kinds"
EXPECTED = json.loads((KINDS / "expected.json").read_text())


def check(model, name, x=None):
    for key, value in stored.observe(model, x).items():
        np.testing.assert_allclose(value, EXPECTED[name][key], rtol=1e-4, atol=1e-5, err_msg=key)


def check_trains(model, step=stored.train):
    before = [as_numpy(weight) for weight in model.trainable_weights]
    step(model)
    after = [as_numpy(weight) for weight in model.trainable_weights]
    assert all(np.isfinite(weight).all() for weight in after) and not all(map(np.array_equal, before, after))


@pytest.mark.parametrize("name", stored.MODELS)
@pytest.mark.slow
def test_keras_files(name):
    check(model := keras.saving.load_model(KINDS / f"{name}.keras"), name)
    check_trains(model)


@pytest.mark.parametrize("name", stored.MODELS | stored.ONLY_WEIGHTS)
@pytest.mark.slow
def test_weights_files(name):
    model = (stored.MODELS | stored.ONLY_WEIGHTS)[name]()
    model.load_weights(KINDS / f"{name}.weights.h5")
    check(model, name)
    if name in ("capped", *stored.ONLY_WEIGHTS):  # The others train as `.keras` files.
        check_trains(model)


@pytest.mark.slow
def test_what_certified_still_does():
    for name in ("capped", "gaussian", "learned", "total_bits", "deep", "subclassed", "declared", "drop_in"):
        model = keras.saving.load_model(KINDS / f"{name}.keras")
        assert nib_tfp.certify(model, stored.X, stored.Y, draws=24).examples == 24


def test_an_averaged_export():
    served = tf.saved_model.load(str(KINDS / "averaged"))
    for stock in (keras.models.load_model(KINDS / "averaged"), served.serve):
        np.testing.assert_allclose(stock(stored.X), EXPECTED["averaged"]["stock"], atol=1e-5)
    check(model := nib_tfp.load(KINDS / "averaged"), "averaged")
    check_trains(model)


@pytest.mark.parametrize(("name", "y"), [("table_price", [110.0, 130.0, 140.0]), ("table_dear", [0, 1, 1])])
def test_a_table_export(name, y):
    check(model := nib_tfp.load(KINDS / name), name, stored.COLUMNS)
    x = nib_tfp.batches.as_tensors(stored.COLUMNS)
    np.testing.assert_allclose(keras.models.load_model(KINDS / name)(x), EXPECTED[name]["mean_weights"], rtol=1e-4)
    check_trains(model, lambda model: model.fit(x, np.array(y), verbose=0))


def test_a_tuners_checkpoint(tmp_path):
    shutil.copytree(KINDS / "tuner", tmp_path / "tuner")
    check(model := stored.tuner(tmp_path).get_best_models()[0], "tuner")
    check_trains(model)
