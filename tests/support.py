"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
as_numpy = keras.ops.convert_to_numpy


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def blobs(count=256, classes=3, seed=0):
    """Points around one corner per class."""
    labels = np.random.default_rng(seed).integers(classes, size=count)
    return normal(count, 4, seed=seed + 1) + 3 * np.eye(4, dtype="float32")[labels], labels


def dense_net(inputs=4, outputs=3, activation="softmax", width=16):
    hidden = keras.layers.Dense(width, "relu", name="hidden")
    return keras.Sequential([keras.Input((inputs,)), hidden, keras.layers.Dense(outputs, activation, name="head")])


def start(*arguments, cwd, **environment):
    """Starts Python with the project on its path."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def python(*arguments, cwd, **environment):
    process = start(*arguments, cwd=cwd, **environment)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def chain(*parts, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *parts])


def refusal(main, arguments, capsys):
    """Returns the one line with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    message = capsys.readouterr().err.splitlines()[-1]
    assert stop.value.code and message.startswith("error: ")
    return message
