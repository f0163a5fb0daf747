"""Setting a model's capacity: per parameter, per layer, or as a total that its tensors share."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import keras
import numpy as np

from nib_tfp import arguments
from nib_tfp.graph import structure
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.rates import MOST_BITS, Rates
from nib_tfp.layers.noise.weight import SHARE_BITS, Learning, NoisyWeight
from nib_tfp.layers.noisy import noisy_weights, output_scales

Bits = float | Mapping[str, float]
#: Shares are learned if describing them takes at most this part of the total, and if a weight gets at most these bits.
_MOST_DESCRIPTION, _AMPLE_BITS = 0.1, 8
_OF_A_TOTAL = (Learning.TO_SHARE, Learning.SHARED)


def set_capacity(model: keras.Model, bits: Bits | None = None, total_bits: float | None = None) -> None:
    """Changes a noisy model's capacity in place, with no need to compile it again.

    Give `bits` per parameter, as one number or by layer name, or `total_bits` for the whole model. A total is shared
    by a fixed rule, with more bits per weight where the fan-in is small. Adding noise to a trained model
    lowers what a new draw reveals, but does not make its means forget. The bits that it sets are no longer learned;
    layers that it does not name stay as they are.

    >>> import nib_tfp
    >>> model = keras.Sequential([keras.Input((4,)), nib_tfp.layers.NoisyDense(2)])
    >>> set_capacity(model, 0.5)
    >>> round(nib_tfp.report(model).nominal_bits)
    5
    """
    weights = noisy_weights(model)
    if not weights:
        raise ValueError(f"Model '{model.name}' has no noisy weights. Build it, or convert it with nib_tfp.bottleneck.")
    if (bits is None) == (total_bits is None):
        raise ValueError(f"Pass either `bits` or `total_bits`. Received: bits={bits}, total_bits={total_bits}")
    if total_bits is not None:
        shares = _share(weights, arguments.positive("total_bits", total_bits), stored_bits(model) - _description(model))
    elif isinstance(bits, Mapping):
        named = variables_by_name(model, bits)
        # Larger layers first, so that a layer named inside a named model keeps its own figure.
        order = sorted(bits, key=lambda name: -len(named[name]))
        by_id = {key: arguments.positive("bits", bits[name], infinite=True) for name in order for key in named[name]}
        shares = {i: by_id[id(weight.variable)] for i, weight in enumerate(weights) if id(weight.variable) in by_id}
        if silent := [name for name in bits if not named[name] & {id(weight.variable) for weight in weights}]:
            raise ValueError(f"Layers {silent} have no noisy weights. Leave them out of `bits`, or unfreeze them.")
    else:
        shares = dict.fromkeys(range(len(weights)), arguments.positive("bits", bits, infinite=True))
    if any(weights[i].options.learned for i in shares):
        raise ValueError("A learned scale sets its own capacity. Change `beta` instead, or use a fixed scale.")
    for i, share in shares.items():
        weights[i].set_bits(share)
    for layer in structure.find(model, Noisy):
        if any(weights[i] in layer.noisy_weights for i in shares):
            uniform = None if bits is None or isinstance(bits, Mapping) else bits
            layer.options = dataclasses.replace(layer.options, bits=uniform, noise_scale=None)


def start_sharing(model: keras.Model, total_bits: float) -> None:
    """Gives a new model the shares of `total_bits` that it starts to learn from, or keeps if they are not worth it."""
    weights, stored = noisy_weights(model), stored_bits(model)
    description = SHARE_BITS * len(weights)
    is_learned = description / _MOST_DESCRIPTION <= total_bits - stored <= _AMPLE_BITS * sum(w.size for w in weights)
    stored += description * is_learned
    for i, bits in _share(weights, total_bits, stored).items():
        if is_learned:
            weights[i].set_rate(bits, Learning.TO_SHARE, weights[i].learning_spread)
        else:
            weights[i].set_bits(bits)
    for layer in structure.find(model, Noisy):
        layer.terms["total"] = total_bits - stored


def fills_total(model: keras.Layer) -> bool:
    """Returns whether the tensors that share a total are all here, and have it. Only then is their sum a cap."""
    layers = [layer for layer in structure.find(model, Noisy) if any(map(_is_share, layer.noisy_weights))]
    held = sum(weight.nominal_bits for layer in layers for weight in layer.noisy_weights if _is_share(weight))
    return bool(layers) and all(math.isclose(held, layer.terms.get("total", 0), rel_tol=1e-4) for layer in layers)


def scaled_to(asked: dict[NoisyWeight, float], total: float) -> dict[NoisyWeight, float]:
    """Returns bits per weight in proportion to those `asked`, which add up to a hair under `total`."""
    if not asked:
        return {}
    from scipy.optimize import brentq

    sizes, bits = np.array([weight.size for weight in asked]), np.array(list(asked.values()))
    budget = min(total, MOST_BITS * sizes.sum()) * (1 - 1e-12)
    factor = brentq(lambda f: sizes @ np.minimum(f * bits, MOST_BITS) - budget, 0, MOST_BITS / bits.min(), xtol=1e-16)
    return dict(zip(asked, np.minimum(factor * bits, MOST_BITS).tolist(), strict=True))


def _is_share(weight: NoisyWeight) -> bool:
    return weight.learning in _OF_A_TOTAL


def _description(layer: keras.Layer) -> int:
    return SHARE_BITS * sum(map(_is_share, noisy_weights(layer)))


def stored_bits(layer: keras.Layer) -> int:
    """Returns the bits that `layer` stores without noise: gains, offsets, learned shares, and starts set by hand."""
    others = [values for inner in structure.walk(layer) for values in getattr(inner, "stored_numbers", ())]
    scales = sum(scale.bits for scale in output_scales(layer)) + _description(layer)
    return scales + sum(weight.stored_bits for weight in noisy_weights(layer)) + 8 * sum(v.nbytes for v in others)


def variables_by_name(model: keras.Layer, names: Collection[str]) -> dict[str, set[int]]:
    """Returns the `id` of each weight under each named layer."""
    found: dict[str, set[int]] = {}
    layers = [(layer, layer.weights) for layer in structure.walk(model)]
    for layer, weights in [*layers, *structure.owners(model)]:
        if weights and not isinstance(layer, Rates):
            found.setdefault(layer.name, set()).update(id(weight) for weight in weights)
    if unknown := [name for name in names if name not in found]:
        raise ValueError(f"No layer with weights is named {unknown}. Choose from: {', '.join(list(found)[:60])}")
    return {name: found[name] for name in names}


def _share(weights: list[NoisyWeight], total_bits: float, stored: int) -> dict[int, float]:
    if total_bits <= stored:
        raise ValueError(
            f"The numbers stored without noise alone take {stored} bits. Received: total_bits={total_bits}"
        )
    sizes, ratios = np.array([(weight.size, weight.share) for weight in weights]).T
    return dict(enumerate(water_filled(sizes, ratios, total_bits - stored, 2 * MOST_BITS).tolist()))


def water_filled(sizes: np.ndarray, ratios: np.ndarray, total: float, most: float) -> np.ndarray:
    """Returns bits per weight, up to `most`, from one factor on these signal-to-noise ratios that spends `total`."""
    from scipy.optimize import brentq

    def bits_at(level: float) -> np.ndarray:
        return np.minimum(np.logaddexp(0, level + np.log(ratios)) / (2 * math.log(2)), most)

    # A hair under the total, so that rounding never exceeds it.
    budget = min(total, most * sizes.sum()) * (1 - 1e-12)
    top = 2 * budget / sizes.sum() + 50 - min(0, math.log(ratios.min()))
    return bits_at(brentq(lambda level: sizes @ bits_at(level) - budget, -700, top, xtol=1e-14))
