"""`compress`, with and without data."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import sparse
from sklearn import datasets
from support import blobs, chain, dense_net, normal

import nib_tfp
from nib_tfp import loop
from nib_tfp.batches import Examples
from nib_tfp.coding.compression import fulfil
from nib_tfp.coding.optimizer import Drawing, Start, Terms
from nib_tfp.coding.request import Request
from nib_tfp.coding.trellis import EFFICIENCY

X, Y = blobs(512)
LOSS = "sparse_categorical_crossentropy"
slow = pytest.mark.slow


def compiled(model, loss=LOSS, **options):
    model.compile("adam", loss, **options)
    return model


def compress(model, *data, **options):
    return nib_tfp.compress(model, *data, **{"steps": 256, "seed": 0, "verbose": False, **options})


def accuracy(code, x=X):
    return np.mean(np.argmax(code.model(x), 1) == Y)


def assert_same(first, second):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_plain_model_trains_into_its_size_and_comes_back_from_the_bytes_alone(tmp_path):
    model = compiled(dense_net())
    before = keras.models.clone_model(model)
    before.set_weights(model.get_weights())
    code = compress(model, X, Y, size=50)
    assert len(code.data) == 50 and accuracy(code) > 0.93
    assert_same(model, before)
    code.save(tmp_path / "new" / "blobs.nib")
    assert_same(code.model, nib_tfp.decompress(tmp_path / "new" / "blobs.nib"))
    assert_same(code.model, nib_tfp.decompress(code.data, like=dense_net()))
    assert all(type(layer).__module__.startswith("keras.") for layer in code.model.layers)


def test_the_optimizers_gradients_are_those_of_automatic_differentiation():
    sizes, terms = (5, 40), Terms(0.01, budget=60.0, cost=0.02)
    starts = [Start(normal(n), np.full(n, 2.0), normal(n, seed=1), 0.3, n**0.5) for n in sizes]
    optimizer, variables = Drawing(starts, 0), [keras.Variable(np.zeros(n, "float32")) for n in sizes]
    optimizer.build(variables)
    optimizer.state["terms"].assign(np.array(terms))
    optimizer.redraw()
    logs, noises = tf.Variable(optimizer.read("logs")), optimizer.tensors(optimizer.read("noise"))
    units, pulls = [*map(tf.Variable, optimizer.tensors(optimizer.read("unit")))], [normal(n, seed=2) for n in sizes]
    with tf.GradientTape() as tape:
        bits = terms.budget * tf.nn.softmax(logs[1])
        loss = -terms.cost * bits[-1]
        for i, size in enumerate(sizes):
            lost, unit = 4 ** (-EFFICIENCY * bits[i] / size), units[i] / tf.reduce_mean(units[i] ** 2) ** 0.5
            draw = starts[i].anchor + 2 * tf.exp(logs[0, i]) * ((1 - lost) ** 0.5 * unit + lost**0.5 * noises[i])
            np.testing.assert_allclose(variables[i], draw, atol=1e-5)
            loss += tf.reduce_sum(pulls[i] * draw)
    to_logs, to_units = tape.gradient(loss, (logs, units))
    optimizer.apply([*map(tf.constant, pulls)])
    np.testing.assert_allclose(10 * optimizer.read("logs_1"), to_logs, atol=1e-4)
    for found, expected in zip(optimizer.tensors(optimizer.read("unit_1")), to_units, strict=True):
        np.testing.assert_allclose(10 * found, expected, atol=1e-5)


def test_without_data_the_code_has_the_capacity_and_about_the_error_of_the_noise():
    noisy = nib_tfp.bottleneck(chain(layers.Dense(100), layers.Dense(50), shape=(100,)), bits=2, output_scale=False)
    code = nib_tfp.compress(noisy)
    assert len(code.data) == 15_150 * 2 // 8
    means, decoded = nib_tfp.strip(noisy).layers[0].kernel.numpy(), code.model.layers[0].kernel.numpy()
    assert np.std(decoded - means) / noisy.layers[0].noisy_weights[0].noise_scale == pytest.approx(1.12, abs=0.1)
    with pytest.warns(UserWarning, match="may ruin it"):
        assert len(nib_tfp.compress(noisy, size=500).data) == 500


def test_a_size_that_is_too_small_is_refused_with_the_least_that_works(monkeypatch):
    noisy = compiled(nib_tfp.bottleneck(dense_net(), bits=1))
    monkeypatch.setattr(loop, "fit", None)
    for data in ((X, Y), ()):
        with pytest.raises(ValueError, match="at least") as refusal:
            compress(noisy, *data, size=3)
    least = int(str(refusal.value).split("at least ")[1].split()[0])
    assert len(compress(noisy, size=least).data) <= least
    with pytest.raises(ValueError, match=f"at least {least} "):
        compress(noisy, size=least - 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compress(compiled(dense_net()), size=50), "Pass its training data"),
        (lambda: compress(compiled(dense_net()), X, Y), "Pass `size`"),
        (lambda: compress(dense_net(), X, Y, size=50), "Compile"),
        (lambda: compress(compiled(dense_net()), X, Y, size="2kB"), "whole number"),
        (lambda: compress(compiled(dense_net()), X, Y[:9], size=50), "one length"),
        (lambda: compress(compiled(dense_net()), np.where(X > 5, np.nan, X), Y, size=50), "NaN"),
        (lambda: compress(compiled(dense_net()), X, size=50), "needs targets"),
        (lambda: compress(compiled(dense_net()), tf.data.Dataset.from_tensor_slices((X, Y)), size=50), "batch"),
        (lambda: compress(nib_tfp.bottleneck(dense_net()), pretrained=True), "declared base"),
    ],
)
def test_bad_calls_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Stream(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, i):
        return X[i::8], Y[i::8]


FORMS = {
    "tf.data": lambda: ((tf.data.Dataset.from_tensor_slices((X, Y)).batch(100),), {}),
    "one-shot generator": lambda: ((((X[i::8], Y[i::8]) for i in range(8)),), {}),
    "PyDataset with class weights": lambda: ((Stream(),), {"class_weight": {0: 2.0}}),
    "sparse": lambda: ((sparse.csr_matrix(X), Y), {}),
    "weights": lambda: ((np.r_[X, X], np.r_[Y, 2 - Y]), {"sample_weight": np.repeat([1.0, 0], 512)}),
}


@slow
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_data_trains(form):
    data, options = FORMS[form]()
    assert accuracy(compress(compiled(dense_net()), *data, size=60, **options)) > 0.93


class Own(keras.Model):
    """It has no `get_config`."""

    def __init__(self, width):
        super().__init__()
        self.body, self.head = layers.Dense(width.real, "relu"), layers.Dense(3, "softmax")

    def call(self, inputs):
        return self.head(self.body(inputs))


@keras.saving.register_keras_serializable("tests")
class Flipping(keras.Sequential):
    """Its own step learns the labels in reverse."""

    def train_step(self, data):
        return super().train_step((data[0], 2 - data[1]))


def built(model):
    model(X[:2])
    return model


MODELS = {
    "subclassed": lambda: built(Own(8)),
    "recurrent": lambda: chain(
        layers.Reshape((2, 2)), layers.LSTM(8), layers.LayerNormalization(), layers.Dense(3, "softmax")
    ),
    "noisy": lambda: nib_tfp.bottleneck(dense_net()),
    "mixed_float16": lambda: keras.config.set_dtype_policy("mixed_float16") or dense_net(),
}


@slow
@pytest.mark.parametrize("kind", MODELS)
def test_any_model_trains_and_decodes_into_another_like_it(kind):
    code = compress(compiled(MODELS[kind]()), X, Y, size=150)
    assert len(code.data) <= 150 and accuracy(code) > 0.93
    np.testing.assert_array_equal(nib_tfp.decompress(code.data, like=MODELS[kind]())(X), code.model(X))


@slow
def test_a_models_own_training_step_runs():
    code = compress(compiled(Flipping([keras.Input((4,)), layers.Dense(3, "softmax")])), X, Y, size=20)
    assert np.mean(np.argmax(code.model(X), 1) == 2 - Y) > 0.9


@slow
def test_statistics_and_vocabularies_are_in_the_code(tmp_path):
    words, years = np.array(["red", "green", "blue"])[Y].astype(object), 2000 + X

    def network():
        inputs = [keras.Input((), dtype="string"), keras.Input((4,))]
        steps = layers.StringLookup(max_tokens=4), layers.Normalization()
        parts = [
            layers.Embedding(4, 2)(steps[0](inputs[0])),
            steps[1](inputs[1]),
            layers.BatchNormalization()(inputs[1]),
        ]
        return keras.Model(inputs, layers.Dense(3, "softmax")(layers.Concatenate()(parts))), steps

    model, steps = network()
    steps[0].adapt(words)
    steps[1].adapt(years)
    code, inputs = compress(compiled(model), [words, years], Y, size=250), [tf.constant(words), tf.constant(years)]
    assert accuracy(code, inputs) == 1
    moving = next(layer for layer in code.model.layers if isinstance(layer, layers.BatchNormalization))
    np.testing.assert_allclose(moving.moving_mean, years.mean(0), atol=0.4)
    code.save(tmp_path / "a.nib")
    for again in (nib_tfp.decompress(tmp_path / "a.nib"), nib_tfp.decompress(code.data, like=network()[0])):
        np.testing.assert_array_equal(again(inputs), code.model(inputs))


@slow
def test_targets_of_any_scale_are_reached():
    y = np.stack([3e5 + 1e4 * X[:, 0], 2 + 0.01 * X[:, 1]], 1)
    code = compress(
        compiled(dense_net(outputs=2, activation=None), lambda t, p: ((t - p) / y.std(0)) ** 2),
        X,
        y,
        size=120,
        steps=512,
    )
    assert np.all(np.sqrt(np.mean((code.model(X) - y) ** 2, 0)) < 0.2 * y.std(0))


@slow
def test_a_large_size_on_little_data_does_not_learn_coin_flips_with_confidence():
    x, y = normal(4200, 4), (np.random.default_rng(0).random(4200) < 0.5).astype("int32")
    code = compress(compiled(dense_net(width=64)), x[:200], y[:200], size=400, steps=2000)
    assert -np.log(code.model(x[200:]).numpy()[np.arange(4000), y[200:]]).mean() < 0.85


@slow
def test_unscaled_inputs_do_not_lose_their_bits_before_they_have_earned_them():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    model = compiled(dense_net(10, 1, None, width=32), "mse")
    assert np.mean((compress(model, x, y, size=200, steps=None).model(x)[:, 0] - y) ** 2) < 0.6 * y.var()


@slow
def test_a_trained_model_learns_anew_where_the_size_has_no_room_for_what_it_knows():
    (x, y), model = datasets.load_digits(return_X_y=True), compiled(dense_net(64, 10, width=64))
    model.fit(x[:1400], y[:1400], epochs=10, verbose=0)
    assert (
        np.mean(np.argmax(compress(model, x[:1400], y[:1400], size=150, steps=None).model(x[1400:]), 1) == y[1400:])
        > 0.8
    )


@slow
def test_a_stopped_run_resumes_to_the_same_code(tmp_path, monkeypatch):
    model = compiled(dense_net())
    request = Request(80, steps=256, seed=0, checkpoint=tmp_path / "run.npz")
    whole, write, calls = compress(model, X, Y, size=80), loop.checkpoints.write, []

    def stop_while_coding(*arguments):
        write(*arguments)
        calls.append(1)
        if len(calls) == 55:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(loop.checkpoints, "write", stop_while_coding)
    with pytest.raises(KeyboardInterrupt):
        fulfil(request, model, Examples(X, Y))
    assert fulfil(request, model, Examples(X, Y)).data == whole.data
    assert len(calls) == 64


@pytest.fixture(scope="module")
def base():
    keras.utils.set_random_seed(0)
    model = compiled(
        chain(layers.Dense(64, "relu"), layers.BatchNormalization(momentum=0.5), layers.Dense(3, "softmax"))
    )
    model.fit(X, Y, epochs=4, verbose=0)
    return model


@slow
def test_a_patch_holds_the_change_and_needs_its_base(base, tmp_path):
    patch = compress(base, X, 2 - Y, size=60, pretrained=True, steps=512)
    assert len(patch.data) <= 60 and np.mean(np.argmax(patch.model(X), 1) == 2 - Y) > 0.9
    patch.save(path := tmp_path / "patch.nib")
    assert_same(nib_tfp.decompress(path, like=base), patch.model)
    with pytest.raises(ValueError, match="is a patch"):
        nib_tfp.decompress(path)
    with pytest.raises(ValueError, match="another base"):
        nib_tfp.decompress(path, like=patch.model)


@slow
def test_a_tuned_model_codes_as_a_patch_or_alone(base):
    tuned = nib_tfp.bottleneck(base, bits=1, pretrained=True)
    tuned.fit(X, Y, epochs=2, verbose=0)
    patch, alone = compress(tuned, pretrained=True), compress(tuned)
    assert len(patch.data) < len(alone.data) and min(accuracy(patch), accuracy(alone)) > 0.9
    assert_same(nib_tfp.decompress(patch.data, like=base), patch.model)
    assert_same(nib_tfp.decompress(alone.data, like=keras.models.clone_model(base)), alone.model)


@slow
def test_frozen_layers_are_in_a_code_that_stands_alone(base):
    model = keras.models.clone_model(base)
    model.set_weights(base.get_weights())
    model.layers[0].trainable = model.layers[1].trainable = False
    with pytest.raises(ValueError, match="pretrained=True"):
        compress(compiled(model), X, Y, size=100)
    code = compress(model, X, Y, size=800)
    np.testing.assert_allclose(code.model.layers[0].kernel, base.layers[0].kernel, atol=0.01)
    assert accuracy(code) > 0.93
