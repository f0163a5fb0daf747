"""Training steps with and without our noise on JAX: KERAS_BACKEND=jax python -m benchmarks.speed.in_jax"""

import os
from collections.abc import Callable
from typing import Any

from benchmarks import common
from benchmarks.speed.race import race
from benchmarks.speed.workloads import WORKLOADS, Workload


def jax_step(workload: Workload, noise: str) -> Callable[[], Any]:
    """A custom training loop's step, on a batch that is on the device already."""
    import jax
    import keras

    from benchmarks.speed.networks import network

    model, optimizer = network(workload, noise), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def loss(trainable: Any, others: Any, x: Any, y: Any) -> tuple[Any, Any]:
        outputs, others, terms = model.stateless_call(trainable, others, x, training=True, return_losses=True)
        misfit = 0 if workload.is_vae else keras.ops.sparse_categorical_crossentropy(y, outputs, True).mean()
        return sum(terms) + misfit, others

    def step(state: Any, x: Any, y: Any) -> tuple[Any, Any]:
        (value, others), gradients = jax.value_and_grad(loss, has_aux=True)(state[0], state[1], x, y)
        trainable, moments = optimizer.stateless_apply(state[2], gradients, state[0])
        return value, [trainable, others, moments]

    groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)
    state, batch = [[v.value for v in group] for group in groups], jax.device_put(workload.data())
    compiled = jax.jit(step, donate_argnums=0)

    def run() -> Any:
        value, state[:] = compiled(state, *batch)
        return value.block_until_ready()

    return run


def main() -> None:
    options = common.parser(__doc__, WORKLOADS).parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The contenders share one device.
    rows = []
    for name in options.only:
        contenders = {n: ("in_jax", "jax_step", {"workload": WORKLOADS[name], "noise": n}) for n in ("plain", "ours")}
        results = race(contenders, whole_processes=True)
        common.store(options.results / "speed_jax.json", name, results)
        plain, ours = (results[noise]["ms"] for noise in contenders)
        rows.append([name, f"{plain:.2f}", f"{ours:.2f}", f"{ours / plain:.2f}"])
    common.print_table(["Workload", "Plain (ms)", "Ours (ms)", "Ratio"], rows)


if __name__ == "__main__":
    main()
