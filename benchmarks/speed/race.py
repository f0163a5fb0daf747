"""Timing contenders in turns, each in a process of its own so that thread pools and memory stay apart."""

import importlib
import multiprocessing
import resource
import time
from typing import Any

import numpy as np

#: A module of this package, a function in it that returns the call to time, and that function's arguments.
Contender = tuple[str, str, dict[str, Any]]
_ROUNDS, _TURN_SECONDS, _ENOUGH_SECONDS = 12, 0.1, 8
_AT_ONCE = [
    "tensorflow",
    "keras",
    "nib_tfp",
    "tf_keras",
    "tensorflow_probability.python.layers",
    "torch",
    "torch._dynamo",
]


def race(contenders: dict[str, Contender], whole_processes: bool = False) -> dict[str, dict[str, float]]:
    """Returns each contender's median and quartiles in ms, its first call in seconds, and its peak memory in MB.

    The memory is that beyond the imports, which the contenders share. With `whole_processes`, each imports only what
    it needs, and all of its memory counts.
    """
    context: Any = multiprocessing.get_context("spawn" if whole_processes else "forkserver")
    context.set_forkserver_preload(_AT_ONCE)
    pipes, results = {}, {}
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, contender, whole_processes), daemon=True).start()
        theirs.close()
        results[name] = {"first_call_s": pipes[name].recv()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, pipe in pipes.items():
            if sum(times[name]) > _ENOUGH_SECONDS and len(times[name]) > 1:
                continue
            pipe.send(True)
            times[name] += pipe.recv()
    for name, pipe in pipes.items():
        pipe.send(False)
        low, median, high = 1e3 * np.percentile(times[name], [25, 50, 75])
        results[name] |= {"ms": median, "low_ms": low, "high_ms": high, "peak_mb": pipe.recv()}
    return results


def _serve(pipe: Any, contender: Contender, whole_process: bool) -> None:
    module, function, arguments = contender
    idle = 0 if whole_process else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    call = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(**arguments)

    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    first = timed()
    timed()
    pipe.send(first)
    while pipe.recv():
        turn = [timed()]
        while sum(turn) < _TURN_SECONDS:
            turn.append(timed())
        time.sleep(0.02)  # Lets this library's threads stop spinning before the next turn.
        pipe.send(turn)
    pipe.send((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) / 1024)
