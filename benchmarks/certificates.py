"""The bounds that `python -m train.certify` proves, beside the test error and the plain hold-out bound."""

import argparse
import functools
import time
from typing import Any

from benchmarks import common
from train.jobs.settings import CertifySettings
from train.run import command, flags

DENSE, CONVNET = "--widths 256 256", "--model convnet --epochs 15 --draws 150000"
DATA_FREE = "--prior data_free --widths 100 --epochs 40 --batch-size 250 --learning-rate 0.005"
#: The data set and the flags of each row.
ROWS = {
    "mnist_dense": ("mnist", DENSE),
    "mnist_data_free": ("mnist", DATA_FREE),
    "mnist_convnet": ("mnist", CONVNET),
    "fashion_dense": ("fashion_mnist", DENSE),
    "fashion_data_free": ("fashion_mnist", DATA_FREE),
}


def _run(options: argparse.Namespace, name: str) -> dict[str, Any]:
    import nib_tfp
    from train import certify
    from train.jobs.certified import CertifyJob

    data = common.images(common.source(options, ROWS[name][0]), None)
    settings = flags.settings(CertifySettings, certify.parser().parse_args(ROWS[name][1].split()))
    outcome = CertifyJob(settings, data).produce(None)
    model, card = outcome.shipment.model, outcome.card
    if ROWS[name][1] == DATA_FREE:  # Only this prior may be certified on the whole training set from outside.
        start = time.perf_counter()
        nib_tfp.certify(model, data.train.x, data.train.y)
        card["seconds_to_certify"] = time.perf_counter() - start
    return card


def measure(options: argparse.Namespace) -> None:
    from train.run.results import Results

    store, rows = Results(options.results / "certificates.json"), []
    for name in options.only:
        card = store.get({"data": ROWS[name][0], "flags": ROWS[name][1]}, functools.partial(_run, options, name))
        terms = card["certificate"]
        shares = (terms["error_bound"], card["noisy_test_error"], card["holdout_bound"])
        rows.append(
            [name, *("–" if s is None else f"{s:.2%}" for s in shares), f"{terms['kl_nats']:,.1f}", terms["examples"]]
        )
    common.print_table(["Row", "Bound", "Noisy test error", "Hold-out bound", "KL (nats)", "Examples"], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, ROWS), measure, None)
