"""The price that `fit` finds, and the round that it ends on."""

import keras
import numpy as np
import pytest
from support import dense_net, normal

import nib_tfp
from nib_tfp.batches import Batch
from nib_tfp.fitting.rounds import Rounds, Run, Verdict
from nib_tfp.uncertainty import verdicts


def prices(run, verdict=None):
    rounds, found = Rounds(run, verdict and (lambda _: verdict)), []
    rounds.set_model(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
    for epoch in range(run.epochs):
        found.append(rounds.price(epoch))
        rounds.on_epoch_end(epoch, {})
    return found


def test_without_validation_the_price_follows_the_passes_of_all_runs():
    assert prices(Run(320, 32, 10, 40)) == pytest.approx([0.05] * 40)
    assert prices(Run(320, 32, 10, 3)) == pytest.approx([0.005] * 3)
    assert prices(Run(320, 32, 10, 1, earlier_steps=140)) == pytest.approx([0.025])


def test_the_price_falls_unless_the_model_is_overconfident():
    run = Run(320, 32, 10, 40)
    assert prices(run, Verdict(1.0)) == pytest.approx(np.geomspace(0.05, 0.01, 40))
    assert prices(run, Verdict(1.0, 0.2))[-1] > 0.5
    # A run that early stopping is meant to end does not wait for its last epoch.
    assert prices(Run(32_000, 32, 1000, 300), Verdict(1.0))[24] == pytest.approx(0.01)


@pytest.mark.parametrize(("terms", "is_searching"), [({}, True), ({"price": 0.05}, False), ({"bits": {}}, False)])
@pytest.mark.slow
def test_only_a_search_ends_on_its_best_round(terms, is_searching):
    x = normal(64, 4)
    model = nib_tfp.bottleneck(dense_net(4, 1, None), seed=0, **terms)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    opposite = (x, -x[:, :1])
    losses = model.fit(x, x[:, :1], epochs=8, validation_data=opposite, verbose=0).history["val_loss"]
    assert min(losses) < 0.9 * losses[-1]
    assert model.evaluate(*opposite, verbose=0) == pytest.approx(min(losses) if is_searching else losses[-1], rel=1e-4)


def test_a_verdict_is_the_draws_loss_and_its_excess_over_their_entropy():
    from scipy.stats import entropy, sem

    x = 5 * normal(200, 4)
    labels, model = (x[:, 0] > 0).astype("int32"), nib_tfp.bottleneck(dense_net(), 4)
    model.compile("adam", "sparse_categorical_crossentropy")
    drawn = nib_tfp.predict(model, x, 8, 0, 250).mean
    losses = -np.log(drawn[np.arange(200), labels])
    gaps = losses - entropy(drawn, axis=1)
    expected = (losses.mean(), gaps.mean() - sem(gaps, ddof=0))
    assert verdicts.of_draws(model, Batch(x, labels)) == pytest.approx(expected, abs=1e-4)
    assert verdicts.of_draws(model, Batch(x, drawn)) is None  # Soft labels leave it to `val_loss`.
