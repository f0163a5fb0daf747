"""Codes the weights in one .npz file with NNCodec at many settings, and writes the decoded ones to another.

NNCodec needs NumPy 1, so this runs in an environment of its own.
"""

import itertools
import sys
import tempfile
from typing import Any
from unittest import mock

import numpy as np


def main(source: str, target: str) -> None:
    sys.modules["nncodec.framework"] = mock.MagicMock()  # Its readers of PyTorch's models, which arrays do not need.
    from nncodec import nnc

    # Its contexts follow the first axis, where PyTorch has the units.
    weights = {str(i): np.ascontiguousarray(np.moveaxis(w, -1, 0)) for i, w in enumerate(np.load(source).values())}
    found: dict[str, Any] = {}
    with tempfile.NamedTemporaryFile() as file:
        for i, (step, adaptive) in enumerate(itertools.product(range(-28, -5), (False, True))):
            settings = {"qp": step, "nonweight_qp": step - 4, "return_bitstream": True}
            stream = nnc.compress(dict(weights), file.name, opt_qp=adaptive, **settings)
            empty = nnc.compress({name: 0 * values for name, values in weights.items()}, file.name, **settings)
            found[f"{i}_bytes"] = len(stream) - len(empty)
            found |= {f"{i}_{name}": np.moveaxis(w, 0, -1) for name, w in nnc.decompress(stream).items()}
    np.savez(target, **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
