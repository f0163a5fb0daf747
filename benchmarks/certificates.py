"""The bounds that `python -m train.certify` proves, beside the test error and the bound from the test rows."""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from train.run import command

DENSE, CONVNET = "--prior learned --widths 256 256", "--prior learned --model convnet --epochs 15"
#: The attempts pay for the few architectures that were tried on these examples.
CODE = "--prior data_free --model tiny --epochs {} --batch-size 64 --attempts 10 --widths 6 8 8"
#: The data set and the flags of each row.
ROWS = {
    "mnist_code": ("mnist", CODE.format(20)),
    "fashion_code": ("fashion_mnist", CODE.format(40) + " --size 420"),
    "mnist_dense": ("mnist", DENSE),
    "mnist_convnet": ("mnist", CONVNET),
    "fashion_dense": ("fashion_mnist", DENSE),
}


def _run(options: argparse.Namespace, name: str) -> dict[str, Any]:
    import nib_tfp
    from train import certify

    with tempfile.TemporaryDirectory() as folder:
        output = (options.exports or Path(folder)) / name
        certify.main([*ROWS[name][1].split(), "--data", common.source(options, ROWS[name][0]), "--output", str(output)])
        card = nib_tfp.read_card(output)
    return {key: card.get(key) for key in ("certificate", "bound", "test_accuracy", "code")}


def _seconds(options: argparse.Namespace) -> float:
    """Returns the time to certify the zoo's tiny classifier on 60,000 examples, from its code."""
    import nib_tfp
    from nib_tfp.coding import code

    data, path = common.images(common.source(options, "mnist"), None), "saved_models/mnist_tiny.nib"
    x, y = (np.concatenate([getattr(split, name) for split in (data.train, data.validation)]) for name in "xy")
    tiny, start = nib_tfp.Code(code.read(path)[1], nib_tfp.decompress(path)), time.perf_counter()
    nib_tfp.certify(tiny, x, y)
    return time.perf_counter() - start


def measure(options: argparse.Namespace) -> None:
    from train.run.results import Results

    store, rows = Results(options.results / "certificates.json"), []
    for name in (name for name in options.only if name in ROWS):
        card = store.get({"data": ROWS[name][0], "flags": ROWS[name][1]}, functools.partial(_run, options, name))
        shares = (card["certificate"]["error_bound"], 1 - card["test_accuracy"], card["bound"]["error_bound"])
        rows.append([name, *(f"{share:.2%}" for share in shares), (card["code"] or {}).get("bytes", "")])
    common.print_table(["Row", "Bound", "Test error", "Bound from the test rows", "Bytes"], rows)
    if "time" in options.only:
        print(f"Certifying 60,000 examples takes {store.get({'part': 'time'}, lambda: _seconds(options)):.1f} s.")


if __name__ == "__main__":
    parser = common.parser(__doc__, [*ROWS, "time"])
    parser.add_argument("--exports", type=Path, help="a folder in which to keep the exports")
    command.execute(parser, measure, None)
