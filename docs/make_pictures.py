"""Runs the uncertainty guide's examples, and draws its pictures."""

import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

import nib_tfp

DOCS = Path(__file__).parent


def main() -> None:
    keras.utils.set_random_seed(0)
    guide: dict[str, Any] = {}
    for block in re.findall(r"^```python\n(.*?)^```", (DOCS / "uncertainty.md").read_text("utf-8"), re.S | re.M)[:3]:
        exec(block, guide)
    figures = {name: Figure((7, 3), layout="constrained") for name in ("intervals", "sets", "novelty")}

    axes = figures["intervals"].subplots()
    axes.fill_between(*(guide[name][:, 0] for name in ("grid", "lower", "upper")), alpha=0.3, label="90% interval")
    axes.scatter(guide["x"], guide["y"], 2, "black", label="data")
    axes.set(xlabel="x", ylabel="y", ylim=(-8, 30))
    axes.legend(loc="upper center")

    for axes, image, label, classes in zip(
        figures["sets"].subplots(2, 7).flat, guide["images"][1300:], guide["labels"][1300:], guide["sets"], strict=False
    ):
        axes.imshow(image.reshape(8, 8), cmap="gray_r")
        axes.set(xticks=[], yticks=[], title=", ".join(map(str, np.flatnonzero(classes))), xlabel=f"is {label}")

    axes = figures["novelty"].subplots()
    for name, rows in (("ordinary", guide["images"][1300:]), ("transposed", guide["transposed"])):
        axes.hist(nib_tfp.predict(guide["digits"], rows).novelty, 40, alpha=0.6, label=name)
    axes.axvline(1, color="black", linestyle="--")
    axes.set(xlabel="novelty", ylabel="examples")
    axes.legend()
    for name, figure in figures.items():
        figure.savefig(DOCS / f"figures/{name}.png")


if __name__ == "__main__":
    main()
