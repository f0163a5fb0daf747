"""Bounds for one fixed model: from held-out rows, and from the length of a code."""

import dataclasses
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from support import blobs, chain, dense_net, normal

import nib_tfp
from nib_tfp import ModelCertificate, certificates

LOSS = "sparse_categorical_crossentropy"


def compiled(model, loss=LOSS):
    model.compile("adam", loss)
    return model


def coded(model, size=300):
    return nib_tfp.compress(nib_tfp.bottleneck(model, bits=2), size=size)


def by_sign(**options):
    """It says 1 where its input is above 0."""
    return chain(layers.Dense(1, kernel_initializer="ones", **options), shape=(1,))


@pytest.mark.parametrize(("errors", "examples"), [(0, 1), (0, 50), (7, 40), (170, 10_000), (39, 40)])
def test_the_bound_is_clopper_and_pearsons(errors, examples):
    for delta in (0.05, 1e-30):
        exact = stats.beta.isf(delta, errors + 1, examples - errors)
        assert exact <= certificates.binomial_bound(errors, examples, -math.log(delta)) <= exact + 1e-8


def test_the_bound_of_a_long_code_lies_just_inside_chernoffs():
    chernoff = certificates.kl_inverse(0.02, 8000 / 60_000)
    assert chernoff - 2e-4 < certificates.binomial_bound(1200, 60_000, 8000) < chernoff
    assert certificates.binomial_bound(5, 5, 1) == 1


@pytest.mark.parametrize(("terms", "models"), [({}, 1), ({"attempts": 64}, 64), ({"bits": 6}, 64)])
def test_the_best_of_many_models_with_a_known_error_beats_its_bound_no_more_often_than_delta(terms, models):
    """Without the attempts or the bits, the best of 64 would do so nearly always."""
    bounds = np.array([ModelCertificate(k, 300, 0.1, **terms).error_bound for k in range(120)])
    fewest = np.random.default_rng(0).binomial(300, 0.2, (20_000, models)).min(1)
    assert 0.05 < np.mean(bounds[fewest] < 0.2) <= 0.1


def test_held_out_rows_with_a_known_error_give_wrong_bounds_no_more_often_than_delta():
    model, random, wrong = by_sign(activation="sigmoid"), np.random.default_rng(0), []
    for _ in range(200):
        x = random.normal(size=(60, 1))
        found = nib_tfp.certify(
            model, x, (x > 0) ^ (random.random((60, 1)) < 0.3), held_out=True, delta=0.2, by_class=True
        )
        wrong.append([found.error_bound < 0.3, min(one.error_bound for one in found.by_class.values()) < 0.3])
    assert np.all((np.mean(wrong, 0) > 0.05) & (np.mean(wrong, 0) <= 0.2))


def test_errors_are_counted_for_each_class_in_any_form():
    (x, y), model = blobs(300), dense_net()
    wrong = model(x).numpy().argmax(1) != y
    found = nib_tfp.certify(model, x, y, held_out=True, attempts=2, by_class=True)
    assert found.error_bound == pytest.approx(stats.beta.isf(0.025, wrong.sum() + 1, 300 - wrong.sum()))
    assert [(one.errors, one.examples, one.attempts) for one in found.by_class.values()] == [
        (wrong[y == c].sum(), np.sum(y == c), 6) for c in range(3)
    ]
    stream = tf.data.Dataset.from_tensor_slices((x, np.eye(3)[y])).batch(7)
    assert nib_tfp.certify(model, stream, held_out=True, attempts=2, by_class=True) == found


def test_a_regression_is_bounded_within_a_tolerance():
    x, noise = normal(400, 1), normal(400, seed=1)
    found = nib_tfp.certify(by_sign(), x, x[:, 0] + noise, held_out=True, tolerance=1.5)
    assert found.errors == np.sum(np.abs(noise) > 1.5) and "misses by more than 1.5" in str(found)
    with pytest.raises(ValueError, match="`tolerance`"):
        nib_tfp.certify(by_sign(), x, noise, held_out=True)
    with pytest.raises(ValueError, match="is a classifier"):
        nib_tfp.certify(dense_net(), *blobs(), held_out=True, tolerance=1)


def test_equal_rows_give_the_larger_bound():
    x, model = np.abs(normal(100, 1)), by_sign(activation="sigmoid")
    copies = nib_tfp.certify(model, np.tile(x, (9, 1))[1:], np.ones(899), held_out=True)
    chance = nib_tfp.certify(model, np.r_[x, -np.ones((100, 1))], np.ones(200), held_out=True)
    assert copies.examples == 100 and chance.error_bound > 0.5


