"""Which units to remove, and how the others take over their work."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nib_tfp import divergence
from nib_tfp.free_energy.search import posterior
from nib_tfp.free_energy.search.posterior import Block

_LEAST_RIDGE = 1e-6


def remove(
    blocks: Sequence[Block], seen: Sequence[np.ndarray], counts: Sequence[int], limit_nats: float
) -> tuple[list[Block], list[np.ndarray]]:
    """Removes up to `counts` inputs of each layer, while the free energy is predicted to rise by under `limit_nats`.

    `seen` holds each layer's noisy inputs on some data. Returns the smaller blocks, and which inputs each has kept.
    """
    blocks, kept, incoming = list(blocks), [], [_kl_nats(block) for block in blocks]
    for i, count in enumerate(counts):
        outgoing = np.log(blocks[i].prior_scale / blocks[i].kernel_noise).sum(axis=(0, 2))
        saving = outgoing + (incoming[i - 1] if i else 0)
        blocks[i], live = _eliminate(blocks[i], seen[i], saving, count, limit_nats)
        kept.append(live)
    ends = [*kept, np.arange(posterior.widths(blocks)[-1])]
    return [block.take(ends[i], ends[i + 1]) for i, block in enumerate(blocks)], kept


def _kl_nats(block: Block) -> np.ndarray:
    """Returns the KL of each unit's incoming weights."""

    def kl(mean: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return divergence.kl_nats(np.square(mean), 2 * np.log(noise), block.prior_scale**2, np)

    bias = 0 if block.bias is None or block.bias_noise is None else kl(block.bias, block.bias_noise)
    return kl(block.kernel, block.kernel_noise).sum(axis=(0, 1)) + bias


def _eliminate(
    block: Block, seen: np.ndarray, saving: np.ndarray, count: int, limit_nats: float
) -> tuple[Block, np.ndarray]:
    """Replaces one input after another by its regression on the rest. So a duplicate is as cheap as a dead unit."""
    live = np.ones(len(saving), bool)
    if not count:
        return block, np.flatnonzero(live)
    seen = seen.astype(np.float64)
    power = np.mean(np.square(seen), axis=0) + 1e-12
    centre = seen.mean(axis=0) * (block.bias is not None)
    seen -= centre
    # A weight's precision is the loss's curvature times its input's power, plus the prior's, which acts as a ridge.
    from_data = np.maximum(np.square(block.prior_scale / block.kernel_noise) - 1, 1e-6).mean(axis=(0, 2))
    ridge = power.sum() / from_data.sum() + _LEAST_RIDGE * power
    precision = np.linalg.inv(seen.T @ seen / len(seen) + np.diag(ridge))
    curvature = block.kernel_noise**-2 / (power + ridge)[:, None]
    kernel = block.kernel.copy()
    for _ in range(min(count, len(live) - 1)):
        damage = np.sum(curvature * np.square(kernel), axis=(0, 2)) / (2 * np.where(live, np.diag(precision), 1))
        change = np.where(live, damage - saving, np.inf)
        if change[unit := int(change.argmin())] >= limit_nats:
            break
        shares = precision[unit] / precision[unit, unit]
        kernel -= shares[:, None] * kernel[:, unit, None]
        precision -= np.outer(precision[unit], shares)
        live[unit] = False
    bias = None if block.bias is None else block.bias + centre @ (block.kernel - kernel).sum(axis=0)
    return dataclasses.replace(block, kernel=kernel, bias=bias), np.flatnonzero(live)
