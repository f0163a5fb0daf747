"""A model and its data in standard units, in which one prior suits any data set."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from nib_tfp import arguments, moments
from nib_tfp.convert.stripping import strip
from nib_tfp.free_energy import targets
from nib_tfp.free_energy.estimation import FreeEnergy
from nib_tfp.free_energy.search.chain import Chain
from nib_tfp.free_energy.search.posterior import Block
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy

#: The default prior's scale, in units of 1 / sqrt(fan-in).
PRIOR_GAIN = 3.0
_QUIET = 0.01  # The noise at the start, in units of 1 / sqrt(fan-in).


class Problem:
    """The chain of a model, its standardized and shuffled data, and the way back to the user's units."""

    def __init__(
        self,
        model: keras.Model,
        x: Any,
        y: Any,
        outputs: str | None,
        prior_scale: float | None,
        seed: int,
        pretrained: bool = False,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a Keras 3 model. Received: {model!r}")
        self.chain = Chain(strip(model) if structure.find(model, Noisy) else model)
        self.prior_scale = None if prior_scale is None else arguments.positive("prior_scale", prior_scale)
        first, last = self.chain.links[0], self.chain.links[-1]
        x, y = targets.training_set(x, y)
        x, shape = self.chain.features(targets.finite("x", x)), self.chain.model.outputs[0].shape[1:]
        self.chain.require_unseen(model, pretrained)
        if np.shape(y)[:1] != x.shape[:1] or len(x) < 2:
            raise ValueError(f"`x` and `y` need one length, at least 2. Received shapes {x.shape} and {np.shape(y)}")
        self.kind = targets.likelihood_of(model, y, (None, *shape), outputs)
        y = self.kind.targets(
            targets.finite("y", y), (len(x), *(np.shape(y)[1:-1] if None in shape else shape[:-1]), shape[-1])
        )
        # A shift can only be undone in a bias, and not where a convolution pads with zeros.
        shifts = first.bias is not None and getattr(first.layer, "padding", "valid") == "valid"
        self.x_shift, self.x_scale = _units(x, shifts, moments.FURTHEST)
        self.y_shift, self.y_scale = np.zeros(shape[-1]), np.ones(shape[-1])
        if self.kind.has_noise and self.chain.ends_linear:
            self.y_shift, self.y_scale = _units(y, last.bias is not None, math.inf)
            y = (y - self.y_shift) / self.y_scale
        self.random = np.random.default_rng(seed)
        order = self.random.permutation(len(x))
        parts = np.array_split(order, 1 + x.size // 2**22)
        self.x = np.concatenate([((x[rows] - self.x_shift) / self.x_scale).astype(np.float32) for rows in parts])
        self.y = y[order].astype(np.float32) if y.dtype.kind == "f" else y[order]

    def fresh_start(self) -> list[Block]:
        """Returns random weights."""
        shapes = [link.kernel.shape for link in self.chain.links]
        kernels = [self.random.normal(size=shape) / math.sqrt(shape[0] * shape[1]) for shape in shapes]
        return self._blocks(kernels, [None if k.bias is None else np.zeros_like(k.bias) for k in self.chain.links])

    def own_start(self) -> list[Block]:
        """Returns the model's own weights, in standard units."""
        kernels, biases = [link.kernel for link in self.chain.links], [link.bias for link in self.chain.links]
        if biases[0] is not None:
            biases[0] = biases[0] + self.x_shift @ kernels[0].sum(axis=0)
        kernels[0] = kernels[0] * self.x_scale[:, None]
        if biases[-1] is not None:
            biases[-1] = (biases[-1] - self.y_shift) / self.y_scale
        kernels[-1] = kernels[-1] / self.y_scale
        return self._blocks(kernels, biases)

    def _blocks(self, kernels: list[np.ndarray], biases: list[np.ndarray | None]) -> list[Block]:
        blocks = []
        for kernel, bias in zip(kernels, biases, strict=True):
            unit = 1 / math.sqrt(kernel.shape[0] * kernel.shape[1])
            bias_noise = None if bias is None else np.full(bias.shape, _QUIET * unit)
            prior_scale = self.prior_scale or PRIOR_GAIN * unit
            blocks.append(Block(kernel, np.full(kernel.shape, _QUIET * unit), bias, bias_noise, prior_scale))
        return blocks

    def stock(self, blocks: Sequence[Block], inputs: np.ndarray) -> keras.Model:
        """Returns a plain model on the mean weights, for data in the user's units."""
        blocks = list(blocks)
        last = blocks[-1]
        bias = None if last.bias is None else last.bias * self.y_scale + self.y_shift
        blocks[-1] = dataclasses.replace(last, kernel=last.kernel * self.y_scale, bias=bias)
        first = blocks[0]
        kernel = first.kernel / self.x_scale[inputs, None]
        bias = None if first.bias is None else first.bias - self.x_shift[inputs] @ kernel.sum(axis=0)
        blocks[0] = dataclasses.replace(first, kernel=kernel, bias=bias)
        return self.chain.stock(blocks, inputs)

    def in_users_units(self, energy: FreeEnergy) -> FreeEnergy:
        if energy.observation_noise is None:
            return energy
        stretch = self.y.size / len(self.y_scale) * float(np.log(self.y_scale).sum())
        noise = tuple((self.y_scale * energy.observation_noise).tolist())
        return dataclasses.replace(energy, nats=energy.nats + stretch, observation_noise=noise)


def _units(values: np.ndarray, shifts: bool, furthest: float) -> tuple[np.ndarray, np.ndarray]:
    shift, scale = moments.standard_units(values, None, furthest, shifts)
    return shift, np.where(scale > 0, scale, 1.0)
