import keras
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as peer
from support import as_numpy, blobs, dense_net, normal

import nib_tfp
from nib_tfp import metrics
from nib_tfp.layers import NoisyDense


def test_a_linear_model_has_the_closed_form_moments():
    model, x = (
        keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5), NoisyDense(2, noise_scale=0.2)]),
        normal(4, 3),
    )
    prediction = nib_tfp.predict(model, x, draws=600, seed=1)
    variance = 0.2**2 * (np.sum(x**2, 1, keepdims=True) + 1) * np.ones(2)
    np.testing.assert_allclose(prediction.variance, variance, rtol=0.2)
    assert np.all(np.abs(prediction.mean - as_numpy(model(x))) < 4 * np.sqrt(variance / 600))


@pytest.mark.slow
def test_one_draw_is_one_function_whatever_the_batches():
    model, x = nib_tfp.bottleneck(dense_net()), np.repeat(normal(1, 4), 10, axis=0)
    whole, parts = (nib_tfp.predict(model, x, 3, seed=4, batch_size=size).mean for size in (10, 3))
    np.testing.assert_allclose(parts, np.repeat(whole[:1], 10, axis=0), atol=1e-6)
    assert not np.allclose(whole, nib_tfp.predict(model, x, 3).mean)


@pytest.mark.parametrize("units", [1, 3])
@pytest.mark.slow
def test_logits_and_probabilities_give_the_same_uncertainty_and_the_same_average(units):
    x, found = normal(6, 4), []
    loss = keras.losses.BinaryCrossentropy if units == 1 else keras.losses.SparseCategoricalCrossentropy
    for activation in (None, "sigmoid" if units == 1 else "softmax"):
        keras.utils.set_random_seed(0)
        model = nib_tfp.bottleneck(dense_net(outputs=units, activation=activation), 0.5)
        model.compile("adam", loss(from_logits=activation is None))
        found.append(nib_tfp.predict(model, x, draws=3, seed=0))
        average = as_numpy(nib_tfp.strip(model, draws=3, seed=0)(x))
        squash = special.expit if units == 1 else lambda logits: special.softmax(logits, axis=1)
        np.testing.assert_allclose(average if activation else squash(average), found[-1].mean, atol=1e-5)
    np.testing.assert_allclose(found[0].mutual_information, found[1].mutual_information, atol=1e-5)
    table = found[0].mean if units > 1 else np.hstack([found[0].mean, 1 - found[0].mean])
    np.testing.assert_allclose(found[0].entropy, stats.entropy(table, axis=1), atol=1e-5)
    assert np.all((found[0].mutual_information > 0) & (found[0].mutual_information < found[0].entropy))


@pytest.mark.slow
def test_intervals_cover_after_a_plain_fit_and_survive_saving(tmp_path):
    x = normal(2600, 4)
    y = 40 + 5 * np.sin(x[:, 0]) + 2 * normal(2600, seed=1)
    model = nib_tfp.bottleneck(dense_net(outputs=1, activation=None))
    model.compile(keras.optimizers.Adam(0.003), "mse")
    model.fit(x[:600], y[:600], epochs=20, verbose=0, validation_split=0.5)
    model.save(tmp_path / "model.keras")
    lower, upper = nib_tfp.predict(keras.saving.load_model(tmp_path / "model.keras"), x[600:], 8).interval(0.9)
    assert 0.85 < np.mean((lower[:, 0] < y[600:]) & (y[600:] < upper[:, 0])) < 0.95


def test_several_outputs_keep_their_names_and_kinds():
    inputs = keras.Input((4,))
    model = keras.Model(inputs, {"size": keras.layers.Dense(1)(inputs), "class": dense_net()(inputs)})
    predictions = nib_tfp.predict(nib_tfp.bottleneck(model), normal(5, 4), 2)
    assert predictions["class"].entropy.shape == (5,)
    with pytest.raises(ValueError, match="calibrate"):
        predictions["size"].interval()
    with pytest.raises(ValueError, match="outputs="):
        _ = predictions["size"].entropy


