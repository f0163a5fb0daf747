"""The noise, the cap and the penalty, against closed forms and brute force."""

import keras
import numpy as np
import pytest
from keras import layers as stock
from keras import ops
from support import as_numpy, blobs, normal

import nib_tfp
from nib_tfp.layers import ActivationBottleneck, Noisy, NoisyConv2D, NoisyDense
from nib_tfp.layers.noise.stochastic import drawing

AFFINE = [
    (lambda **k: stock.Dense(3, **k), (4,)),
    (lambda **k: stock.Conv1D(2, 3, dilation_rate=2, padding="same", **k), (7, 2)),
    (lambda **k: stock.Conv2D(2, 3, strides=2, padding="same", **k), (6, 5, 2)),
    (lambda **k: stock.Conv2D(2, (2, 3), strides=(1, 2), **k), (4, 6, 1)),
    (lambda **k: stock.Conv3D(1, 2, padding="same", **k), (2, 3, 2, 2)),
]


@pytest.mark.parametrize(("make", "shape"), AFFINE)
@pytest.mark.parametrize("options", [{}, {"scale": "learned", "train_size": 9}])
def test_per_example_noise_has_the_moments_of_noisy_weights(make, shape, options):
    layer, x = Noisy(make(), noise_scale=0.3, **options), normal(1, *shape)
    outputs = as_numpy(layer(np.repeat(x, 20_000, axis=0), training=True))
    variance = 0.3**2 * as_numpy(make(kernel_initializer="ones", bias_initializer="ones")(x**2))[0]
    np.testing.assert_allclose(outputs.var(0), variance, rtol=0.06)
    assert np.all(np.abs(outputs.mean(0) - as_numpy(layer(x))[0]) < 5 * np.sqrt(variance / 20_000))


@pytest.mark.tensorflow
@pytest.mark.parametrize(("make", "shape"), AFFINE[:3])
@pytest.mark.parametrize("options", [{"prior_scale": 0.05}, {"scale": "learned", "train_size": 9}])
@pytest.mark.parametrize(("activation", "xla"), [("relu", False), (None, True)])
def test_graph_gradients_equal_eager_ones_also_at_zero_inputs(make, shape, options, activation, xla):
    import tensorflow as tf

    layer, x = Noisy(make(activation=activation), noise_scale=0.3, **options), normal(4, *shape)
    x[0] = 0
    layer(x := tf.constant(x))

    def gradients():
        with tf.GradientTape() as tape, drawing([layer], tf.constant([1, 2]), [layer]):
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(layer(x)))
        return tape.gradient(loss, [x, *layer.trainable_weights])

    for ours, automatic in zip(tf.function(gradients, jit_compile=xla)(), gradients(), strict=True):
        assert np.isfinite(automatic).all() and np.any(automatic)
        np.testing.assert_allclose(ours, automatic, atol=1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize(("make", "shape", "xla"), [(*AFFINE[0], False), (*AFFINE[0], True), (*AFFINE[2], False)])
def test_a_penalty_on_the_gradient_has_the_right_gradient(make, shape, xla):
    import tensorflow as tf

    layer, x = Noisy(make(activation="relu"), noise_scale=0.3, prior_scale=0.2), tf.constant(normal(4, *shape))
    layer(x)

    def gradients():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner, drawing([layer], tf.constant([1, 2]), [layer]):
                inner.watch(x)
                loss = tf.reduce_sum(tf.sin(layer(x)))
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(penalty, layer.trainable_weights)

    for ours, automatic in zip(tf.function(gradients, jit_compile=xla)(), gradients(), strict=True):
        np.testing.assert_allclose(ours, automatic, atol=1e-4)


@pytest.mark.tensorflow
def test_a_faint_learned_noise_keeps_its_gradient_in_bfloat16():
    import tensorflow as tf

    layer = Noisy(stock.Conv1D(3, 2, dtype="mixed_bfloat16"), bits=10, scale="learned", train_size=9)
    layer(x := tf.constant(normal(4, 6, 2)))

    def gradient():
        with tf.GradientTape() as tape, drawing([layer], tf.constant([1, 2]), [layer]):
            loss = tf.reduce_sum(tf.cast(layer(x), "float32"))
        return tape.gradient(loss, layer.noisy_weights[0].log_scale)

    np.testing.assert_allclose(tf.function(gradient)(), gradient(), rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(5.0),
        lambda: keras.optimizers.Adam(0.5, use_ema=True),
        lambda: keras.optimizers.Lion(0.3),
    ],
)
def test_the_cap_holds_under_any_optimizer(optimizer):
    model = keras.Sequential(
        [keras.Input((4,)), NoisyDense(8, bits=1, prior_scale=0.1), NoisyDense(1, bits=1, prior_scale=0.1)]
    )
    model.compile(optimizer(), "mae")
    model.fit(normal(64, 4), 100 + normal(64), epochs=5, verbose=0)
    sizes = [np.sqrt(np.mean(weight**2)) for weight in nib_tfp.strip(model).get_weights()]
    assert 0.099 < max(sizes) <= 0.1 * (1 + 1e-5)
    summary = nib_tfp.report(model)
    assert (
        summary.guaranteed and summary.realized_bits <= summary.nominal_bits * (1 + 1e-5) and summary.nominal_bits <= 49
    )


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.tensorflow)])
@pytest.mark.parametrize("batch_size", [4, 16])
@pytest.mark.slow
def test_the_loss_is_equation_7_once_for_a_shared_layer(replicas, batch_size, request):
    def build():
        layer = NoisyDense(4, bits=np.inf, prior="gaussian", prior_scale=0.5, train_size=100, kernel_regularizer="l2")
        model = keras.Model(inputs := keras.Input((4,)), layer(layer(inputs)))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model, layer

    if replicas == 2:
        with request.getfixturevalue("two_replicas").scope():
            model, layer = build()
    else:
        model, layer = build()
    layer.bias.assign(normal(4))
    x, (kernel, bias) = normal(16, 4), map(as_numpy, (layer.kernel, layer.bias))
    expected = np.mean(((x @ kernel + bias) @ kernel + bias - x) ** 2) + 0.01 * np.sum(kernel**2)
    expected += (np.sum(kernel**2) + np.sum(bias**2)) / (2 * 0.5**2 * 100)
    assert model.fit(x, x, batch_size, verbose=0).history["loss"][0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("make", [lambda: stock.SimpleRNN(3, return_sequences=True), lambda: stock.Dense(3)])
def test_a_sequence_gets_one_draw(make):
    layer = Noisy(make(), bits=0.5, prior_scale=0.1)
    outputs = as_numpy(layer(np.ones((1, 60, 2), "float32"), training=True))
    np.testing.assert_allclose(
        outputs[0, -1], outputs[0, -2], atol=1e-5
    )  # Fresh noise at each step would never settle.
    assert not np.allclose(outputs, as_numpy(layer(np.ones((1, 60, 2), "float32"))), atol=1e-3)


def test_an_embedding_draws_rows_of_one_capped_table():
    layer, ids = Noisy(stock.Embedding(50, 8, "ones", mask_zero=True), bits=1), np.array([[3, 0, 3, 49]])
    model = keras.Sequential([keras.Input((4,), dtype="int32"), layer])
    np.testing.assert_allclose(np.sqrt(np.mean(as_numpy(model(np.arange(48).reshape(12, 4))) ** 2)), 8**-0.5, rtol=1e-5)
    whole_table = nib_tfp.strip(model, draws=1, seed=5)
    np.testing.assert_allclose(nib_tfp.predict(model, ids, 1, seed=5).mean, as_numpy(whole_table(ids)), atol=1e-5)


@pytest.mark.tensorflow
def test_an_embeddings_gradient_stays_sparse():
    import tensorflow as tf

    layer = Noisy(stock.Embedding(1000, 4))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant([[1, 2]]), training=True))
    assert tape.gradient(loss, layer.trainable_weights)[0].values.shape == (2, 4)


