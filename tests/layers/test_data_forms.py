"""Whatever Keras' `fit` takes gives the same model, and what would fail does so before the first step."""

import functools
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from scipy import sparse
from support import as_numpy, blobs, chain, dense_net, normal

import nib_tfp

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`", "error:The model could not be calibrated")
X = normal(256, 4)
WEIGHTS = (np.arange(256) % 2).astype("float32")
#: The truth is 0 with a noise of 1, and the rows without weight hold a code for a missing value.
Y = np.where(WEIGHTS > 0, normal(256, seed=1), -999).astype("float32")


def pieces(*arrays):
    return [tuple(array[i : i + 32] for array in arrays) for i in range(0, len(arrays[0]), 32)]


class Listed(keras.utils.PyDataset):
    def __init__(self, *arrays, endless=False):
        super().__init__()
        self.parts, self.endless = pieces(*arrays), endless

    @property
    def num_batches(self):
        return None if self.endless else len(self.parts)

    def __getitem__(self, index):
        return list(self.parts[index % len(self.parts)])


def tf_data(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(32)


def torch_loader(*arrays):
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.as_tensor, arrays)), 32)


def generator(*arrays):
    while True:
        yield from pieces(*arrays)


STREAMS = {
    "py_dataset": Listed,
    "endless_py_dataset": functools.partial(Listed, endless=True),
    "generator": generator,
    "torch": torch_loader,
    "tf_data": tf_data,
    "repeated_tf_data": lambda *arrays: tf_data(*arrays).repeat(),
}
#: Rows like these, to hold out. A quantile needs more of them than a variance does.
NEW_WEIGHTS = np.resize(WEIGHTS, 2048)
NEW = normal(2048, 4, seed=7), np.where(NEW_WEIGHTS > 0, normal(2048, seed=8), -999).astype("float32"), NEW_WEIGHTS
FORMS = {
    "arrays": lambda: {"x": X, "y": Y, "sample_weight": WEIGHTS},
    "pandas": lambda: {"x": pd.DataFrame(X), "y": pd.Series(Y), "sample_weight": pd.Series(WEIGHTS)},
    "columns": lambda: {"x": X, "y": Y[:, None], "sample_weight": WEIGHTS[:, None]},
    "tensors": lambda: {"x": ops.array(X), "y": ops.array(Y), "sample_weight": ops.array(WEIGHTS)},
    "split": lambda: {"x": X, "y": Y, "sample_weight": WEIGHTS, "validation_split": 0.5},
    "validation": lambda: FORMS["arrays"]() | {"validation_data": [pd.DataFrame(NEW[0]), NEW[1], pd.Series(NEW[2])]},
    **{name: lambda make=make: {"x": make(X, Y, WEIGHTS), "steps_per_epoch": 8} for name, make in STREAMS.items()},
    **{
        f"{name}_validation": lambda make=make: (
            FORMS["arrays"]() | {"validation_data": make(*NEW), "validation_steps": 64}
        )
        for name, make in STREAMS.items()
    },
}


def regressor(model=None, loss="mse"):
    noisy = nib_tfp.bottleneck(model or chain(layers.Dense(1)))
    noisy.compile(keras.optimizers.Adam(0.03), loss)
    return noisy


def widths(model, x=X):
    lower, upper = nib_tfp.predict(model, x).interval(0.9)
    return upper - lower


@pytest.mark.parametrize(
    "form", [pytest.param(name, marks=[pytest.mark.tensorflow] * ("tf_data" in name)) for name in FORMS]
)
@pytest.mark.slow
def test_rows_without_weight_count_nowhere(form):
    (model := regressor()).fit(**FORMS[form](), epochs=6, verbose=0)
    assert np.abs(as_numpy(model(X))).mean() < 0.3
    if form != "split" and "validation" not in form:
        nib_tfp.calibrate(model, *NEW[:2], sample_weight=NEW[2])
    assert np.mean(widths(model)) == pytest.approx(3.29, rel=0.2)


@pytest.mark.slow
def test_weights_count_by_their_size_by_output_and_by_step():
    steps = keras.Input((2, 2))
    last = layers.Dense(1, name="last")(layers.Flatten()(steps))
    model = regressor(
        keras.Model(steps, {"each": layers.Dense(1, name="each")(steps), "last": last}), {"each": "mse", "last": "mse"}
    )
    by_step = np.stack([WEIGHTS, 1 - WEIGHTS], 1)
    y = {"each": np.where(by_step > 0, 50 + normal(256, 2), -999)[..., None], "last": np.where(WEIGHTS > 0, 10.0, 20.0)}
    weights = {"each": by_step, "last": np.where(WEIGHTS > 0, 1.5, 0.5)}
    model.fit(X.reshape(-1, 2, 2), y, sample_weight=weights, epochs=6, verbose=0)
    nib_tfp.calibrate(model, NEW[0][:256].reshape(-1, 2, 2), y, sample_weight=weights)
    each, last = keras.tree.flatten(nib_tfp.predict(model, X.reshape(-1, 2, 2)))
    assert (each.mean.mean(), last.mean.mean()) == pytest.approx((50, 12.5), abs=0.7)
    assert (each.total_variance.mean(), last.total_variance.mean()) == pytest.approx((1, 18.75), rel=0.35)


@pytest.mark.slow
def test_a_data_frame_of_dummies():
    rows = pd.get_dummies(pd.DataFrame({"size": X[:, 0].astype(float), "town": np.resize(["a", "b", "c"], 256)}))
    y = 150 + 20 * rows["town_a"] + normal(256, seed=1)
    (model := regressor()).fit(rows, y, epochs=20, validation_split=0.25, verbose=0)
    assert np.std(nib_tfp.predict(model, rows).mean[:, 0] - y) < 3 and widths(model, rows).mean() < 12


@pytest.mark.tensorflow
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.slow
def test_sparse_data_is_scaled_to_and_calibrated_on(as_tensor):
    import tensorflow as tf

    x, y = X * (X > 0.5), 150 + 5 * normal(256, seed=1)
    rows = tf.sparse.from_dense(x) if as_tensor else sparse.coo_matrix(x)
    model = regressor(keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(1)]))
    new = NEW[0][:256] * (NEW[0][:256] > 0.5)
    model.fit(
        rows,
        y,
        epochs=3,
        validation_data=(tf.sparse.from_dense(new) if as_tensor else sparse.coo_matrix(new), y),
        verbose=0,
    )
    assert widths(model, rows).mean() == pytest.approx(3.29 * 5, rel=0.15)
    np.testing.assert_allclose(*(nib_tfp.predict(model, each, seed=0).mean for each in (rows, x)), rtol=1e-5)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_several_outputs_train_on_a_distributed_data_set(two_replicas):
    with two_replicas.scope():
        x = keras.Input((4,))
        model = regressor(keras.Model(x, [layers.Dense(1)(x), layers.Dense(1)(x)]), ["mse", "mae"])
    data = two_replicas.experimental_distribute_dataset(tf_data(X, (150 + X[:, :1], X[:, 1:2])))
    model.fit(data, validation_data=data, steps_per_epoch=8, validation_steps=8, verbose=0)
    assert nib_tfp.predict(model, X)[0].mean.mean() == pytest.approx(150, abs=1)


@pytest.mark.parametrize("name", ["py_dataset", "torch", pytest.param("tf_data", marks=pytest.mark.tensorflow)])
@pytest.mark.slow
def test_a_certificate_reads_every_form_alike(name):
    (x, y), model = blobs(), nib_tfp.bottleneck(dense_net())
    expected = nib_tfp.certify(model, x[1::2], y[1::2], draws=256, seed=0)
    stream = STREAMS[name](x, np.where(WEIGHTS > 0, y, -1), WEIGHTS)
    assert nib_tfp.certify(model, stream, draws=256, seed=0) == expected
    with pytest.raises(ValueError, match="for ever"):
        nib_tfp.predict(model, Listed(x, endless=True))


@pytest.mark.slow
def test_intervals_are_never_those_of_other_weights(tmp_path):
    model, path = regressor(), tmp_path / "checkpoint.keras"
    model.fit(X, 4 * normal(256, seed=1), epochs=3, validation_split=0.4, verbose=0)
    assert widths(model).mean() > 10
    quiet = 0.3 * normal(256, seed=1)
    model.fit(generator(X, quiet), steps_per_epoch=100, callbacks=[keras.callbacks.ModelCheckpoint(path)], verbose=0)
    for unchecked in (model, keras.saving.load_model(path)):
        with pytest.raises(ValueError, match="calibrate"):
            widths(unchecked)
    for change in (lambda: model.train_on_batch(X, quiet), lambda: nib_tfp.set_capacity(model, 0.1)):
        nib_tfp.calibrate(model, NEW[0][:256], quiet)
        assert widths(model).mean() == pytest.approx(1, rel=0.3)
        change()
        with pytest.raises(ValueError, match="calibrate"):
            widths(model)


def test_training_batch_by_batch_finds_the_scale_too():
    (model := regressor()).train_on_batch(X, 150 + X[:, 0])
    assert as_numpy(model(X)).mean() == pytest.approx(150, abs=1)


def with_gap(array, *place, value=np.nan):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": with_gap(X, 201, 2), "y": X[:, 0]}, "training inputs .* row 201, column 2"),
        ({"x": pd.DataFrame(with_gap(X, 7, 3, value=np.inf)), "y": X[:, 0]}, "row 7, column 3"),
        ({"x": Listed(with_gap(X, 201, 2), X[:, 0])}, "row 201, column 2"),
        ({"x": X, "y": with_gap(X[:, 0], 5)}, "training targets .* row 5,"),
        (
            {"x": X, "y": X[:, 0], "validation_data": (with_gap(X, 9, 0), X[:, 0])},
            "validation inputs .* row 9, column 0",
        ),
        ({"x": X, "y": X[:, 0], "validation_data": (X[:, :3], X[:, 0])}, "validation data"),
        ({"x": X, "y": X[:, 0], "validation_data": (X, X[:9, 0])}, "one length"),
    ],
)
def test_bad_data_is_named_before_the_first_step(arguments, message):
    model = regressor(dense_net(outputs=1, activation=None))
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments, verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_a_gap_far_into_a_stream_is_named_and_harms_no_weight():
    x, model = with_gap(normal(4096, 4), 4000, 1), regressor()
    with pytest.raises(ValueError, match="row 4000, column 1"):
        model.fit(Listed(x, normal(4096)), verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_gaps_that_the_model_and_its_loss_handle_are_no_error():
    def skipping(targets, outputs):
        return ops.square(ops.where(ops.isnan(targets), ops.stop_gradient(outputs), targets) - outputs)

    model = regressor(chain(layers.Lambda(lambda x: ops.where(ops.isnan(x), 0.0, x)), layers.Dense(1)), skipping)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(with_gap(X, 3, 1), with_gap(150 + X[:, :1], 4), epochs=2, verbose=0)
    assert as_numpy(model(X)).mean() == pytest.approx(150, abs=1)


@pytest.mark.slow
def test_a_loss_is_known_by_what_it_does_and_not_by_its_name():
    def weighted_crossentropy(labels, logits):
        return 2 * keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    def pinball(targets, outputs):
        return ops.maximum(0.9 * (targets - outputs), -0.1 * (targets - outputs))

    (x, y), model = blobs(), regressor(dense_net(activation=None), weighted_crossentropy)
    model.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="outputs="):
        _ = nib_tfp.predict(model, x).entropy
    assert 0 < nib_tfp.predict(model, x, outputs="logits").entropy.mean() < np.log(3)
    model.compile("adam", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="from_logits"):
        _ = nib_tfp.predict(model, x).entropy
    (model := regressor(loss=pinball)).fit(X, X[:, :1], validation_split=0.2, verbose=0)
    assert widths(model).min() > 0


@pytest.mark.parametrize("weights", [None, np.ones((256, 6))])
@pytest.mark.slow
def test_masked_steps_count_nowhere(weights):
    x = normal(256, 6, 4)
    y = 100 + x[..., :1] + 0.5 * normal(256, 6, 1, seed=1)
    x[:, 3:] = y[:, 3:] = 0
    model = regressor(chain(layers.Masking(), layers.Dense(1), shape=(6, 4)))
    model.fit(x, y, sample_weight=weights, epochs=8, validation_split=0.25, verbose=0)
    assert np.std((as_numpy(model(x)) - y)[:, :3]) < 0.6
    assert widths(model, x)[:, :3].mean() == pytest.approx(3.29 * 0.5, rel=0.2)


@pytest.mark.slow
def test_a_fixed_batch_size_is_kept_to():
    model = regressor(keras.Sequential([keras.Input(batch_shape=(8, 4)), layers.Dense(1)]))
    model.fit(X, normal(256, seed=1), 8, verbose=0)
    nib_tfp.calibrate(model, NEW[0][:1001], normal(1001, seed=2))
    assert widths(model).mean() == pytest.approx(3.29, rel=0.2)


@pytest.mark.tensorflow
def test_an_optional_input_stays_optional():
    class Either(keras.Layer):
        def call(self, first, second=None):
            return first if second is None else first + second

    inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((4,), name="b", optional=True)}
    model = regressor(keras.Model(inputs, layers.Dense(1)(Either()(inputs["a"], inputs["b"]))))
    model.fit({"a": X, "b": None}, 150 + X[:, 0], verbose=0)
    assert nib_tfp.predict(model, {"a": X, "b": None}).mean.mean() == pytest.approx(150, abs=1)
