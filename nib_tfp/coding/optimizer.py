"""Training any model under the noise of a code, from inside its optimizer.

The model's variables hold one draw, w = anchor + free · s (ρ u + √(1 − ρ²) ε), where u has unit size and ρ follows from
the tensor's bits. A step carries the gradient back to u, s and the shares of bits, and writes the next draw. So the
model stays as the user built it, with its own `train_step`, masks and tied weights.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from nib_tfp.backend import Tensor, kernels
from nib_tfp.coding.trellis import EFFICIENCY, MOST_RATE
from nib_tfp.layers.noise import generator

#: All tensors lie in one matrix with rows of this length, so that a step compiles as quickly for hundreds as for one.
_ROW = 32
#: A tensor with no more free values than these may shrink inside its unit size, or it could never change its sign.
_FEW = 4
_DECAYS = (0.9, 0.999)


class Start(NamedTuple):
    """Where a tensor starts. The arrays are flat."""

    anchor: np.ndarray
    free: np.ndarray
    unit: np.ndarray
    spread: float
    #: Its share of the bits, or 0 if it is stored outside the budget.
    share: float


class Terms(NamedTuple):
    """What holds for one round."""

    learning_rate: Any
    #: The bits to share. At 0, each tensor keeps its rate and its spread.
    budget: Any = 0.0
    #: What a bit adds to the loss.
    cost: Any = 0.0


class Drawing(keras.optimizers.Optimizer):
    """Adam on the tensors of `starts`, which are in the order of the model's trainable variables."""

    def __init__(self, starts: Sequence[Start], seed: int) -> None:
        super().__init__(1.0, name="drawing")
        self.seed, sizes = seed, np.array([len(start.unit) for start in starts])
        counts = -(-sizes // _ROW)
        self.sizes, self.offsets = sizes, _ROW * (np.cumsum(counts) - counts)
        self.owners = np.repeat(np.arange(len(starts), dtype=np.int32), counts)
        shares = np.array([start.share for start in starts])
        self.counted = (sizes * (shares > 0)).astype(np.float32)
        # The last share is of the bits that no tensor is worth.
        logs = np.log(
            [[*(start.spread for start in starts), 1], [*np.maximum(shares, 1e-30), shares.sum() / 50 + 1e-30]]
        )
        arrays = {name: self._joined([getattr(start, name) for start in starts]) for name in ("anchor", "free", "unit")}
        arrays |= {"logs": logs, "rates": np.full(len(starts), MOST_RATE), "terms": np.array(Terms(0.0))}
        arrays |= {f"{name}_{moment}": 0 * arrays[name] for name in ("unit", "logs") for moment in (1, 2)}
        self.state = {}
        for name, values in {**arrays, "noise": 0 * arrays["unit"]}.items():
            self.state[name] = self.add_variable(values.shape, dtype="float32", name=name)
            self.state[name].assign(values)

    def _joined(self, arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.pad(array, (0, -len(array) % _ROW)) for array in arrays], dtype=np.float32).reshape(
            -1, _ROW
        )

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.targets = lambda: variables  # A function, so that Keras does not take them for the optimizer's own.

    def read(self, name: str) -> np.ndarray:
        return np.array(ops.convert_to_numpy(self.state[name]))

    def tensors(self, flat: np.ndarray) -> list[np.ndarray]:
        """Returns each tensor's view of a matrix from `read`."""
        return [flat.ravel()[start : start + size] for start, size in zip(self.offsets, self.sizes, strict=True)]

    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[Any] | None = None) -> None:
        # Keras' variables or the backend's, and perhaps only some: a model's own step may update its parts in turn.
        given = {self._var_key(v): g for v, g in zip(trainable_variables or self.targets(), grads, strict=True)}
        flat = []
        for variable, size in zip(self.targets(), self.sizes.tolist(), strict=True):
            gradient = given.get(self._var_key(variable))
            gradient = (
                ops.zeros(size)
                if gradient is None
                else ops.reshape(ops.convert_to_tensor(gradient, sparse=False), (size,))
            )
            flat += [ops.cast(gradient, "float32"), *[ops.zeros(-size % _ROW, "float32")] * bool(size % _ROW)]
        self._write(_step, gradient=ops.reshape(ops.concatenate(flat), (-1, _ROW)))
        self.iterations.assign_add(1)

    def redraw(self) -> None:
        """Brings the model's variables in line with a state that was changed from outside."""
        self._write(_draw)

    def _write(self, function: Any, **tensors: Tensor) -> None:
        step = ops.cast(self.iterations.value, "int32")
        tensors |= {name: ops.convert_to_tensor(variable.value) for name, variable in self.state.items()}
        tensors |= {"owners": ops.convert_to_tensor(self.owners), "counted": ops.convert_to_tensor(self.counted)}
        changed = kernels.kernel(
            function, {"state": {**tensors, "step": step, "seed": ops.convert_to_tensor(self.seed, "int32")}}
        )
        draw = ops.reshape(changed.pop("draw"), (-1,))
        for name, values in changed.items():
            self.state[name].assign(values)
        for variable, start, size in zip(self.targets(), self.offsets.tolist(), self.sizes.tolist(), strict=True):
            variable.assign(ops.cast(ops.reshape(draw[start : start + size], variable.shape), variable.dtype))


