"""Times each command at the usual size and at ten times that, and kills runs to see them resume."""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from train.run import command

#: Each command's arguments after `python -m`. The predictions use the exports of the rows above them.
COMMANDS = {
    "help": "train.mnist_vae --help",
    "vae": "train.mnist_vae --capacity 2",
    "table_2000_rows": "train.table --target y --data rows_2000.csv",
    "table_20000_rows": "train.table --target y --data rows_20000.csv",
    "predict_2000_rows": "train.predict saved_models/rows_2000 rows_2000.csv",
    "predict_20000_rows": "train.predict saved_models/rows_2000 rows_20000.csv",
    "convnet_800_images": "train.cifar10_convnet --data images_800",
    "convnet_8000_images": "train.cifar10_convnet --data images_8000 --output large",
    "predict_800_images": "train.predict saved_models/convnet images_800",
    "tune_vae": "train.tune vae",
}


def _start(arguments: str, folder: str) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-m", *arguments.split()], cwd=folder, env=environment, stdout=quiet, stderr=quiet
    )


def _prepare(options: argparse.Namespace, arguments: str, folder: str) -> None:
    """Writes the real rows or images that `arguments` name: RAND health insurance data, and CIFAR-10 at 64 x 64."""
    for name in arguments.split():
        path = Path(folder, name)
        if name.startswith("rows_") and not path.exists():
            from statsmodels.datasets import randhie

            rows = randhie.load_pandas().data.rename(columns={"mdvis": "y"})
            rows.sample(int(path.stem[5:]), random_state=0).to_csv(path, index=False)
        elif name.startswith("images_") and not path.exists():
            from PIL import Image

            train = common.images(common.source(options, "cifar10"), int(name[7:])).train
            for i, (pixels, label) in enumerate(zip(train.x, np.asarray(train.y), strict=True)):
                (path / str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.uint8(pixels * 255)).resize((64, 64)).save(path / str(label) / f"{i}.png")


def _timed(arguments: str, folder: str) -> dict[str, float]:
    # A child's peak memory starts from its parent's, so a small process stands between.
    probe = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    probe += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    environment, start = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}, time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-c", probe, sys.executable, "-m", *arguments.split()], cwd=folder, env=environment
    )
    return {"seconds": round(time.perf_counter() - start, 2), "peak_mb": int(peak) // 1024}


def _import_time() -> dict[str, float]:
    code = "import time, keras; start = time.perf_counter(); import nib_tfp; print(time.perf_counter() - start)"
    return {"seconds_beyond_keras": round(float(subprocess.check_output([sys.executable, "-c", code])), 3)}


def _kills(folder: str) -> dict[str, int]:
    """Stops 20 runs at random moments while an earlier export is in place, each run going on from the last."""
    import h5py

    from nib_tfp.storage import cards

    signal.signal(signal.SIGINT, signal.default_int_handler)  # Or a background job's children would ignore it.
    export = Path(folder, "killed")
    arguments = "train.mnist_vae --steps 3000 --width 16 --batch-size 20 --importance-samples 1 --output killed"

    def weights() -> str:
        card, digest = cards.read_card(export), hashlib.sha256()
        for name in card["files"]:
            cards.verify(export, card, name)
        with h5py.File(export / "model.weights.h5") as file:
            file.visititems(
                lambda _, item: digest.update(item[()].tobytes()) if isinstance(item, h5py.Dataset) else None
            )
        return digest.hexdigest()

    seconds, expected = _timed(arguments, folder)["seconds"], weights()
    random, counts = np.random.default_rng(0), {"kills": 0, "export whole": 0, "finished runs": 0, "same weights": 0}
    while counts["kills"] < 20:
        process = _start(arguments, folder)
        try:
            # Later attempts resume from the earlier ones, so some finish before their moment comes.
            process.wait(random.uniform(0.25, 1) * seconds)
            counts["finished runs"] += 1
            counts["same weights"] += process.returncode == 0 and weights() == expected
        except subprocess.TimeoutExpired:
            process.send_signal((signal.SIGKILL, signal.SIGTERM, signal.SIGINT)[counts["kills"] % 3])
            process.wait()
            counts["kills"] += 1
            counts["export whole"] += weights() == expected
    counts["finished runs"] += 1
    counts["same weights"] += _start(arguments, folder).wait() == 0 and weights() == expected
    return counts


def measure(options: argparse.Namespace) -> None:
    from train.run.results import Results

    store, rows = Results(options.results / "commands.json"), []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:

            def run(name: str = name) -> dict[str, Any]:
                if name not in COMMANDS:
                    return _kills(folder) if name == "kills" else _import_time()
                _prepare(options, COMMANDS[name], folder)
                return _timed(COMMANDS[name], folder)

            rows.append([name, store.get({"command": name}, run)])
    common.print_table(["Command", "Result"], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, ["import", *COMMANDS, "kills"]), measure, None)
