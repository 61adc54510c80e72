"""Reductions over logits against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from openset_oracle.kernels.linalg.logits import (
    MASKED_LOGIT,
    compute_row_max,
    compute_softmax_sums,
    subtract_second_largest,
    sum_weighted_gaps,
)


@pytest.mark.parametrize("width", [2, 15, 16, 37, 200])
def test_reductions_match_numpy(width):
    logits = np.random.default_rng(width).integers(-9, 9, (300, width)).astype(np.float32)
    sorted_logits, argmax = np.sort(logits), logits.argmax(axis=1)
    maxima, second_maxima = sorted_logits[:, -1], sorted_logits[:, -2]
    sums = compute_softmax_sums(logits)
    assert_array_equal(sums[:3], [argmax, maxima, second_maxima])
    assert_array_equal(compute_row_max(logits), maxima)

    shifted = np.where(np.eye(width)[argmax], MASKED_LOGIT, logits - second_maxima[:, None]).astype(float)
    assert_array_equal(subtract_second_largest(logits, sums), shifted)
    exponentials = np.exp(shifted)
    odds = np.exp(sorted_logits[:, :-1].astype(float) - maxima[:, None]).sum(axis=1)
    assert_allclose(sums[3:], [exponentials.sum(axis=1), np.vecdot(exponentials, shifted), odds], rtol=1e-5)

    weights = np.random.default_rng(0).random((width, width), np.float32)
    expected_sums = np.vecdot(maxima[:, None] - logits, weights[argmax])
    assert_allclose(sum_weighted_gaps(logits, weights), expected_sums, rtol=1e-5)


def test_exponential_has_float32_precision():
    gaps = np.linspace(0, 200, 100_001, dtype=np.float32)
    odds = compute_softmax_sums(np.column_stack([np.zeros_like(gaps), -gaps])).odds
    assert_allclose(odds, np.exp(-gaps.astype(float)), rtol=2e-7, atol=2e-38)
