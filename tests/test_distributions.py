import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, stats
from support import normal

from nib_tfp import capacity
from nib_tfp.distributions import BetaVAEPrior, FixedScaleNormal, NoisyLatent, tfd
from nib_tfp.layers import GaussianLatent, NoisyDense


def test_fixed_scale_normal_is_a_normal_whose_scale_does_not_train():
    loc, scale = tf.Variable([0.5, -1.0]), tf.Variable(0.3)
    ours, theirs, prior = FixedScaleNormal(loc, scale), tfd.Normal(loc, scale), tfd.Normal(0.0, 2.0)
    np.testing.assert_allclose(ours.log_prob(0.2), theirs.log_prob(0.2))
    np.testing.assert_allclose(prior.kl_divergence(ours), prior.kl_divergence(theirs))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(ours.kl_divergence(prior) + ours.sample(seed=1) * 0)
    to_loc, to_scale = tape.gradient(loss, [loc, scale])
    np.testing.assert_allclose(to_loc, loc / 4)
    assert to_scale is None and isinstance(ours[0], FixedScaleNormal)


@pytest.mark.parametrize("kind", [BetaVAEPrior, NoisyLatent])
def test_batches_graphs_moments_and_joints(kind):
    distribution = kind([0.5, 4.0])
    assert distribution.batch_shape == [2] and distribution[1].batch_shape == []
    samples = tf.function(lambda: distribution.sample(200_000, seed=(1, 2)))()
    for values, mean, variance in zip(
        *map(tf.nest.flatten, (samples, distribution.mean(), distribution.variance())), strict=True
    ):
        np.testing.assert_allclose(np.mean(values, 0), mean, atol=0.03)
        np.testing.assert_allclose(np.var(values, 0), variance, rtol=0.03)
    few = tf.nest.map_structure(lambda values: values[:20_000], samples)
    np.testing.assert_allclose(-np.mean(tf.function(distribution.log_prob)(few), 0), distribution.entropy(), atol=0.04)
    joint = tfd.JointDistributionNamed({"z": kind(2.0), "x": lambda z: tfd.Normal(tf.nest.flatten(z)[0], 1.0)})
    assert joint.log_prob(joint.sample(3, seed=(0, 1))).shape == [3]
    with pytest.raises(tf.errors.InvalidArgumentError, match="positive"):
        kind(-1.0, validate_args=True)


def test_kl_between_priors_matches_sampling():
    first, second = BetaVAEPrior(1.0), BetaVAEPrior(3.0)
    samples = first.sample(200_000, seed=(0, 1))
    assert np.mean(first.log_prob(samples) - second.log_prob(samples)) == pytest.approx(
        float(first.kl_divergence(second)), rel=0.02
    )


@pytest.mark.parametrize("beta", [0.1, 1.0, 30.0])
def test_noisy_latent_against_integration_and_the_capacity(beta):
    variance, latent = stats.gamma(beta / 2 + 1, scale=2 / beta), NoisyLatent(np.float64(beta))
    for x in (0.0, 1.0, 5.0):
        density = variance.expect(lambda v, x=x: stats.norm.pdf(x, scale=np.sqrt(v + 1 / beta)))
        assert float(latent.prob(x)) == pytest.approx(density, rel=1e-4)
    given = integrate.quad(lambda v: variance.pdf(v) * np.log(2 * np.pi * np.e * v) / 2, 0, np.inf)[0]
    assert (float(latent.entropy()) - given) / np.log(2) == pytest.approx(capacity.latent_bits(beta), rel=1e-5)


@pytest.mark.parametrize("beta", [0.5, 1.0, 4.0])
def test_map_under_the_prior_has_the_gradients_of_the_beta_vae(beta):
    inputs, layer = [tf.Variable(normal(1, 3)), tf.Variable(normal(1, 3, seed=1))], GaussianLatent(beta)
    with tf.GradientTape(persistent=True) as tape:
        layer([tf.identity(part) for part in inputs], training=True)
        by_map = -tf.reduce_sum(layer.prior.log_prob({"mean": inputs[0], "variance": tf.exp(inputs[1])}))
        by_kl = beta * tf.reduce_sum(layer.posterior(inputs).kl_divergence(tfd.Normal(0.0, 1.0)))
    assert float(layer.losses[0]) == pytest.approx(float(by_kl), rel=1e-5)
    for loss in (by_kl, layer.losses[0]):
        np.testing.assert_allclose(tape.gradient(by_map, inputs), tape.gradient(loss, inputs), atol=1e-5)


def test_layer_losses_equal_what_their_distributions_give():
    fixed = NoisyDense(3, bits=2, prior="gaussian", prior_scale=0.5, train_size=40)
    learned = NoisyDense(3, scale="learned", beta=2, train_size=40)
    for layer in (fixed, learned):
        layer(normal(2, 4), training=True)
        layer.bias.assign(normal(3))
    fall = sum(tf.reduce_sum(w.prior.log_prob(0.0) - w.prior.log_prob(w.posterior.loc)) for w in fixed.noisy_weights)
    assert float(sum(fixed.losses)) == pytest.approx(float(fall) / 40, rel=1e-5)
    kl = float(sum(tf.reduce_sum(w.posterior.kl_divergence(w.prior)) for w in learned.noisy_weights))
    assert float(sum(learned.losses)) == pytest.approx(2 * kl / 40, rel=1e-5)
    assert sum(w.kl_nats() for w in learned.noisy_weights) == pytest.approx(kl, rel=1e-5)
