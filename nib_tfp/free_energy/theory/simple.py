"""The paper's simple example at any n: y = a f(bx) + cx with f(x) = x + x², fitted to pure noise."""

import dataclasses
import math

from scipy import optimize

from nib_tfp import divergence
from nib_tfp.arguments import positive

_ENTROPY_NATS = (math.log(2 * math.pi) + 1) / 2


@dataclasses.dataclass(frozen=True)
class SimpleExample:
    """The best posterior variances of a, b and c for `n` examples, and the free energy F there, in nats.

    >>> round(simple_example(100).nats, 2)
    146.25
    """

    n: float
    variance_a: float
    variance_b: float
    variance_c: float
    #: F − nS, where S is the entropy of the noise. It approaches ln n − ½.
    excess_nats: float

    @property
    def nats(self) -> float:
        return self.n * _ENTROPY_NATS + self.excess_nats


def simple_example(n: float) -> SimpleExample:
    """Returns the minimum of the simple example's expected free energy for `n` examples.

    >>> round(simple_example(100).excess_nats, 4)
    4.3611
    """
    n = positive("n", n)

    def best_a(b: float) -> float:
        return 1 / (1 + n * b * (1 + 9 * b))

    def slope(log_b: float) -> float:
        # n A B (1 + 18 B) + B − 1 at the best A, arranged so that nothing cancels at large n.
        b = math.exp(log_b)
        return 9 * b * (1 - best_a(b)) / (1 + 9 * b) + b - best_a(b)

    b = math.exp(optimize.brentq(slope, -math.log(20) - math.log1p(n), 0, xtol=1e-14))
    a, c = best_a(b), 1 / (n + 1)
    kl_nats = sum(divergence.variance_nats(math.log(variance), 1, math) for variance in (a, b, c))
    return SimpleExample(n, a, b, c, n / 2 * (a * b * (1 + 9 * b) + c) + kl_nats)
