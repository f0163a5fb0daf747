"""Bits that `fit` learns: under a price, or as shares of a total."""

import math

import keras
import numpy as np
import pytest
from support import as_numpy, chain, dense_net, normal

import nib_tfp
from nib_tfp.layers.noisy import noisy_weights

X = normal(128, 4)
LABELS = (X[:, 0] > 0).astype("int32")
TERMS = [{"price": 0.05}, {"total_bits": 2500}]


def classifier(**terms):
    model = nib_tfp.bottleneck(dense_net(width=128), seed=0, **terms)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def fitted(model, epochs=3, **options):
    model.fit(X, LABELS, epochs=epochs, verbose=0, **options)
    return model


def bits(model):
    return np.array([weight.nominal_bits / weight.size for weight in noisy_weights(model)])


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_step_on_useless_weights_is_the_prices_gradient(outputs):
    """With inputs of 0 a kernel earns nothing, so SGD lowers ln b by the rate times d(price ln 2 K b / N) / d ln b."""
    model = nib_tfp.bottleneck(chain(keras.layers.Dense(outputs, use_bias=False)), price=0.5, output_scale=False)
    model.compile(keras.optimizers.SGD(0.01), "mse")
    model.fit(np.zeros((8, 4)), np.full((8, outputs), 3.0), batch_size=8, verbose=0)
    per_nat = 2 * 9 / outputs
    assert np.log(4 / bits(model)) == pytest.approx(0.01 * per_nat * 0.5 * math.log(2) * 4 * outputs * 4 / 8, rel=1e-3)


@pytest.mark.slow
def test_bits_settle_where_the_free_energy_of_a_linear_model_is_least():
    """The error is that of the labels plus the noise's, 2·4⁻ᵇ, while the cap leaves the means alone."""
    x = normal(512, 4)
    y = 0.3 * x[:, :1] + 0.5 * normal(512, 1, seed=1)
    stream = ((x, y) for _ in range(1499))
    model = nib_tfp.bottleneck(
        chain(keras.layers.Dense(1, use_bias=False)), price=1, output_scale=False, train_size=512
    )
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 1500)), "mse")
    model.fit(stream, shuffle=False, verbose=0)
    grid, residual = np.linspace(1, 8, 701), np.linalg.lstsq(x, y)[1][0] / 512
    energy = np.log(residual + 0.5 * np.mean(np.sum(x**2, 1)) * 4**-grid) / 2 + math.log(2) * 4 * grid / 512
    assert bits(model) == pytest.approx(grid[energy.argmin()], abs=0.25)


def test_a_report_says_that_fit_will_learn_the_total_and_the_history_has_the_price():
    model = classifier()
    assert "will learn" in str(nib_tfp.report(model))
    prices = model.fit(X, LABELS, epochs=30, validation_data=(X, LABELS), verbose=0).history["price"]
    assert prices[0] == 0.05 and prices[-1] == pytest.approx(0.01)
    assert "will learn" not in str(nib_tfp.report(model))


def test_a_huge_total_stays_a_cap():
    summary = nib_tfp.report(classifier(total_bits=1e7))
    assert summary.guaranteed and summary.nominal_bits == pytest.approx(64 * summary.parameters + summary.stored_bits)
    with pytest.raises(ValueError, match=r"Choose from: \w+, hidden, head$"):
        classifier(bits={"other": 1}, price=0.1)


def test_the_price_is_not_in_the_validation_loss_and_gives_no_guarantee():
    model = classifier(price=5)
    history = model.fit(X, LABELS, epochs=3, validation_data=(X, LABELS), verbose=0).history
    nll = -np.log(as_numpy(model(X))[np.arange(len(X)), LABELS]).mean()
    assert (history["val_loss"][-1], model.evaluate(X, LABELS, verbose=0)) == pytest.approx((nll, nll), rel=1e-4)
    summary = nib_tfp.report(model)
    assert bits(model).max() < 1 and summary.learned and not summary.guaranteed and not summary.unprotected
    assert "Description length" in str(summary)
    widths = [bar.get_width() for bar in summary.plot().axes[0].containers[0]]
    assert widths == pytest.approx([row.nominal_bits for row in summary.layers])


def test_a_total_is_a_cap_at_every_step_with_the_shares_counted():
    model, totals = classifier(total_bits=2500), []
    before = bits(model)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: totals.append(nib_tfp.report(model).nominal_bits)
    )
    summary = nib_tfp.report(fitted(model, 2, callbacks=[watch] * (keras.backend.backend() == "tensorflow")))
    assert all(2499 < total <= 2500 for total in [*totals, summary.nominal_bits]) and summary.guaranteed
    assert summary.stored_bits == nib_tfp.report(classifier()).stored_bits + 32 * 4
    assert np.abs(np.log(bits(model) / before)).max() > 0.02
    assert all(weight.power <= weight.prior_scale**2 * 1.0001 for weight in noisy_weights(model))
    # A part's share depends on the data, so it is no cap.
    assert not nib_tfp.report(model.layers[0]).guaranteed


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.slow
def test_bits_stay_fixed_outside_fit_and_once_set(terms):
    model = fitted(classifier(**terms))
    learned = bits(model)
    model.train_on_batch(X, LABELS)
    np.testing.assert_array_equal(bits(model), learned)
    other = fitted(classifier(**terms), 1)
    for each in (model, other):
        nib_tfp.set_capacity(each, 0.5)
    assert bits(fitted(model)) == pytest.approx(0.5) and nib_tfp.report(model).guaranteed
    # Nothing of what was learned is left in the scales.
    assert [w.prior_scale for w in noisy_weights(model)] == [w.prior_scale for w in noisy_weights(other)]


