"""Making a learned-scale model's posterior the prior of its next copy."""

from typing import Any

import keras
import numpy as np

from nib_tfp.convert.stripping import strip_weights
from nib_tfp.layers.noise.weight import TRAINED, NoisyWeight
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.layers.planning.plan import Inspection


def options_after(model: keras.Model, options: dict[str, Any], bits: Any) -> dict[str, Any]:
    """Returns the options for a prior that is the posterior of `model`."""
    if not (weights := noisy_weights(model)) or not all(weight.options.learned for weight in weights):
        raise ValueError('prior="posterior" needs a model that was converted with scale="learned", and trained.')
    is_set = bits is not None or any(options.get(name) is not None for name in ("noise_scale", "prior_scale"))
    if is_set or options.get("scale") == "fixed" or options.get("pretrained") is False:
        raise ValueError(
            'prior="posterior" sets the prior and the noise. Leave out `bits`, `noise_scale`, `prior_scale`, `scale` '
            "and `pretrained`."
        )
    return {"beta": weights[0].options.beta, **options, "prior": "gaussian", "scale": "learned"}


def _noise_scale(weight: NoisyWeight, position: int) -> Any:
    return weight.noise_scale * (np.abs(weight.output_scale.values()["gain"]) if weight.output_scale else 1)


def make_prior(past: Inspection, means: keras.Model, noisy: keras.Model) -> None:
    """Tells `past` the posterior of `noisy`, for `means`, which is its copy without noise."""
    for variable, twin in zip(means.weights, strip_weights(noisy, _noise_scale).weights, strict=True):
        values, scales = map(keras.ops.convert_to_numpy, (variable, twin))
        if not np.array_equal(values, scales):  # As they are for a weight without noise.
            past.posteriors[id(variable)] = scales
            past.trained.add(id(variable))
            past.origins.setdefault(id(variable), TRAINED)
