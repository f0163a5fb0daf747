"""Free energies against exact evidence, and pruning against known teachers."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import special, stats

import nib_tfp
from models.mlp import build_mlp
from nib_tfp import free_energy
from nib_tfp.free_energy.search.problem import Problem
from nib_tfp.layers import NoisyDense
from train.plots.free_energy import teacher_data


def at_posterior(mean, scale, n, activation=None):
    layer = NoisyDense(1, activation, use_bias=False, scale="learned", train_size=n, prior_scale=1.0)
    model = keras.Sequential([keras.Input((len(mean),)), layer])
    layer.kernel.assign(np.reshape(mean, (-1, 1)))
    layer.noisy_weights[0].log_scale.assign(np.log(np.reshape(scale, (-1, 1))))
    return model


def test_free_energy_of_the_exact_posterior_is_the_evidence():
    random = np.random.default_rng(0)
    x = np.linalg.qr(random.normal(size=(40, 3)))[0] * [2, 4, 8]  # Orthogonal, so the posterior factorizes.
    y = x @ [1, -1, 0.5] + random.normal(0, 0.5, 40)
    variance = 1 / (1 + (x**2).sum(0) / 0.25)
    model = at_posterior(variance * (x.T @ y) / 0.25, np.sqrt(variance), 40)
    found = [free_energy.estimate(model, x, y, draws=1000, observation_noise=0.5, seed=seed) for seed in range(8)]
    evidence = stats.multivariate_normal(np.zeros(40), x @ x.T + 0.25 * np.eye(40)).logpdf(y)
    assert found[0].nats == pytest.approx(-evidence, abs=4 * found[0].standard_error)
    assert 0.4 < np.std([energy.nats for energy in found], ddof=1) / found[0].standard_error < 2


def test_free_energy_of_a_classifier_equals_quadrature():
    x = np.linspace(-2, 2, 30)[:, None]
    y = (x[:, 0] + np.sin(np.arange(30)) > 0).astype(int)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    losses = -special.log_expit((2 * y[:, None] - 1) * x * (1.5 + 0.4 * nodes)).sum(0)
    expected = losses @ weights / weights.sum() + (0.16 + 2.25 - 1 - np.log(0.16)) / 2
    found = free_energy.estimate(at_posterior([1.5], [0.4], 30, "sigmoid"), x, y, draws=1000)
    assert found.nats == pytest.approx(expected, abs=4 * found.standard_error)
    assert found.standard_error < 0.05


@pytest.mark.slow
def test_prune_finds_the_teacher_in_unscaled_data(tmp_path):
    x, y, _ = teacher_data((3, 2, 1), 3000, seed=0)
    x, y = np.insert(1000 * x + 5000, 1, np.random.default_rng(0).normal(size=3000), axis=1), 40 * y + 150
    model = build_mlp((4,), 1, (8,), "tanh")
    before = model.get_weights()
    pruned = free_energy.prune(model, x[:2000], y[:2000])
    assert (pruned.widths, pruned.kept_inputs.tolist(), pruned.model.count_params()) == ((3, 2, 1), [0, 2, 3], 11)
    assert pruned.free_energy.nats < pruned.free_energy_before.nats
    # The noise is 4, and 11 weights add some tens of nats to its entropy.
    assert pruned.free_energy.observation_noise[0] == pytest.approx(4, rel=0.06)
    assert pruned.free_energy.nats == pytest.approx(2000 * stats.norm(0, 4).entropy() + 50, abs=100)
    assert min(score.min() for score in pruned.scores) > np.log(2000)
    assert pruned.scores_before[0].argmin() == 1
    assert all(map(np.array_equal, before, model.get_weights()))
    pruned.model.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in loaded.operations)
    assert np.std(loaded(x[2000:]) - y[2000:]) < 4.3
    assert Problem(loaded, x, y, None, None, 0).x.shape == (3000, 3)  # It can be pruned again.


@pytest.mark.slow
def test_prune_removes_channels():
    random = np.random.default_rng(0)
    y = random.integers(2, size=600)
    x = random.normal(100, 10, (600, 4, 4, 2))
    x[..., 1] += 10 * y[:, None, None]
    parts = [layers.Conv2D(6, 3, activation="tanh"), layers.Flatten(), layers.Dense(2, "softmax")]
    pruned = free_energy.prune(keras.Sequential([keras.Input((4, 4, 2)), *parts]), x[:400], y[:400], steps=200)
    assert pruned.kept_inputs.tolist() == [1]
    assert pruned.model.get_weights()[0].shape[:3] == (3, 3, 1) and pruned.widths[1] <= 2
    assert np.mean(np.argmax(pruned.model(x[400:]), 1) == y[400:]) > 0.92  # The best possible is 0.977.


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_standardizing_and_rebuilding_keep_the_function(padding):
    random = np.random.default_rng(0)
    start = [keras.Input((6, 6, 2)), layers.Rescaling(0.1), layers.Conv2D(3, 3, padding=padding, use_bias=False)]
    middle = [layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D(), layers.Flatten(), layers.Dropout(0.5)]
    model = keras.Sequential([*start, *middle, layers.Dense(4, "tanh"), layers.Dense(2)])
    model.set_weights([random.uniform(-0.4, 0.4, w.shape) + (w.ndim == 1) for w in model.get_weights()])
    x = random.normal(5, 3, (20, 6, 6, 2))
    problem = Problem(model, x, random.normal(9, 4, (20, 2)), None, None, 0)
    np.testing.assert_allclose(problem.stock(problem.own_start(), np.arange(2))(x), model(x), atol=1e-5)


@pytest.mark.slow
def test_rank_prefers_the_teachers_width():
    x, y, _ = teacher_data((3, 2, 1), 1000, seed=1)
    candidates = {width: build_mlp((3,), 1, (width,), "tanh") for width in (1, 2, 12)}
    assert [entry.name for entry in free_energy.rank(candidates, x, y)] == [2, 12, 1]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LayerNormalization(name="culprit"),
        lambda: layers.BatchNormalization(name="culprit"),
        lambda: layers.Dense(3, "softmax", name="culprit"),
        lambda: layers.Dense(3, trainable=False, name="culprit"),
        lambda: lambda values: layers.Add(name="culprit")([values, layers.Dense(3)(values)]),
    ],
)
def test_a_layer_that_cannot_be_pruned_is_named(layer):
    start = keras.Input((2,))
    model = keras.Model(start, layers.Dense(1)(layer()(layers.Dense(3, "tanh")(start))))
    with pytest.raises(ValueError, match=r"Layer 'culprit' .* cannot be pruned"):
        free_energy.prune(model, np.zeros((9, 2)), np.zeros(9))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.full((9, 2), np.nan), np.zeros(9), "`x` holds NaN"),
        (np.zeros((9, 3)), np.zeros(9), "input shape"),
        (np.zeros((9, 2)), np.zeros(8), "one length"),
        (np.zeros((9, 2)), np.zeros((9, 2)), "shape of the model's outputs"),
    ],
)
def test_bad_data(x, y, message):
    with pytest.raises(ValueError, match=message):
        free_energy.prune(build_mlp((2,), 1, (3,)), x, y)


def test_a_fixed_scale_has_no_free_energy():
    with pytest.raises(ValueError, match="learned noise scale"):
        free_energy.estimate(nib_tfp.bottleneck(build_mlp((2,), 1, (3,))), np.zeros((9, 2)), np.zeros(9))
