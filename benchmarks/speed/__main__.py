"""Times us, the peers and the same networks without noise, in float32 and in turns. Run it on an idle machine."""

import importlib.util
import os
from typing import Any

from benchmarks import common
from benchmarks.speed.race import Contender, race
from benchmarks.speed.workloads import WORKLOADS, Workload

_TORCH = {
    "PyTorch, no noise": "plain",
    "PyTorch, our method by hand": "hand",
    "torchbnn": "torchbnn",
    "bayesian-torch": "Reparameterization",
    "bayesian-torch Flipout": "Flipout",
}
_MLP = Workload((784,), 64, (("dense", 512, "relu"), ("dense", 512, "relu"), ("dense", 10, None)))
_SMALL = Workload((3,), 32, (("dense", 16, "relu"), ("dense", 2, None)))
_MEDIUM = Workload((100,), 64, (("dense", 128, "relu"), ("dense", 10, None)))


def _installed(library: str) -> bool:
    package = {"torchbnn": "torchbnn", "Reparameterization": "bayesian_torch", "Flipout": "bayesian_torch"}.get(
        library, "torch"
    )
    if importlib.util.find_spec(package) is None:
        print(f"Left out: {package} is not installed.")
    return importlib.util.find_spec(package) is not None


def steps(workload: Workload) -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    has_convolutions = workload.layers[0][0] == "conv"
    for xla, suffix in ((False, ""), (True, ", XLA")):
        shared = {"workload": workload, "xla": xla}
        found[f"Keras, no noise{suffix}"] = ("in_keras", "keras_step", {**shared, "noise": "plain"})
        found[f"nib_tfp{suffix}"] = ("in_keras", "keras_step", {**shared, "noise": "ours"})
        if workload.for_peers and not (has_convolutions and xla):  # The two rows above show what XLA does to those.
            for estimator in ("Reparameterization", "Flipout", *["LocalReparameterization"] * (not has_convolutions)):
                found[f"TFP {estimator}{suffix}"] = ("in_keras", "tfp_step", {**shared, "estimator": estimator})
    if workload.for_peers:
        shared = {"workload": workload, "xla": not has_convolutions}
        found["nib_tfp, learned scale"] = ("in_keras", "keras_step", {**shared, "noise": "learned"})
        per_example = "Flipout" if has_convolutions else "LocalReparameterization"
        for estimator in ("Reparameterization", per_example):
            for xla in (False,) if has_convolutions else (False, True):
                settings = {"workload": workload, "xla": xla, "estimator": estimator, "learned": True}
                found[f"TFP {estimator}, learned scale{', XLA' * xla}"] = ("in_keras", "tfp_step", settings)
        for name, library in _TORCH.items():
            if _installed(library):
                found[name] = ("in_torch", "torch_step", {"workload": workload, "library": library})
    return found


def prediction(examples: int) -> dict[str, Contender]:
    shared = {"workload": _MLP, "examples": examples}
    found: dict[str, Contender] = {"nib_tfp": ("in_keras", "our_prediction", shared)}
    found["nib_tfp, distilled"] = ("interfaces", "distilled", shared)
    for estimator in ("Reparameterization", "LocalReparameterization"):
        for xla in (False, True):
            found[f"TFP {estimator}{', XLA' * xla}"] = (
                "in_keras",
                "tfp_prediction",
                {**shared, "estimator": estimator, "xla": xla},
            )
    for name in ("torchbnn", "bayesian-torch"):
        if _installed(_TORCH[name]):
            found[name] = ("in_torch", "torch_prediction", {**shared, "library": _TORCH[name]})
    return found


def fits(workload: Workload) -> dict[str, Contender]:
    return {
        f"{name}{suffix}": ("interfaces", "fit", {"workload": workload, "noise": noise, "steps": 100, **settings})
        for suffix, settings in (("", {}), (", XLA", {"jit_compile": True}), (", no XLA", {"jit_compile": False}))
        for name, noise in (("Keras, no noise", "plain"), ("nib_tfp", "ours"))
    }


