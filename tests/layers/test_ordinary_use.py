"""Common Keras idioms and small models, which have to work after conversion as they do before."""

import functools

import keras
import numpy as np
import pytest
import support
from keras import layers
from support import as_numpy, normal

import nib_tfp
from nib_tfp.layers.noise.weight import FRESH
from nib_tfp.layers.noisy import noisy_weights

X = normal(2000, 10)


chain = functools.partial(support.chain, shape=(10,))


def fitted(model, loss, y, **arguments):
    noisy = nib_tfp.bottleneck(model)
    noisy.compile(keras.optimizers.Adam(0.01), loss)
    noisy.fit(X[:1000], y[:1000], 64, 30, verbose=0, **arguments)
    return noisy


@pytest.mark.slow
def test_a_linear_model_reaches_its_targets_and_a_second_fit_starts_from_it():
    y = 2.5 + X[:, 0] + 0.1 * normal(2000, seed=1)
    noisy = fitted(chain(layers.Dense(1)), "mse", y)
    before = as_numpy(noisy(X))
    assert np.sqrt(np.mean((before[1000:, 0] - y[1000:]) ** 2)) < 0.15
    noisy.compile(keras.optimizers.SGD(0.0), "mse")
    noisy.fit(X[:64], 10 * y[:64], verbose=0)
    np.testing.assert_array_equal(as_numpy(noisy(X)), before)


@pytest.mark.parametrize("hidden", [0, 1])
@pytest.mark.slow
def test_a_small_classifier_finds_a_rare_class(hidden):
    y = X[:, 0] > 1.65
    model = chain(*[layers.Dense(32, "relu")] * hidden, layers.Dense(1, "sigmoid"))
    found = as_numpy(fitted(model, "binary_crossentropy", y.astype("float32"))(X))[1000:, 0] > 0.5
    assert np.mean(found == y[1000:]) > 0.965 and found.any()


@pytest.mark.slow
def test_targets_without_weight_do_not_set_the_scale():
    weights = (np.arange(1000) % 2).astype("float32")
    y = np.where(weights > 0, X[:1000, 0], -999)
    model = fitted(chain(layers.Dense(1)), "mse", y, sample_weight=weights, validation_split=0.2)
    lower, upper = nib_tfp.predict(model, X[:9]).interval()
    assert np.all(upper - lower < 1)


def test_a_backbone_called_in_inference_mode_still_trains_under_noise():
    inputs = keras.Input((10,))
    noisy = nib_tfp.bottleneck(keras.Model(inputs, chain(layers.Dense(4))(inputs, training=False)), bits=0.1)
    noisy.compile(keras.optimizers.SGD(0.0), "mse")
    np.testing.assert_array_equal(as_numpy(noisy(X)), as_numpy(noisy(X)))
    first, second = noisy.fit(X[:8], X[:8, :4], epochs=2, shuffle=False, verbose=0).history["loss"]
    assert first != second


def test_adapted_preprocessing_does_not_make_its_neighbours_trained():
    (scaling := layers.Normalization()).adapt(3 + X)
    model = chain(scaling, layers.Dense(4, use_bias=False), layers.BatchNormalization())
    assert {weight.origin for weight in noisy_weights(nib_tfp.bottleneck(model))} == {FRESH}


def test_the_copy_keeps_a_loss_that_no_configuration_holds():
    model, quantile = chain(layers.Dense(1)), 0.9
    model.compile("adam", lambda y, guess: keras.ops.maximum(quantile * (y - guess), (quantile - 1) * (y - guess)))
    assert nib_tfp.bottleneck(model).loss is model.loss


@pytest.mark.slow
def test_a_stateful_network_trains():
    model = keras.Sequential([keras.Input(batch_shape=(4, 5, 2)), layers.SimpleRNN(3, stateful=True), layers.Dense(1)])
    model.compile("adam", "mse")
    history = nib_tfp.bottleneck(model).fit(X[:32].reshape(32, 5, 2), X[:32, 0], 4, verbose=0)
    assert np.isfinite(history.history["loss"]).all()


def test_weights_behind_a_lambda_are_unprotected_or_refused():
    base = chain(layers.Dense(10))
    hidden = layers.Lambda(lambda x: base(x), output_shape=(10,), name="hidden")
    noisy = nib_tfp.bottleneck(chain(hidden, layers.Dense(2, "softmax")))
    assert not nib_tfp.report(noisy).guaranteed
    with pytest.raises(ValueError, match="No noise covers hidden/"):
        nib_tfp.certify(noisy, X, X[:, 0] > 0)
    with pytest.raises(ValueError, match="Lambda layer reads"):
        nib_tfp.bottleneck(chain(base, hidden))


def test_certified_training_refuses_given_starting_values():
    model = chain(layers.Dense(2, "softmax", kernel_initializer=keras.initializers.Constant(normal(10, 2))))
    with pytest.raises(ValueError, match="given values"):
        nib_tfp.train_certified(model, X, X[:, 0] > 0)
