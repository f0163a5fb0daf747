import keras
import numpy as np
import pytest
from support import normal

from nib_tfp.free_energy import prune
from nib_tfp.free_energy.search.student import Student


@pytest.mark.slow
def test_a_stopped_search_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    x = normal(300, 2)
    y = np.tanh(2 * x[:, 0]) + 0.1 * normal(300, seed=1)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    runs, fit = [], Student.fit

    def counted(*arguments):
        runs.append(1)
        if len(runs) == stop:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(Student, "fit", counted)
    stop = 0
    unbroken, total = prune(model, x, y, steps=300), len(runs)
    stop = total + 3
    with pytest.raises(KeyboardInterrupt):
        prune(model, x, y, steps=300, checkpoints=tmp_path)
    resumed = prune(model, x, y, steps=300, checkpoints=tmp_path)
    assert len(runs) == 2 * total + 1
    np.testing.assert_array_equal(resumed.model(x), unbroken.model(x))
