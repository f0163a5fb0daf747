"""The formulas behind a certificate. Errors are shares from 0 to 1, and every rounding is upward."""

import math

import numpy as np

#: Prior variances come from this many points, evenly spaced in their logarithm between the two ends.
GRID_SIZE, GRID_ENDS = 2**14, (1e-20, 1e8)

__all__ = ["binomial_bound", "kl_inverse", "risk_bound"]


def kl_inverse(q: float, budget_nats: float) -> float:
    """Returns the largest p for which the KL from Bernoulli(q) to Bernoulli(p) is at most `budget_nats`.

    >>> round(kl_inverse(0.03, 0.1), 4)
    0.1708
    """
    if not (0 <= q <= 1 and budget_nats >= 0):
        raise ValueError(
            f"Expected q from 0 to 1 and a budget of 0 or more. Received: q={q}, budget_nats={budget_nats}"
        )
    low, high = float(q), 1.0
    while budget_nats and low < (middle := (low + high) / 2) < high:
        divergence = (1 - q) * math.log1p((middle - q) / (1 - middle)) - (q * math.log1p((middle - q) / q) if q else 0)
        low, high = (middle, high) if divergence <= budget_nats else (low, middle)
    return min(1.0, high * (1 + 1e-13)) if budget_nats else low


def binomial_bound(errors: int, examples: int, surprise_nats: float) -> float:
    """Returns the error above which so few `errors` have a chance under exp(-`surprise_nats`): the exact bound.

    >>> round(binomial_bound(0, 100, -math.log(0.05)), 4)
    0.0295
    """
    from scipy.special import gammaln, logsumexp

    if not (0 <= errors <= examples and examples >= 1 and surprise_nats > 0):
        raise ValueError(
            f"Expected 0 <= errors <= examples, and a surprise above 0. Received: {errors}, {examples}, {surprise_nats}"
        )
    # In logarithms, since a code of a hundred bytes takes the chance below the smallest float.
    counts = np.arange(errors + 1)
    ways = gammaln(examples + 1) - gammaln(counts + 1) - gammaln(examples - counts + 1)
    low, high = 0.0, 1.0
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        chance = logsumexp(ways + counts * math.log(middle) + (examples - counts) * math.log1p(-middle))
        low, high = (middle, high) if chance >= -surprise_nats else (low, middle)
    return min(1.0, high * (1 + 1e-9))


def risk_bound(
    error: float,
    draws: int,
    kl_nats: float,
    examples: int,
    delta: float = 0.025,
    delta_draws: float = 0.01,
    attempts: int = 1,
) -> float:
    """Returns a bound on the error on new data that holds with probability 1 - `delta` - `delta_draws`.

    `error` was measured on `examples` examples over `draws` independent draws of weights whose KL from the prior is
    `kl_nats`. `attempts` is the number of models that were measured so, of which this may be the best.

    >>> round(risk_bound(0.02, 150_000, 3, 30_000), 4)
    0.0256
    """
    check_confidence(delta, delta_draws)
    if not (min(draws, examples, attempts) >= 1 and kl_nats >= 0):
        raise ValueError(
            "`draws`, `examples` and `attempts` must be at least 1, and `kl_nats` at least 0. "
            f"Received: {draws}, {examples}, {attempts} and {kl_nats}"
        )
    on_sample = kl_inverse(error, math.log(2 * attempts / delta_draws) / draws)
    # Maurer's constant 2 sqrt(m) holds from m = 8; below that, m + 1 does.
    constant = 2 * math.sqrt(examples) if examples >= 8 else examples + 1
    return kl_inverse(on_sample, (kl_nats + math.log(constant / delta)) / examples)


def nearest_grid_variance(variance: float) -> float:
    """Returns the prior variance of the fixed grid that lies nearest. Choosing one costs ln(GRID_SIZE) nats."""
    low, high = map(math.log, GRID_ENDS)
    step = (high - low) / (GRID_SIZE - 1)
    return math.exp(low + step * round((math.log(min(max(variance, GRID_ENDS[0]), GRID_ENDS[1])) - low) / step))


def check_confidence(delta: float, delta_draws: float) -> None:
    if not (delta > 0 and delta_draws > 0 and delta + delta_draws < 1):
        raise ValueError(
            "`delta` and `delta_draws` must lie between 0 and 1, and so must their sum. "
            f"Received: delta={delta}, delta_draws={delta_draws}"
        )
