"""Row hashes."""

import numpy as np
from kernel_inputs import make_matrix
from numpy.testing import assert_array_equal

from openset_oracle.kernels.hashing import hash_rows


def test_hashes_are_equal_exactly_when_rows_are_equal():
    rows = make_matrix("ties", 3000, 6, seed=0)
    hashes = hash_rows(rows)
    assert len(set(hashes)) == len(np.unique(rows, axis=0)) == len(np.unique(np.c_[rows, hashes], axis=0))
    assert_array_equal(hash_rows(np.where(rows == 0, -0.0, rows)), hashes)
