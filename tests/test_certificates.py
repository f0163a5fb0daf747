import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from support import blobs, dense_net, normal

import nib_tfp
from nib_tfp import certificates
from nib_tfp.bounds import pac_bayes
from nib_tfp.draws import exact_per_example
from nib_tfp.layers import Noisy, NoisyConv2D, NoisyDense

LOSS = "sparse_categorical_crossentropy"


def fitted(model, x, y, epochs=5):
    model.compile(keras.optimizers.Adam(0.03), LOSS)
    model.fit(x, y, 64, epochs, verbose=0)
    return model


@pytest.mark.parametrize(
    ("q", "budget", "p"),
    [
        (0, 0.01, 0.009950166250831947),
        (0.03, 1e-6, 0.030241873713840847),
        (0.5, 0.5, 0.897530048810325),
        (0.9, 2, 0.9999999999201467),
    ],
)
def test_kl_inverse_rounds_up(q, budget, p):
    assert p <= certificates.kl_inverse(q, budget) < p + 1e-11


def test_risk_bound():
    assert certificates.risk_bound(0.03, 10_000, 5000, 60_000, 0.025, 0.01) == pytest.approx(
        0.16460639446037614, rel=1e-10
    )
    assert certificates.risk_bound(0, 1000, 0, 1000, 0.05, 0.01) == pytest.approx(0.019127486666382656, rel=1e-10)
    assert certificates.risk_bound(0.1, 10, np.inf, 100) == 1


@pytest.mark.parametrize("step", ["examples", "draws"])
def test_each_step_of_the_bound_fails_as_often_as_it_may_and_no_more(step):
    """For one fixed model the chance of a wrong bound is a binomial sum. Chernoff's bound is within a small factor."""
    if step == "examples":
        bounds, allowed = [certificates.risk_bound(k / 400, 10**15, 0, 400, 0.2, 0.01) for k in range(401)], 0.2 / 40
    else:
        bounds, allowed = [certificates.risk_bound(k / 400, 400, 0, 10**15, 0.2, 0.1, 5) for k in range(401)], 0.1 / 10
    # The worst true errors lie just above a bound. With no errors at all, Chernoff's bound is exact.
    chances = [stats.binom.cdf(k, 400, bound) for k, bound in enumerate(bounds[:300])]
    assert max(chances) <= allowed and max(chances) == pytest.approx(allowed, rel=0.01)


def test_the_bound_holds_for_a_learner_that_only_its_kl_keeps_honest():
    """On coin flips the true error is a half. These weights learn the flips as cheaply as a Gaussian channel can."""
    model, random = keras.Sequential([keras.Input((3000,))]), np.random.default_rng(0)
    model.add(NoisyDense(1, "sigmoid", use_bias=False, noise_scale=1.0, prior_scale=9))
    for strength in (0.004, 0.008, 0.012):
        x, y = random.normal(size=(3000, 3000)).astype("float32"), random.integers(2, size=3000)
        model.layers[0].kernel.assign(strength * x.T @ (2.0 * y[:, None] - 1))
        certificate = nib_tfp.certify(model, x, y, draws=30_000, attempts=1, seed=0)
        assert 0.5 < certificate.error_bound < 0.62
    assert dataclasses.replace(certificate, kl_nats=certificate.kl_nats / 3).error_bound < 0.5


@pytest.mark.slow
def test_random_labels_never_certify_below_chance():
    x, y = normal(200, 50), np.random.default_rng(1).integers(2, size=200)
    model = fitted(nib_tfp.bottleneck(dense_net(50, 2, width=64), bits=3), x, y, epochs=40)
    certificate = nib_tfp.certify(model, x, y, draws=4000)
    assert certificate.empirical_error < 0.1 and certificate.error_bound > 0.5 and "vacuous" in str(certificate)


def convolutional():
    layers = [keras.layers.Reshape((2, 2, 1)), NoisyConv2D(4, 2, padding="same", bits=1.5), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((4,)), *layers, NoisyDense(3, "softmax", scale="learned", train_size=300)])


