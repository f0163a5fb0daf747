"""Conversions between bits, noise scales and β. Pure NumPy and SciPy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["beta_for_bits", "channel_bits", "latent_bits", "noise_scale"]

#: The capacity of a β-VAE's latent as β → 0. No β gives more.
LATENT_BITS_LIMIT = 0.6854117843

_LN2 = np.log(2.0)


def noise_scale(bits: ArrayLike, prior_scale: ArrayLike = 1.0) -> NDArray[np.float64]:
    """Returns the standard deviation of the noise that limits a weight to `bits`; 0 for infinitely many.

    >>> float(noise_scale(0.5))
    1.0
    """
    with np.errstate(over="ignore"):
        return _positive("prior_scale", prior_scale) / np.sqrt(np.expm1(2 * _LN2 * _positive("bits", bits, inf=True)))


def channel_bits(prior_scale: ArrayLike, noise_scale: ArrayLike) -> NDArray[np.float64]:
    """Returns the bits that pass when a weight of size `prior_scale` meets noise of size `noise_scale`.

    >>> float(channel_bits(1.0, 1.0))
    0.5
    """
    signal, noise = np.asarray(prior_scale, np.float64), np.asarray(noise_scale, np.float64)
    if not (np.all(signal >= 0) and np.all(noise >= 0)):
        raise ValueError(f"Scales cannot be negative or NaN. Received: prior_scale={signal}, noise_scale={noise}")
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(noise == 0, np.inf, np.log1p((signal / noise) ** 2) / (2 * _LN2))[()]


def latent_bits(beta: ArrayLike) -> NDArray[np.float64]:
    """Returns the bits per latent component of a β-VAE: an average under the prior, not a cap.

    >>> round(float(latent_bits(1.0)), 4)
    0.4545
    """
    return np.vectorize(_latent_nats, otypes=[np.float64])(_positive("beta", beta)) / _LN2


def beta_for_bits(bits: ArrayLike) -> NDArray[np.float64]:
    """Returns the β that gives each latent component `bits` of capacity.

    >>> round(float(beta_for_bits(0.11549162)), 4)
    10.0
    """
    from scipy.optimize import brentq

    def solve(target: float) -> float:
        def excess(log_beta: float) -> float:
            return _latent_nats(np.exp(log_beta)) / _LN2 - target

        if target >= LATENT_BITS_LIMIT or excess(-40) <= 0:
            raise ValueError(
                f"No beta gives a latent {target} bits: the limit is {LATENT_BITS_LIMIT} bits per component. "
                "Ask for fewer, use more latents, or use ActivationBottleneck."
            )
        # The capacity is below 1 / (β ln 2), which brackets the root.
        return float(np.exp(brentq(excess, -40, np.log(2 / (target * _LN2)), xtol=1e-13)))

    return np.vectorize(solve, otypes=[np.float64])(_positive("bits", bits))[()]


def _latent_nats(beta: float) -> float:
    # The two entropies cancel at large β, so this sums their distances from a unit Gaussian's instead.
    shape = beta / 2 + 1
    log_variance = 0.25 * np.arange(-144, 41) / np.sqrt(shape)
    gap = np.expm1(log_variance) - log_variance
    weights = np.exp(-shape * gap)
    weights /= weights.sum()
    variance = ((1 + 2 * shape * np.exp(log_variance)) / (1 + 2 * shape))[:, None]
    x = np.arange(-160, 161) * 0.125
    marginal = weights @ (np.exp(-(x**2) / (2 * variance)) / np.sqrt(2 * np.pi * variance))
    gaussian = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    divergence = 0.125 * np.sum(marginal * np.log(marginal / gaussian) - marginal + gaussian)
    return float(np.log1p(1 / (2 * shape)) / 2 + weights @ gap / 2 - divergence)


def _positive(name: str, value: ArrayLike, inf: bool = False) -> NDArray[np.float64]:
    array = np.asarray(value, np.float64)
    if not np.all((array > 0) & (inf | np.isfinite(array))):
        raise ValueError(f"`{name}` must be a positive number{' or inf' * inf}. Received: {name}={array}")
    return array