State = dict[str, Tensor]


def _step(state: State) -> State:
    terms, unit, counted = Terms(*ops.unstack(state["terms"])), state["unit"], state["counted"]
    spread, (signal, noise) = ops.exp(state["logs"][0, :-1]), _mixture(state["rates"])
    gradient = state["gradient"] * state["free"]
    along, across, count = _sums(state, gradient * unit, gradient * state["noise"], ops.sign(state["free"]))
    radial = ops.where(count > _FEW, along / ops.maximum(count, 1.0), 0.0)
    to_unit = (gradient - unit * _each(state, radial)) * _each(state, spread * signal)
    to_spread = spread * (signal * along + noise * across)
    to_rate = spread * (math.log(2) * EFFICIENCY) * noise * (noise * along / signal - across)
    # What one more bit does to the loss, in each tensor and left unspent.
    margins = ops.append(
        ops.where(state["rates"] < MOST_RATE, to_rate / ops.maximum(counted, 1.0), 0.0), -terms.cost[None]
    )
    shares = ops.softmax(state["logs"][1])
    to_logs = ops.stack([ops.pad(to_spread, [(0, 1)]), terms.budget * shares * (margins - ops.sum(shares * margins))])
    new = _adam(state, "unit", to_unit, terms.learning_rate)
    new |= _adam(state, "logs", to_logs, ops.where(terms.budget > 0, terms.learning_rate, 0.0))
    return new | _draw(state | new | {"step": state["step"] + 1})


def _draw(state: State) -> State:
    budget, is_free = Terms(*ops.unstack(state["terms"])).budget, ops.sign(state["free"])
    asked = budget * ops.softmax(state["logs"][1])[:-1] / ops.maximum(state["counted"], 1.0)
    asked = ops.where(state["counted"] > 0, ops.clip(asked, 1e-6, MOST_RATE), float(MOST_RATE))
    rates = ops.where(budget > 0, asked, state["rates"])
    power, count = _sums(state, ops.square(state["unit"]) * is_free, is_free)
    power = ops.maximum(power / ops.maximum(count, 1.0), ops.where(count > _FEW, 1e-12, 1.0))
    unit = state["unit"] * is_free * _each(state, ops.rsqrt(power))
    # Each draw is followed by its mirror image, which cancels much of the noise in the momentum.
    key = ops.stack([state["seed"], state["step"] // 2, 0])
    noise = generator.normal(key, unit) * ops.cast(1 - 2 * (state["step"] % 2), "float32")
    spread, mixture = ops.exp(state["logs"][0, :-1]), _mixture(rates)
    change = unit * _each(state, spread * mixture[0]) + noise * _each(state, spread * mixture[1])
    return {"rates": rates, "unit": unit, "noise": noise, "draw": state["anchor"] + state["free"] * change}


def _mixture(rates: Tensor) -> tuple[Tensor, Tensor]:
    nats = math.log(4) * EFFICIENCY * rates
    return ops.sqrt(-ops.expm1(-nats)), ops.exp(-nats / 2)


def _adam(state: State, name: str, gradient: Tensor, rate: Tensor) -> State:
    steps = ops.cast(state["step"] + 1, "float32")
    first = state[f"{name}_1"] + (1 - _DECAYS[0]) * (gradient - state[f"{name}_1"])
    second = state[f"{name}_2"] + (1 - _DECAYS[1]) * (ops.square(gradient) - state[f"{name}_2"])
    rate = rate * ops.sqrt(1 - _DECAYS[1] ** steps) / (1 - _DECAYS[0] ** steps)
    return {name: state[name] - rate * first * ops.rsqrt(second + 1e-30), f"{name}_1": first, f"{name}_2": second}


def _sums(state: State, *matrices: Tensor) -> list[Tensor]:
    rows = ops.stack([ops.sum(matrix, axis=1) for matrix in matrices], axis=1)
    return ops.unstack(ops.segment_sum(rows, state["owners"], state["counted"].shape[0]), axis=1)


def _each(state: State, values: Tensor) -> Tensor:
    """Returns a column with its tensor's value for each row."""
    return ops.take(values, state["owners"])[:, None]
