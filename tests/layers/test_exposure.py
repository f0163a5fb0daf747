"""What has seen the data. On coin flips the true error is a half, so no bound may be lower."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import as_numpy, chain, normal

import nib_tfp
from nib_tfp.layers import Noisy, NoisyDense

ROWS, WIDTH = 200, 150
X, Y = normal(ROWS, WIDTH), np.random.default_rng(1).integers(2, size=ROWS)
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
OUTSIDE = {}


def fitted(model, rate=0.05):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(X, Y, ROWS, 60, verbose=0)
    return model


def head():
    return layers.Dense(2, "softmax")


def on_flips(*parts):
    return chain(*parts, shape=(WIDTH,))


@pytest.fixture(scope="module")
def teacher():
    """A plain network that knows the coin flips by heart."""
    keras.utils.set_random_seed(0)
    model = fitted(on_flips(layers.Dense(16, "tanh"), head()))
    assert np.mean(as_numpy(model(X)).argmax(1) != Y) < 0.02
    return model


def assert_refused(model, name):
    with pytest.raises(ValueError, match=name):
        nib_tfp.certify(model, X, Y, draws=ROWS)
    summary = nib_tfp.report(model)
    assert not summary.guaranteed and "Guarantee" not in str(summary)


class Tying(keras.Layer):
    """Reads another layer's kernel."""

    def __init__(self, other, **kwargs):
        super().__init__(**kwargs)
        self.other = other

    def call(self, x):
        return ops.matmul(x, self.other.kernel)


