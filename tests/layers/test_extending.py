"""A new likelihood or prior is one class."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats
from support import as_numpy, chain, normal

import nib_tfp
from nib_tfp import likelihoods
from nib_tfp.layers import NoisyDense
from nib_tfp.layers.noise import priors


@pytest.fixture(autouse=True)
def _forgetting_new_types():
    registries = [(registry, dict(registry)) for registry in (likelihoods.base.TYPES, priors.PRIORS)]
    yield
    for registry, before in registries:
        registry.clear()
        registry.update(before)


@pytest.mark.slow
def test_a_likelihood_for_counts():
    class Poisson(likelihoods.Likelihood):
        names = ("counts",)

        @classmethod
        def recognize(cls, head):
            return "counts" if head.loss == "poisson" else None

        def nll(self, outputs, targets):
            return outputs - targets * ops.log(outputs)

        def interval(self, prediction, coverage):
            return stats.poisson.interval(coverage, prediction.mean)

    x = normal(1000, 4)
    y = np.random.default_rng(0).poisson(np.exp(1 + 0.5 * x[:, :1])).astype("float32")
    model = nib_tfp.bottleneck(chain(keras.layers.Dense(1, "exponential")), scale="learned", train_size=1000)
    model.compile(keras.optimizers.Adam(0.03), "poisson")
    model.fit(x, y, epochs=10, verbose=0)
    prediction = nib_tfp.predict(model, x)
    lower, upper = prediction.interval(0.9)
    assert prediction.kind == "counts" and lower.min() >= 0 and 0.9 < np.mean((lower <= y) & (y <= upper)) < 0.98
    energy = nib_tfp.free_energy.estimate(model, x, y)
    assert energy.nats - energy.kl_nats == pytest.approx(np.sum(prediction.mean - y * np.log(prediction.mean)), rel=0.1)


def test_a_new_likelihood_keeps_the_output_scale():
    class Poisson(likelihoods.Likelihood):
        names = ("counts",)

        @classmethod
        def recognize(cls, head):
            return "counts" if head.loss == "poisson" else None

    model = nib_tfp.bottleneck(chain(keras.layers.Dense(1, "softplus")))
    model.compile("adam", "poisson")
    nib_tfp.adapt(model, normal(200, 4), np.random.default_rng(0).poisson(150, (200, 1)).astype("float32"))
    assert as_numpy(model(normal(200, 4))).mean() == pytest.approx(150, rel=0.05)


def test_a_prior_with_heavy_tails(tmp_path):
    class Laplace(priors.Prior):
        name, is_penalized = "laplace", True

        def penalty_nats(self, deviation, scale):
            return ops.sum(ops.abs(deviation)) * 2**0.5 / scale

    chain(NoisyDense(3, prior="laplace", prior_scale=0.5, train_size=10)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    density = stats.laplace(scale=0.5 / 2**0.5)
    expected = np.sum(density.logpdf(0) - density.logpdf(as_numpy(model.layers[0].kernel))) / 10
    assert float(sum(model.losses)) == pytest.approx(expected, rel=1e-5)
    assert nib_tfp.report(model).doubts == ["the Laplace prior does not cap the weights"]
