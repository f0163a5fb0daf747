"""`fit` turns XLA on by itself only where that loses nothing."""

import collections

import keras
import numpy as np
import pytest
from scipy import sparse
from support import blobs, dense_net

import nib_tfp
from nib_tfp.backend import kernels, sharing
from nib_tfp.convert.noisy_models import NoisySequential

pytestmark = pytest.mark.tensorflow
X, Y = blobs(64)


def compiled(plain=None, loss="sparse_categorical_crossentropy", **settings):
    model = nib_tfp.bottleneck(plain or dense_net(), seed=0)
    model.compile("adam", loss, **settings)
    return model


@pytest.fixture
def traces(monkeypatch):
    """Whether XLA compiles it, for each training step that is traced."""
    monkeypatch.setattr(sharing, "_graphs", collections.OrderedDict())
    found, step = [], keras.Model.train_step
    monkeypatch.setattr(NoisySequential, "train_step", lambda *args: found.append(kernels._in_xla()) or step(*args))
    return found


@pytest.mark.slow
def test_a_dense_network_is_compiled_once_and_learns_the_same(traces):
    plain = dense_net()
    auto, off = compiled(plain), compiled(plain, jit_compile=False)
    for model, expected in ((auto, True), (off, False)):
        model.fit(X, Y, shuffle=False, validation_data=(X, Y), verbose=0)
        assert set(traces) == {expected}
        traces.clear()
        model.fit(X, Y, shuffle=False, verbose=0)
        assert not traces and not model.jit_compile
    np.testing.assert_allclose(auto(X), off(X), atol=1e-4)


@pytest.mark.slow
def test_a_wrong_label_is_still_an_error_and_harms_no_weight():
    import tensorflow as tf

    model = compiled()
    wrong = np.where(np.arange(64) == 5, 3, Y)
    dataset = tf.data.Dataset.from_tensor_slices((X, wrong)).batch(32)
    for train in (lambda: model.fit(X, wrong), lambda: model.fit(dataset), lambda: model.train_on_batch(X, wrong)):
        model.train_function = None
        model.fit(X, Y, verbose=0)
        with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 3"):
            train()
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_users_own_code_is_left_uncompiled(traces):
    import tensorflow as tf

    def loss(targets, outputs):
        return tf.reduce_mean(outputs**2) * tf.ensure_shape(tf.numpy_function(np.float32, [1.0], "float32"), ())

    compiled(loss=loss).fit(X, Y, verbose=0)
    assert set(traces) == {False}


@pytest.mark.slow
def test_text_that_the_model_ignores_may_come_along():
    inputs = {"x": keras.Input((4,), name="x")}
    model = compiled(keras.Model(inputs, keras.layers.Dense(3, "softmax")(inputs["x"])))
    model.fit({"x": X, "name": np.full(64, "a", object)}, Y, verbose=0)
    assert int(model.optimizer.iterations) == 2


@pytest.mark.parametrize(
    "retrace",
    [lambda model: model.make_train_function(force=True), lambda model: setattr(model, "train_function", None)],
)
@pytest.mark.slow
def test_a_step_that_the_user_discards_is_not_run_again(retrace):
    model = compiled()
    model.fit(X, Y, verbose=0)
    model.optimizer, before = keras.optimizers.SGD(0.0), model.get_weights()
    retrace(model)
    model.fit(X, Y, verbose=0)
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.slow
def test_sparse_inputs_train_with_sample_weights():
    plain = keras.Sequential([keras.Input((4,), sparse=True), keras.layers.Dense(3, "softmax")])
    history = compiled(plain).fit(sparse.csr_matrix(X * (X > 1)), Y, sample_weight=Y / 2, epochs=20, verbose=0).history
    assert np.mean(history["loss"][-5:]) < np.mean(history["loss"][:5])


@pytest.mark.slow
def test_a_loaded_model_is_compiled_as_it_was(tmp_path, traces):
    model = compiled()
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    traces.clear()
    sharing._graphs.clear()  # Or it would run the first model's step, and trace nothing.
    loaded.fit(X, Y, verbose=0)
    assert int(loaded.optimizer.iterations) == 4 and set(traces) == {True}
