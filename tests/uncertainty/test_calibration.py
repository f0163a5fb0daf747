"""Intervals, sets and novelty hold, are refused without held-out rows, and stay with their weights."""

import math

import keras
import keras_tuner
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from support import as_numpy, blobs, chain, dense_net, normal

import nib_tfp
from nib_tfp.batches import Batch, Examples
from nib_tfp.storage.exports import Shipment
from nib_tfp.uncertainty import calibration, heldout, verdicts
from nib_tfp.uncertainty.conformal import Scores
from nib_tfp.uncertainty.novelty import Reference
from nib_tfp.uncertainty.state import Calibration


def fitted(model, loss, x, y, epochs=10, rate=0.02, **arguments):
    noisy = nib_tfp.bottleneck(model)
    noisy.compile(keras.optimizers.Adam(rate), loss)
    noisy.fit(x, y, 64, epochs, verbose=0, **arguments)
    return noisy


def hits(prediction, y, coverage=0.9):
    lower, upper = (end.ravel() for end in prediction.interval(coverage))
    return (lower <= y) & (y <= upper)


def overconfident(*head):
    """Returns a classifier with twice the true logits, and data."""
    x, kernel = normal(3000, 4), normal(4, head[0].units, seed=1)
    logits = np.c_[np.zeros((3000, int(head[0].units == 1))), x @ kernel]
    y = np.argmax(logits + np.random.default_rng(2).gumbel(size=logits.shape), 1)
    (model := chain(*head)).layers[0].set_weights([2 * kernel, np.zeros(head[0].units)])
    return nib_tfp.bottleneck(model, bits=8, pretrained=True), x, y


@pytest.mark.parametrize("rows", [9, 10, 19, 37, 500])
def test_a_limit_is_the_conformal_order_statistic(rows):
    values = normal(rows, 2)
    scores = Scores.of(values, np.ones_like(values), rows)
    for coverage in (0.5, 0.8, 0.9):
        assert np.array_equal(scores.limit(coverage), np.sort(values, 0)[math.ceil((rows + 1) * coverage - 1e-9) - 1])
    assert np.all(scores.limit(0.683) >= np.sort(values, 0)[math.ceil((rows + 1) * 0.683) - 1])
    with pytest.raises(ValueError, match=f"999 held-out rows, and this model has {rows}"):
        scores.limit(0.999)


def test_a_sorted_stream_is_sampled_to_its_end():
    class Sorted(keras.utils.PyDataset):
        num_batches = 100

        def __getitem__(self, index):
            return np.zeros((100, 1)), np.full(100, index)

    (sample,) = Examples(Sorted()).drawn()
    assert len(sample.y) == 2048 and sample.y.mean() == pytest.approx(49.5, abs=2)


def test_each_number_of_draws_has_its_own_calibration():
    model, x = nib_tfp.bottleneck(chain(layers.Dense(1, kernel_initializer="zeros")), bits=0.3), normal(2000, 4)
    nib_tfp.calibrate(model, x[:1000], (y := 0.2 * normal(2000, seed=1))[:1000])
    widths = {}
    for draws in (1, 5, 32):
        found = [nib_tfp.predict(model, x[1000:], draws, seed) for seed in range(40)]
        assert 0.86 < np.mean([hits(prediction, y[1000:]) for prediction in found]) < 0.95
        widths[draws] = np.ptp(found[0].interval(), axis=0).mean()
    assert widths[1] > 2 * widths[32]