@pytest.mark.parametrize(
    ("make", "draws"), [(lambda: nib_tfp.bottleneck(dense_net(), 1), 30_000), (convolutional, 9000)]
)
@pytest.mark.slow
def test_the_fast_estimate_agrees_with_a_full_pass_per_draw(make, draws):
    x, y = blobs(300)
    model = fitted(make(), x, y)
    slow = [np.mean(nib_tfp.predict(model, x, 1, seed).mean.argmax(1) != y) for seed in range(500)]
    fast = nib_tfp.certify(model, x, y, draws=draws, seed=0)
    assert fast.draws == draws and fast.examples == 300 and np.mean(slow) > 0.03
    assert abs(fast.empirical_error - np.mean(slow)) < 4 * np.sqrt(np.var(slow) / 500 + 0.25 / draws)
    stream = tf.data.Dataset.from_tensor_slices((x, np.eye(3)[y])).batch(7)
    assert nib_tfp.certify(model, stream, draws=draws, seed=0) == fast


def test_groups_that_share_a_draw_count_as_one():
    x, y = blobs(301)
    assert nib_tfp.certify(convolutional(), x, y, draws=100, seed=0).draws == 100


def test_only_dense_layers_used_once_count_per_example():
    inputs, shared, last = keras.Input((4,)), NoisyDense(4), NoisyDense(2)
    assert exact_per_example(keras.Model(inputs, last(shared(shared(inputs))))) == [last]
    steps = keras.Input((3, 4))
    assert not exact_per_example(keras.Model(steps, NoisyDense(2)(keras.ops.reshape(steps, (-1, 4)))))
    assert not exact_per_example(keras.Model(steps, keras.layers.TimeDistributed(NoisyDense(2))(steps)))


def test_the_kl_ignores_the_users_prior_scale_and_pays_for_the_grid():
    layers = [NoisyDense(3, noise_scale=0.1, prior_scale=scale, prior="gaussian", train_size=9) for scale in (0.01, 5)]
    for layer in layers:
        layer.build((None, 4))
        layer.kernel.assign(normal(4, 3))
    expected = 12 / 2 * np.log1p(np.mean(normal(4, 3) ** 2) / 0.1**2) + 2 * np.log(2**14)
    assert [pac_bayes.grid_kl_nats(layer) for layer in layers] == pytest.approx([expected] * 2, abs=1e-3)


def frozen_backbone():
    model = dense_net()
    model.layers[0].trainable = False
    return model


def with_layer(layer):
    return keras.Sequential([keras.Input((4,)), layer, dense_net()])


def used_outside_its_wrapper():
    inputs, inner = keras.Input((4,)), keras.layers.Dense(3)
    return keras.Model(inputs, Noisy(inner)(inputs) + inner(inputs))


