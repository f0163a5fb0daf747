"""One type for each prior. A new one is a subclass of `Prior`, in a module that is imported here."""

from nib_tfp.layers.noise.priors import standard
from nib_tfp.layers.noise.priors.base import PRIORS, Prior