def test_fresh_constants_survive_the_cap():
    for layer, x in [
        (Noisy(stock.LSTM(4), prior_scale=1e-3), normal(2, 3, 2)),
        (Noisy(stock.LayerNormalization()), normal(2, 5)),
    ]:
        layer(x)
        vectors = [weight for weight in layer.noisy_weights if len(weight.variable.shape) == 1]
        assert max(float(ops.max(weight.value())) for weight in vectors) == 1


@pytest.mark.parametrize(("depth", "width"), [(1, 1024), (6, 32)])
@pytest.mark.slow
def test_defaults_learn_at_any_depth_and_width(depth, width):
    x, y = blobs(512)
    model = keras.Sequential(
        [keras.Input((4,)), *[NoisyDense(width, "relu") for _ in range(depth)], NoisyDense(3, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=15, verbose=0)
    assert np.mean(as_numpy(model(x)).argmax(1) == y) > 0.9


def test_activation_bottleneck_limits_the_signal_to_noise_ratio():
    outputs = as_numpy(ActivationBottleneck(1.5)(np.full((50_000, 1), 1e6, "float32"), training=True))
    assert np.log2(1 + outputs.mean() ** 2 / outputs.var()) / 2 == pytest.approx(1.5, abs=0.02)


def test_a_frozen_drop_in_does_not_train():
    layer = NoisyConv2D(2, 3, trainable=False)
    layer(normal(1, 4, 4, 1))
    assert not layer.trainable_weights and len(layer.noisy_weights) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0}, "positive"),
        ({"bits": np.nan}, "positive"),
        ({"bits": 1, "noise_scale": 0.1}, "only one"),
        ({"prior": "gaussian"}, "train_size"),
        ({"scale": "learned"}, "train_size"),
        ({"prior": "flat"}, "one of"),
        ({"beta": 2}, "learned"),
        ({"scale": "learned", "train_size": 5, "prior": "improper"}, "proper prior"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        NoisyDense(2, **options)