def traced_layer():
    import tensorflow as tf

    class Traced(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight((shape[-1], 2), "glorot_uniform", name="w")

        @tf.function
        def call(self, x):
            return tf.matmul(x, self.w)

    return Traced()


def tied_drop_in(teacher=None):
    x, dense = keras.Input((WIDTH,)), NoisyDense(2, bits=0.01, name="dense")
    return keras.Model(x, layers.Softmax()(0 * dense(x) + Tying(dense)(x)))


def in_a_comprehension(teacher):
    OUTSIDE["teacher"] = teacher
    return layers.Lambda(lambda x: [OUTSIDE["teacher"](v) for v in [x]][0], output_shape=(2,), name="peek")  # noqa: RUF015


def as_an_activation(teacher):
    return layers.Activation(lambda x: x * 0 + ops.pad(teacher(x), [(0, 0), (0, WIDTH - 2)]), name="peek")


def as_numbers(teacher):
    w, b, v, c = teacher.get_weights()
    return layers.Lambda(lambda x: ops.matmul(ops.tanh(ops.matmul(x, w) + b), v) + c, output_shape=(2,), name="peek")


def through_python(teacher):
    def answer(x):
        w, b, v, c = weights
        return np.float32(np.tanh(np.asarray(x) @ w + b) @ v + c)

    def call(x):
        if ON_TENSORFLOW:
            import tensorflow as tf

            return tf.ensure_shape(tf.numpy_function(answer, [x], "float32"), (None, 2))
        import jax

        return jax.pure_callback(answer, jax.ShapeDtypeStruct((x.shape[0], 2), "float32"), x)

    weights = teacher.get_weights()
    return layers.Lambda(call, output_shape=(2,), name="peek")


def in_a_branch(teacher):
    call = lambda x: ops.cond(ops.sum(x * x) >= 0, lambda: teacher(x), lambda: x[:, :2])  # noqa: E731
    return layers.Lambda(call, output_shape=(2,), name="peek")


@pytest.mark.parametrize("peek", [in_a_comprehension, as_an_activation, as_numbers, through_python, in_a_branch])
def test_whatever_a_call_reads_from_outside_is_named(peek, teacher):
    assert_refused(noisy := nib_tfp.bottleneck(on_flips(peek(teacher), head())), "No noise covers peek/")
    assert all(name.startswith("peek/") for name in nib_tfp.report(noisy).unprotected)


def test_a_declaration_covers_what_is_outside_until_that_changes(teacher):
    other = on_flips(layers.Dense(2))
    noisy = nib_tfp.bottleneck(on_flips(in_a_comprehension(other), head()), pretrained=True)
    assert nib_tfp.report(noisy).guaranteed and nib_tfp.certify(noisy, X, Y, draws=ROWS).error_bound > 0.5
    other.set_weights([weight + 1 for weight in other.get_weights()])
    assert_refused(noisy, "peek/")
    assert_refused(nib_tfp.bottleneck(on_flips(through_python(teacher), head()), pretrained=True), "cannot be traced")


def test_a_kernel_that_is_read_past_its_noise_is_named():
    assert_refused(model := tied_drop_in(), r"dense/kernel \(read without its noise\)")
    assert nib_tfp.report(model).unprotected == {"dense/kernel": "read without its noise"}


@pytest.mark.tensorflow
@pytest.mark.slow
def test_a_traced_call_gets_its_noise():
    import tensorflow as tf

    noisy = nib_tfp.bottleneck(on_flips(traced_layer(), layers.Softmax()), bits=0.01)
    assert not np.allclose(noisy(X, training=True), noisy(X, training=True))
    assert nib_tfp.report(fitted(noisy)).guaranteed and not tf.config.functions_run_eagerly()
    assert nib_tfp.certify(noisy, X, Y, draws=2000).error_bound > 0.5

    class Traced(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = NoisyDense(2, "softmax", bits=0.01)

        @tf.function
        def call(self, x):
            return self.dense(x)

    (model := Traced())(X)
    assert nib_tfp.predict(model, X, 4).variance.min() > 0 and nib_tfp.report(model).guaranteed
    np.testing.assert_array_equal(model(X), model(X))


@pytest.mark.slow
def test_converting_again_does_not_declare_what_was_learned_since():
    model = nib_tfp.bottleneck(on_flips(head()), bits=4, pretrained=True)
    untouched = nib_tfp.bottleneck(model, bits=4, pretrained=True)
    assert nib_tfp.report(untouched).guaranteed
    expected = as_numpy(fitted(model)(X))
    for _ in range(2):
        assert_refused(model := nib_tfp.bottleneck(model, bits=4, pretrained=True), "may have seen")
    np.testing.assert_allclose(as_numpy(model(X)), expected, atol=1e-5)
    assert nib_tfp.report(nib_tfp.bottleneck(nib_tfp.strip(model), pretrained=True)).guaranteed


@pytest.mark.slow
def test_converting_again_does_not_declare_a_layer_that_trained_without_noise():
    model = fitted(
        nib_tfp.bottleneck(
            on_flips(layers.Dense(2, name="free"), layers.Dense(2, "softmax", name="head")), layers="head"
        )
    )
    model.get_layer("free").trainable = False
    assert "free/kernel" in nib_tfp.report(nib_tfp.bottleneck(model, pretrained=True)).unprotected


def test_a_start_that_holds_data_counts_as_stored_bits():
    class Signs(keras.Layer):
        def build(self, shape):
            self.start_initializer = keras.initializers.Constant(np.sign(X.T @ (2 * np.eye(2)[Y] - 1)))
            self.start = self.add_weight((shape[-1], 2), self.start_initializer, name="start")

        def call(self, x):
            return ops.softmax(ops.matmul(x, self.start))

    noisy = nib_tfp.bottleneck(on_flips(Signs()), pretrained=False)
    certificate = nib_tfp.certify(noisy, X, Y, draws=ROWS)
    assert certificate.empirical_error < 0.35 and certificate.error_bound > 0.5
    assert nib_tfp.report(noisy).stored_bits == 32 * 2 * WIDTH
    assert_refused(nib_tfp.bottleneck(on_flips(Signs())), "may have seen")


def odd_model(random, teacher):
    """Returns a model with two oddities, which has had every chance to learn the coin flips."""
    shared = layers.Dense(WIDTH)
    parts = {
        "plain": lambda: layers.Dense(WIDTH, "tanh"),
        "shared": lambda: on_flips(shared, shared),
        "nested": lambda: on_flips(on_flips(layers.Dense(WIDTH, use_bias=False))),
        "tied": lambda: on_flips(shared, Tying(shared)),
        "normalized": lambda: layers.BatchNormalization(),
    }
    ends = {
        "plain": head,
        "traced": lambda: on_flips(traced_layer() if ON_TENSORFLOW else layers.Dense(2), layers.Softmax()),
        "outside": lambda: on_flips(in_a_comprehension(teacher), head()),
        "numbers": lambda: on_flips(as_numbers(teacher), head()),
        "frozen": lambda: on_flips(frozen(teacher), head()),
        "trained": lambda: teacher,
        "drop-in": tied_drop_in,
    }
    start, end, history = (random.choice(list(each)) for each in (parts, ends, ("once", "twice", "declared", "some")))
    x = keras.Input((WIDTH,))
    model = keras.Model(x, ends[end]()(x + 0.1 * parts[start]()(x)))
    options = {"bits": float(random.choice([0.001, 0.05, 2]))}
    if history == "declared" and end in ("plain", "traced"):  # Declaring the teacher would be the user's own lie.
        options["pretrained"] = True
    if history == "some":
        options["layers"] = [model.layers[1].name]
    model = fitted(nib_tfp.bottleneck(model, **options))
    return nib_tfp.bottleneck(model, **options) if history in ("twice", "declared") else model


def frozen(model):
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    copy.trainable = False
    return copy


@pytest.mark.tensorflow
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_no_odd_model_certifies_coin_flips(seed, teacher):
    model = None
    try:
        model = odd_model(np.random.default_rng(seed), teacher)
        bound = nib_tfp.certify(model, X, Y, draws=2000, attempts=1).error_bound
    except ValueError as error:
        assert any(words in str(error) for words in ("No noise covers", "may have seen", "noisy layers itself"))
        assert model is None or not nib_tfp.report(model).guaranteed
    else:
        assert bound >= 0.5 and nib_tfp.report(model).guaranteed


def attention():
    x = keras.Input((6, 8))
    attended = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return keras.Model(x, head()(layers.GlobalAveragePooling1D()(layers.LayerNormalization()(attended + x))))


def pictures():
    parts = [layers.Rescaling([0.2, 0.3, 0.4]), layers.RandomFlip(), layers.Resizing(8, 8), layers.ZeroPadding2D()]
    parts += [layers.Conv2D(4, 3, activation="gelu"), layers.GroupNormalization(2), layers.UpSampling2D()]
    return chain(*parts, layers.MaxPooling2D(), layers.Dropout(0.5), layers.Flatten(), head(), shape=(6, 6, 3))


def words():
    parts = [layers.Embedding(30, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(20)), head()]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *parts])


