"""Models of one form share a compiled step, and train exactly as they would on their own."""

import keras
import numpy as np
import pytest
from support import blobs, dense_net, normal

import nib_tfp
from nib_tfp import backend
from nib_tfp.backend import sharing
from nib_tfp.graph import forms

pytestmark = pytest.mark.tensorflow


def compiled(bits=1, rate=0.01, loss="sparse_categorical_crossentropy", seed=0, options=None, **shape):
    keras.utils.set_random_seed(seed)
    model = nib_tfp.bottleneck(dense_net(**shape), bits, **options or {})
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"], jit_compile=False)
    return model


def trained(model):
    history = model.fit(*blobs(70), epochs=2, shuffle=False, validation_data=blobs(20, seed=1), verbose=0).history
    return [*np.ravel(list(history.values())), *np.concatenate([np.ravel(part) for part in model.get_weights()])]


def test_a_second_model_traces_nothing_and_leaves_the_first_alone(monkeypatch):
    trained(first := compiled())
    before, graphs = first.get_weights(), list(sharing._graphs.values())
    together = trained(compiled(bits=3, rate=0.1, seed=1))
    assert all(a is b for a, b in zip(graphs, sharing._graphs.values(), strict=True))
    assert all(map(np.array_equal, before, first.get_weights()))
    monkeypatch.setattr(forms, "form", lambda _: None)
    np.testing.assert_allclose(together, trained(compiled(bits=3, rate=0.1, seed=1)), rtol=1e-4, atol=1e-6)


def test_whatever_changes_the_computation_changes_the_form():
    frozen, penalized = compiled(), compiled()
    frozen.layers[0].trainable = False
    penalized.layers[0].layer.kernel.regularizer = keras.regularizers.L2(0.1)
    schedules = [compiled(rate=keras.optimizers.schedules.CosineDecay(rate, 9)) for rate in (0.1, 0.2)]
    priors = [compiled(options={"prior": "gaussian", "train_size": size}) for size in (10, 20)]
    others = [compiled(), compiled(activation="sigmoid"), compiled(loss="mse"), compiled(options={"warmup_steps": 5})]
    found = [forms.form(model) for model in (frozen, penalized, *schedules, *priors, *others)]
    assert None not in found and len(set(found)) == len(found)
    assert forms.form(compiled(loss=lambda y, outputs: outputs[:, 0])) is None


def test_predictions_for_new_numbers_of_rows_and_draws_trace_nothing(monkeypatch):
    model, x = compiled(), normal(600, 4)
    whole = nib_tfp.predict(model, x, seed=0).mean
    monkeypatch.delattr(nib_tfp.layers.Noisy, "_run_with")
    for rows in (1, 77, 300):
        np.testing.assert_allclose(nib_tfp.predict(model, x[:rows], seed=0).mean, whole[:rows], atol=1e-6)
    assert nib_tfp.predict(model, x[:5], draws=3).mean.shape == (5, 3)


@pytest.mark.parametrize("words", [9, 200_000])
def test_a_length_that_varies_gets_no_kernel_of_its_own(words):
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), nib_tfp.layers.Noisy(keras.layers.Embedding(words, 4))]
    )
    run = backend.tf.function(lambda ids: model(ids, training=True))
    graph = run.get_concrete_function(backend.tf.TensorSpec((None, None), "int32")).graph
    kernels = [op for op in graph.get_operations() if "_XlaMustCompile" in op.node_def.attr]
    assert kernels and all(tensor.shape.is_fully_defined() for op in kernels for tensor in op.inputs)