def learning() -> dict[str, Contender]:
    """`fit` with fixed bits and with learned ones."""
    return {
        f"{name}, {noise}": ("interfaces", "fit", {"workload": WORKLOADS[name], "noise": noise, "steps": steps})
        for name, steps in {
            "table_mlp": 400,
            "vae": 100,
            "mlp_batch_200": 50,
            "convnet_48px": 20,
            "convnet": 4,
            "recurrent": 30,
        }.items()
        for noise in ("ours", "priced")
    }


def memory() -> dict[str, Contender]:
    """Each network at its faster setting, to be run in new processes."""
    found: dict[str, Contender] = {}
    for name in ("vae", "convnet", "wide_mlp", "recurrent", "attention", "embedding"):
        for noise in ("plain", "ours"):
            settings = {"workload": WORKLOADS[name], "noise": noise, "xla": name != "convnet"}
            found[f"{name}, {noise}"] = ("in_keras", "keras_step", settings)
    return found


def _interfaces(function: str, **variants: dict[str, Any]) -> dict[str, Contender]:
    return {name: ("interfaces", function, {"workload": _MLP, **arguments}) for name, arguments in variants.items()}


RACES = {
    **{name: lambda workload=workload: steps(workload) for name, workload in WORKLOADS.items()},
    "fit_vae": lambda: fits(WORKLOADS["vae"]),
    "fit_table_mlp": lambda: fits(WORKLOADS["table_mlp"]),
    "learned_bits": learning,
    "predict_64": lambda: prediction(64),
    "predict_2048": lambda: prediction(2048),
    "exported": lambda: _interfaces("served", plain={"noise": "plain"}, nib_tfp={"noise": "ours"}),
    "new_rows": lambda: {"nib_tfp": ("interfaces", "new_rows", {"workload": _SMALL})},
    "new_lengths": lambda: {
        f"{middle}, {noise}": ("interfaces", "new_lengths", {"middle": middle, "noise": noise})
        for middle in ("average", "lstm")
        for noise in ("plain", "ours")
    },
    "one_epoch": lambda: {
        name: ("interfaces", "fit", {"workload": WORKLOADS["mlp_batch_200"], "noise": noise, "steps": 40})
        for name, noise in (("Keras, no noise", "plain"), ("nib_tfp", "priced"))
    },
    "estimator": lambda: {f"{rows} rows": ("interfaces", "estimator", {"rows": rows}) for rows in (1000, 10_000)},
    "trained_calls": lambda: {
        f"{name}, {examples}": ("interfaces", "trained_call", {"workload": _MEDIUM, "name": name, "examples": examples})
        for name in ("sets and novelty", "calibrate", "compress", "certify")
        for examples in (1000, 10_000)[: 1 if name == "compress" else 2]
    },
    "memory": memory,
    "calls": lambda: _interfaces("library_call", **{name: {"name": name} for name in ("bottleneck", "export", "load")}),
    "tenfold": lambda: _interfaces(
        "scaled_prediction", base={}, examples={"examples": 5120}, draws={"draws": 160}, parameters={"width": 1280}
    ),
}


def main() -> None:
    options = common.parser(__doc__, RACES).parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in options.only:
        results = race(RACES[name](), whole_processes=name == "memory")
        common.store(options.results / "speed.json", name, results)
        ours = min((row["ms"] for key, row in results.items() if key in ("nib_tfp", "nib_tfp, XLA", "base")), default=0)
        common.print_table(
            [name, "Median (ms)", "Quartiles", "Against ours", "First call (s)", "Peak memory (MB)"],
            (
                [
                    key,
                    f"{r['ms']:.2f}",
                    f"{r['low_ms']:.2f}–{r['high_ms']:.2f}",
                    f"{r['ms'] / ours:.2f}x" if ours else "",
                    f"{r['first_call_s']:.1f}",
                    f"{r['peak_mb']:.0f}",
                ]
                for key, r in results.items()
            ),
        )


if __name__ == "__main__":
    main()
