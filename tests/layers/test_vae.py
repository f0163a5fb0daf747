import keras
import numpy as np
import pytest
from scipy import sparse, special, stats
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


@pytest.mark.slow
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


def on_columns(**settings):
    return nib_tfp.bottleneck(build_vae((5,), latents=1, depth=2, width=32, **settings), bits=4)


@pytest.mark.parametrize("units", [1, np.array([1e-4, 1, 1e4, 1, 1])])
@pytest.mark.slow
def test_a_gaussian_vae_takes_columns_of_any_size(units, tmp_path):
    random = np.random.default_rng(0)
    rows = (7 + random.uniform(-4.5, 4.5, (512, 1)) * [1, -1, 1, 0.5, -0.5] + random.normal(0, 0.1, (512, 5))) * units
    vae, rows = on_columns(likelihood="gaussian"), rows.astype("float32")
    vae.compile(keras.optimizers.Adam(0.01))
    vae.fit(rows, epochs=25, verbose=0)
    vae.save(tmp_path / "vae.keras")
    vae.save_weights(tmp_path / "vae.weights.h5")
    (fresh := on_columns(likelihood="gaussian")).load_weights(tmp_path / "vae.weights.h5")
    for model in (vae, fresh, keras.saving.load_model(tmp_path / "vae.keras"), nib_tfp.strip(vae)):
        assert np.sqrt(np.mean(((as_numpy(model(rows)) - rows) / units) ** 2)) < 0.2  # The noise is 0.1.
    summary = nib_tfp.report(vae)
    assert summary.guaranteed and summary.stored_bits == 2 * 5 * 32
    stock, grid = nib_tfp.strip(vae), np.linspace(-6, 6, 4001, dtype="float32")
    spread = 0.1 * np.maximum(rows.std(0), np.abs(rows - rows.mean(0)).max(0) / 4)
    fit = stats.norm.logpdf(rows[:6, None], as_numpy(stock.get_layer("decoder")(grid[:, None])), spread).sum(-1)
    mean, log_variance = map(as_numpy, stock.get_layer("encoder")(rows[:6]))
    posterior = stats.norm.logpdf(grid, mean, np.exp(log_variance / 2))
    elbo = 0.003 * np.sum(np.exp(posterior) * (fit + stats.norm.logpdf(grid) - posterior), 1)
    np.testing.assert_allclose(vae.elbo(rows[:6], weight_noise=False, samples=300), elbo, atol=1.5)


@pytest.mark.parametrize(("values", "message"), [(7, "7 in row 0, column 0"), (0.3, "all of these as 0")])
def test_a_bernoulli_vae_refuses_what_it_would_misread(values, message):
    (vae := on_columns()).compile("adam")
    with pytest.raises(ValueError, match=message):
        vae.fit(np.full((8, 5), values, "float32"), verbose=0)
    with pytest.raises(ValueError, match="gaussian"):
        vae.elbo(np.full((8, 5), 7.0))


def test_a_vae_that_learned_pixels_refuses_other_units():
    (vae := on_columns(likelihood="gaussian")).compile("adam")
    vae.fit(np.eye(5), verbose=0)
    with pytest.raises(ValueError, match="trained on values from 0 to 1"):
        vae.fit(255 * np.eye(5), verbose=0)


@pytest.mark.slow
def test_a_constant_column_comes_back_as_it_is_and_sparse_rows_train():
    rows = np.random.default_rng(0).normal(size=(64, 5)) * [1e4, 1e5, 1e5, 0, 0] + [1e6, 0, 0, 7, 0]
    (vae := on_columns(likelihood="gaussian")).compile("adam")
    vae.fit(sparse.csr_matrix(rows), verbose=0)
    np.testing.assert_allclose(as_numpy(vae(rows))[:, 3:], rows[:, 3:], atol=0.2)
    assert vae.elbo(rows[:1] * [1, 1, 1, 100, 1])[0] < vae.elbo(rows[:1])[0] - 1000
