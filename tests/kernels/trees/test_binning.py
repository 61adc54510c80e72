"""The quantization of columns for the random forest."""

import numpy as np
import pytest
from kernel_inputs import WORKERS
from numpy.testing import assert_array_equal

from openset_oracle.kernels.trees.binning import bin_columns


@pytest.mark.parametrize("seed", range(3))
def test_bins_are_monotonic_and_mostly_non_empty(seed):
    rng = np.random.default_rng(seed)
    continuous_columns = [rng.normal(size=5000), rng.lognormal(0, 4, 5000), rng.normal(1, 1, 5000).clip(1)]
    columns = np.float32([*continuous_columns, rng.integers(0, 256, 5000)])
    binned = bin_columns(columns.T, columns.T[:100], WORKERS)
    assert_array_equal(binned.queries, binned.train[:, :100])
    for column, bins in zip(columns, binned.train, strict=True):
        assert (np.diff(bins[column.argsort()].astype(int)) >= 0).all()
        assert len(set(bins)) >= 220
    assert_array_equal(binned.train[3], columns[3])


@pytest.mark.parametrize("outlier", [-50, 0, 50])
def test_outlier_gets_a_separate_bin(outlier):
    inliers = np.random.default_rng(0).uniform(1, 2, 20_000) * np.resize([1, -1], 20_000)
    column = np.append(inliers, [outlier] * 3)
    bins = bin_columns(column[:, None], np.zeros((1, 1)), WORKERS).train[0]
    assert np.count_nonzero(bins == bins[-1]) == 3


def test_adjacent_floats_get_separate_bins():
    values = np.float32(1) + np.arange(4, dtype=np.float32)[:, None] * np.finfo(np.float32).eps
    assert bin_columns(values, values, WORKERS).train.tolist() == [[0, 1, 2, 3]]
