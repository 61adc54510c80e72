"""Isolation forests against the naive implementation and scikit-learn, and stored against fused."""

import naive
import numpy as np
import pytest
from kernel_inputs import WORKERS, make_matrix, make_train_and_queries
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import IsolationForest

from openset_oracle.kernels.runtime.threads import WorkerPool
from openset_oracle.kernels.trees import isolation
from openset_oracle.kernels.trees.isolation import (
    IsolationConfig,
    fit_isolation_forests,
    fit_score_isolation_forests,
    score_isolation_forests,
)


def make_groups(group_sizes):
    return np.split(np.random.default_rng(0).permutation(sum(group_sizes)), np.cumsum(group_sizes)[:-1])


@pytest.mark.parametrize("distribution", ["noise", "ties", "constant columns"])
@pytest.mark.parametrize(
    ("group_sizes", "sample_size", "max_depth"), [((2, 3), 256, 8), ((90, 20), 32, 3), ((60,), 50, 50)]
)
def test_scores_match_naive_implementation(distribution, group_sizes, sample_size, max_depth):
    latents, queries = make_train_and_queries(distribution, sum(group_sizes), 70, 9, seed=sample_size)
    groups, config = make_groups(group_sizes), IsolationConfig(6, sample_size, max_depth)
    expected = naive.fit_score_isolation_forests(latents, groups, queries, config, seed=5)
    assert_allclose(
        fit_score_isolation_forests(latents, groups, queries, config, 5, WORKERS), expected, rtol=1e-5
    )


def test_scores_match_scikit_learn():
    latents, queries = make_matrix("noise", 500, 4, seed=0), 2 * make_matrix("noise", 100, 4, seed=1)
    expected = -IsolationForest(n_estimators=400, random_state=0).fit(latents).score_samples(queries)
    config = IsolationConfig(2000, 256, 8)
    scores = fit_score_isolation_forests(latents, [np.arange(500)], queries, config, 0, WORKERS)
    assert np.abs(scores - expected).mean() < 0.006


@pytest.mark.parametrize("row_count", [50, 1])
def test_constant_rows_give_a_score_of_one_half(row_count):
    latents, config = np.ones((row_count, 3)), IsolationConfig(10, 256, 8)
    scores = fit_score_isolation_forests(latents, [np.arange(row_count)], np.eye(3), config, 0, WORKERS)
    assert_allclose(scores, 0.5, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("distribution", ["noise", "ties"])
@pytest.mark.parametrize("group_sizes", [(1,), (300, 1, 20, 2, 70)])
def test_stored_forests_equal_fused_forests(dtype, distribution, group_sizes, monkeypatch):
    queries = make_matrix(distribution, 1100, 9, seed=0).astype(dtype)
    latents, groups, config = (
        queries[: sum(group_sizes)],
        make_groups(group_sizes),
        IsolationConfig(60, 64, 6),
    )
    expected = fit_score_isolation_forests(latents, groups, queries, config, 1, WORKERS)
    forests = fit_isolation_forests(latents, groups, config, 1, WORKERS)
    assert_array_equal(score_isolation_forests(forests, queries, WORKERS), expected)
    assert_array_equal(score_isolation_forests(forests, queries[-1:], WORKERS), expected[-1:])

    monkeypatch.setattr(isolation, "_TREES_PER_BATCH", 150)
    assert_array_equal(score_isolation_forests(forests, queries, WORKERS), expected)
    assert_array_equal(fit_score_isolation_forests(latents, groups, queries, config, 1, WORKERS), expected)


def test_state_is_flat_and_independent_of_thread_count_and_scoring():
    latents, groups = make_matrix("noise", 300, 9, seed=0), make_groups((200, 100))
    expected = fit_isolation_forests(latents, groups, IsolationConfig(120, 64, 6), 1, WorkerPool(1))
    forests = fit_isolation_forests(latents, groups, IsolationConfig(120, 64, 6), 1, WORKERS)
    score_isolation_forests(forests, latents, WORKERS)
    for array, expected_array in zip(forests, expected, strict=True):
        assert array.ndim == 1
        assert_array_equal(array, expected_array, strict=True)
    assert forests.split_offsets[-1] == len(forests.features)
