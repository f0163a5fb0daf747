"""Telling trained weights from fresh ones, and what a file keeps of a noisy layer."""

import keras
import numpy as np
import pytest
from keras import layers
from support import as_numpy, blobs, chain, dense_net, normal

import nib_tfp
from nib_tfp.layers import NoisyDense

X, Y = blobs()


def fitted(model, epochs=3, rate=0.01):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(X, Y, epochs=epochs, verbose=0)
    return model


def starts(model, **options):
    return [row.origin for row in nib_tfp.report(nib_tfp.bottleneck(model, **options)).layers]


def without_biases():
    return chain(layers.Dense(8, "relu", False, name="hidden"), layers.Dense(3, "softmax", False, name="head"))


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_trained_network_without_biases_keeps_its_predictions(reloaded, tmp_path):
    model = without_biases()
    assert starts(model) == ["fresh", "fresh"]
    fitted(model, epochs=1, rate=0.001).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras") if reloaded else model
    np.testing.assert_allclose(as_numpy(nib_tfp.bottleneck(model)(X)), as_numpy(model(X)), atol=1e-6)
    assert "trained" in str(nib_tfp.report(nib_tfp.bottleneck(model))).splitlines()[1]
    assert starts(chain(model.layers[0], layers.Dense(2))) == ["trained", "fresh"]


def test_pretrained_takes_layer_names():
    model = fitted(dense_net())
    assert starts(model, pretrained=["hidden"]) == starts(model, pretrained="hidden") == ["declared", "fresh"]
    model.layers[0].trainable = False
    assert nib_tfp.report(nib_tfp.bottleneck(model, pretrained=["hidden"])).guaranteed
    assert not nib_tfp.report(nib_tfp.bottleneck(model, pretrained=["head"])).guaranteed
    with pytest.raises(ValueError, match=r"hiden.*hidden"):
        nib_tfp.bottleneck(model, pretrained=["hiden"])


@pytest.mark.parametrize(("units", "stored"), [(1, 2), (3, 6), (12, 14)])
def test_a_head_whose_bias_was_set_by_hand_is_fresh_and_keeps_it(units, stored):
    model, bias = dense_net(outputs=units, activation=None), -4.321 + normal(units)
    model.layers[-1].bias.assign(bias)
    noisy = nib_tfp.bottleneck(model)
    summary = nib_tfp.report(noisy)
    assert [row.origin for row in summary.layers] == ["fresh", "fresh"] and summary.guaranteed
    assert summary.stored_bits == 32 * stored
    np.testing.assert_allclose(as_numpy(noisy(0 * X))[0], bias, atol=1e-6)


def test_embeddings_from_an_initializer_count_as_trained():
    table = layers.Embedding(9, 4, keras.initializers.Constant(normal(9, 4)))
    noisy = nib_tfp.bottleneck(keras.Sequential([keras.Input((1,), dtype="int32"), table]))
    np.testing.assert_allclose(as_numpy(noisy(np.arange(9)[:, None]))[:, 0], normal(9, 4))


def reloaded(model, make, form, folder):
    if form == "weights":
        model.save_weights(folder / "model.weights.h5")
        (other := make()).load_weights(folder / "model.weights.h5")
        return other
    if form == "export":
        nib_tfp.export(model, folder / "model")
        np.testing.assert_allclose(keras.models.load_model(folder / "model")(X), model(X), atol=1e-5)
        return nib_tfp.load(folder / "model")
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


FORMS = ["keras", "weights", pytest.param("export", marks=pytest.mark.tensorflow)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_lora_survives_saving(form, tmp_path):
    def make():
        model = dense_net()
        model.layers[0].enable_lora(2)
        return nib_tfp.bottleneck(model, bits=2)

    model = fitted(make(), rate=0.3)
    other = reloaded(model, make, form, tmp_path)
    np.testing.assert_allclose(as_numpy(other(X)), as_numpy(model(X)), atol=1e-6)
    np.testing.assert_allclose(*(nib_tfp.predict(each, X, 2, seed=0).mean for each in (other, model)), atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("epochs", "share"), [(0, 1 / 16), (1, 9 / 16), (3, 1)])
def test_a_warm_up_goes_on_from_where_it_was_saved(form, epochs, share, tmp_path):
    def make():
        return chain(NoisyDense(3, noise_scale=0.5, warmup_steps=16))

    model = make()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(X, X[:, :3], epochs=epochs, verbose=0)
    outputs = as_numpy(reloaded(model, make, form, tmp_path)(np.zeros((20_000, 4), "float32"), training=True))
    assert outputs.std() == pytest.approx(0.5 * share, rel=0.02)


@pytest.mark.parametrize(
    "make", [dense_net, lambda: nib_tfp.VAE(chain(layers.Dense(2)), chain(layers.Dense(4), shape=(1,)))]
)
def test_half_precision_keeps_its_loss_scaling(make):
    keras.config.set_dtype_policy("mixed_float16")
    model = make()
    keras.config.set_dtype_policy("float32")
    noisy = nib_tfp.bottleneck(model)
    noisy.compile("adam")
    assert isinstance(noisy.optimizer, keras.optimizers.LossScaleOptimizer)
    noisy.compile("adam", auto_scale_loss=False)
    assert isinstance(noisy.optimizer, keras.optimizers.Adam)


def test_a_policy_that_is_set_later_does_not_reach_the_copy():
    model = fitted(dense_net())
    keras.config.set_dtype_policy("mixed_float16")
    np.testing.assert_allclose(as_numpy(nib_tfp.bottleneck(model)(X)), as_numpy(model(X)), atol=1e-6)


@pytest.mark.parametrize("make", [lambda: nib_tfp.bottleneck(dense_net()), lambda: chain(NoisyDense(3))])
def test_quantizing_names_strip_and_harms_nothing(make):
    expected = as_numpy((model := make())(X))
    with pytest.raises(ValueError, match="strip"):
        model.quantize("int8")
    np.testing.assert_array_equal(as_numpy(model(X)), expected)
    (plain := nib_tfp.strip(model)).quantize("int8")
    np.testing.assert_allclose(as_numpy(plain(X)), expected, atol=0.05)
