import re

import keras
import numpy as np
import pytest
from keras import layers as stock
from keras import ops
from support import as_numpy, blobs, dense_net, normal

import nib_tfp
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy


class Scale(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight((shape[-1], shape[-1]), "glorot_uniform", name="w")
        self.gain = self.add_weight((), "ones", name="gain")

    def call(self, x):
        return self.gain * ops.matmul(x, self.w)


class Plain(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.norm, self.head = stock.Dense(8, name="hidden"), stock.BatchNormalization(), stock.Dense(1)

    def call(self, x):
        return self.head(self.norm(self.hidden(x)))


class WithoutConfig(Plain):
    def __init__(self, function):
        super().__init__()
        self.function = function.__call__

    def call(self, x):
        return self.function(super().call(x))


class Forgetful(stock.Dense):
    """Its configuration drops an argument."""

    def __init__(self, units, factor=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.factor = factor

    def call(self, x):
        return self.factor * super().call(x)

    def get_config(self):
        return {"units": self.units, "name": self.name}


def with_head(shape, *layers, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers, stock.Flatten(), stock.Dense(1)])


def attention():
    x = keras.Input((5, 4))
    attended = stock.MultiHeadAttention(2, 3)(
        query=x, value=x, attention_mask=ops.ones_like(x[:, :, :1]) > 0, use_causal_mask=True
    )
    return keras.Model(x, stock.Dense(1)(stock.Flatten()(stock.LayerNormalization()(attended + x))))


def tied():
    x, shared = keras.Input((5, 4)), stock.Dense(4)
    return keras.Model(x, stock.Dense(1)(shared(stock.TimeDistributed(shared)(x)[:, 0])))


def convolutions():
    two = [stock.Conv2D(2, 2), stock.DepthwiseConv2D(2), stock.SeparableConv2D(4, 2), stock.Conv2DTranspose(4, 2)]
    return with_head((6, 6, 1), *two, stock.Conv2D(2, 1, groups=2), stock.PReLU(), stock.GroupNormalization(1))


MODELS = {
    "nested": (lambda: with_head((4,), dense_net(), stock.Lambda(lambda x: ops.tanh(x)), Scale()), (4,)),
    "convolutions": (convolutions, (6, 6, 1)),
    "recurrent": (lambda: with_head((5, 4), stock.Bidirectional(stock.LSTM(3)), stock.BatchNormalization()), (5, 4)),
    "attention": (attention, (5, 4)),
    "tied": (tied, (5, 4)),
    "subclassed": (Plain, (4,)),
    "without_config": (lambda: WithoutConfig(lambda x: 2 * x), (4,)),
    "forgetful": (lambda: with_head((4,), Forgetful(3, factor=5.0)), (4,)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_trained_model_converts_unchanged_trains_and_strips(name):
    make, shape = MODELS[name]
    model, x, y = make(), normal(16, *shape), normal(16, seed=1)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(x, y, epochs=3, verbose=0)
    before, expected = [as_numpy(v) for v in model.variables], as_numpy(model(x))
    noisy = nib_tfp.bottleneck(model, bits=1)
    np.testing.assert_allclose(as_numpy(noisy(x)), expected, atol=1e-4)
    summary = nib_tfp.report(noisy)
    assert summary.parameters == sum(np.prod(w.shape) for w in model.trainable_weights) == round(summary.nominal_bits)
    assert set(summary.unprotected.values()) <= {"moving statistic"}
    assert nib_tfp.predict(noisy, x, draws=2).variance.min() > 0

    noisy.fit(x, y, epochs=2, verbose=0)
    plain = nib_tfp.strip(noisy)
    assert not structure.find(plain, Noisy) and not plain.compiled
    assert not np.allclose(as_numpy(plain(x)), expected, atol=1e-3)
    np.testing.assert_allclose(as_numpy(plain(x)), as_numpy(noisy(x)), atol=1e-4)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(as_numpy(variable), value)


@pytest.mark.parametrize("name", ["attention", "subclassed"])
@pytest.mark.slow
def test_a_converted_model_saves(name, tmp_path):
    make, shape = MODELS[name]
    model, x = make(), normal(4, *shape)
    model(x)
    noisy = nib_tfp.bottleneck(model)
    noisy.save(tmp_path / "noisy.keras")
    loaded = keras.saving.load_model(tmp_path / "noisy.keras", {"Plain": Plain})
    np.testing.assert_allclose(
        nib_tfp.predict(loaded, x, 2, seed=0).mean, nib_tfp.predict(noisy, x, 2, seed=0).mean, atol=1e-5
    )
    # A subclassed model names its layers anew each time that it is constructed.
    reports = [re.sub(r"_\d+", "", repr(nib_tfp.report(each).__dict__)) for each in (loaded, noisy)]
    assert reports[0] == reports[1]


@pytest.mark.slow
def test_without_noise_training_is_that_of_the_plain_model():
    """Masks, regularizers, constraints, frozen layers, moving statistics, sample weights and named outputs."""
    words, extra, shared = (
        keras.Input((5,), dtype="int32", name="words"),
        keras.Input((3,), name="extra"),
        stock.Dense(3),
    )
    text = stock.GRU(3, activity_regularizer="l2")(stock.Embedding(9, 4, mask_zero=True)(words))
    both = stock.BatchNormalization()(stock.Dense(4, trainable=False)(shared(text) + shared(extra)))
    first = stock.Dense(1, kernel_regularizer="l1", kernel_constraint="non_neg", name="first")(both)
    model = keras.Model([words, extra], [first, stock.Dense(2, activity_regularizer="l2", name="second")(both)])
    model.compile(keras.optimizers.SGD(0.1), {"first": "mse", "second": "mae"})
    noisy = nib_tfp.bottleneck(model, bits=np.inf, prior="improper")
    x, y = [np.random.default_rng(0).integers(3, size=(8, 5)), normal(8, 3)], [normal(8, 1), normal(8, 2)]
    losses = [
        m.fit(x, y, epochs=3, sample_weight=np.arange(8.0) / 4, shuffle=False, verbose=0).history
        for m in (model, noisy)
    ]
    for key in losses[0]:
        np.testing.assert_allclose(losses[1][key], losses[0][key], rtol=1e-4)
    for ours, theirs in zip(nib_tfp.strip(noisy).get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert sorted(nib_tfp.report(noisy).unprotected.values()) == ["frozen"] * 2 + ["moving statistic"] * 2


@pytest.mark.slow
def test_a_trained_backbone_keeps_its_weights_under_a_fresh_head():
    (x, y), trained = blobs(1000), dense_net()
    trained.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    trained.fit(x, y, epochs=3, verbose=0)
    model = keras.Sequential([keras.Input((4,)), trained.layers[0], stock.Dense(2, "softmax", name="new")])
    noisy = nib_tfp.bottleneck(model)
    assert [weight.origin for layer in noisy.layers for weight in layer.noisy_weights] == [1, 1, 0, 0]
    noisy.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    noisy.fit(x[:200], y[:200] == 1, epochs=15, class_weight={0: 1, 1: 2}, verbose=0)
    assert np.mean(as_numpy(noisy(x[200:])).argmax(1) == (y[200:] == 1)) > 0.93
    start, end = trained.get_weights()[0], nib_tfp.strip(noisy).get_weights()[0]
    assert np.linalg.norm(end - start) <= 0.2501 * np.linalg.norm(start)


def test_loaded_embeddings_count_as_trained():
    model = with_head((3,), stock.Embedding(100, 8), dtype="int32")
    model.layers[0].set_weights([normal(100, 8)])
    np.testing.assert_array_equal(nib_tfp.strip(nib_tfp.bottleneck(model)).get_weights()[0], normal(100, 8))


def test_choosing_layers_and_bits():
    rows = lambda model: {row.name: row.nominal_bits / row.parameters for row in nib_tfp.report(model).layers}  # noqa: E731
    assert rows(nib_tfp.bottleneck(dense_net(), {"hidden": 2, "head": 0.5})) == pytest.approx(
        {"hidden": 2, "head": 0.5}
    )
    partial = nib_tfp.bottleneck(dense_net(), 1, layers=["head"])
    assert list(rows(partial)) == ["head"] and list(nib_tfp.report(partial).unprotected) == [
        "hidden/kernel",
        "hidden/bias",
    ]
    assert "not a bound" in str(nib_tfp.report(partial)) and "Guarantee" not in str(nib_tfp.report(partial))
    assert 299.99 < nib_tfp.report(nib_tfp.bottleneck(dense_net(), total_bits=300)).nominal_bits <= 300
    twice = nib_tfp.bottleneck(nib_tfp.bottleneck(dense_net(), 1), 3)
    assert len(structure.find(twice, Noisy)) == 2 and rows(twice) == pytest.approx({"hidden": 3, "head": 3})


def test_set_capacity_reaches_a_compiled_step():
    model, (x, y) = nib_tfp.bottleneck(dense_net(), np.inf), blobs(32)
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", jit_compile=True)
    quiet = [float(model.train_on_batch(x, y)) for _ in range(2)]
    nib_tfp.set_capacity(model, 0.01)
    assert quiet[0] == pytest.approx(quiet[1]) and model.train_on_batch(x, y) > 2 * quiet[0]
    assert nib_tfp.report(keras.models.clone_model(model)).nominal_bits == nib_tfp.report(model).nominal_bits


@pytest.mark.parametrize("make", [lambda: dense_net(outputs=1, activation=None), Plain])
@pytest.mark.slow
def test_targets_near_150(make):
    x, model = normal(600, 4), make()
    y = 150 + 20 * x[:, 0] + 3 * normal(600, seed=1)
    model(x)
    noisy = nib_tfp.bottleneck(model)
    noisy.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 390)), "mse")
    noisy.fit(x[:400], y[:400], epochs=30, verbose=0)
    assert noisy.evaluate(x[400:], y[400:], verbose=0) ** 0.5 < 4.5  # The noise is 3, and a constant errs by 20.
    assert nib_tfp.report(noisy).stored_bits == 64


@pytest.mark.slow
def test_inputs_up_to_255():
    (x, y), noisy = blobs(600), nib_tfp.bottleneck(dense_net(width=64))
    x = (x - x.min()) * 25
    noisy.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"])
    noisy.fit(((x[i : i + 40], y[i : i + 40]) for i in list(range(0, 400, 40)) * 40), verbose=0)
    loss, accuracy = noisy.evaluate(x[400:], y[400:], verbose=0)
    assert loss < 0.4 and accuracy > 0.9


@pytest.mark.tensorflow
def test_adapted_preprocessing_is_kept_and_reported():
    text, numbers = stock.TextVectorization(output_sequence_length=2, name="text"), stock.Normalization(name="numbers")
    text.adapt(["a b", "b c"])
    numbers.adapt(5 + normal(20, 2))
    inputs = [keras.Input((1,), dtype="string"), keras.Input((2,))]
    model = keras.Model(inputs, stock.Dense(1)(ops.cast(text(inputs[0]), "float32") + numbers(inputs[1])))
    x, noisy = (
        nib_tfp.batches.as_tensors([np.array([["c a"]]), normal(1, 2)]),
        nib_tfp.bottleneck(model, prior="improper"),
    )
    np.testing.assert_allclose(nib_tfp.strip(noisy)(x), model(x), rtol=1e-5)
    assert nib_tfp.report(noisy).unprotected == dict.fromkeys(["text", "numbers"], "adapted preprocessing")


class OwnStep(Plain):
    def train_step(self, *arguments):
        raise NotImplementedError


def built(model):
    model(normal(1, 4))
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (dense_net, {"bits": 1, "total_bits": 9}, "total_bits"),
        (dense_net, {"layers": ["hiden"]}, "hiden.*hidden"),
        (dense_net, {"bits": {"nope": 1}}, "nope"),
        (dense_net, {"bitz": 1}, "Unknown"),
        (lambda: keras.Sequential([keras.Input((2,)), stock.ReLU()]), {}, "no weights"),
        (Plain, {}, "Build it first"),
        (lambda: built(OwnStep()), {}, "train_step"),
    ],
)
def test_bad_input(make, options, message):
    with pytest.raises(ValueError, match=message):
        nib_tfp.bottleneck(make(), **options)
