"""The one KL between Gaussians, in nats. `library` is NumPy, `math` or `keras.ops`, whichever suits the arguments."""

from typing import Any


def kl_nats(power: Any, log_variance: Any, prior_variance: Any, library: Any) -> Any:
    """Returns the KL from a Gaussian to the prior. `power` is its mean's squared distance from the prior's centre.

    >>> import math
    >>> kl_nats(1.0, 0.0, 1.0, math)
    0.5
    """
    return mean_nats(power, prior_variance) + variance_nats(log_variance, prior_variance, library)


def mean_nats(power: Any, prior_variance: Any) -> Any:
    """Returns the part of the KL that the mean costs."""
    return power / (2 * prior_variance)


def variance_nats(log_variance: Any, prior_variance: Any, library: Any) -> Any:
    """Returns the part of the KL that the variance costs."""
    # A layer takes the same exponential for its noise, so XLA computes it once.
    return library.exp(log_variance) * (0.5 / prior_variance) - log_variance / 2 + (library.log(prior_variance) - 1) / 2
