"""The same checks for every layer of ours."""

import keras
import numpy as np
import pytest
from keras import layers as stock
from support import as_numpy, normal

import nib_tfp
from nib_tfp import layers
from nib_tfp.graph import structure
from nib_tfp.layers.noise.stochastic import Stochastic

#: A maker of each layer, and the shape of one input.
REGISTRY = {
    "dense": (lambda: layers.NoisyDense(3, "relu", bits=2, seed=1), (4,)),
    "learned": (lambda: layers.NoisyDense(3, scale="learned", train_size=50, seed=1), (4,)),
    "conv": (lambda: layers.NoisyConv2D(2, 3, prior="gaussian", train_size=50, seed=1), (5, 5, 2)),
    "recurrent": (lambda: layers.Noisy(stock.GRU(3), bits=2, seed=1), (3, 2)),
    "latent": (lambda: layers.GaussianLatent(2.0, seed=1), (4,)),
    "activation": (lambda: layers.ActivationBottleneck(2, seed=1), (4,)),
}


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, entry, **kwargs):
        super().__init__(**kwargs)
        self.entry = entry
        self.ours, self.flatten, self.head = REGISTRY[entry][0](), stock.Flatten(), stock.Dense(1)

    def call(self, x):
        return self.head(self.flatten(self.ours(x)))

    def get_config(self):
        return {"entry": self.entry}


def make(entry, style="sequential"):
    maker, shape = REGISTRY[entry]
    x = normal(8, *shape)
    if style == "subclassed":
        return Subclassed(entry), x
    chain = [keras.Input(shape), maker(), stock.Flatten(), stock.Dense(1)]
    if style == "sequential":
        return keras.Sequential(chain), x
    return keras.Model(chain[0], chain[3](chain[2](chain[1](chain[0])))), x


def step_losses(model, x, **compiling):
    """The losses of three steps that leave the weights as they are."""
    model.compile(keras.optimizers.SGD(0.0), "mse", **compiling)
    return model.fit(x, np.ones(len(x)), epochs=3, shuffle=False, verbose=0).history["loss"]


def test_every_public_layer_is_registered():
    assert {type(maker()).__name__ for maker, _ in REGISTRY.values()} == set(layers.__all__)


@pytest.fixture(params=REGISTRY)
def entry(request):
    return request.param


@pytest.mark.parametrize("style", ["sequential", "functional", "subclassed"])
def test_trains_and_round_trips(entry, style, tmp_path):
    model, x = make(entry, style)
    model.compile(keras.optimizers.SGD(0.02), "mse")
    model.fit(x, np.ones(8), epochs=10, verbose=0)
    expected = as_numpy(model(x))
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    loaded, fresh = keras.saving.load_model(tmp_path / "model.keras"), make(entry, style)[0]
    assert not np.allclose(as_numpy(fresh(x)), expected)
    fresh.load_weights(tmp_path / "model.weights.h5")
    for other in (loaded, fresh, nib_tfp.strip(model)):
        np.testing.assert_allclose(as_numpy(other(x)), expected, atol=1e-5)
    assert nib_tfp.report(loaded).nominal_bits == nib_tfp.report(model).nominal_bits
    assert structure.find(loaded, Stochastic)[0].seed == 1


def test_configuration_and_clone(entry):
    model, x = make(entry)
    clone = keras.models.clone_model(model)
    assert clone.layers[0].get_config() == model.layers[0].get_config()
    clone.set_weights(model.get_weights())
    np.testing.assert_allclose(as_numpy(clone(x, training=True)), as_numpy(model(x, training=True)), atol=1e-6)


def test_noise_is_fresh_each_step_and_the_same_with_and_without_xla(entry):
    runs = []
    for xla in (False, True):
        keras.utils.set_random_seed(0)
        runs.append(step_losses(*make(entry), jit_compile=xla))
    assert len(set(runs[0])) == 3
    np.testing.assert_allclose(*runs, rtol=1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.slow
def test_precisions(entry, policy):
    if policy == "float64" and keras.backend.backend() == "jax":
        pytest.skip("JAX has float64 only by a global switch")
    keras.config.set_dtype_policy(policy)
    model, x = make(entry)
    assert keras.backend.standardize_dtype(model.layers[0](x, training=True).dtype) == policy.removeprefix("mixed_")
    assert all(keras.backend.standardize_dtype(loss.dtype) in ("float32", "float64") for loss in model.losses)
    assert np.isfinite(step_losses(model, x)).all()


@pytest.mark.tensorflow
@pytest.mark.slow
def test_two_replicas_draw_different_noise(entry, two_replicas):
    import tensorflow as tf

    strategy = two_replicas
    with strategy.scope():
        model, x = make(entry)
        assert len(set(step_losses(model, x))) == 3
    first, second = tf.function(lambda: strategy.run(lambda: model(tf.constant(x), training=True)))().values
    assert not np.allclose(first, second)


@pytest.mark.tensorflow
def test_export_holds_only_stock_layers(entry, tmp_path):
    model, x = make(entry)
    nib_tfp.export(model, tmp_path / "out")
    assert "nib_tfp" not in (tmp_path / "out/config.json").read_text()
    for loaded in (keras.models.load_model(tmp_path / "out"), nib_tfp.load(tmp_path / "out")):
        np.testing.assert_allclose(loaded(x), model(x), atol=1e-5)
