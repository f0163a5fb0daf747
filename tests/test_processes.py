import json
import socket

import numpy as np
import pytest
from support import ROOT, start


@pytest.mark.slow
def test_two_processes_on_jax_train_as_one_does(tmp_path):
    """In one process each row has its own noise and the penalty counts once, so any other way gives other weights."""
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = free.getsockname()[1]
    script, found = ROOT / "tests/layers/in_parallel.py", []
    processes = [start(script, *place, port, cwd=tmp_path, KERAS_BACKEND="jax") for place in ((1, 0), (2, 0), (2, 1))]
    try:
        for process in processes:
            output = process.communicate(timeout=200)[0]
            assert process.returncode == 0, output
            found += [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    finally:
        for process in processes:
            process.kill()
    for name, alone in found[0].items():
        np.testing.assert_allclose([found[1][name], found[2][name]], [alone, alone], rtol=1e-4, atol=1e-6)
