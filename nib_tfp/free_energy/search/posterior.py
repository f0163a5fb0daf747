"""The weights of a chain of layers and their noise, as NumPy arrays from which units can be cut."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer. A kernel has the shape (positions, inputs, units): a position is a tap or a flattened pixel."""

    kernel: np.ndarray
    kernel_noise: np.ndarray
    bias: np.ndarray | None
    bias_noise: np.ndarray | None
    prior_scale: float

    def take(self, inputs: np.ndarray, units: np.ndarray) -> "Block":
        kernels = [part[:, inputs][:, :, units] for part in (self.kernel, self.kernel_noise)]
        biases = [None if part is None else part[units] for part in (self.bias, self.bias_noise)]
        return Block(kernels[0], kernels[1], biases[0], biases[1], self.prior_scale)


def widths(blocks: Sequence[Block]) -> tuple[int, ...]:
    """Returns the number of inputs, and of each layer's units."""
    return (blocks[0].kernel.shape[1], *(block.kernel.shape[2] for block in blocks))


def parameters(blocks: Sequence[Block]) -> int:
    return sum(block.kernel.size + (0 if block.bias is None else block.bias.size) for block in blocks)


def scores(blocks: Sequence[Block]) -> list[np.ndarray]:
    """Returns the lesser of Σ μ²/σ² into and out of each input and hidden unit. Below ln n it carries nothing."""
    ratios = [np.square(block.kernel / block.kernel_noise) for block in blocks]
    into = [np.inf, *(ratio.sum(axis=(0, 1)) for ratio in ratios)]
    return [np.minimum(into[i], ratio.sum(axis=(0, 2))) for i, ratio in enumerate(ratios)]
