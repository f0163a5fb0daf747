import socket
import time

import keras
import keras_tuner
import numpy as np
import pytest
from support import blobs, dense_net, start

import nib_tfp
from nib_tfp.tuning import CapacityHyperModel
from train import tune

SMALL = ["vae", "--steps", "50", "--width", "8", "--depth", "1", "--importance-samples", "1", "--output", "best"]


def build():
    model = dense_net()
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.parametrize(
    ("kind", "limits"),
    [
        ("RandomSearch", {"max_trials": 2}),
        ("BayesianOptimization", {"max_trials": 3, "num_initial_points": 2}),
        ("Hyperband", {"max_epochs": 2}),
    ],
)
@pytest.mark.slow
def test_the_usual_calls_work_and_trials_compare_without_the_penalty(kind, limits, tmp_path):
    (x, y), validation = blobs(64), blobs(64, seed=3)
    hypermodel = CapacityHyperModel(build, prior_scales=(0.1, 1), prior="gaussian", train_size=64)
    tuner = getattr(keras_tuner, kind)(hypermodel, "val_loss", directory=tmp_path, seed=1, **limits)
    tuner.search(x, y, epochs=2, validation_data=validation, verbose=0)
    first, second = tuner.get_best_models(2)
    summary = nib_tfp.report(first)
    assert first is not second
    assert summary.nominal_bits / summary.parameters == pytest.approx(tuner.get_best_hyperparameters()[0]["bits"])
    nll = nib_tfp.metrics.negative_log_likelihood(validation[1], first(validation[0]))
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(nll, rel=1e-3)


def test_bad_searches_stop_and_a_diverging_trial_does_not(tmp_path):
    for ends in ((2, 1), (1, 1), (0, 1)):
        with pytest.raises(ValueError, match="bits"):
            CapacityHyperModel(build, *ends)

    class FirstDiverges(CapacityHyperModel):
        def fit(self, hp, model, x, y, **kwargs):
            return super().fit(hp, model, x * (np.nan if len(tuner.oracle.trials) == 1 else 1), y, **kwargs)

    tuner = keras_tuner.RandomSearch(FirstDiverges(build), "val_accuracy", 2, directory=tmp_path)
    tuner.search(*blobs(64), validation_split=0.5, verbose=0)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["FAILED", "COMPLETED"]
    tuner = keras_tuner.RandomSearch(CapacityHyperModel(build), "val_loss", 2, directory=tmp_path / "other")
    with pytest.raises(ValueError, match="validation"):
        tuner.search(*blobs(64), verbose=0)


@pytest.mark.slow
def test_the_command_resumes_and_never_reuses_other_trials(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for extra, new_trials in ((["--trials", "1"], 1), (["--trials", "2"], 1), (["--trials", "1", "--latents", "3"], 1)):
        tune.main([*SMALL, "--overwrite", *extra])
        assert capsys.readouterr().out.count("bits per parameter:") == new_trials
    card = nib_tfp.read_card("best")
    assert card["capacity"]["nominal_bits"] / card["capacity"]["parameters"] == pytest.approx(
        card["search"]["best"]["bits"]
    )
    assert (tmp_path / "best/search.png").exists()


@pytest.mark.slow
def test_a_search_outlives_a_killed_worker(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        oracle = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(probe.getsockname()[1])}
    oracle["no_grpc_proxy"] = "127.0.0.1"

    def launch(name):
        processes.append(
            start("-m", "train.tune", *SMALL, "--trials", 3, cwd=tmp_path, KERASTUNER_TUNER_ID=name, **oracle)
        )
        return processes[-1]

    processes = []
    try:
        chief, worker, deadline = launch("chief"), launch("worker0"), time.monotonic() + 120
        while not list(tmp_path.glob("runs/tune/*/trial_1")):
            assert time.monotonic() < deadline and worker.poll() is None, worker.communicate()[0]
            time.sleep(0.02)
        worker.kill()
        for process in (launch("worker0"), chief):
            output = process.communicate(timeout=200)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
    assert len(nib_tfp.read_card(tmp_path / "best")["search"]["trials"]) == 3