@pytest.mark.slow
def test_the_unit_of_sample_weights_does_not_change_the_price():
    model = nib_tfp.bottleneck(chain(keras.layers.Dense(1, "sigmoid", use_bias=False)), price=0.5, output_scale=False)
    model.compile(keras.optimizers.SGD(0.001), "binary_crossentropy")
    model.fit(np.zeros((8, 4)), np.ones((8, 1)), sample_weight=np.full(8, 100.0), verbose=0)
    assert np.log(4 / bits(model)) == pytest.approx(0.1 * 0.5 * math.log(2) * 4 * 4 / 8, rel=1e-3)


@pytest.mark.slow
def test_named_layers_stay_fixed_under_a_price():
    plain = dense_net()
    model = nib_tfp.bottleneck(plain, {plain.layers[0].name: 2}, price=5)
    model.compile("adam", "sparse_categorical_crossentropy")
    found = bits(fitted(model))
    assert found[:2] == pytest.approx(2) and found[2:].max() < 1


def test_bits_stay_fixed_if_the_rows_are_unknown():
    model = classifier(price=5)
    before = bits(model)
    with pytest.warns(UserWarning, match="train_size"):
        model.fit(((X, LABELS) for _ in range(3)), shuffle=False, verbose=0)
    assert bits(model) == pytest.approx(before) and nib_tfp.report(model).guaranteed


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.slow
def test_files_keep_the_bits_and_where_they_came_from(terms, tmp_path):
    model = fitted(classifier(**terms))
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(as_numpy(loaded(X)), as_numpy(model(X)))
    assert nib_tfp.report(loaded) == nib_tfp.report(model) and (bits(fitted(loaded)) != bits(model)).all()
    np.testing.assert_allclose(as_numpy(nib_tfp.strip(model)(X)), as_numpy(model(X)), atol=1e-5)

    fixed = nib_tfp.bottleneck(dense_net(width=128), 2)
    fixed.save_weights(tmp_path / "fixed.weights.h5")
    model.save_weights(tmp_path / "learned.weights.h5")
    fixed.load_weights(tmp_path / "learned.weights.h5")
    assert bits(fixed) == pytest.approx(bits(model)) and not nib_tfp.report(fixed).guaranteed
    other = nib_tfp.bottleneck(dense_net(width=128), **terms)
    other.load_weights(tmp_path / "fixed.weights.h5")
    other.compile("adam", "sparse_categorical_crossentropy")
    assert bits(fitted(other)) == pytest.approx(2)


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.slow
def test_every_kind_of_tensor_gets_a_gradient_from_the_data(terms):
    stock = keras.layers
    layers = [stock.Embedding(40, 16), stock.Conv1D(16, 2), stock.GRU(8), stock.Dense(1)]
    terms = {"price": 1e-9} if "price" in terms else {"total_bits": 4000}
    model = nib_tfp.bottleneck(keras.Sequential([keras.Input((4,), dtype="int32"), *layers]), warmup_steps=0, **terms)
    model.compile("adam", "mse")
    before = bits(model)
    model.fit(np.abs(10 * X).astype("int32") % 40, X[:, 0], epochs=2, verbose=0)
    assert np.abs(np.log(bits(model) / before)).min() > 1e-4


@pytest.mark.slow
def test_a_vae_learns_its_bits():
    vae = nib_tfp.bottleneck(nib_tfp.VAE(dense_net(4, 4, None), dense_net(2, 4, None)), price=50)
    vae.compile("adam")
    vae.fit((X > 0).astype("float32"), epochs=2, verbose=0)
    assert bits(vae.decoder).max() < 1 and bits(vae.encoder) == pytest.approx(1)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_replicas_pay_the_price_once(two_replicas):
    with two_replicas.scope():
        head = keras.layers.Dense(1, "sigmoid", use_bias=False)
        model = nib_tfp.bottleneck(chain(head), price=0.5, output_scale=False)
        model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
    model.fit(np.zeros((8, 4)), np.ones((8, 1)), batch_size=8, verbose=0)
    assert np.log(4 / bits(model)) == pytest.approx(0.1 * 0.5 * math.log(2) * 4 * 4 / 8, rel=1e-3)


@pytest.mark.tensorflow
def test_the_tuner_can_search_the_price():
    import keras_tuner

    hp = keras_tuner.HyperParameters()
    model = nib_tfp.tuning.CapacityHyperModel(_plain, prices=(0.01, 1)).build(hp)
    assert hp.values == {"price": 0.01} and nib_tfp.report(fitted(model, 1)).learned


def _plain():
    model = dense_net()
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("other", [{"bits": 1}, {"total_bits": 999}, {"prior": "improper"}, {"prior_scale": 1}])
def test_a_price_refuses_other_ways_to_set_the_noise(other):
    with pytest.raises(ValueError, match="`price` sets the noise"):
        nib_tfp.bottleneck(dense_net(), price=0.05, **other)
