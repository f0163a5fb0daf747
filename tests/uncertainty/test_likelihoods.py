"""Counts, heads with a variance, several labels, distillation, and a posterior as the next prior."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special, stats
from sklearn import metrics as peer
from support import as_numpy, blobs, chain, dense_net, normal

import nib_tfp
from nib_tfp import likelihoods, metrics
from nib_tfp.distributions import tfd
from nib_tfp.layers.noisy import noisy_weights

X = normal(2000, 4)


@pytest.mark.parametrize(
    "head", [lambda: [layers.Dense(1, "exponential")], lambda: [layers.Dense(1), layers.Lambda(ops.exp)]]
)
def test_large_counts_start_at_their_mean_on_every_seed(head):
    y = np.random.default_rng(0).poisson(190 * np.exp(0.1 * X[:, 0])).astype("float32")
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        (model := nib_tfp.bottleneck(chain(layers.Dense(8, "relu"), *head()))).compile("adam", "poisson")
        nib_tfp.adapt(model, X, y)
        assert as_numpy(model(X)).mean() == pytest.approx(190, rel=0.2)


@pytest.mark.parametrize(("rate", "loss", "activation"), [(190, "poisson", "exponential"), (3.5, "mse", None)])
@pytest.mark.slow
def test_intervals_of_counts_hold_and_are_never_negative(rate, loss, activation):
    y = np.random.default_rng(0).poisson(truth := rate * np.exp(0.4 * X[:, 0])).astype("float32")
    (model := nib_tfp.bottleneck(dense_net(4, 1, activation))).compile(keras.optimizers.Adam(0.02), loss)
    model.fit(X[:1000], y[:1000], 50, 10, validation_split=0.4, verbose=0)
    prediction = nib_tfp.predict(model, X[1000:])
    lower, upper = (end[:, 0] for end in prediction.interval())
    assert np.mean(np.abs(prediction.mean[:, 0] / truth[1000:] - 1)) < 0.15
    assert lower.min() >= 0 and 0.85 < np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) < 0.95


VARIANCES = {
    "mean_log_variance": ops.exp,
    "mean_log_std": lambda part: ops.exp(2 * part),
    "mean_variance": lambda part: part + 1e-6,
    "mean_std": ops.square,
    "mean_softplus_variance": ops.softplus,
    "mean_softplus_std": lambda part: ops.square(ops.softplus(part) + 1e-3),
}


def gaussian_loss(name):
    def loss(y, outputs):
        variance = VARIANCES[name](outputs[:, 1])
        return ops.log(variance) / 2 + ops.square(ops.ravel(y) - outputs[:, 0]) / (2 * variance)

    return loss


@pytest.mark.parametrize("name", VARIANCES)
def test_the_form_of_a_variance_is_read_from_the_loss(name):
    (model := chain(layers.Dense(2))).compile("adam", gaussian_loss(name))
    (kind,), outputs, y = likelihoods.of(model), 0.5 + np.abs(normal(5, 2)), normal(5, 1, seed=1)
    expected = -stats.norm.logpdf(y, outputs[:, :1], np.sqrt(as_numpy(VARIANCES[name](outputs[:, 1:]))))
    assert kind.name == name
    np.testing.assert_allclose(kind.nll(ops.array(outputs), ops.array(y)), expected, rtol=0.01)


def test_other_losses_are_not_taken_for_one():
    def quantiles(y, outputs):
        return ops.maximum([0.1, 0.9] * (y - outputs), [-0.9, -0.1] * (y - outputs))

    (model := chain(layers.Dense(2))).compile("adam", quantiles)
    assert not isinstance(likelihoods.only(model), likelihoods.MeanVariance)


def test_the_poisson_likelihood_against_scipy():
    rates, counts = np.array([[0.2], [190.0]], "float32"), np.array([[0.0], [170.0]], "float32")
    found = likelihoods.named("counts").nll(ops.array(rates), ops.array(counts))
    np.testing.assert_allclose(found, -stats.poisson.logpmf(counts, rates), rtol=1e-4)


@pytest.mark.slow
def test_intervals_follow_a_heads_own_variance_also_once_its_loss_is_gone(tmp_path):
    y = 150 + 5 * X[:, 0] + (noise := 3 * np.exp(0.7 * X[:, 1])) * normal(2000, seed=1)
    model = nib_tfp.bottleneck(dense_net(4, 2, None))
    model.compile(keras.optimizers.Adam(0.02), gaussian_loss("mean_log_variance"))
    model.fit(X[:700], y[:700], 50, 15, verbose=0)
    nib_tfp.calibrate(model, X[700:1000], y[700:1000])
    model.save(tmp_path / "model.keras")
    lower, upper = nib_tfp.predict(
        keras.saving.load_model(tmp_path / "model.keras", compile=False), X[1000:]
    ).interval()
    assert lower.shape == (1000, 1) and 0.84 < np.mean((lower[:, 0] <= y[1000:]) & (y[1000:] <= upper[:, 0])) < 0.96
    assert stats.spearmanr((upper - lower)[:, 0], noise[1000:])[0] > 0.85


def test_several_labels_are_scored_one_by_one():
    probabilities = special.expit(2 * normal(300, 4).astype("float64"))
    labels = np.random.default_rng(1).random((300, 4)) < probabilities
    flat = labels.ravel(), probabilities.ravel()
    assert metrics.negative_log_likelihood(labels, probabilities) == pytest.approx(peer.log_loss(*flat))
    assert metrics.accuracy(labels, probabilities) == pytest.approx(1 - peer.hamming_loss(labels, probabilities > 0.5))
    assert metrics.brier_score(labels, probabilities) == pytest.approx(2 * peer.brier_score_loss(*flat))


@pytest.mark.slow
def test_a_distilled_network_answers_as_the_draws_do(tmp_path):
    (x, y), plain = blobs(1000), chain(layers.Dense(32, "relu"), layers.Dropout(0.5), layers.Dense(3))
    model = nib_tfp.bottleneck(plain, bits=0.3)
    model.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:500], y[:500], 50, 5, validation_split=0.4, verbose=0)
    nib_tfp.export(model, tmp_path / "out", distill=x[:300])
    stock, drawn = keras.models.load_model(tmp_path / "out"), nib_tfp.predict(model, x[500:], 1000).mean
    near, far = (np.abs(special.softmax(network(x[500:]), 1) - drawn).mean() for network in (stock, model))
    assert near < 0.012 and near < far / 2 and stock.count_params() == plain.count_params()
    assert "distilled" in nib_tfp.read_card(tmp_path / "out")["capacity"]["covers"]
    with pytest.raises(ValueError, match="Leave out `draws`"):
        nib_tfp.strip(model, 4, distill=x)


def test_a_posterior_becomes_the_next_prior(tmp_path):
    first = nib_tfp.bottleneck(dense_net(outputs=1, activation=None), scale="learned", train_size=100)
    for weight in noisy_weights(first):
        weight.log_scale.assign(normal(*weight.variable.shape) / 2 - 2.4)
        weight.variable.assign(normal(*weight.variable.shape, seed=3) / 3)
    nib_tfp.bottleneck(first, prior="posterior", train_size=50).save(tmp_path / "next.keras")
    second = keras.saving.load_model(tmp_path / "next.keras")
    np.testing.assert_allclose(*(nib_tfp.predict(m, X[:9], 3, seed=0).mean for m in (first, second)), atol=1e-4)
    assert nib_tfp.report(second).nominal_bits == pytest.approx(0, abs=1e-3)
    for weight in noisy_weights(second):
        weight.variable.assign(weight.variable + 0.1)
        weight.log_scale.assign(weight.log_scale - 0.5)
    nats = sum(np.sum(tfd.kl_divergence(weight.posterior, weight.prior)) for weight in noisy_weights(second))
    assert float(sum(second.losses)) * 50 == pytest.approx(nats, rel=1e-4)
    assert nib_tfp.report(second).nominal_bits * np.log(2) == pytest.approx(nats, rel=1e-4)
    with pytest.raises(ValueError, match='scale="learned"'):
        nib_tfp.bottleneck(nib_tfp.bottleneck(dense_net()), prior="posterior", train_size=50)


@pytest.mark.slow
def test_two_halves_of_the_data_give_the_posterior_of_the_whole():
    """With orthogonal inputs, a linear model's exact posterior has independent weights."""
    x = np.tile(np.eye(4, dtype="float32"), (16, 1))
    y, model = x @ [2, -1, 0, 1] + normal(64), chain(layers.Dense(1, use_bias=False))
    model = nib_tfp.bottleneck(model, scale="learned", prior_scale=1, train_size=32)
    for rows in (slice(32), slice(32, None)):
        model = nib_tfp.bottleneck(model, prior="posterior", train_size=32) if rows.start else model
        rate = keras.optimizers.schedules.CosineDecay(0.05, 600)
        model.compile(keras.optimizers.Adam(rate), lambda y, guess: ops.square(y - guess) / 2)
        model.fit(np.tile(x[rows], (1200, 1)), np.tile(y[rows], 1200)[:, None], 64, verbose=0)
    posterior = noisy_weights(model)[0].posterior
    np.testing.assert_allclose(posterior.mean()[:, 0], x.T @ y / 17, atol=0.06)
    np.testing.assert_allclose(posterior.stddev(), 17**-0.5, rtol=0.12)
