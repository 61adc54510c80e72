"""The bootstrap of AUROC."""

import naive
import numpy as np
import pytest
from kernel_inputs import WORKERS
from numpy.testing import assert_allclose

from openset_oracle.kernels.bootstrap import bootstrap_auroc


@pytest.mark.parametrize(("row_count", "distinct_score_count"), [(2, 2), (30, 4), (90, 1000)])
def test_replicates_match_naive_implementation(row_count, distinct_score_count):
    scores = np.random.default_rng(row_count).integers(0, distinct_score_count, (2, row_count)).astype(float)
    is_unknown = np.arange(row_count) % 3 == 1
    expected = [naive.bootstrap_auroc(detector_scores, is_unknown, 40, seed=7) for detector_scores in scores]
    assert_allclose(bootstrap_auroc(scores, is_unknown, 40, 7, WORKERS), expected, rtol=1e-12)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [1, 3, 0, 2]])
def test_ties_count_as_one_half_in_any_row_order(order):
    scores, is_unknown = np.array([5.0, 10, 2, 10])[order], np.array([False, False, True, True])[order]
    aurocs = bootstrap_auroc(scores[None], is_unknown, 20_000, 0, WORKERS)
    assert aurocs.mean() == pytest.approx(0.375, abs=0.01)


def test_every_replicate_contains_the_only_unknown_row():
    assert (bootstrap_auroc(np.arange(21.0)[None], np.arange(21) == 20, 500, 0, WORKERS) == 1).all()
