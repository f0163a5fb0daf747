"""What a prior decides. The defaults are those of a Gaussian that neither caps nor costs anything."""

from typing import Any, ClassVar

from keras import ops

from nib_tfp import capacity, divergence
from nib_tfp.backend import Tensor

#: Each prior, by its name.
PRIORS: dict[str, "Prior"] = {}


class Prior:
    """Subclasses are registered under their `name`, which `prior=`, `--prior`, reports and saved files use."""

    name: ClassVar[str]
    #: Whether `shrinkage` holds the means' root mean square within the scale, which makes the bits a guarantee.
    caps = False
    #: Whether `penalty_nats` enters the loss, which needs `train_size`.
    is_penalized = False
    #: Whether it is a distribution. Without one there is no total capacity and no certificate.
    is_proper = True
    #: Whether each weight's noise is trained. `scale="learned"` chooses this one, and `prior=` cannot.
    learns_scale = False

    def __init_subclass__(cls) -> None:
        PRIORS[cls.name] = cls()

    @property
    def doubt(self) -> str | None:
        """Why the nominal bits are no bound."""
        return None if self.caps else f"the {self.name.title()} prior does not cap the weights"

    def shrinkage(self, deviation: Tensor, scale: Tensor) -> Tensor:
        """Returns the one factor on a tensor's distance from the centre."""
        return 1.0

    def penalty_nats(self, deviation: Tensor, scale: Tensor) -> Tensor:
        """Returns the negative log density of a tensor's distance from the centre, up to a constant."""
        return divergence.mean_nats(ops.sum(ops.square(deviation)), ops.square(scale))

    def distribution(self, centre: Tensor, scale: Tensor) -> Any:
        """Returns the TFP distribution. Its standard deviation is `scale`."""
        from nib_tfp.distributions import tfd

        return tfd.Normal(centre, scale)

    def bits(self, weight: Any, spread: float) -> float:
        """Returns the bits of a `NoisyWeight` whose means have the root mean square `spread`."""
        return weight.size * float(capacity.channel_bits(spread, weight.noise_scale))
