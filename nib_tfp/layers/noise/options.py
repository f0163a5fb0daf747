"""The options that the noisy layers and `bottleneck` share."""

import dataclasses
import math

from nib_tfp.arguments import count, positive
from nib_tfp.layers.noise.priors.base import PRIORS, Prior


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked settings of the noise. `layers.Noisy` describes each."""

    bits: float | None = None
    noise_scale: float | None = None
    prior: str = "capped"
    prior_scale: float | None = None
    scale: str = "fixed"
    beta: float = 1.0
    train_size: int | None = None
    pretrained: bool | None = None
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        for name in ("bits", "noise_scale", "prior_scale", "beta", "train_size"):
            if (value := getattr(self, name)) is not None:
                number = positive(name, value, infinite=name == "bits")
                object.__setattr__(self, name, int(number) if name == "train_size" else number)
        object.__setattr__(self, "warmup_steps", count("warmup_steps", self.warmup_steps, least=0))
        named = tuple(name for name, prior in PRIORS.items() if not prior.learns_scale)
        for name, choices in (("prior", named), ("scale", ("fixed", "learned")), ("pretrained", (None, True, False))):
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={getattr(self, name)!r}")
        if self.bits is not None and self.noise_scale is not None:
            raise ValueError("`bits` and `noise_scale` both set the noise. Pass only one of them.")
        if self.prior_type.is_penalized and self.train_size is None:
            what, instead = (
                ("A learned scale", 'scale="fixed"')
                if self.learned
                else (f"The {self.prior.title()} prior", 'prior="capped"')
            )
            raise ValueError(
                f"{what} needs `train_size`, the number of training examples, to weigh the prior against the data. "
                f"Pass it, or use {instead}. Received: train_size=None"
            )
        if self.learned and (not PRIORS[self.prior].is_proper or self.bits == math.inf):
            raise ValueError(
                "A learned scale needs a proper prior and finite `bits` to start from, or it shrinks to 0."
            )
        if not self.learned and self.beta != 1:
            raise ValueError(
                f'`beta` weighs the KL of a learned scale. Add scale="learned". Received: beta={self.beta}'
            )

    @property
    def learned(self) -> bool:
        return self.scale == "learned"

    @property
    def prior_type(self) -> Prior:
        return PRIORS["learned" if self.learned else self.prior]


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
