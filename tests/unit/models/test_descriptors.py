import numpy as np

from defectray.models.layers.descriptors import compute_cs_lbp


def test_cs_lbp_pattern_of_a_ramp_follows_its_direction():
    ramp = np.tile(1.1 ** np.arange(64), (64, 1)).clip(max=1e9)
    assert compute_cs_lbp(ramp)[1, 3, 0b0011] == 1
    assert compute_cs_lbp(ramp.T)[3, 1, 0b1110] == 1
    assert compute_cs_lbp(np.full_like(ramp, 9))[0, 0, 0] == 1
