"""The command and the figures."""

import json

import numpy as np
import pandas as pd
import pytest

import nib_tfp
from train import free_energy, predict
from train.plots.free_energy import FIGURES


def test_prints_the_theory(capsys):
    free_energy.main(["--widths", "3", "6", "1", "--true-widths", "3,2,1"])
    assert "λ = 12 of 24 parameters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--widths 3 2 1 --true-widths 3 4 1", "Layer 1 has 2"), ("", "Pass either"), ("--data rows.csv", "--target")],
)
def test_mistakes_take_one_line(flags, message, capsys):
    with pytest.raises(SystemExit):
        free_energy.main(flags.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_pruned_table_model_predicts(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"size": random.normal(80, 20, 600), "luck": random.normal(size=600)})
    truth = 500 + 100 * np.tanh((rows["size"] - 80) / 20)
    rows.assign(price=truth + random.normal(0, 5, 600)).to_csv(table := tmp_path / "rows.csv", index=False)
    free_energy.main(["--data", str(table), "--target", "price", "--widths", "4", "--output", str(tmp_path / "out")])
    assert nib_tfp.read_card(tmp_path / "out")["pruning"]["widths"] == [1, 1, 1]
    predict.main([str(tmp_path / "out"), str(table), "--output", str(tmp_path / "scores.csv")])
    assert np.abs(pd.read_csv(tmp_path / "scores.csv")["prediction"] - truth).mean() < 1.5


def test_figures_write_a_plot_and_their_numbers(tmp_path):
    for name in ("free_energy_1", "free_energy_simple"):
        FIGURES[name](tmp_path, False)
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    kernels = json.loads((tmp_path / "free_energy_1.json").read_text())[0]["result"]
    assert np.sum(kernels) == 40
