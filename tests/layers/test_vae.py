import keras
import numpy as np
import pytest
from scipy import special, stats
from support import as_numpy

import nib_tfp
from models.vae import build_vae

IMAGES = np.random.default_rng(0).random((6, 3, 2, 1), "float32")


def small(**settings):
    return nib_tfp.bottleneck(build_vae((3, 2, 1), latents=1, depth=2, width=8, **settings), bits=2)


@pytest.mark.parametrize("settings", [{}, {"likelihood": "gaussian", "pixel_scale": 0.5}, {"latent_bits": 1.0}])
def test_bounds_against_quadrature_of_the_stock_model(settings):
    vae, grid = small(**settings), np.linspace(-9, 9, 1801, dtype="float32")
    stock = nib_tfp.strip(vae)
    mean, log_variance = map(as_numpy, stock.get_layer("encoder")(IMAGES))
    means, pixels = as_numpy(stock.get_layer("decoder")(grid[:, None])).reshape(-1, 6), IMAGES.reshape(6, 1, 6)
    gaussian = "likelihood" in settings
    fit = (stats.norm.logpdf(pixels, means, 0.5) if gaussian else stats.bernoulli.logpmf(pixels > 0.5, means)).sum(-1)
    prior = stats.norm.logpdf(grid, scale=(4 / 3) ** 0.5 if "latent_bits" in settings else 1)
    posterior = stats.norm.logpdf(grid, mean, np.exp(log_variance / 2))
    elbo = 0.01 * np.sum(np.exp(posterior) * (fit + prior - posterior), 1)
    samples = 2000 if keras.backend.backend() == "tensorflow" else 300
    np.testing.assert_allclose(vae.elbo(IMAGES, weight_noise=False, samples=samples), elbo, atol=0.08)
    evidence = special.logsumexp(fit + prior, 1) + np.log(0.01)
    assert np.median(np.abs(vae.log_likelihood(IMAGES, samples) - evidence)) < 0.1
    # The importance weights have a heavy tail, which the median of a few estimates tames.
    estimates = [vae.log_likelihood(IMAGES, samples // 2, seed) for seed in range(5)]
    np.testing.assert_allclose(np.median(estimates, 0), evidence, atol=0.2)
    nib_tfp.set_capacity(vae, 0.02)
    assert vae.elbo(IMAGES, samples=50).mean() < elbo.mean() - 0.1


@pytest.mark.tensorflow
@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_the_loss_is_what_the_distributions_give(likelihood):
    from nib_tfp.distributions import tfd

    vae = small(beta=3.0, likelihood=likelihood)
    vae(IMAGES)
    latent, pixels = vae.latent(IMAGES), IMAGES if likelihood == "gaussian" else (IMAGES > 0.5).astype("float32")
    expected = 3 * latent.kl_divergence(tfd.Normal(0.0, 1.0))[:, 0] - vae.likelihood(latent.mean()).log_prob(pixels)
    assert float(sum(vae.losses)) == pytest.approx(np.mean(expected), rel=1e-5)


def test_fit_raises_the_elbo_and_the_model_saves(tmp_path):
    vae = small()
    before = vae.elbo(IMAGES[:1]).mean()
    vae.compile(keras.optimizers.Adam(0.02))
    vae.fit(np.repeat(IMAGES[:1], 320, axis=0), epochs=5, verbose=0)
    vae.save(tmp_path / "vae.keras")
    assert keras.saving.load_model(tmp_path / "vae.keras").elbo(IMAGES[:1]).mean() > before + 1
    with pytest.raises(ValueError, match="draws=0"):
        nib_tfp.strip(vae, draws=2)


def test_a_huge_log_variance_gives_a_finite_loss():
    layer = nib_tfp.layers.GaussianLatent()
    latents = layer([keras.ops.zeros((2, 1)), keras.ops.full((2, 1), 500.0)], training=True)
    assert np.isfinite(latents).all() and 1e3 < float(layer.losses[0]) < 1e8
