"""A learned-scale network that can train any narrower one, so that trying a candidate needs no compilation."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from nib_tfp import batches
from nib_tfp.backend import Tensor
from nib_tfp.fitting.xla import suits_xla
from nib_tfp.free_energy import targets
from nib_tfp.free_energy.estimation import FreeEnergy, Meter
from nib_tfp.free_energy.search import chain, descent, posterior
from nib_tfp.free_energy.search.posterior import Block
from nib_tfp.free_energy.search.problem import Problem
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.stochastic import drawing

_MEAN_RATE, _NOISE_RATE = 0.05, 0.03  # Adam's step for a mean, in units of 1 / sqrt(fan-in), and for a log scale.
_SAMPLE_SIZE = 2**23  # The numbers that `activations` reads from the data.
_PLAIN = {
    "dtype": "float32",
    "bias_initializer": "zeros",
    **dict.fromkeys(("kernel_regularizer", "bias_regularizer", "activity_regularizer")),
    **dict.fromkeys(("kernel_constraint", "bias_constraint")),
}


class _Gate(keras.Layer):
    """Silences the spare units before a layer."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.open = self.add_weight(shape=shape[-1:], initializer="ones", trainable=False)

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.open


class Student:
    """Trains posteriors up to the widths of `blocks`. Spare weights rest at the prior, where they cost nothing."""

    def __init__(self, problem: Problem, blocks: Sequence[Block], seed: int) -> None:
        self.problem, self.seed, self.steps_taken = problem, seed, 0
        self.widths, self.parameters = posterior.widths(blocks), posterior.parameters(blocks)
        values = start = keras.Input((*problem.x.shape[1:-1], self.widths[0]))
        self.gates, self.layers, seen, exact = [], [], [], []
        for link, block in zip(problem.chain.links, blocks, strict=True):
            settings = {"prior_scale": block.prior_scale, "train_size": len(problem.x), "pretrained": False}
            self.layers.append(Noisy(link.resized(block.kernel.shape[2], **_PLAIN), scale="learned", **settings))
            self.gates.append(_Gate(dtype="float32"))
            seen.append(values)
            exact += [self.layers[-1]] * (len(values.shape) == 2)
            values = self.layers[-1](self.gates[-1](values))
            for follower in link.after:
                values = chain.unbuilt(follower)(values)
        self.network, self._probe = keras.Model(start, values), keras.Model(start, seen)
        self._meter = Meter(self.network, problem.kind, exact)
        self.is_dense = len(exact) == len(self.layers)
        #: The examples per step, and factors on the learning rates of the means and of the scales.
        self.batch_size, self.pace = 256 if self.is_dense else 64, (1.0, 1.0)
        variables, self._rates = [], []
        for layer, block in zip(self.layers, blocks, strict=True):
            fan_in = math.prod(block.kernel.shape[:2])
            for weight in layer.noisy_weights:
                variables += [weight.variable, weight.log_scale]
                self._rates.append((_MEAN_RATE / math.sqrt(fan_in), _NOISE_RATE))
        self._descend = descent.adam(self._loss, variables, suits_xla(self.network))

    def _loss(self, x: Tensor, y: Tensor, step: Tensor, beta: Tensor) -> Tensor:
        with drawing(self.layers, ops.stack([self.seed, step]), self.layers):
            misfit = targets.misfit(self.network(x, training=False), y, self.problem.kind) / x.shape[0]
        if self.problem.kind.has_noise:
            # The best noise variance is the mean squared error, which leaves its logarithm as the loss.
            repeats = math.prod(y.shape[1:-1])
            misfit = repeats / 2 * ops.log(2 * misfit + 1e-10)
        return ops.sum(misfit) + beta * sum(self.network.losses)

    def fit(
        self, blocks: Sequence[Block], inputs: np.ndarray, steps: int, beta: tuple[float, float], held_out: int = 0
    ) -> tuple[list[Block], FreeEnergy]:
        """Returns `blocks` after `steps` more steps on the columns `inputs`, and their free energy."""
        x, y = self._load(blocks, inputs, len(self.problem.x)), self.problem.y
        rates = np.multiply(self._rates, self.pace).ravel()
        self._descend(x, y, len(x) - held_out, self.steps_taken, steps, self.batch_size, beta, rates)
        self.steps_taken += steps
        draws = int(np.clip(2e9 / (len(x) * self.parameters), 4, 128)) if self.is_dense else 4
        return self._read(blocks), self._meter.measure(x, y, draws, self.seed ^ 1)

    def activations(self, blocks: Sequence[Block], inputs: np.ndarray) -> list[np.ndarray]:
        """Returns what each layer receives under weight noise, as rows with a column for each live unit."""
        size = max(math.prod(tensor.shape[1:]) for tensor in self._probe.outputs)
        x = self._load(blocks, inputs, max(_SAMPLE_SIZE // size, 64))
        with drawing(self.layers, ops.convert_to_tensor([self.seed, -1]), self.layers):
            seen = keras.tree.flatten(self._probe(x))
        sizes = zip(seen, self.widths, posterior.widths(blocks), strict=False)
        return [ops.convert_to_numpy(values).reshape(-1, room)[:, :live] for values, room, live in sizes]

    def mistakes(self, examples: int) -> np.ndarray:
        """Returns the share of wrong labels in each of the last `examples`, after a fit at the full widths."""
        x, y, kind = self.problem.x[-examples:], self.problem.y[-examples:], self.problem.kind
        outputs = np.concatenate([self.network(part).numpy() for part, _, _ in batches.Examples(x).batches(1024)])
        return (ops.convert_to_numpy(kind.decide(outputs)) != y).reshape(examples, -1).mean(axis=1)

    def _load(self, blocks: Sequence[Block], inputs: np.ndarray, examples: int) -> np.ndarray:
        for i, (gate, layer, block) in enumerate(zip(self.gates, self.layers, blocks, strict=True)):
            gate.open.assign(np.resize(np.arange(self.widths[i]) < block.kernel.shape[1], gate.open.shape) * 1.0)
            rooms = ((len(block.kernel), *self.widths[i : i + 2]), self.widths[i + 1 : i + 2])
            parts = ((block.kernel, block.kernel_noise), (block.bias, block.bias_noise))
            for weight, room, (mean, noise) in zip(layer.noisy_weights, rooms, parts, strict=False):
                assert mean is not None and noise is not None and weight.log_scale is not None
                weight.variable.assign(_padded(mean, room, 0).reshape(weight.variable.shape))
                weight.log_scale.assign(np.log(_padded(noise, room, block.prior_scale)).reshape(weight.variable.shape))
        x = np.take(self.problem.x[:examples], inputs, axis=-1)
        return x if len(inputs) == self.widths[0] else _padded(x, (*x.shape[:-1], self.widths[0]), 0)

    def _read(self, like: Sequence[Block]) -> list[Block]:
        blocks = []
        for i, (layer, old) in enumerate(zip(self.layers, like, strict=True)):
            parts = [p for w in layer.noisy_weights for p in (np.array(w.variable.numpy(), np.float64), w.noise_scale)]
            kernel, noise = (part.reshape(-1, *self.widths[i : i + 2]) for part in parts[:2])
            bias, bias_noise = parts[2:] or (None, None)
            block = Block(kernel, noise, bias, bias_noise, old.prior_scale)
            blocks.append(block.take(*map(np.arange, old.kernel.shape[1:])))
        return blocks


def _padded(values: np.ndarray, shape: Sequence[int], fill: float) -> np.ndarray:
    padding = [(0, room - size) for room, size in zip(shape, values.shape, strict=True)]
    return np.pad(values, padding, constant_values=fill)
