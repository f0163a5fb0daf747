import numpy as np
import pytest

from nib_tfp import capacity

NOISE = [
    (1e-9, 1, 26857.913544139683),
    (0.01, 1, 8.463799813679955),
    (1, 1, 0.5773502691896258),
    (2, 0.7, 0.1807392228230128),
    (5, 0.05, 0.001563263498701806),
    (16, 1, 1.5258789064276364e-05),
]
LATENT = {1e-4: 0.685376894, 0.01: 0.681940303, 0.1: 0.652212444, 0.5: 0.546430647, 1: 0.454531693}
LATENT |= {2: 0.340664149, 4: 0.227899077, 10: 0.11549162, 100: 0.0140379531, 1000: 0.00143862883}


def test_channel_both_ways():
    bits, prior, noise = np.transpose(NOISE)
    np.testing.assert_allclose(capacity.noise_scale(bits, prior), noise, rtol=1e-12)
    np.testing.assert_allclose(capacity.channel_bits(prior, noise), bits, rtol=1e-12)
    assert capacity.noise_scale(np.inf) == 0 and capacity.channel_bits(1, 0) == np.inf


def test_latent_both_ways():
    beta = np.reshape(list(LATENT), (2, 5))
    np.testing.assert_allclose(capacity.latent_bits(beta).ravel(), list(LATENT.values()), rtol=1e-8)
    np.testing.assert_allclose(capacity.beta_for_bits(capacity.latent_bits(beta)), beta, rtol=1e-8)


def test_unreachable_latent_capacity_states_the_limit():
    with pytest.raises(ValueError, match=r"0\.6854"):
        capacity.beta_for_bits([0.1, 0.69])


@pytest.mark.parametrize("function", [capacity.noise_scale, capacity.latent_bits, capacity.beta_for_bits])
@pytest.mark.parametrize("value", [0, -1, np.nan])
def test_bad_values(function, value):
    with pytest.raises(ValueError, match="positive"):
        function(value)
