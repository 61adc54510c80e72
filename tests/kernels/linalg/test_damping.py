"""The damping of the leading principal axes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from openset_oracle.kernels.linalg.damping import fit_damping


@pytest.mark.parametrize("large_variances", [[], [300, 200, 50]])
def test_only_axes_above_one_sixteenth_of_the_variance_are_damped(large_variances):
    rng, variances = np.random.default_rng(0), np.append(large_variances, np.ones(52))
    rotation = np.linalg.qr(rng.normal(size=(len(variances), len(variances)))).Q
    rows = np.float32(rng.normal(size=(4000, len(variances))) * np.sqrt(variances) @ rotation)
    damped = fit_damping(rows, 0)(rows) @ rotation.T
    expected = np.minimum(variances, 52 / 13)  # Each of the three is then one sixteenth of 52 + 3 * 4.
    assert_allclose(damped.var(axis=0), expected / expected.mean(), rtol=0.1)