def own_code():
    return chain(layers.Lambda(lambda x: 2 * ops.tanh(x)), layers.PReLU(), head(), shape=(30,))


@pytest.mark.parametrize("make", [attention, pictures, words, own_code])
@pytest.mark.slow
def test_ordinary_models_keep_their_guarantee(make):
    noisy = nib_tfp.bottleneck(make())
    x = np.random.default_rng(0).uniform(0, 29, (8, *[size or 5 for size in noisy.input_shape[1:]]))
    assert nib_tfp.report(noisy).guaranteed, nib_tfp.report(noisy)
    assert nib_tfp.certify(noisy, x.astype(noisy.inputs[0].dtype), np.arange(8) % 2, draws=8).examples == 8


def test_declared_preprocessing_is_not_taken_for_a_constant():
    (scaling := layers.Normalization()).adapt(X)
    noisy = nib_tfp.bottleneck(
        on_flips(scaling, layers.Discretization(np.linspace(-2, 2, 9).tolist()), head()), pretrained=True
    )
    assert (
        set(nib_tfp.report(noisy).declared.values()) == {"adapted preprocessing"} and nib_tfp.report(noisy).guaranteed
    )


def test_a_call_that_cannot_be_traced_gets_no_guarantee():
    model = on_flips(layers.Lambda(lambda x: x * float(ops.max(x)), output_shape=(WIDTH,)), Noisy(head()))
    assert list(nib_tfp.report(model).unprotected.values()) == ["cannot be traced"]


def test_a_model_that_is_written_out_in_single_numbers_is_named():
    fitted_numbers = (X.T @ (2.0 * Y - 1)).tolist()
    score = layers.Lambda(lambda x: sum(w * x[:, i : i + 1] for i, w in enumerate(fitted_numbers[:40])), (1,))
    assert_refused(nib_tfp.bottleneck(on_flips(score, head())), "40 single numbers")


@pytest.mark.tensorflow
def test_numbers_that_an_operation_holds_are_named():
    import tensorflow as tf

    edges = np.sort(X[:50, 0]).tolist()
    bins = layers.Lambda(lambda x: tf.cast(tf.raw_ops.Bucketize(input=x, boundaries=edges), "float32"), (WIDTH,))
    assert_refused(nib_tfp.bottleneck(on_flips(bins, head())), r"array of shape \(50,\)")


@pytest.mark.tensorflow
def test_a_report_traces_a_subclassed_model_on_the_types_that_it_was_given():
    import tensorflow as tf

    class Choosing(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.head = head()

        def call(self, inputs):
            return self.head(tf.where(inputs["keep"], inputs["x"], 0.0))

    (model := Choosing())(inputs := {"x": X, "keep": X > 0})
    (noisy := nib_tfp.bottleneck(model))(inputs)
    assert nib_tfp.report(noisy).guaranteed