@pytest.mark.slow
def test_without_held_out_rows_an_overfitted_model_refuses():
    x = normal(1100, 50)
    y = x @ normal(50, seed=1) + normal(1100, seed=2)
    model = fitted(dense_net(50, 1, None), "mse", x[:100], y[:100], 30)
    with pytest.raises(ValueError, match=r"not trained on.*validation data.*calibrate"):
        nib_tfp.predict(model, x[100:]).interval()
    assert np.mean(nib_tfp.predict(model, 3 * x[100:]).novelty > 1) > 0.99
    with pytest.raises(ValueError, match="had seen these"):
        nib_tfp.calibrate(model, x[:100], y[:100])
    model.fit(x[:100], y[:100], 64, validation_data=(x[:100], y[:100]), verbose=0)
    with pytest.raises(ValueError, match="had seen these"):
        nib_tfp.predict(model, x[100:]).interval()
    nib_tfp.calibrate(model, x[100:600], y[100:600])
    nib_tfp.calibrate(model, x[:100], held_out=False)
    assert 0.85 < hits(nib_tfp.predict(model, x[600:]), y[600:]).mean() < 0.95
    for other, rows, targets, message in (
        (nib_tfp.bottleneck(model), x[:100], y[:100], "had seen these"),
        (model, x[600:], y[600:] * np.nan, "all NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            nib_tfp.calibrate(other, rows, targets)


def test_equal_rows_that_chance_explains_count_as_held_out():
    model, x = dense_net(), np.random.default_rng(0).integers(3, size=(400, 4)).astype("float32")
    nib_tfp.accounting.seen.remember_training(model, [Batch(x[:300])])
    assert heldout.Rows.of(model, [], [Batch(x[300:])]).scoring


@pytest.mark.slow
def test_the_width_follows_the_noise_of_prices(monkeypatch):
    x, judged, judge = normal(6000, 4), [], verdicts.of
    y = np.round(150_000 * np.exp(0.4 * x[:, 0] + 0.12 * normal(6000, seed=1)))
    monkeypatch.setattr(verdicts, "of", lambda model, parts, logs: judged.extend(parts) or judge(model, parts, logs))
    model = fitted(dense_net(4, 1, None), "mse", x[:2000], y[:2000], validation_split=0.4)
    scored = nib_tfp.accounting.kept.current(model).scoring[0].x
    assert len(scored) == 400 and judged and not {*map(tuple, judged[0].x)} & {*map(tuple, scored)}
    prediction = nib_tfp.predict(model, x[2000:])
    ordered = hits(prediction, y[2000:])[np.argsort(prediction.mean[:, 0])]
    assert 0.82 < ordered[-400:].mean() < 0.96 and 0.84 < ordered[:800].mean() < 0.96


@pytest.mark.slow
def test_intervals_widen_in_a_gap_and_beyond_the_data():
    random = np.random.default_rng(0)
    x = (random.uniform(1, 4, 256) * random.choice([-1, 1], 256))[:, None].astype("float32")
    model = fitted(
        dense_net(1, 1, None),
        "mse",
        x,
        2 * x[:, 0] ** 2 + 2 + normal(256),
        40,
        validation_split=0.3,
        validation_freq=10,
    )
    prediction = nib_tfp.predict(model, np.r_[[[0], [8]], x].astype("float32"))
    widths = np.ptp(prediction.interval(), axis=0)[:, 0]
    assert widths[:2].min() > 1.5 * np.median(widths[2:]) and prediction.novelty[:2].min() > 1


@pytest.mark.slow
def test_checkpoints_the_tuner_and_exports_keep_their_intervals(tmp_path):
    def build():
        (model := chain(layers.Dense(1))).compile(keras.optimizers.Adam(0.05), "mse")
        return model

    x, path = normal(2000, 4), tmp_path / "checkpoint.keras"
    y, hypermodel = 3 * x[:, 0] + normal(2000, seed=1), nib_tfp.tuning.CapacityHyperModel(build, 2, 4)
    tuner = keras_tuner.RandomSearch(hypermodel, "val_loss", 1, directory=tmp_path)
    checkpoint = keras.callbacks.ModelCheckpoint(path)
    tuner.search(x[:1000], y[:1000], epochs=2, validation_split=0.5, callbacks=[checkpoint], verbose=0)
    nib_tfp.export(best := tuner.get_best_models()[0], tmp_path / "export")
    for model in (best, keras.saving.load_model(path), nib_tfp.load(tmp_path / "export")):
        prediction = nib_tfp.predict(model, x[1000:])
        assert 0.85 < hits(prediction, y[1000:]).mean() < 0.95 and np.mean(prediction.novelty > 1) < 0.04
        assert "held-out scores" in str(nib_tfp.report(model))
    nib_tfp.set_capacity(best, 1)
    assert not nib_tfp.report(best).calibration
    with pytest.raises(ValueError, match="calibrate"):
        _ = nib_tfp.predict(best, x).novelty


@pytest.mark.parametrize(
    "head",
    [
        lambda: [layers.Dense(3, "softmax")],
        pytest.param(lambda: [layers.Dense(1), layers.Activation("sigmoid")], marks=pytest.mark.slow),
        pytest.param(lambda: [layers.Dense(3), layers.Identity(), layers.Softmax()], marks=pytest.mark.slow),
    ],
)
def test_a_temperature_undoes_overconfidence_and_sets_hold(head):
    model, x, y = overconfident(*head())
    before = nib_tfp.predict(model, x[2000:], seed=0)
    nib_tfp.calibrate(model, x[:2000], y[:2000])
    assert calibration.of(model).answer(32, 0).temperature == pytest.approx(2, rel=0.12)
    after = nib_tfp.predict(model, x[2000:], seed=0)
    assert nib_tfp.metrics.accuracy(y[2000:], after.mean) == nib_tfp.metrics.accuracy(y[2000:], before.mean)
    np.testing.assert_allclose(after.mutual_information, before.mutual_information, atol=1e-5)
    for coverage in (0.8, 0.95):
        assert after.sets(coverage)[np.arange(1000), y[2000:]].mean() == pytest.approx(coverage, abs=0.04)
    stock = Shipment.of(model).stock
    np.testing.assert_allclose(stock(x[2000:]), after.mean, atol=0.01)
    assert (stock.name == model.name) == (len(model.layers) < 3)
    assert nib_tfp.compress(model, pretrained=True, size=30).model.name == model.name  # No temperature around it.
    # One draw is what a capacity covers, and the mean weights are what Keras' own `predict` uses.
    assert calibration.of(model).answer(1, 0).temperature == 1
    np.testing.assert_allclose(nib_tfp.strip(model)(x), as_numpy(model(x)), atol=1e-5)


def test_a_set_of_labels_holds_all_true_ones():
    model, x = nib_tfp.bottleneck(chain(layers.Dense(3, "sigmoid")), bits=4), normal(2000, 4)
    y = np.random.default_rng(1).random((2000, 3)) < as_numpy(model(x))
    nib_tfp.calibrate(model, x[:1000], y[:1000])
    sets = nib_tfp.predict(model, x[1000:]).sets(0.8)
    assert np.all(sets >= y[1000:], axis=1).mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.slow
def test_novelty_finds_digits_of_other_classes():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(np.flatnonzero(y < 5))
    rows, others = order[:600], np.r_[order[600:], np.flatnonzero(y >= 5)]
    network = dense_net(64, 5, width=64)
    model = fitted(network, "sparse_categorical_crossentropy", x[rows] / 16, y[rows], validation_split=0.3)
    novelty, is_new = nib_tfp.predict(model, x[others] / 16).novelty, y[others] >= 5
    assert roc_auc_score(is_new, novelty) > 0.93 and np.mean(novelty[~is_new] > 1) < 0.04
    assert nib_tfp.predict(model, x[rows]).novelty.min() > 1  # Pixels that were not scaled.


def test_novelty_is_the_mahalanobis_distance_and_its_size_does_not_grow():
    rows = normal(9000, 6) @ normal(6, 6, seed=1)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    few, many = (Reference.of({"0": rows[:count]}, {"0": rows[-500:]}) for count in (500, 8000))
    covariance = np.cov(rows[:8000].T)
    centred, precision = (
        rows[-50:] - rows[:8000].mean(0),
        np.linalg.inv(covariance + np.eye(6) * np.trace(covariance) / 600),
    )
    np.testing.assert_allclose(
        many.clouds["0"].place(rows[-50:])[1], np.sum(centred @ precision * centred, 1), rtol=0.01
    )
    assert len(Calibration(reference=many).pack()) < 1.1 * len(Calibration(reference=few).pack())
    assert np.mean(many.place({"0": rows[8000:8500]}).novelty > 1) < 0.03


@pytest.mark.slow
def test_novelty_in_every_style_of_model():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = layers.Dense(8, "relu"), layers.Dense(3)

        def call(self, x):
            return self.last(self.first(x))

    x, own = blobs()[0], Own()
    own(x)
    steps = [layers.Reshape((2, 2)), layers.Conv1D(4, 1), layers.Bidirectional(layers.GRU(3)), layers.Dense(3)]
    for plain in (own, chain(*steps)):
        nib_tfp.calibrate(model := nib_tfp.bottleneck(plain), x, held_out=False)
        assert len(calibration.of(model).reference.clouds) == len(plain.layers) - (plain is not own)
        novelty = nib_tfp.predict(model, np.r_[x, x + 30], 1).novelty
        assert np.mean(novelty[:256] > 1) < 0.03 and novelty[256:].min() > 1