def trained_after_the_declaration():
    model = nib_tfp.bottleneck(frozen_backbone(), pretrained=True)
    model.layers[0].trainable = True
    fitted(model, *blobs(), epochs=1).layers[0].trainable = False
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (dense_net, "no noise"),
        (lambda: nib_tfp.bottleneck(dense_net(), prior="improper"), "improper"),
        (lambda: nib_tfp.bottleneck(dense_net(), layers=["head"]), "hidden/kernel"),
        (lambda: nib_tfp.bottleneck(fitted(dense_net(), *blobs(), epochs=1)), "pretrained=True"),
        (lambda: nib_tfp.bottleneck(frozen_backbone()), "frozen"),
        (lambda: nib_tfp.bottleneck(with_layer(keras.layers.BatchNormalization())), "moving"),
        (lambda: nib_tfp.bottleneck(with_layer(keras.layers.Normalization(mean=1, variance=2))), "preprocessing"),
        (used_outside_its_wrapper, "No noise covers"),
        (trained_after_the_declaration, "frozen"),
        (lambda: nib_tfp.bottleneck(dense_net(outputs=1, activation=None)), "regression"),
        (lambda: nib_tfp.bottleneck(dense_net(outputs=2)), "labels do not fit"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        nib_tfp.certify(make(), *blobs())


def test_declared_weights_certify_also_after_saving(tmp_path):
    nib_tfp.bottleneck(frozen_backbone(), pretrained=True).save(tmp_path / "model.keras")
    assert nib_tfp.certify(keras.saving.load_model(tmp_path / "model.keras"), *blobs(), draws=256).examples == 256


def test_repeated_examples_and_bad_deltas():
    (x, y), model = blobs(), nib_tfp.bottleneck(dense_net())
    data = tf.data.Dataset.from_tensor_slices((x, y))
    for arguments in (
        [data.repeat().batch(8)],
        [data.repeat().take(300).batch(8)],
        [np.tile(x, (2, 1)), np.tile(y, 2)],
    ):
        with pytest.raises(ValueError, match="repeat"):
            nib_tfp.certify(model, *arguments)
    for delta in (0, 1, np.nan):
        with pytest.raises(ValueError, match="delta"):
            nib_tfp.certify(model, x, y, delta=delta)


def test_train_certified_refuses_a_trained_model():
    with pytest.raises(ValueError, match="trained already"):
        nib_tfp.train_certified(fitted(dense_net(), *blobs(), epochs=1), *blobs())


def flips(count=200):
    return normal(count, 150), np.random.default_rng(1).integers(2, size=count)


@pytest.mark.slow
def test_copies_are_no_evidence():
    x, y = flips()
    model = fitted(nib_tfp.bottleneck(dense_net(150, 2, width=8), bits=1), x, y, epochs=40)
    copies = np.tile(x, (40, 1))[1:], np.tile(y, 40)[1:]
    assert nib_tfp.certify(model, *copies, draws=8000, independent=True).error_bound < 0.5
    certificate = nib_tfp.certify(model, *copies, draws=8000)
    assert certificate.error_bound > 0.5 and (certificate.examples, certificate.copies) == (200, 7799)
    assert "7,799 rows equal another" in str(certificate)


def test_rows_that_are_equal_by_chance_still_count():
    """Half of all examples are one row, on which the model errs. Without its copies the bound would be under 20%."""
    x = np.concatenate([np.abs(normal(999, 1)) + 1, -np.ones((1000, 1))])
    model = keras.Sequential([keras.Input((1,)), NoisyDense(1, "sigmoid", use_bias=False, noise_scale=0.1)])
    model.layers[0].kernel.assign([[1.0]])
    certificate = nib_tfp.certify(model, x, np.ones(1999), draws=2000)
    assert certificate.error_bound > 0.5 and certificate.examples == 1999


@pytest.mark.slow
def test_rows_that_the_prior_saw_a_copy_of_do_not_certify():
    x, y = flips(600)
    rows = np.concatenate([np.arange(600), *[np.arange(200)] * 20])
    result = nib_tfp.train_certified(dense_net(150, 2, width=64), x[rows], y[rows], prior="learned", epochs=1, seed=0)
    assert result.certificate.copies and min(result.certificate.error_bound, result.holdout_bound) > 0.5


def test_one_seed_gives_each_model_its_own_draws():
    (x, y), model, errors = blobs(300), nib_tfp.bottleneck(dense_net()), []
    for change in (0, 0, 1e-7, 1e-7):
        model.weights[0].assign(model.weights[0] + change)
        errors.append(nib_tfp.certify(model, x, y, draws=30_000, seed=0).empirical_error)
    assert errors[0] == errors[1] and len(set(errors)) == 3


def test_the_free_energy_refuses_what_has_seen_the_targets():
    (x, y), energy = flips(), nib_tfp.free_energy
    backbone = keras.layers.EinsumDense("ab,bc->ac", 16, "tanh", name="hidden")
    trained = fitted(keras.Sequential([keras.Input((150,)), backbone, keras.layers.Dense(2, "softmax")]), x, y, 20)
    converted = nib_tfp.bottleneck(trained, scale="learned", train_size=200)
    trained.layers[0].trainable = False
    on_backbone = keras.Sequential([keras.Input((150,)), trained.layers[0], keras.layers.Dense(2, "softmax")])
    for model in (converted, nib_tfp.bottleneck(on_backbone, scale="learned", train_size=200)):
        for measure in (energy.estimate, lambda *arguments: energy.rank([arguments[0]], *arguments[1:])):
            with pytest.raises(ValueError, match="pretrained=True"):
                measure(model, x, y)
    for search in (lambda: energy.rank([on_backbone], x, y), lambda: energy.prune(on_backbone, x, y)):
        with pytest.raises(ValueError, match=r"hidden/kernel \(frozen\)"):
            search()
    new_x, new_y = normal(200, 150, seed=7), y
    stream = tf.data.Dataset.from_tensor_slices((new_x, new_y)).batch(50)
    assert energy.rank([on_backbone], stream, steps=50, pretrained=True)[0].free_energy.nats > 200 * np.log(2)


def test_a_layer_that_xla_cannot_compile_still_certifies():
    parts = [keras.Input((5,), dtype="int32"), keras.layers.CategoryEncoding(10), keras.layers.Dense(2, "softmax")]
    x = np.random.default_rng(0).integers(9, size=(100, 5))
    assert nib_tfp.certify(nib_tfp.bottleneck(keras.Sequential(parts)), x, np.arange(100) % 2, draws=100).vacuous