def test_rows_that_a_model_is_known_to_have_seen_are_not_held_out():
    (x, y), noisy = blobs(300), compiled(nib_tfp.bottleneck(dense_net()))
    noisy.fit(x[:100], y[:100], validation_data=(x[100:200], y[100:200]), verbose=0)
    for model in (
        noisy,
        nib_tfp.strip(noisy),
        nib_tfp.bottleneck(noisy),
        (code := nib_tfp.compress(noisy)),
        code.model,
    ):
        for rows in (slice(99, 100), slice(190, None)):
            with pytest.raises(ValueError, match="not held out"):
                nib_tfp.certify(model, x[rows], y[rows], held_out=True)
        assert nib_tfp.certify(model, x[200:], y[200:], held_out=True).examples == 100


def test_a_model_that_draws_at_inference_is_no_fixed_model():
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Lambda(lambda x: tf.nn.dropout(x, 0.5))(dense_net()(inputs)))
    with pytest.raises(ValueError, match="differently each time"):
        nib_tfp.certify(model, *blobs(), held_out=True, outputs="probabilities")


def test_a_code_pays_for_its_bytes_its_length_and_its_widths():
    (x, y), code = blobs(), coded(dense_net(), 50)
    found = nib_tfp.certify(code, x, y)
    assert found.bits == pytest.approx(400 + math.log2(50 * 51) + math.log2(16 * 17))
    assert found.errors == np.sum(code.model(x).numpy().argmax(1) != y)
    code.model.layers[0].bias.assign(np.ones(16))
    with pytest.raises(ValueError, match="was changed"):
        nib_tfp.certify(code, x, y)


FLIPS = np.arange(200)[:, None], np.random.default_rng(0).integers(2, size=200)


def hiding(layer, shape=(1,), dtype="float32"):
    """A model whose configuration tells the coin flips."""
    return keras.Sequential(
        [
            keras.Input(shape, dtype=dtype),
            *layer,
            layers.Flatten(),
            layers.Dense(1, "sigmoid", kernel_initializer="ones", bias_initializer=keras.initializers.Constant(-0.5)),
        ]
    )


def test_flips_in_statistics_or_a_vocabulary_are_counted_and_in_a_constant_refused():
    x, y = FLIPS
    words = layers.IntegerLookup(vocabulary=np.flatnonzero(y).tolist())
    scales = layers.Normalization(mean=np.zeros(200), variance=np.where(y, 0.25, 1e6))
    for model, inputs in ((hiding([words], dtype="int64"), x), (hiding([scales], (200,)), np.eye(200))):
        found = nib_tfp.certify(
            nib_tfp.compress(nib_tfp.bottleneck(model, bits=8, output_scale=False, prior_scale=1)), inputs, y
        )
        assert found.errors < 20 and found.error_bound > 0.5
    with pytest.raises(ValueError, match=r"does not hold .* \(constant\)"):
        nib_tfp.certify(coded(hiding([layers.Rescaling(y.tolist())], (200,))), np.eye(200), y)


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 60, 200])
def test_a_code_of_coin_flips_never_certifies_under_a_half(size):
    x, y = normal(600, 600), np.random.default_rng(1).integers(2, size=600)
    model = compiled(chain(layers.Dense(1, "sigmoid", use_bias=False), shape=(600,)), "binary_crossentropy")
    found = nib_tfp.certify(nib_tfp.compress(model, x, y, size=size, steps=320, price=0, seed=0, verbose=False), x, y)
    assert dataclasses.replace(found, bits=0).error_bound < 0.5 < found.error_bound


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "attempts"), [("learned", 1), ("data_free", 1), (None, 2)])
def test_train_certified_returns_a_stock_model_that_its_bound_covers(prior, attempts):
    (x, y), (new_x, new_y), stages = blobs(3000), blobs(20_000, seed=5), []

    def train(stage):
        stages.append(stage)
        stage.fit(0)

    result = nib_tfp.train_certified(dense_net(), x, y, prior=prior, steps=320, draws=9, seed=0, train=train)
    found, rows = result.certificate, result.certifying_rows
    assert all(type(layer).__module__.startswith("keras.") for layer in result.model.layers)
    assert np.mean(result.model(new_x).numpy().argmax(1) != new_y) < found.error_bound < 0.2
    assert (found.errors, found.attempts) == (np.sum(result.model(x[rows]).numpy().argmax(1) != y[rows]), attempts)
    if prior == "data_free":
        assert found == nib_tfp.certify(result.code, x, y) and result.holdout_bound is None
    else:
        assert not set(stages[0].x[:, 0]) & set(x[rows, 0]) and found.examples == 900
        with pytest.raises(ValueError, match="not held out"):
            nib_tfp.certify(result.model, x, y, held_out=True)


def test_the_search_ends_at_the_best_size():
    from nib_tfp.bounds.training import CertifiedModel, _search

    def at(size):
        return CertifiedModel(None, ModelCertificate(round(9e6 / size), 60_000, bits=8 * size), None, None)

    best = min(at(size).certificate.error_bound for size in range(300, 3000, 50))
    assert min(one.certificate.error_bound for one in _search(at, 20, 60_000, 1.0)) == pytest.approx(best, rel=0.02)
    assert not _search(at, 20, 60_000, 0.001)
