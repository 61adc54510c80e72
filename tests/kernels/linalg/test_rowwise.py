"""Row statistics against NumPy."""

import numpy as np
import pytest
from kernel_inputs import DISTRIBUTIONS, make_matrix
from numpy.testing import assert_allclose

from openset_oracle.kernels.linalg.rowwise import compute_row_statistics


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_row_statistics_match_numpy(distribution):
    rows, center_indices = make_matrix(distribution, 5000, 37, seed=0), np.arange(5000) % 3
    float64_rows = rows.astype(float)
    centers = float64_rows[center_indices]
    expected = (
        np.square(float64_rows - centers).sum(axis=1),
        (float64_rows * centers).sum(axis=1),
        np.abs(float64_rows).sum(axis=1),
    )
    assert_allclose(compute_row_statistics(rows, rows[:3], center_indices), expected, rtol=1e-5, atol=1e-3)