@pytest.mark.tensorflow
def test_a_data_set_is_read_once():
    import tensorflow as tf

    (x, y), model, reads = blobs(20), nib_tfp.bottleneck(dense_net()), []

    def source():
        reads.append(1)
        yield from ((x[i : i + 8], y[i : i + 8]) for i in range(0, 20, 8))

    data = tf.data.Dataset.from_generator(
        source, output_signature=(tf.TensorSpec((None, 4)), tf.TensorSpec(None, "int64"))
    )
    np.testing.assert_allclose(
        nib_tfp.predict(model, data, seed=0).mean, nib_tfp.predict(model, x, seed=0).mean, atol=1e-6
    )
    assert len(reads) == 1
    with pytest.raises(ValueError, match="repeat"):
        nib_tfp.predict(model, tf.data.Dataset.from_tensors(x).repeat())


def test_metrics_against_scikit_learn():
    probabilities, labels = special.softmax(2 * normal(500, 3), axis=1).astype("float64"), blobs(500)[1]
    probabilities /= probabilities.sum(1, keepdims=True)
    for form in (labels, labels[:, None], np.eye(3)[labels]):
        assert metrics.negative_log_likelihood(form, probabilities) == pytest.approx(
            peer.log_loss(labels, probabilities)
        )
        assert metrics.brier_score(form, probabilities) == pytest.approx(peer.brier_score_loss(labels, probabilities))
    assert metrics.calibration_error([1, 1, 0, 0], [0.9, 0.9, 0.9, 0.4]) == pytest.approx((3 * (0.9 - 2 / 3) + 0.4) / 4)
    with pytest.raises(ValueError, match="probabilities"):
        metrics.accuracy(labels, normal(500, 3))


@pytest.mark.parametrize("first", [keras.layers.Identity, lambda: nib_tfp.layers.ActivationBottleneck(1)])
def test_the_default_batch_size_does_not_change_what_a_seed_gives(first):
    model, x = keras.Sequential([keras.Input((4,)), first(), nib_tfp.layers.NoisyDense(3)]), normal(600, 4)
    by_default, in_parts = (nib_tfp.predict(model, x, 2, seed=0, batch_size=size).mean for size in (None, 512))
    np.testing.assert_allclose(by_default, in_parts, atol=1e-5)


@pytest.mark.parametrize("nest", [list, lambda outputs: dict(zip("za", outputs, strict=True))])
def test_stated_outputs_go_by_name(nest):
    inputs = keras.Input((4,))
    outputs = nest([keras.layers.Dense(3, name="z")(inputs), keras.layers.Dense(1, name="a")(inputs)])
    model = nib_tfp.bottleneck(keras.Model(inputs, outputs))
    found = nib_tfp.predict(model, normal(2, 4), 2, outputs={"z": "logits", "a": "values"})
    z, a = found if nest is list else (found["z"], found["a"])
    assert (z.kind, a.kind) == ("logits", "values")
    with pytest.raises(ValueError, match="must name each"):
        nib_tfp.predict(model, normal(2, 4), 2, outputs={"z": "logits"})


@pytest.mark.parametrize("settings", [{"groups": 2}, {"data_format": "channels_first"}])
def test_convolutions_that_keras_runs_in_xla(settings):
    layers = [keras.Input((4, 4, 4)), keras.layers.Conv2D(2, 2, **settings), keras.layers.Flatten()]
    model, x = nib_tfp.bottleneck(keras.Sequential([*layers, keras.layers.Dense(1)]), bits=12), normal(8, 4, 4, 4)
    model.compile("sgd", "mse")
    model.fit(x, normal(8, 1), verbose=0)
    np.testing.assert_allclose(nib_tfp.predict(model, x, 2).mean, as_numpy(nib_tfp.strip(model)(x)), atol=0.01)
    assert nib_tfp.report(model).guaranteed
