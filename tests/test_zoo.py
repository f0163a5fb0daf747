import keras
import numpy as np
import pytest
from support import ROOT, python

import nib_tfp
from train.data.images import load_images

ZOO = ROOT / "saved_models"
NAMES = ["vae_2bit", "vae_fashion", "vae_mnist_full", "convnet_cifar10", "mnist_certified"]

# An ELBO from the stock halves alone, in a process that never imports the package.
STOCK_ELBO = """
import sys, numpy as np, tensorflow as tf
x = (np.load(sys.argv[2])["x_test"][..., None] > 127).astype("float32")
model, served = tf.keras.models.load_model(sys.argv[1]), tf.saved_model.load(sys.argv[1])
np.testing.assert_allclose(served.serve(x[:9]), model(x[:9]), atol=1e-5)
mean, log_variance = (part.numpy() for part in model.get_layer("encoder")(x))
z = mean + np.exp(log_variance / 2) * np.random.default_rng(0).normal(size=mean.shape)
p = model.get_layer("decoder")(z).numpy().astype("float64").clip(1e-12, 1 - 1e-12)
fit = (x * np.log(p) + (1 - x) * np.log1p(-p)).sum((1, 2, 3))
assert "nib_tfp" not in sys.modules
print(np.mean(fit - (mean**2 + np.expm1(log_variance) - log_variance).sum(1) / 2))
"""


@pytest.fixture(scope="module")
def mnist():
    return load_images(None, labelled=True, train_size=200, image_size=None, seed=0).test


@pytest.mark.slow
def test_the_main_model_gives_the_scores_on_its_card(mnist, tmp_path):
    card = nib_tfp.read_card(ZOO / "vae_2bit")
    output = python("-c", STOCK_ELBO, ZOO / "vae_2bit", ROOT / "train/data/mnist.npz", cwd=tmp_path, PYTHONPATH="")
    assert float(output.split()[-1]) == pytest.approx(card["exported_test_elbo"], abs=0.2)
    assert nib_tfp.load(ZOO / "vae_2bit").elbo(mnist.x).mean() == pytest.approx(card["test_elbo"], abs=0.05)


@pytest.mark.parametrize("name", NAMES)
def test_each_model_loads_and_its_two_forms_agree(name, mnist):
    card, stock, noisy = nib_tfp.read_card(ZOO / name), keras.models.load_model(ZOO / name), nib_tfp.load(ZOO / name)
    x = mnist.x[:8]
    x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, -1) if name == "convnet_cifar10" else x
    outputs, stored = stock(x).numpy(), np.load(ROOT / "tests/zoo_outputs.npz")
    # The noisy convnet computes in bfloat16.
    other = nib_tfp.decompress(ZOO / name / "model.nib") if "code" in card else noisy
    np.testing.assert_allclose(outputs, other(x), atol=0.02 if name == "convnet_cifar10" else 1e-4)
    # `make train` writes this one anew, and its weights then depend on the machine.
    if name != "vae_2bit" or card["test_elbo"] == stored["vae_2bit_elbo"]:
        np.testing.assert_allclose(np.log(outputs), stored[name], atol=1e-3)
    assert nib_tfp.report(noisy).realized_bits == pytest.approx(card["capacity"]["realized_bits"], rel=1e-3)


def test_the_certified_model_errs_less_than_its_bound(mnist):
    error = np.mean(keras.models.load_model(ZOO / "mnist_certified")(mnist.x).numpy().argmax(1) != mnist.y)
    assert error < nib_tfp.read_card(ZOO / "mnist_certified")["certificate"]["error_bound"] < 0.08


def test_the_main_model_is_a_file_of_two_bits_a_weight():
    assert nib_tfp.read_card(ZOO / "vae_2bit")["code"]["bytes"] == 304_468 * 2 // 8
    assert (ZOO / "vae_2bit/model.nib").stat().st_size < 304_468 * 2 // 8 + 1900


def test_the_tiny_classifier_reads_digits(mnist):
    assert (ZOO / "mnist_tiny.nib").stat().st_size < 760 + 1900
    assert np.mean(nib_tfp.decompress(ZOO / "mnist_tiny.nib")(mnist.x).numpy().argmax(1) != mnist.y) < 0.015


def test_the_zoo_is_small():
    assert sum(file.stat().st_size for name in NAMES for file in (ZOO / name).rglob("*") if file.is_file()) < 40e6
